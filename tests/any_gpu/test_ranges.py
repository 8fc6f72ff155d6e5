"""One plan and one launch list serve a range of M, and a call's result does not depend on earlier ones."""

from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, assert_product, assert_rounded_once, exact_product, following, plans_for, random

import gemmery
from gemmery.ops import dispatch
from gemmery.planner import ranges, stored
from gemmery.planner.records import Record

N, K = (264, 136) if DEVICE == "cuda" else (24, 40)


@pytest.fixture(autouse=True)
def no_prepared_calls(monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})


def test_ranges_cover_every_m_once_and_are_narrow():
    ms = range(ranges.LEAST_M, 70000)
    found = list(dict.fromkeys(map(ranges.range_of, ms)))
    assert [m for each in found for m in each][: len(ms)] == list(ms)
    assert all(each[-1] % 8 == 0 and len(each) <= max(8, each[0] / 16) for each in found)


@pytest.mark.parametrize("splits", [False, True])
def test_every_m_of_a_range_in_the_portable_kernel(splits):
    a, b = random(40, 1024, dtype=torch.float16), random(1024, N, dtype=torch.float16)
    plans = (x for x in plans_for(lambda: gemmery.matmul(a, b)) if x.family == "portable")
    plan = min((x for x in plans if (x.config["splits"] > 1) == splits), key=lambda x: x.config["tile_m"])
    for m in range(29, 41) if DEVICE == "cuda" or not splits else (31, 33):
        memory = torch.full((80, N), torch.nan, dtype=a.dtype, device=DEVICE)
        with following(replace(plan, ms=range(29, 41))):
            assert_product(gemmery.matmul(a[:m], b, out=memory[8 : 8 + m]), a[:m], b)
        assert int((~memory.isnan()).sum()) == m * N


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_gradient_runs_on_the_plan_of_a_round_k(dtype):
    shapes = [(N, K), (10, 512), (768, 1024)] if DEVICE == "cuda" else [(N, K)]
    for m, n in shapes:
        for k in (257, 383, 1531, 6143) if DEVICE == "cuda" else (257,):
            grad, x = random(k, m, dtype=dtype), random(k, n, dtype=dtype)
            assert_product(gemmery.matmul(grad.T, x), grad.T, x)
            at_round_k = gemmery.explain(grad[: ranges.planned_k(k)].T, x[: ranges.planned_k(k)])
            assert gemmery.explain(grad.T, x).plan.choice == at_round_k.plan.choice


def test_a_result_does_not_depend_on_the_lengths_before_it():
    x, weight, bias, residual = random(70, K), random(N, K), random(N), random(70, N)
    lengths = [17, 24, 70, 20, 65, N if N < 70 else 33, 3]

    def results(order):
        dispatch.calls.clear()
        return {m: gemmery.linear(x[None, :m], weight, bias, residual=residual[None, :m]) for m in order}

    found, again = results(lengths), results(lengths[::-1])
    for m, y in found.items():
        exact, magnitude = exact_product(x[None, :m], weight.T)
        assert_rounded_once(y, exact + bias + residual[:m], magnitude + bias.abs() + residual[:m].abs())
        assert torch.equal(y, again[m])


@pytest.mark.parametrize(
    ("call", "first", "wrong"),
    [
        (lambda x, w, c: gemmery.gemm(x, w.T, c), (20, N), (20, N)),
        (lambda x, w, c: gemmery.gemm(x, w.T, c[:1].expand(len(c), N)), (20, N), (20, N)),
        (lambda x, w, c: gemmery.gemm(x[None], w.T, c), (20, N), (20, N)),
        (lambda x, w, c: gemmery.gated_linear(x, w[:20], c), (20, K), (21, K)),
    ],
    ids=["addend", "expanded addend", "addend of fewer dimensions", "weight as long as the input"],
)
def test_an_operand_that_does_not_fit_a_new_m_is_refused(call, first, wrong):
    weight = random(N, K)
    call(random(20, K), weight, random(*first))
    with pytest.raises(ValueError, match=r"broadcast|same shape"):
        call(random(21, K), weight, random(*wrong))


def test_a_stored_plan_for_one_m_is_followed(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    a, b, built = random(24, K, dtype=torch.float16), random(K, N, dtype=torch.float16), []
    own = dispatch.choose(dispatch.Operation.of(dispatch.Settings("matmul"), (a[:21], b)))
    worst = plans_for(lambda: gemmery.matmul(a[:21], b))[-1]
    record = Record(worst.family, None, worst.config, stored.fingerprint(worst.family), 1, 2, False)
    stored.keep(own.description.problem, own.gpu, record)
    call = dispatch.layers.Layer.call
    monkeypatch.setattr(dispatch.layers.Layer, "call", lambda *args: built.append(args[1]) or call(*args))
    for m in (22, 21, 23):
        assert_product(gemmery.matmul(a[:m], b), a[:m], b)
    assert [plan.ms for plan in built] == [range(17, 25), range(0), range(17, 25)]
    assert built[1].config == worst.config
