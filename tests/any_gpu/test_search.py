"""Searches of real kernels, in real worker processes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from helpers import assert_product, needs_cuda, random

import gemmery
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families import FAMILIES
from gemmery.ops import dispatch, tolerance
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.operation import Operation, Settings
from gemmery.planner import policy, stored
from gemmery.runtime import device as devices
from gemmery.runtime.sandbox import Failure, idle_on
from gemmery.search.rules import Rules
from gemmery.tuning import harness, tuner, workers
from gemmery.tuning.evaluator import Evaluator
from gemmery.values.measurement import Measurement

PLACE = devices.default()
GPU = gpu_for(PLACE, "own")
PROBLEM = Case.parse("matmul fp16 nt 16x16x16").problem
BRIEF = Rules(max_evaluations=2, timeout=600)


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    monkeypatch.setattr(stored, "generation", object())  # no prepared call outlives the store


@pytest.fixture
def searches(monkeypatch):
    """The problems that get searched, briefly."""
    problems, search = [], tuner.search
    monkeypatch.setattr(tuner, "search", lambda p, device: (problems.append(p), search(p, device, BRIEF)))
    return problems


@pytest.mark.parametrize(
    "line",
    [
        "matmul int8 nt 8x16x48",
        "scaled fp8 nt 8x16x48",
        "linear bf16 nn 9x15x33",
        "gated_linear tf32 nt 8x16x40",
        "gemm fp64 tn 2x8x12x20",
        "matmul fp32 tt 8x16x40",
        "gemv fp32 tt 12x1x40",
        "gesummv fp16 nt 12x1x40",
        "axpy bf16 nt 3x50x1",
    ],
)
def test_the_check_passes_a_right_result_and_no_lost_term(line):
    problem = Case.parse(line).problem
    bench, plan = harness.Harness(problem, PLACE, GPU), planner.own_plan(problem, GPU)
    bench.check(bench.call(plan))
    inputs = list(bench.inputs.values())
    limits = tolerance.limits(problem, bench.exact(), rounded_once=False)
    assert not tolerance.count_wrong(
        bench.out.copy_(bench.call(planner.Plan("vendor", ""))(*inputs)), *limits
    )
    bench.inputs["a"][..., -1] = 0
    with pytest.raises(ArithmeticError, match="elements are wrong"):
        bench.check(bench.call(plan))


def test_private_operands_have_the_callers_strides_and_alignment():
    a = random(3, 10, 40, dtype=torch.float16)[:, :, 1::2]
    b = random(1, 20, 1, dtype=torch.float16).expand(3, 20, 6)
    problem = dispatch.choose(Operation.of(Settings("matmul"), (a, b))).description.problem
    bench = harness.Harness(problem, PLACE, GPU)
    assert bench.inputs["a"].stride() == problem.a.strides and bench.inputs["a"].data_ptr() % 16 == 2
    bench.check(bench.call(planner.own_plan(problem, GPU)))


def test_plans_that_hang_crash_or_are_wrong_are_set_aside(monkeypatch):
    expected = {
        "writes nothing": "256 of 256 elements are wrong",
        "is slightly wrong": "1 of 256 elements are wrong",
        "overruns": "outside its output",
        "crashes": "crashed",
        "hangs": "hung",
        "spoils its input": "elements are wrong",
    }
    good = planner.own_plan(PROBLEM, GPU)
    plans = [*(replace(good, reason=fault) for fault in expected), good]
    monkeypatch.setattr(harness, "load", faults.load)
    monkeypatch.setattr(Evaluator, "_limit_s", lambda _, plans: 2 if plans[0].reason == "hangs" else 120)
    with workers.pool_in_use() as pool:
        bench = Evaluator(pool, PROBLEM, PLACE, GPU, plans)
        *bad, last = (bench.evaluate(np.array([row]), float("inf")) for row in range(len(plans)))
        bench.close()
    for trial, message in zip(bad, expected.values(), strict=True):
        assert message in trial.failure and trial.time_us == float("inf")
    assert last.failure is None and last.time_us > 0
    assert idle_on(PLACE) == 1
    workers.shut_down()
    assert idle_on(PLACE) == 0


def test_only_wanted_kernels_are_compiled_and_a_compilers_failure_spares_the_others(monkeypatch):
    one_each = {plan.kernels(PROBLEM, GPU): plan for plan in planner.ranking(PROBLEM, GPU)}
    reasons = "crashes", "is refused", "is sound", "is pruned"
    plans = [replace(plan, reason=reason) for plan, reason in zip(one_each.values(), reasons, strict=False)]
    monkeypatch.setattr(planner.Plan, "compile", faults.compile)
    with workers.pool_in_use() as pool:
        bench, failures = Evaluator(pool, PROBLEM, PLACE, GPU, plans), {}
        bench._ahead_of_time = True
        while wanted := sorted({0, 1, 2} - failures.keys()):
            row, _, failures[row] = bench.evaluate(np.array(wanted), float("inf"))
        bench.close()
    # What a compiler of the pool could not make, the runner compiles for itself.
    assert failures[0] is None and "too much shared memory" in failures[1] and failures[2] is None
    assert len(bench.compilations) == 3


@pytest.mark.parametrize(
    "samples, replaced", [((8, 8.1, 7.9, 8), True), ((5, 13, 6, 14), False), ((11,) * 4, False)]
)
def test_only_a_clear_duel_replaces_the_plan(samples, replaced, monkeypatch):
    incumbent, found = planner.ranking(PROBLEM, GPU)[:2]
    times = [Measurement(samples, ""), Measurement((10, 10.1, 9.9, 10), "")]
    monkeypatch.setattr(tuner, "_final", lambda *_: found)
    monkeypatch.setattr(tuner, "_compare", lambda _, *plans: times[: len(plans)])
    outcome = tuner.search(PROBLEM, PLACE, BRIEF)
    assert outcome.replaced == replaced and outcome.record == stored.find(PROBLEM, GPU)
    assert policy.choose(PROBLEM, GPU, "own").config == (found if replaced else incumbent).config


def test_a_search_that_fails_is_one_warning(monkeypatch):
    def fail(*_):
        raise Failure("no memory")

    monkeypatch.setattr(Evaluator, "evaluate", fail)
    monkeypatch.setattr(tuner, "_given_up", set())
    a, b = random(8, 16), random(16, 8)
    with pytest.warns(RuntimeWarning, match="no memory") as caught:
        for rows in 8, 7:
            assert_product(gemmery.matmul_autotuned(a[:rows], b), a[:rows], b)
    assert [x.category for x in caught].count(RuntimeWarning) == 1


def test_only_the_first_sight_of_similar_problems_is_searched(searches):
    a, b = random(32, 24, dtype=torch.float16), random(24, 16, dtype=torch.float16)
    before, state = (a.clone(), b.clone()), torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda rows: gemmery.matmul_autotuned(a[:rows], b), (32, 24, 17, 32)):
            assert_product(result, a[: len(result)], b)
    assert len(searches) == 1 and "the store" in repr(gemmery.explain(a[: searches[0].m], b))
    assert (
        torch.equal(a, before[0]) and torch.equal(b, before[1]) and torch.equal(state, torch.get_rng_state())
    )


def test_nothing_is_searched_without_cause(searches, monkeypatch):
    a = random(8, 8)
    gemmery.matmul(a, a)
    assert gemmery.matmul_autotuned(a[:0], a).shape == (0, 8)
    with gemmery.options(backend="vendor"):
        assert torch.equal(gemmery.matmul_autotuned(a, a), a @ a)
    assert_product(torch.compile(gemmery.matmul_autotuned, backend="eager", fullgraph=True)(a, a), a, a)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        gemmery.matmul_autotuned(a, a[1:])
    gemmery.matmul(a, a[:, 1:])
    assert not searches


def test_a_prepared_call_notices_a_new_winner(monkeypatch):
    a, b = random(16, 16, dtype=torch.float16), random(16, 16, dtype=torch.float16, transposed=True)
    other, built = planner.ranking(PROBLEM, GPU)[1], []
    gemmery.matmul(a, b)
    record = tuner.Record(other.family, None, other.config, stored.fingerprint(other.family), 1, 2, False)
    build = FAMILIES[other.family].build
    monkeypatch.setattr(
        FAMILIES[other.family], "build", lambda *args: (built.append(args[2]), build(*args))[1]
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stored.keep, PROBLEM, GPU, record).result()
    assert_product(gemmery.matmul(a, b), a, b)
    assert built == [other.config]


def test_a_batch_invariant_product_keeps_its_bits(searches):
    a, b = random(8, 512, dtype=torch.float16), random(512, 16, dtype=torch.float16)
    with gemmery.options(batch_invariant=True):
        assert torch.equal(gemmery.matmul(a[:1], b), gemmery.matmul_autotuned(a, b)[:1])
    assert [problem.batch_invariant for problem in searches] == [True]


@needs_cuda
def test_nothing_is_searched_during_capture(searches):
    a, b = random(64, 72, dtype=torch.float16), random(72, 80, dtype=torch.float16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = gemmery.matmul_autotuned(a, b)
    graph.replay()
    assert_product(result, a, b)
    assert not searches
    gemmery.matmul_autotuned(a, b)
    assert len(searches) == 1


def running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_workers_do_not_run_the_users_script_and_end_with_it(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import time\nfrom gemmery.runtime.sandbox import Sandbox\n"
        "sandbox = Sandbox([], {})\nworker = sandbox.fork()\nworker.submit(1e6, time.sleep, 1e6)\n"
        "print(worker.pid, sandbox._folder, flush=True)\ntime.sleep(1e6)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as user:
        pid, folder = user.stdout.readline().split()
        user.kill()
        assert user.stdout.read() == ""
    for _ in range(600):
        if not running(pid):
            break
        time.sleep(0.1)
    assert not running(pid) and not Path(folder).exists()
