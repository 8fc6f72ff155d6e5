import itertools
import random
from dataclasses import replace

import pytest
import torch

import gemmery
from gemmery.runtime import timer
from gemmery.values.measurement import Measurement


def measured(*samples_us):
    return Measurement(samples_us, "made up")


def test_statistics():
    measurement = measured(10, 12, 11, 13, 19)
    assert (measurement.mean_us, measurement.median_us) == (13, 12)
    assert measurement.std_us == pytest.approx(12.5**0.5)
    half = 2.7764 * (12.5 / 5) ** 0.5  # Student's t for four degrees of freedom
    assert measurement.interval_us == pytest.approx((13 - half, 13 + half), abs=1e-3)
    assert measured(10).interval_us == (0, float("inf"))


@pytest.mark.parametrize(
    ("samples_us", "verdict"),
    [
        ((97, 97.1, 96.9), "faster"),
        ((103, 103.1, 102.9), "slower"),
        ((100.5, 100.6, 100.4), "tie"),
        ((70, 95, 120), "too noisy"),
        ((50,), "too noisy"),
    ],
)
def test_verdicts(samples_us, verdict):
    assert measured(*samples_us).against(measured(100, 100.1, 99.9)) == verdict


def test_drift_cancels_within_a_race_and_not_across_races():
    drifting_us = [100 + turn for turn in range(20)]
    one, other = (Measurement(tuple(x * us for us in drifting_us), "", run_id=b"same") for x in (1.03, 1))
    assert one.against(other) == "slower" and one.over(other).value == pytest.approx(1.03)
    assert replace(one, run_id=b"another").against(other) == "too noisy"


def test_the_interval_allows_for_samples_that_err_together():
    generator, covered = random.Random(0), 0
    for _ in range(200):
        errors = itertools.accumulate(
            range(128), lambda last, _: 0.8 * last + generator.gauss(0, 1), initial=0
        )
        low, high = measured(*(100 + error for error in errors)).interval_us
        covered += low <= 100 <= high
    assert covered >= 170  # Student's t alone covers half


@pytest.fixture
def clock(monkeypatch):
    """A host clock that only contenders move."""
    now_s = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now_s[0])
    return now_s


def test_contenders_wait_for_previous_kernels_and_samples_are_per_call(clock):
    order = []

    def contender(name, call_s):
        def call(_):
            clock[0] += call_s
            order.extend([name] * (order[-1:] != [name]))

        return call

    contenders = {"slow": contender("slow", 3e-4), "fast": contender("fast", 1e-4)}
    results = gemmery.benchmark(contenders, torch.ones(4), cache="warm", samples=6)
    assert results["slow"].samples_us == pytest.approx([300] * 6)
    assert results["fast"].samples_us == pytest.approx([100] * 6)
    assert results["fast"].against(results["slow"]) == "faster" and len(order) >= 8


def test_an_impatient_race_still_takes_three_samples(clock):
    def call():
        clock[0] += 10

    result = timer.Stopwatch((), torch.device("cpu"), "warm").measure({"": call}, samples=30, patience_s=1)[
        ""
    ]
    assert len(result.samples_us) == 3


@pytest.mark.parametrize(
    ("noise", "tight", "least", "most"), [(0, True, 10, 10), (0.02, True, 20, 150), (0.3, False, 250, 400)]
)
def test_sampling_ends_when_the_interval_is_tight_or_time_is_up(noise, tight, least, most, clock):
    generator = random.Random(0)

    def call():
        clock[0] += 5e-3 * (1 + generator.uniform(-noise, noise))

    result = timer.Stopwatch((), torch.device("cpu"), "warm").measure({"": call}, **timer.effort())[""]
    assert least <= len(result.samples_us) <= most and (result.spread <= 0.005) == tight and clock[0] < 1.6


def test_samples_from_before_the_device_settled_are_dropped(clock):
    def call(_):
        clock[0] += 6e-3 if clock[0] < 0.06 else 5e-3

    assert gemmery.benchmark(call, torch.ones(1), cache="warm").samples_us == pytest.approx([5000] * 10)


@pytest.mark.parametrize(("cache", "copies"), [("warm", 1), ("cold", 7)])
def test_a_cold_cache_rotates_over_faithful_copies(cache, copies):
    x, seen = torch.randn(2048, 2050)[1:, 1::2].T, set()

    def call(copy, number):
        assert (copy.stride(), copy.data_ptr() % 16, number) == (x.stride(), x.data_ptr() % 16, 5)
        assert torch.equal(copy[:, 0], x[:, 0])
        seen.add(copy.data_ptr())

    assert len(gemmery.benchmark(call, x, 5, cache=cache, samples=2).samples_us) == 2
    assert len(seen) in (copies, max(1, copies - 1))


@pytest.mark.parametrize(
    ("arguments", "message"), [({"cache": "tepid"}, "tepid"), ({"samples": 0}, "samples")]
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        gemmery.benchmark(torch.neg, torch.ones(4), **arguments)
