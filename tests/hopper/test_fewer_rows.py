"""A launch list for the top of a range of M is right for every M in it, and touches no row beyond."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_rounded_once, exact_product, following, random, varied_plans

import gemmery
from gemmery.planner import ranges

GUARD_ROWS = 256


def before_nans(x, m):
    """Its first rows, in memory whose further rows would spoil whatever read them."""
    memory = torch.full((m + GUARD_ROWS, x.shape[1]), torch.nan, dtype=x.dtype, device="cuda")
    return memory[:m].copy_(x[:m])


def some(ms):
    return ms if len(ms) <= 32 else [*ms[:2], *ms[62:66], *ms[-2:]]


@pytest.mark.parametrize(
    ("top", "n", "k", "dtype", "precision"),
    [
        (24, 520, 2048, torch.bfloat16, None),
        (64, 520, 2048, torch.float16, None),
        (144, 264, 4096, torch.bfloat16, None),
        (512, 520, 1001, torch.bfloat16, None),
        (1024, 776, 520, torch.float16, None),
        (2304, 264, 2048, torch.bfloat16, None),
        (256, 264, 1032, torch.float32, "bf16x6"),
        (2176, 136, 264, torch.float32, "fp16x3"),
        (288, 136, 264, torch.float64, None),
    ],
)
def test_every_m_under_every_kind_of_plan(top, n, k, dtype, precision):
    a, b, ms = random(top, k, dtype=dtype), random(k, n, dtype=dtype, transposed=True), ranges.range_of(top)
    exact, magnitude = exact_product(a, b)
    plans = varied_plans(lambda: gemmery.matmul(a, b, precision=precision))
    for m in some(ms):
        rows = before_nans(a, m)
        for plan in plans:
            memory = torch.full((m + 2 * GUARD_ROWS, n), torch.nan, dtype=dtype, device="cuda")
            with following(replace(plan, ms=ms)):
                out = gemmery.matmul(rows, b, out=memory[GUARD_ROWS:-GUARD_ROWS], precision=precision)
            assert_rounded_once(out, exact[:m], magnitude[:m], 2.0**-19 if precision else None)
            assert int((~memory.isnan()).sum()) == m * n, (m, plan)


def test_every_m_of_float8_with_a_scale_for_each_row():
    top, n, k = 304, 520, 2048
    a, b = random(top, k, dtype=torch.float8_e4m3fn), random(k, n, dtype=torch.float8_e4m3fn, transposed=True)
    scale_a, scale_b, ms = random(top, 1), random(1, n), ranges.range_of(top)
    exact, magnitude = exact_product(a.double() * scale_a, b.double() * scale_b)
    plans = varied_plans(lambda: gemmery.gemm(a, b, scale_a=scale_a, scale_b=scale_b))
    swapped = [plan for plan in plans if plan.config.get("swapped")]
    assert swapped
    for plan, m in itertools.product(swapped, ms[::5]):
        with following(replace(plan, ms=ms)):
            y = gemmery.gemm(a[:m].clone(), b, scale_a=scale_a[:m].clone(), scale_b=scale_b)
        assert_rounded_once(y, exact[:m], magnitude[:m], 2**-10)


@pytest.mark.parametrize("top", [40, 304, 1088])
def test_layers_give_the_rows_of_their_ranges_longest_call(top):
    x, residual = random(top, 1024, dtype=torch.bfloat16), random(top, 768, dtype=torch.bfloat16)
    (w, up, small), bias = random(3, 768, 1024, dtype=torch.bfloat16) / 32, random(768, dtype=torch.bfloat16)
    packed = gemmery.quantize(w, "int4")
    layers = {
        "linear": lambda x, r: gemmery.linear(x, w, bias, activation="gelu", residual=r),
        "gated": lambda x, _: gemmery.gated_linear(x, w, up),
        "multi": lambda x, _: torch.cat(gemmery.multi_linear(x, [w, up, small[:256]]), 1),
        "float32": lambda x, _: gemmery.linear(before_nans(x.float(), len(x)), w.float()),
        "quantized": lambda x, r: gemmery.linear(x, packed, residual=r),
    }
    wholes = {name: layer(x, residual) for name, layer in layers.items()}
    torch.testing.assert_close(wholes["gated"], F.silu(x @ w.T) * (x @ up.T), atol=0.05, rtol=0.02)
    for m in ranges.range_of(top):
        for name, layer in layers.items():
            found = layer(before_nans(x, m), before_nans(residual, m))
            slack = 0.04 if name == "quantized" else 0  # an M in an earlier tile has a plan of its own
            torch.testing.assert_close(found, wholes[name][:m], atol=slack, rtol=slack, msg=f"{name} {m}")


@pytest.mark.parametrize("top", [80, 304, 2176])
@pytest.mark.parametrize(("scheme", "activations"), [("float8",) * 2, ("int4", "float8"), ("int8",) * 2])
def test_layers_with_8_bit_activations_do_too(top, scheme, activations):
    x = random(top, 1024, dtype=torch.bfloat16)
    weight = gemmery.quantize(random(2048, 1024, dtype=torch.bfloat16) / 32, scheme, activations=activations)
    whole = gemmery.linear(x, weight)
    for m in some(ranges.range_of(top)):
        torch.testing.assert_close(gemmery.linear(before_nans(x, m), weight), whole[:m], atol=0.04, rtol=0.04)


def test_the_last_slab_takes_the_missing_rows():
    a, b = random(32768, 3072), random(3072, 768, transposed=True)
    whole = gemmery.matmul(a, b)
    for m in (32767, 32513):
        assert torch.equal(gemmery.matmul(before_nans(a, m), b), whole[:m])


def test_a_graph_has_the_bits_of_the_eager_call():
    a, b = random(301, 4096, dtype=torch.bfloat16), random(4096, 1024, dtype=torch.bfloat16, transposed=True)
    expected = gemmery.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gemmery.matmul(a, b)
    graph.replay()
    assert torch.equal(found, expected)
