"""The shipped calibrations pick good plans, and the calibration data leaves to PyTorch what it wins."""

import json
import statistics
from dataclasses import replace
from types import SimpleNamespace

import judge
import numpy as np
import pytest
import records
from helpers import H100

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families import FAMILIES, hopper
from gemmery.planner import VENDOR, calibration, policy, speedups
from gemmery.planner.speedups import Benchmark, CalibrationData, Kind, Neighbourhood, Unfused
from gemmery.runtime import nvrtc
from gemmery.search.cost import SERIAL, TRAITS, Table
from gemmery.values.gpu import identify, known_gpus
from gemmery.values.problem import Gemm
from gemmery.values.space import Space

pytestmark = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
A100 = known_gpus()["NVIDIA A100-SXM4-80GB"]
MOST_REGRET = 0.012


def problem_of(line):
    return Case.parse(line).problem


def auto(line, gpu=H100):
    return policy.untuned(problem_of(line), gpu, "auto")


@pytest.fixture(scope="module")
def measured():
    return records.read(calibration.FOLDER / "measurements.jsonl.gz")


def mean_regret(measured):
    return statistics.mean(map(judge.regret, measured[::20]))


def test_the_picks_are_near_the_best_measured_plans(measured):
    assert mean_regret(measured) < MOST_REGRET


@pytest.mark.parametrize(("first", "second"), [("few waves", "full waves"), ("rows share", "columns share")])
def test_swapping_two_features_values_shows_in_the_regret(first, second, measured, monkeypatch):
    def work(*args, right=hopper.work):
        found = right(*args)
        return {
            **found,
            TRAITS: {**found[TRAITS], first: found[TRAITS][second], second: found[TRAITS][first]},
        }

    monkeypatch.setattr(hopper, "work", work)
    assert mean_regret(measured) > MOST_REGRET


def test_features_go_by_name():
    problem = problem_of("matmul bf16 nt 300x4096x4096")
    space, model = hopper.space(problem, H100), calibration.of_family("hopper").model(problem, H100)
    work = hopper.work(problem, H100, space.columns)
    backwards = {resource: dict(reversed(terms.items())) for resource, terms in reversed(work.items())}
    backwards[TRAITS]["a new trait"] = 7
    np.testing.assert_allclose(
        *(model.time_us(Table.of(x, len(space))) for x in (work, backwards)), rtol=1e-4
    )
    del backwards[TRAITS]["few waves"]
    with pytest.raises(LookupError, match="trait few waves"):
        model.time_us(Table.of(backwards, len(space)))


@pytest.mark.parametrize(
    ("family", "line"),
    [
        ("hopper", "matmul bf16 nt 512"),
        ("portable", "matmul ieee nt 512"),
        ("elementwise", "axpy fp32 nn 512"),
    ],
)
def test_a_calibration_has_its_familys_terms_and_names_the_kernels_that_it_measured(family, line, measured):
    problem, found = problem_of(line), calibration.of_family(family)
    space = FAMILIES[family].space(problem, H100)
    names = Table.of(FAMILIES[family].work(problem, H100, space.columns), len(space)).names
    assert found.models and all(model.weights.keys() <= set(names) for model in found.models.values())
    assert set(found.kernels) == {x.kernels[family] for x in measured if family in x.kernels}


def test_a_correction_holds_for_the_sm_that_it_was_learnt_on():
    def correction(gpu, line="matmul bf16 nt 512"):
        return calibration.of_family("hopper").model(problem_of(line), gpu).correction

    h200, h20 = known_gpus()["NVIDIA H200"], identify("NVIDIA H20", "sm_90", 78, H100.shared_bytes, 60 << 20)
    assert correction(H100) is not correction(h200) is correction(H100, "matmul int8 nt 512")
    assert correction(H100.partition(32)) is correction(h200) and correction(h20) is None


def test_a_new_family_ships_with_a_heuristic(monkeypatch):
    class Novel(Gemm):
        BENCHMARKED_AS = None

    novice = SimpleNamespace(
        NAME="novice",
        accepts=lambda problem, gpu: type(problem) is Novel,
        missing=lambda gpu: None,
        unrivalled=lambda problem: True,
        space=lambda problem, gpu: Space.of(("rows",), [(16,), (64,), (256,)]),
        work=lambda problem, gpu, choices: {SERIAL: {"estimate": 1 + abs(choices["rows"] - problem.m)}},
    )
    monkeypatch.setitem(FAMILIES, "novice", novice)

    def choice(m, gpu=H100):
        p = problem_of(f"matmul bf16 nt {m}x512x512")
        return policy.untuned(Novel(p.batch, p.m, p.n, p.k, p.a, p.b, p.out), gpu, "auto")

    assert "not been measured on such GEMMs" in choice(60).reason
    monkeypatch.setitem(policy.RULES, "novice", lambda problem, gpu: policy.Rule(problem.m < 100, "few rows"))
    assert (choice(60).family, choice(60).config, choice(60).estimate_us) == ("novice", {"rows": 64}, 5)
    assert "the novice family needs few rows" in choice(200).reason
    assert choice(200).family == choice(60, A100).family == VENDOR


def test_auto_trusts_only_measurements():
    assert auto("matmul bf16 nt 4095").family == auto("matmul bf16 nt 16x4096x4096").family == "hopper"
    assert auto("matmul ieee nt 4096").family == VENDOR
    assert "not been measured on NVIDIA A100" in auto("matmul bf16 nt 4095", A100).reason


@pytest.mark.parametrize("layout", ["nn", "tn"])
def test_large_tf32_that_must_be_transposed_goes_to_pytorch(layout):
    assert auto(f"matmul tf32 {layout} 3072x5120x4096").family == VENDOR


def test_hoppers_races_do_not_speak_for_the_portable_kernel(monkeypatch):
    monkeypatch.setattr(hopper, "missing", lambda gpu: "NVRTC")
    assert auto("matmul bf16 nt 4095").family == VENDOR


def test_auto_avoids_most_losses_at_little_cost():
    rows = [
        x for s in speedups.shipped() if s.gpu == H100.name for x in s.kinds.get("float16 aligned plain", ())
    ]
    verdict = judge.leave_one_out(rows, H100.sms)
    assert verdict.kept_losses <= 0.01 * verdict.races < 0.3 * verdict.losses
    assert verdict.speedup > 0.985 * verdict.speedup_of_all


@pytest.mark.parametrize("name", [H100.name, "NVIDIA H200"])
@pytest.mark.parametrize("op", ["linear", "gated_linear"])
def test_a_shallow_layer_is_fused_though_its_neighbours_are_deeper(op, name):
    gpu, line = known_gpus()[name], f"{op} bf16 nt 25216x3072x768"
    assert auto(line, gpu).family == "hopper"
    kind, unfused = str(Kind.of(problem_of(line))), Unfused.of(problem_of(line), gpu)
    rows = [x for s in speedups.shipped() if s.gpu == name for x in s.kinds.get(kind, ())]
    without, counted = (judge.leave_one_out(x, gpu.sms) for x in (rows, [*map(unfused.counted_in, rows)]))
    assert counted.speedup > without.speedup and counted.kept_losses <= 0.01 * counted.races


def test_a_forecast_follows_the_neighbours_their_scatter_and_the_plans_efficiency():
    def benchmark(size, speedup=1.0, efficiency=0.5):
        return Benchmark(1, size, size, size, 0, 1, efficiency, speedup)

    steady = Neighbourhood.of(
        [benchmark(60 + i, 1.5) for i in range(10)] + [benchmark(4000 + i, 0.8) for i in range(10)], 100
    )
    assert steady.forecast(benchmark(80), 100) == pytest.approx((1.5, 1.5))
    assert steady.forecast(benchmark(3000), 100) == pytest.approx((0.8, 0.8))
    assert steady.forecast(benchmark(80, efficiency=0.25), 100)[0] < 1
    likely, cautious = Neighbourhood.of(
        [benchmark(60 + i, (0.8, 1.5)[i % 2]) for i in range(10)], 100
    ).forecast(benchmark(200), 100)
    assert cautious == pytest.approx(0.8) and likely == pytest.approx(1.5)


@pytest.fixture
def calibrated(tmp_path, monkeypatch):
    """Stores calibration data for the A100, as `gemmery calibrate` would."""
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))

    def store(measured, failures=None, **changes):
        kinds = {}
        for line, speedup in measured.items():
            problem = problem_of(line)
            benchmark = Benchmark.of(problem, A100, planner.own_plan(problem, A100), speedup)
            kinds.setdefault(str(Kind.of(problem)), []).append(benchmark)
        found = CalibrationData(
            A100.name, A100.sms, "2.11", {"portable": "an old one"}, kinds, failures or {}
        )
        speedups.local_path(A100).parent.mkdir(exist_ok=True)
        speedups.local_path(A100).write_text(json.dumps(found.as_json() | changes))
        speedups.forget()

    yield store
    speedups.forget()


def test_a_deep_layers_benchmark_forecasts_a_greater_gain_for_a_shallow_one(calibrated):
    calibrated({"linear bf16 nt 16x4096x8192": 1.05})
    problem = problem_of("linear bf16 nt 16x4096x512")
    plan, (deep,) = planner.own_plan(problem, A100), *speedups.local(A100).kinds.values()
    by_the_gemm_alone = deep.speedup * Benchmark.of(problem, A100, plan).efficiency / deep.efficiency
    assert speedups.forecast(problem, A100, plan)[0] > 1.1 * by_the_gemm_alone


def test_auto_follows_this_machines_calibration(calibrated):
    calibrated({"matmul bf16 nt 16x4096x4096": 1.3, "matmul bf16 nt 4096": 0.8})
    assert auto("matmul bf16 nt 16x4096x4096", A100).family == "ampere"
    assert auto("linear bf16 nt 16x4096x4096", A100).family == "ampere"
    assert auto("gated_linear bf16 nt 8x64x64", A100).family == "ampere", "it saves two launches"
    assert "0.82×" in auto("matmul bf16 nt 4096", A100).reason
    assert "such GEMMs" in auto("matmul int8 nt 4096", A100).reason
    assert speedups.local(A100).outdated and not speedups.exist_for(replace(A100, name="another"))


def test_a_kind_that_failed_its_check_stays_with_pytorch(calibrated):
    calibrated({"matmul bf16 nt 16x4096x4096": 1.3}, {"float16 aligned fused": "wrong"})
    assert "found a fault" in auto("linear bf16 nt 16x4096x4096", A100).reason


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 2},
        {"kinds": {"x": [[0] * 8]}},
        {"kinds": 3},
        {"failures": 1},
        {"pytorch": "2" * (4 << 20)},
    ],
)
def test_damaged_calibration_data_costs_a_warning(damage, calibrated):
    calibrated({"matmul bf16 nt 16x4096x4096": 1.3}, **damage)
    with pytest.warns(UserWarning, match="gemmery calibrate"):
        assert auto("matmul bf16 nt 16x4096x4096", A100).family == VENDOR


def test_calibrate_needs_a_gpu(command):
    status, out, errors = command("calibrate", "--device", "cpu")
    assert (status, out, errors.count("\n")) == (2, "", 1) and "no GPU" in errors


@pytest.mark.parametrize(
    ("likely", "cautious", "borrowed", "taken"),
    [
        (1.0, 0.98, False, True),
        (1.02, 0.97, False, False),
        (1.1, 0.97, False, True),
        (1.1, 0.97, True, False),
        (2, 0.9, False, False),
    ],
)
def test_a_likely_gain_is_worth_a_little_more_risk(likely, cautious, borrowed, taken):
    assert policy.is_safe(likely, cautious, borrowed) == taken
