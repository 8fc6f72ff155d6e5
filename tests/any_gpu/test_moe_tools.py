"""`explain`, `run`, `record`, `precompile`, `tune` and the backend `auto` know a layer of experts."""

import json

import pytest
import torch
from helpers import DEVICE, H100

import gemmery
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.integration.ledger import Ledger
from gemmery.ops import dispatch
from gemmery.ops.options import overridden
from gemmery.planner import VENDOR, Plan, ahead, policy, ranges, stored
from gemmery.planner.candidates import candidates
from gemmery.runtime.device import INTERPRETER
from gemmery.tuning import precompile
from gemmery.tuning.harness import Harness
from gemmery.values.launches import without
from gemmery.workloads import reading

EXPERTS, TOP, WIDTH, FEATURES = 4, 3, 8, 16


def layer(tokens, learning=False):
    """With what a benchmark's layer lacks: int32 experts, float32 weights and one bias."""
    shapes = (
        (tokens, FEATURES),
        (EXPERTS, 2 * WIDTH, FEATURES),
        (EXPERTS, FEATURES, WIDTH),
        (EXPERTS, 2 * WIDTH),
    )
    x, gate_up, down, bias = (torch.randn(s, device=DEVICE).half().requires_grad_(learning) for s in shapes)
    weights, experts = torch.rand(tokens, EXPERTS, device=DEVICE, requires_grad=learning).topk(TOP)
    y = gemmery.moe(x, gate_up, down, experts.int(), weights, gate_up_bias=bias)
    if learning:
        y.sum().backward()


def plans_on(gpu, call):
    """What `auto` would choose for each of the call's problems on that GPU. PyTorch runs them here."""
    found = {}

    def watch(problem, _):
        found[problem] = policy.choose(problem, gpu, "auto")
        return Plan(VENDOR, "")

    with overridden(planner=watch):
        call()
    return found


@pytest.mark.parametrize(
    "tokens, learning, families",
    [
        (1, False, {"experts-direct"}),
        (40, False, {"experts-sorting"}),
        (40, True, {"experts-routing", "hopper-grouped"}),
    ],
)
def test_auto_runs_it_on_an_h100_and_precompile_has_every_kernel(
    tokens, learning, families, tmp_path, monkeypatch
):
    pytest.importorskip("cuda.bindings")
    plans, compiled = plans_on(H100, lambda: layer(tokens, learning)), set()
    assert {plan.family for plan in plans.values()} == families
    with gemmery.options(backend="vendor"), gemmery.record() as workload:
        layer(tokens, learning)
    workload.save(tmp_path / "workload.json")
    monkeypatch.setattr(precompile, "_check_cache", lambda: None)
    monkeypatch.setattr(ahead, "compiles_in_background", lambda gpu: False)
    monkeypatch.setattr(Plan, "compile", lambda plan, *where: compiled.update(plan.kernels(*where)) or [])
    assert not precompile.precompile(tmp_path / "workload.json", "H100").left_out
    assert all(plan.kernels(problem, H100) <= compiled for problem, plan in plans.items())


@pytest.mark.parametrize("learning", [False, True])
def test_auto_leaves_every_step_to_pytorch_on_a_gpu_without_measurements(learning):
    assert {x.family for x in plans_on(INTERPRETER, lambda: layer(3, learning)).values()} == {VENDOR}


def test_routing_steps_share_a_plan_and_a_launch_list_with_nearby_token_counts():
    steps = [x for x in plans_on(H100, lambda: layer(35, True)) if x.op == "routing" and x.step != "sort"]
    steps = [x for x in steps if x.a.col_stride]  # not the gradient of the sum, which is one number
    assert {x.step for x in steps} == {"spread", "gate", "collect", "gate_gradients"}
    for problem in steps:
        plan = ranges.choose(problem, H100, "auto")
        assert plan.ms == ranges.range_of(35) == range(33, 41)
        (shared,), (exact,) = (x.launches(problem, H100) for x in (plan, planner.own_plan(problem, H100)))
        assert shared.kernel == exact.kernel and shared.call.sizes == exact.call.sizes
        assert without(plan.missing(35), shared.call.grid) == exact.call.grid


def test_the_ledger_and_a_recording_count_it(monkeypatch):
    monkeypatch.setattr(dispatch, "observer", None)
    ledger = Ledger()
    with overridden(planner=planner.own_plan), gemmery.record() as workload:  # no call is prepared for these
        layer(2), layer(2)
    dispatch.calls.clear()
    ((entry,), (row,)) = ledger.entries, workload.rows
    assert (entry.runner, entry.calls, row.product.op, row.calls) == ("gemmery", 2, "moe", 2)
    assert entry.flops == row.flops == 2 * 6 * 2 * TOP * WIDTH * FEATURES


def test_tune_searches_the_plans_of_both_gemms_and_calls_follow_its_result(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    (problem,) = plans_on(H100, lambda: layer(40))
    with gemmery.options(backend="vendor"), gemmery.record() as workload:
        layer(40), layer(40, learning=True)
    rows = {row.product.op: row.product for row in workload.timeable().rows}
    assert rows.keys() == {"moe", "grouped_mm"} and Case.of(rows["moe"]).problem == problem

    plans, _ = candidates(problem, H100)
    for i, child in enumerate(problem.products):
        assert {x.children[i].choice for x in plans} == {
            x.choice for x in planner.ranking(child, H100, False)
        }
    last = plans[-1]
    stored.keep(
        problem, H100, stored.Record(last.family, last.precision, last.config, "", 9.0, 12.0, False, 5)
    )
    followed = policy.choose(problem, H100, "auto")
    assert followed.children == last.children != planner.own_plan(problem, H100).children


@pytest.mark.parametrize(
    "line", ["moe bf16 nt 4x2x8x16", "grouped_mm fp16 nn 2x5x8x16", "grouped_mm fp32 tn 2x8x8x5"]
)
def test_a_search_can_check_its_plans(line):
    case, device = Case.parse(line), torch.device(DEVICE)
    gpu, drawn = dispatch.gpu_for(device, "own"), case.draw(DEVICE)
    harness = Harness(case.problem, device, gpu)
    harness.check(harness.call(planner.own_plan(case.problem, gpu)))
    rival = harness.call(Plan(VENDOR, ""))
    with pytest.raises(ArithmeticError):
        harness.check(lambda *inputs: harness.out.copy_(rival(*inputs) * 1.25))
    for run in (case.ours, case.vendor):
        case.check(run(*drawn), case.exact(drawn), "it")


def test_explain_shows_the_plans_of_both_gemms():
    x, gate_up, down, experts, _ = Case.parse("moe fp32 nt 4x40x8x16").draw(DEVICE)
    text = repr(gemmery.explain(x, gate_up, down=down, experts=experts))
    assert "experts-sorting" in text and text.count("portable-grouped") == 2


@pytest.mark.parametrize("op, details", [("routing", None), ("routing", "step=x top=2"), ("moe", "top=many")])
def test_a_row_with_bad_details_is_skipped(op, details, tmp_path):
    row = {"op": op, "dtype": "float16", "batch": 2, "m": 2, "n": 8, "k": 8, "count": 1, "details": details}
    (tmp_path / "file").write_text(json.dumps({"format": "gemmery workload", "version": 1, "rows": [row]}))
    with pytest.raises(ValueError, match="its details are not valid"):
        reading.read(tmp_path / "file")
