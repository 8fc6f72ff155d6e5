"""Without a GPU, the CPU stands in for one. NVML's own binding runs, over a fake of its library."""

import time
from dataclasses import replace

import pynvml
import pytest
import torch
from helpers import DEVICE, random

import gemmery
from gemmery.bench import gains
from gemmery.bench.cases import Case
from gemmery.bench.gains import Gains
from gemmery.integration.ledger import Entry, Ledger, Origin
from gemmery.ops import dispatch, layers
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.planner import policy, stored
from gemmery.runtime import guards, sensors
from gemmery.runtime.timer import Stopwatch
from gemmery.values.target import example_gpu

SIZE = 256 if DEVICE == "cuda" else 16


@pytest.fixture
def ledger(monkeypatch):
    monkeypatch.setattr(dispatch, "observer", None)
    monkeypatch.setattr(dispatch, "calls", {})
    ledger, a = Ledger(), random(SIZE, SIZE).half()
    gemmery.enable()
    for rows in (SIZE, SIZE, SIZE, SIZE // 2):
        a[:rows].clone() @ a
    ledger.meter = ledger.meter or sensors.BusyMeter(a.device)
    return ledger


def test_the_saving_is_the_measured_difference_times_the_calls(ledger, monkeypatch):
    measure, differences_us = Stopwatch.measure, []

    def watched(*args, **how):
        times = measure(*args, **how)
        differences_us.append(times["pytorch"].median_us - times["gemmery"].median_us)
        return times

    monkeypatch.setattr(Stopwatch, "measure", watched)
    monkeypatch.setattr(gains, "_BUDGET_S", 600)
    found = Gains.of(0, ledger, time.perf_counter())
    assert found.obstacle is None and [x.calls for x in found.entries] == [3, 1]
    assert found.saved_s == pytest.approx((3 * differences_us[0] + differences_us[1]) / 1e6)
    assert (found.timed_calls, found.timed_flops) == pytest.approx((1, 1))
    assert DEVICE != "cpu" or found.saved_s < 0  # the interpreter is slow
    ran = {x.runner: x.calls for x in ledger.entries if x.shape == found.entries[0].shape}
    assert ran["gemmery"] > 3 and ran["PyTorch"] > 3


@pytest.mark.parametrize(
    ("status", "error", "saved_s", "words"),
    [
        (
            0,
            torch.OutOfMemoryError(),
            -2,
            "on 25% of gemmery's calls and 14% of their arithmetic; memory was short",
        ),
        (130, RuntimeError("CUDA error\nmore"), -2, "timing stopped (CUDA error)."),
        (0, KeyboardInterrupt(), None, "unknown, since timing stopped (KeyboardInterrupt)"),
        (1, None, None, "unknown, since the program failed"),
    ],
)
def test_what_cannot_be_timed_is_left_out(ledger, monkeypatch, status, error, saved_s, words):
    def saved_us(origin):
        if origin.product.m == SIZE:
            raise error
        return -2e6

    monkeypatch.setattr(gains, "_saved_us", saved_us)
    found = Gains.of(status, ledger, time.perf_counter())
    assert found.saved_s == saved_s and words in found.lines()[2]


def test_counting_does_not_plan_a_layer_again_for_a_new_m(ledger, monkeypatch):
    weight = random(32, 16).half()
    gemmery.linear(random(70, 16).half(), weight)
    monkeypatch.setattr(layers.Layer, "__init__", None)
    gemmery.linear(random(71, 16).half(), weight)
    assert {("70x32x16", 1), ("71x32x16", 1)} <= {(x.shape, x.calls) for x in ledger.entries}


@pytest.mark.parametrize(
    ("status", "busy"), [(pynvml.NVML_SUCCESS, 0.4), (pynvml.NVML_ERROR_NOT_SUPPORTED, None)]
)
def test_the_busy_share_is_nvmls(monkeypatch, status, busy):
    def utilization(_, rates):
        rates._obj.gpu = 40
        return status

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", {"nvmlDeviceGetUtilizationRates": utilization}.get)
    monkeypatch.setattr(sensors, "sensors_of", lambda _: sensors.Sensors(pynvml, None))
    monkeypatch.setattr(sensors, "_SAMPLE_EVERY_S", 0.001)
    meter = sensors.BusyMeter(torch.device("cuda"))
    time.sleep(0.02)
    assert meter.stop() == pytest.approx(busy)


@pytest.mark.parametrize(
    ("dtype", "device", "calibrated", "busy", "words"),
    [
        ("float32", "cpu", False, None, "to a GPU"),
        ("float32", "cuda", True, 0.2, "CUDA graphs"),
        ("float32", "cuda", False, 0.9, "calibrate"),
        ("float32", "cuda", True, None, "bfloat16"),
        ("float64", "cuda", True, 0.9, "ozaki"),
        ("bfloat16", "cuda", True, 0.9, "gemmery tune"),
    ],
)
def test_the_advice_names_the_bottleneck(monkeypatch, dtype, device, calibrated, busy, words):
    monkeypatch.setattr(guards, "extension", object())
    monkeypatch.setattr(stored, "knows", lambda _: True)  # one search does not calibrate a GPU
    product, gpu = Product(dtype, 1, 8, 8, 8), example_gpu("sm_90" if calibrated else "sm_80")
    plan = policy.choose(Case.of(product).problem, gpu, "auto")
    origin = Origin(product, torch.device(device), Options("auto"), plan)
    found = Gains([Entry("", "", "PyTorch", "", 1, origin, 1)], 9, 9, busy)
    assert words in found.lines()[-1] and "CUDA graphs" not in replace(found, metered_s=1).advice
