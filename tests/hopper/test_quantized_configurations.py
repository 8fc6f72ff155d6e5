"""Each way through the kernels for quantized weights and for block scales."""

import functools
import random as randomness
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_rounded_once, exact_product, following, plans_for, random, random_packed

import gemmery
from gemmery import planner
from gemmery.families.portable.quantized import activations
from gemmery.ops.quantized.linear import grouped_mm
from gemmery.planner import ranges

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def check_plans(call, family, choices, exact, magnitude, summing=None, **fixed):
    """One plan of the family for each kind of value of these choices."""
    plans = [
        plan for plan in plans_for(call) if plan.family == family and fixed.items() <= plan.config.items()
    ]
    randomness.Random(0).shuffle(plans)
    varied = {tuple(min(plan.config[name], 2) for name in choices): plan for plan in plans}
    assert varied
    for plan in varied.values():
        with following(plan):
            result = call()
            assert_rounded_once(result, exact, magnitude, summing)
            assert torch.equal(result, call()), plan
        result.fill_(torch.nan)  # the next plan's output may get this memory


@pytest.mark.parametrize(
    ("scheme", "m", "n", "k"),
    [
        ("int4", 5, 649, 1216),
        ("int4", 13, 649, 1216),
        ("float8", 33, 330, 8640),
        ("mxfp4", 1100, 9000, 192),
        ("int8/128", 13, 201, 2368),
        ("int8/32", 70, 201, 2368),
        ("int4", 300, 520, 1024),
    ],
)
def test_weights(scheme, m, n, k):
    w, x, bias = random_packed(scheme, n, k), random(m, k, dtype=BF16), random(n, dtype=BF16)
    exact, magnitude = exact_product(x, w.dequantize().T)
    choices = "lanes", "splits", "paired"
    check_plans(lambda: gemmery.linear(x, w, bias), "hopper-quantized", choices, exact + bias, magnitude + 4)


@pytest.mark.parametrize(("group_size", "m", "n", "k"), [(128, 300, 521, 1160), (32, 70, 200, 2048)])
def test_int4_with_float8_activations(group_size, m, n, k, monkeypatch):
    w = gemmery.quantize(random(n, k, dtype=BF16), "int4", group_size=group_size, activations="float8")
    x, bias = random(m, k, dtype=BF16) * random(m, 1, dtype=BF16), random(n, dtype=BF16)
    with gemmery.options(backend="vendor"):
        exact = gemmery.linear(x.float(), w, bias.float()).double()
    magnitude = exact_product(x, w.dequantize().T)[1] + 4
    monkeypatch.setattr(activations, "children", spy := mock.Mock(wraps=activations.children))
    (outer,) = plans_for(call := lambda: gemmery.linear(x, w, bias))
    problem, gpu = spy.call_args.args
    inner = [x for x in planner.ranking(*activations.children(problem, gpu), gpu) if "lanes" in x.config]
    kinds = [(x.config["splits"] > 1, x.config["paired"], x.config["slabs"] == 2) for x in inner]
    varied = dict(zip(reversed(kinds), reversed(inner), strict=True))
    assert len(varied) == 6
    for plan in varied.values():
        with following(replace(outer, children=(plan,))):
            assert_rounded_once(call(), exact, magnitude, 2**-10)


def test_a_gate():
    gate, up = (random_packed("float8", 200, 1024) for _ in range(2))
    x = random(20, 1024, dtype=BF16)
    (g, g_size), (u, u_size) = (exact_product(x, w.dequantize().T) for w in (gate, up))
    exact, magnitude = F.relu(g) * u, g_size * u.abs() + u_size * g.abs()
    check_plans(
        lambda: gemmery.gated_linear(x, gate, up, activation="relu"),
        "hopper-quantized",
        ["splits"],
        exact,
        magnitude,
    )


@pytest.mark.parametrize("rows", [6, 500, 9000])
def test_experts_and_ends_that_make_no_sense(rows):
    w, x = random_packed("int4", 70, 72, 512), random(rows, 512, dtype=BF16)
    owners = torch.randint(70, (rows,), device="cuda").sort().values
    ends = owners.bincount(minlength=70).cumsum(0).int()
    exact, magnitude = (y[owners, range(rows)] for y in exact_product(x, w.dequantize().mT))
    check_plans(
        lambda: grouped_mm(x, w, offs=ends), "hopper-quantized", ["slabs", "resident"], exact, magnitude
    )
    grouped_mm(x, w, offs=torch.randint(-rows, 2 * rows, (70,), device="cuda").int() * 2**20)
    grouped_mm(x, w, offs=ends.flip(0))
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("m", "n", "k", "block_n"), [(70, 600, 2320, 128), (1500, 3000, 1200, 128), (130, 330, 1280, 1)]
)
def test_block_scales(m, n, k, block_n):
    a, b, blocks = random(m, k, dtype=E4M3), random(k, n, dtype=E4M3, transposed=True), -(-k // 128)
    scale_a, scale_b = random(m, blocks).abs() + 0.1, random(blocks, -(-n // block_n)).abs() + 0.1
    wide_a = a.double() * scale_a.repeat_interleave(128, 1)[:, :k]
    wide_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(block_n, 1)[:k, :n]
    check_plans(
        lambda: gemmery.gemm(a, b, scale_a=scale_a, scale_b=scale_b),
        "hopper",
        ("warpgroups", "cluster_k", "sliced", "cluster_n"),
        *exact_product(wide_a, wide_b),
        2**-10,
    )


@pytest.mark.parametrize("scales", [((1, 1), (1, 1)), ((2100, 10), (10, 23))], ids=["tensor", "blocks"])
def test_the_float8_tile_that_is_promoted_in_halves(scales):
    a, b = random(2100, 1200, dtype=E4M3), random(1200, 2900, dtype=E4M3, transposed=True)
    scale_a, scale_b = (random(*shape).abs() + 0.1 for shape in scales)
    wide_a = a.double() * scale_a.expand(-1, 10).repeat_interleave(128, 1)[:, :1200]
    columns = scale_b if len(scale_b) == 1 else scale_b.repeat_interleave(128, 1)[:, :2900]
    wide_b = b.double() * columns.expand(10, -1).repeat_interleave(128, 0)[:1200]
    call = functools.partial(gemmery.gemm, a, b, scale_a=scale_a, scale_b=scale_b)
    check_plans(call, "hopper", ("swapped", "cluster_m"), *exact_product(wide_a, wide_b), 2**-10, width=256)


def test_layers_in_a_graph_follow_their_input():
    weights = [gemmery.quantize(random(4096, 4096, dtype=BF16) / 64, "int4") for _ in range(3)]
    x, graph = random(2, 4096, dtype=BF16), torch.cuda.CUDAGraph()

    def chain():
        y = x
        for w in weights:
            y = gemmery.linear(y * 2, w)
        return y

    with torch.cuda.graph(graph):
        captured = chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(captured, chain())


@pytest.mark.parametrize(
    ("scheme", "activations"), [("int4", None), ("int4", "float8"), ("float8", "float8")]
)
@pytest.mark.parametrize("most", [136, 1088, 4224])
def test_fewer_rows_give_the_same_bits_as_their_range(scheme, activations, most):
    """Some of the range's tiles then have no rows."""
    w = gemmery.quantize(random(1024, 1152, dtype=BF16), scheme, activations=activations)
    x, ms = random(most, 1152, dtype=BF16), ranges.range_of(most)
    whole = gemmery.linear(x, w)
    for m in ms[0], ms[-2]:
        assert torch.equal(gemmery.linear(x[:m].clone(), w), whole[:m])


def test_long_sums_of_positive_float8_terms_are_promoted():
    """Tensor cores truncate each term to the last bit of the sum, so a long sum would lose ever more."""
    w = gemmery.quantize(random(256, 32768, dtype=BF16).abs(), "int4", activations="float8")
    x = random(256, 32768, dtype=BF16).abs()
    with gemmery.options(backend="vendor"):
        exact = gemmery.linear(x.float(), w).double()
    with gemmery.options(batch_invariant=True):  # which does not split K
        assert abs((gemmery.linear(x, w) / exact).mean() - 1) < 0.02
