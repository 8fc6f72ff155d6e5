"""Compiling in the background, and which kernels a layer can need."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import stand_in_compiler as compiler
import torch
from helpers import DEVICE, H100, python

import gemmery
from gemmery import planner
from gemmery.bench.cases import Case, benchmarks
from gemmery.families.cuda import source
from gemmery.integration import ahead as models
from gemmery.ops import dispatch
from gemmery.ops.product import Product
from gemmery.planner import ahead, own_plan, ranges, stored, tables
from gemmery.runtime import background, cache, interpreter, nvrtc, sandbox


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    monkeypatch.setattr(background, "_most_workers", lambda urgent: 2)


def job(folder, name):
    return functools.partial(cache.fetch, (str(folder), name), functools.partial(compiler.run, folder / name))


def start(*jobs):
    background.submit(jobs)
    while not all(Path(f"{x.args[1].args[0]}.started").exists() for x in jobs):
        assert background.busy()
        time.sleep(0.01)


def test_a_call_waits_for_its_own_kernel_and_no_other(tmp_path):
    start(mine := job(tmp_path, "mine"), other := job(tmp_path, "other"))
    assert cache.fetch(("a third",), lambda: b"at once") == b"at once"
    (tmp_path / "mine").touch()
    assert int(mine()) != os.getpid() and background.busy()
    (tmp_path / "other").touch()
    background.wait()
    assert len({mine(), other()}) == 2 and len(list(cache.folder().iterdir())) == 3


def test_waiting_for_urgent_jobs_leaves_the_others_running():
    gate, done = threading.Event(), []

    def others():
        while not gate.is_set():
            yield lambda: time.sleep(0.001)

    def first():
        background.submit([lambda: done.append(time.sleep(0.05))], urgent=True)

    background.submit(others())
    background.submit([first], urgent=True)
    try:
        background.wait_for_urgent_jobs()
        assert done and background.busy()
    finally:
        gate.set()
        background.wait()


def test_a_job_is_run_again_for_each_kernel_and_a_failure_is_left_to_the_call(tmp_path):
    first, second = (job(tmp_path, name) for name in "ab")
    for name in "ab":
        (tmp_path / name).touch()
    crashing = functools.partial(cache.fetch, ("crash",), functools.partial(os._exit, 1))
    unsendable = functools.partial(cache.fetch, ("closure",), lambda: b"here")
    background.submit([crashing, unsendable, lambda: 1 / 0, lambda: (first(), second())])
    background.wait()
    assert len(cache._entries) == 2 and os.getpid() not in (int(first()), int(second()))
    assert cache.fetch(("crash",), lambda: b"here") == unsendable() == b"here"


def test_workers_are_kept_between_the_tasks_of_a_search(tmp_path):
    jobs = [job(tmp_path, name) for name in "ab"]
    background.keep_workers(True)
    try:
        for name, each in zip("ab", jobs, strict=True):
            task = background.Task(each)
            assert not task.done
            (tmp_path / name).touch()
            background.wait()
            assert task.done and task.error is None
    finally:
        background.keep_workers(False)
    (pid,) = {int(each()) for each in jobs}
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_worker(tmp_path):
    start(slow := job(tmp_path, "slow"))
    child = multiprocessing.get_context("fork").Process(target=cache.fetch, args=(slow.args[0], bytes))
    child.start()
    child.join(60)
    (tmp_path / "slow").touch()
    background.wait()
    assert child.exitcode == 0


ENDS_AT_ONCE = """
import contextlib
import functools, pathlib, sys, time
sys.path.append(sys.argv[2])
import stand_in_compiler
from gemmery.runtime import background, cache
never = pathlib.Path(sys.argv[1])
background.submit([lambda: cache.fetch(("x",), functools.partial(stand_in_compiler.run, never))])
while not never.with_suffix(".started").exists():
    time.sleep(0.01)
print(background._scheduler.workers[0].pid)
"""


def test_exit_ends_a_compiler_that_would_never_finish(tmp_path):
    done = python("-c", ENDS_AT_ONCE, tmp_path / "never", Path(compiler.__file__).parent)
    assert (done.returncode, done.stderr) == (0, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), 0)


@pytest.mark.parametrize(
    "op", ["matmul bf16", "gemm fp32", "gated_linear fp16", "multi_linear bf16", "linear bf16"]
)
def test_a_layer_gives_the_problem_that_a_call_with_other_rows_has(op):
    problems = {m: Case.parse(f"{op} nt {m}x96x64").problem for m in (1, 2, 300)}
    assert all(ahead.with_rows(problem, m) == problems[m] for problem in problems.values() for m in problems)


@pytest.mark.parametrize("op", benchmarks())
def test_any_operations_layer_can_be_resized(op):
    """A call does this while it is prepared."""
    for dtype in "bf16", "fp8":
        with contextlib.suppress(ValueError):
            (case := Case.parse(f"{op} {dtype} nt 8x128x256")).check_dtypes()
            break
    for layer in ahead.layers_of([case.problem]):
        assert ahead.with_rows(layer, case.problem.m) == case.problem


@pytest.mark.parametrize("op, n, k", [("matmul", 1536, 5120), ("gated_linear", 9728, 2560)])
def test_a_layers_few_kernels_serve_any_m(op, n, k):
    def kernel(plan, problem):
        return plan.kernels(problem, H100)

    pytest.importorskip("cuda.bindings")
    layer = Case.parse(f"{op} bf16 nt 1x{n}x{k}").problem
    kernels = {kernel(*pair) for pair in ahead.plans([layer], H100)}
    problems = [ahead.with_rows(layer, m) for m in torch.logspace(0, 14, 200, 2).int().unique().tolist()]
    assert {kernel(own_plan(problem, H100), problem) for problem in problems} <= kernels and len(
        kernels
    ) <= 20


@pytest.fixture
def submitted(monkeypatch):
    """The sizes of the layers whose tables are asked for."""
    found = set()
    monkeypatch.delenv("GEMMERY_COMPILE_AHEAD")
    monkeypatch.setattr(interpreter, "active", lambda: False)
    for name, value in {"_first_ms": {}, "_expected": {}, "_expects_every_layer": False}.items():
        monkeypatch.setattr(ahead, name, value)
    monkeypatch.setattr(background, "submit", lambda jobs, *_: [job() for job in jobs])
    monkeypatch.setattr(tables, "load", lambda layer, *_: found.add((layer.n, layer.k)))
    return found


def test_a_second_m_starts_a_layer_and_nothing_else_does(submitted, monkeypatch):
    def notice(*lines):
        for line in lines:
            ahead.notice(Case.parse(f"matmul bf16 {line}").problem, H100, "own")

    notice(
        "nt 8x64x128", "nt 8x64x128", "nt 9x72x128", "tn 8x64x32", "tn 16x64x32", "nn 4x8x8x8", "nn 4x9x8x8"
    )
    assert not submitted
    notice("nt 1x64x128")
    assert submitted == {(64, 128)}
    notice("tn 8x64x40")  # a weight's gradient has its rows along K
    assert submitted == {(64, 128), (64, 2)}
    monkeypatch.setenv("GEMMERY_COMPILE_AHEAD", "0")
    notice("nt 1x72x128")
    assert len(submitted) == 2


def test_a_models_layer_starts_at_its_first_call_unless_that_is_on_a_slice(submitted):
    ahead.expect_every_layer()
    dense = Case.parse("matmul bf16 nt 32x64x128").problem
    ahead.notice(replace(dense, a=dense.a._replace(row_stride=640)), H100, "own")
    assert not submitted
    ahead.notice(dense, H100, "own")
    assert submitted == {(64, 128)}


@pytest.mark.parametrize("line", ["bf16 tn 2048x8192x2", "fp32 tn 768x3072x2", "fp32 tn 10x512x2"])
def test_a_weight_gradients_table_has_its_kernels_for_any_k(line):
    pytest.importorskip("cuda.bindings")
    layer = Case.parse(f"matmul {line}").problem

    def kernels(ks):
        problems = [ranges.with_rows(layer, k) for k in ks]
        return {step.kernel for x in problems for step in ranges.choose(x, H100, "own").launches(x, H100)}

    assert kernels(range(257, 20000, 431)) <= kernels(*tables.parts(layer))


def foreseen_and_called(monkeypatch, model, *inputs, **settings):
    """The layers, by `accelerate` and by the model's calls."""
    foreseen, called = [], []
    monkeypatch.setattr(models, "_DEVICE_TYPES", ("cpu", "cuda"))
    monkeypatch.setattr(dispatch, "calls", {})
    monkeypatch.setattr(ahead, "_expects_every_layer", False)
    monkeypatch.setattr(ahead, "expect", lambda problems, *_: foreseen.extend(problems))
    monkeypatch.setattr(ahead, "notice", lambda problem, *_: called.append(problem))
    gemmery.accelerate(model.to(DEVICE, torch.float16).eval(), **settings)
    with torch.no_grad():
        for x in inputs:
            model(x.to(DEVICE))
    return {*ahead.layers_of(foreseen)}, {*ahead.layers_of(called)}


@pytest.mark.parametrize(
    "settings, layers",
    [({}, 4), ({"weights": "mxfp4"}, 4), ({"weights": "int8", "activations": "int8"}, 8)],
    ids=["plain", "quantized", "rounded"],
)
def test_accelerate_foresees_the_layers_that_the_model_then_calls(settings, layers, monkeypatch):
    model = torch.nn.Sequential(
        gemmery.nn.GatedMLP(64, 192),
        torch.nn.Linear(64, 128),
        torch.nn.ReLU(),
        torch.nn.Linear(128, 8, False),
    )
    inputs = [torch.ones(3, 7, 64).half(), torch.ones(65, 64).half()]
    foreseen, called = foreseen_and_called(monkeypatch, model, *inputs, **settings)
    assert len(called) == layers and foreseen == called


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_accelerate_foresees_quantized_experts(kind, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), 32)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 1)
    counts = dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok", "vocab_size"), 2)
    config = getattr(transformers, f"{kind}Config")(**sizes, **heads, **counts)
    model = transformers.AutoModel.from_config(config)
    foreseen, called = foreseen_and_called(monkeypatch, model, torch.ones(1, 3).long(), weights="mxfp4")
    (experts,) = (x for x in called if x.op == "quantized_moe")
    assert experts in foreseen


EXPERTS = Product("bfloat16", 32, 64, 2880, 2880, epilogue=("silu",), kind="quantized_moe", weights="mxfp4")
QUANTIZED = [Case.parse("int4 bf16 nt 64x4096x14336"), Case.of(EXPERTS.stand_in())]


@pytest.mark.parametrize("case", QUANTIZED, ids=str)
def test_a_quantized_layers_kernels_serve_any_m_and_each_range_has_one_launch_list(case):
    pytest.importorskip("cuda.bindings")
    layer = case.problem
    kernels = {x for plan, problem in ahead.plans([layer], H100) for x in plan.kernels(problem, H100)}
    for m in torch.logspace(0, 14, 30, 2).int().unique().tolist():
        plan = ranges.choose(problem := ahead.with_rows(layer, m), H100, "own")
        assert plan.kernels(problem, H100) <= kernels
        assert m < ranges.LEAST_M or plan.ms == ranges.range_of(m)


@pytest.fixture
def loaded(monkeypatch):
    """Has a worker make a layer's table for these M, and gives the jobs that would compile its kernels."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(ranges, "planned_ahead", {})
    submit = background.submit

    def load(problem, ms, backend="own"):
        jobs = []
        with monkeypatch.context() as patch:
            patch.setattr(background, "submit", lambda more, *_: jobs.extend(more))
            submit([functools.partial(tables.load, ahead.with_rows(problem, 2), ms, H100, backend, True)])
            background.wait()
        ranges._for_range.cache_clear()
        return jobs

    return load


@pytest.mark.parametrize(
    "case", [*map(Case.parse, ["linear bf16 nt 64x520x4096", "matmul fp32 nt 64x40x24"]), *QUANTIZED], ids=str
)
def test_a_table_has_this_processs_plans_and_their_kernels_and_is_made_once(case, loaded, monkeypatch):
    layer, ms = case.problem, (1, 24, 48, 4096)
    problems = [replace(layer, m=m) for m in (17, 43, 48, 4000)]
    expected = [ranges.choose(x, H100, "auto") for x in problems]
    jobs = loaded(layer, ms, "auto")
    cache._entries.clear(), ranges.planned_ahead.clear()
    monkeypatch.delattr(sandbox, "spawn")
    assert len(loaded(layer, ms, "auto")) == len(jobs)
    monkeypatch.delattr(ranges, "spanning")
    assert [ranges.choose(x, H100, "auto") for x in problems] == expected

    compiled = set()
    monkeypatch.setattr(
        cache, "fetch", lambda inputs, _: compiled.add(repr(inputs)) or b'{"shared_bytes":0}\n'
    )
    monkeypatch.setattr(source, "_cubin", source._cubin.__wrapped__)
    for job in jobs:
        job()
    foreseen = set(compiled)
    for plan, problem in ahead._own([*problems, ahead.with_rows(layer, 1)], H100, "auto"):
        plan.compile(problem, H100)
    assert compiled == foreseen != set()


def test_a_searched_plan_comes_before_a_table(loaded, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    problem = Case.parse("matmul bf16 nt 1024x512x512").problem
    best, other, *_ = planner.ranking(problem, H100)
    record = stored.Record(other.family, None, other.config, stored.fingerprint(other.family), 1, 2, False)
    stored.keep(problem, H100, record)
    loaded(problem, (1024,))
    assert ranges.planned_ahead and best.config != other.config
    assert ranges.choose(replace(problem, m=1020), H100, "own").config == other.config


@pytest.mark.parametrize("premise", [(nvrtc, "version"), (tables, "_fingerprint"), (stored, "knows")])
def test_a_table_is_neither_made_nor_used_on_other_premises(premise, loaded, monkeypatch):
    problem = Case.parse("matmul bf16 nt 24x64x64").problem
    assert loaded(problem, (24,))
    ranges.planned_ahead.clear()
    monkeypatch.setattr(*premise, lambda *_: (99, 0))
    assert not loaded(problem, (24,)) and not ranges.planned_ahead


def test_a_worker_plans_without_importing_pytorch():
    pytest.importorskip("cuda.bindings")
    worker = sandbox.spawn()
    try:
        layer = Case.parse("gemm fp32 nt 2x64x64").problem
        worker.call(60, tables._entry, layer, (1, 24, 16384), H100, "own", True, tables._premises(H100))
        assert not worker.call(60, eval, "{'torch', 'triton'} & {*__import__('sys').modules}")
    finally:
        worker.kill()


@pytest.mark.parametrize("m", [144, 320, 640, 1088, 3584])
def test_float8_with_scales_for_rows_has_one_plan_for_a_range(m):
    pytest.importorskip("cuda.bindings")
    problem = Case.parse(f"scaled fp8 nt {m}x4096x4096").problem
    assert ranges.choose(problem, H100, "own").ms == ranges.range_of(m)
