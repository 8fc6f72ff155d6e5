"""A layer of quantized experts, which is one plan."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near, following, no_vendor_product, plans_for, random, random_packed

import gemmery
from gemmery.bench.cases import Case
from gemmery.ops import dispatch
from gemmery.ops.experts import gates
from gemmery.ops.experts.moe import with_own_gate
from gemmery.ops.product import Product

ON_GPU = DEVICE == "cuda"
EXPERTS, TOP, BF16 = 3, 2, torch.bfloat16
WIDTH, FEATURES = (384, 448) if ON_GPU else (8, 32)


def layer(scheme, tokens, width=WIDTH):
    """The inputs in the order of `step_by_step`. Some experts are unknown, and have NaN as their weight."""
    x, weights = random(tokens, FEATURES, dtype=BF16), random(tokens, TOP)
    experts = torch.randint(EXPERTS, (tokens, TOP), device=DEVICE)
    experts[1::2, 0], experts[2::3, 1], weights[1::2, 0] = -1, 2**32, torch.nan
    gate_up, down = (random_packed(scheme, EXPERTS, *x) for x in ((2 * width, FEATURES), (FEATURES, width)))
    biases = (random(EXPERTS, n, dtype=BF16) for n in (FEATURES, 2 * width))
    return x, gate_up, down, experts, weights, *biases


def exact(inputs, gate):
    x, gate_up, down, experts, weights, down_bias, gate_up_bias = inputs
    both = torch.einsum("th,enh->ten", x.double(), gate_up.dequantize(torch.float64)) + gate_up_bias
    rows = torch.einsum("ten,ehn->teh", gate(both), down.dequantize(torch.float64)) + down_bias
    chosen = experts[..., None] == torch.arange(EXPERTS, device=DEVICE)
    return (rows * weights[..., None].where(chosen, 0).sum(1)[..., None]).sum(1)


def silu_gate(both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


def clamped_gate(both):
    """As gpt-oss has it."""
    gate, up = both[..., ::2].clamp(min=None, max=0.7), both[..., 1::2].clamp(min=-0.7, max=0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def check_every_family(call, expected):
    plans = {plan.family: plan for plan in reversed(plans_for(call))}
    plans = [plan for name, plan in plans.items() if name in ("experts-sorting", "experts-unsorted")]
    assert plans
    for plan in plans:
        with following(plan), no_vendor_product():
            assert_near(call(), expected, 0.03)


@pytest.mark.parametrize(
    ("scheme", "tokens"),
    [("int4", 4), ("int8", 3), ("float8", 5)]
    + [("nvfp4", 1), ("int8/128", 40), ("mxfp4", 700), ("float8", 333)] * ON_GPU,
)
def test_every_family_gives_the_layer(scheme, tokens):
    inputs = layer(scheme, tokens, 128 if scheme == "float8" else WIDTH)
    biases = {"down_bias": inputs[5], "gate_up_bias": inputs[6]}
    check_every_family(lambda: gemmery.moe(*inputs[:5], **biases), exact(inputs, silu_gate))


@pytest.mark.parametrize(
    ("scheme", "tokens", "gate"),
    [("mxfp4", 3, clamped_gate), ("nvfp4", 3, silu_gate)]
    + [("mxfp4", 500, clamped_gate), ("float8", 30, clamped_gate), ("int8", 9, clamped_gate)] * ON_GPU,
)
def test_a_modules_own_gate_is_fused(scheme, tokens, gate):
    inputs, formula = layer(scheme, tokens), gates.traced(gate)
    check_every_family(lambda: with_own_gate(inputs, gate, None, formula), exact(inputs, gate))
    with gemmery.options(backend="vendor"):
        assert_near(with_own_gate(inputs, gate, None, formula), exact(inputs, gate), 0.06)


@pytest.mark.parametrize(
    "gate",
    [
        lambda both: both[..., ::2] * both.chunk(2, -1)[1],
        lambda both: both[..., ::2].softmax(-1) * both[..., 1::2],
        lambda both: both[..., :8] * both[..., 8:],
        lambda both: both[..., ::2] * both[..., 1::2] * torch.ones(8),
        lambda both: both[..., ::2].relu(),
        torch.relu,
    ],
)
def test_any_other_gate_has_no_formula(gate):
    assert gates.traced(gate) is None


def test_a_method_is_traced_only_if_all_that_it_reads_is_known():
    def method(module, both):
        return module.act_fn(both[..., ::2]) * both[..., 1::2] * getattr(module, "gain", 1)

    assert gates.of_method(method, "silu", ()) is None
    text, interleaved = gates.of_method(method, "silu", (("gain", 3),))
    both = random(2, 8)
    assert_near(gates.function(text, interleaved)(both), F.silu(both[:, ::2]) * both[:, 1::2] * 3, 1e-6)


def test_halves_that_share_scales_run_step_by_step():
    inputs = layer("float8", 3, width=24)
    result = gemmery.moe(*inputs[:5], down_bias=inputs[5], gate_up_bias=inputs[6])
    assert_near(result, exact(inputs, silu_gate), 0.04)


def test_mistakes_are_named():
    x, gate_up, down, experts, weights, *_ = layer("int4", 3)
    with pytest.raises(ValueError, match=r"gemmery.moe: .*weights \(2, 2\) must have the shape \(3, 2\)"):
        gemmery.moe(x, gate_up, down, experts, weights[:2])
    with pytest.raises(ValueError, match=r"gemmery.moe: .*must have the shape"):
        gemmery.moe(x[:, 1:], gate_up, down, experts, weights)
    with pytest.raises(TypeError, match=r"gemmery.moe: .*experts must be int64 or int32"):
        gemmery.moe(x, gate_up, down, weights, weights)


def test_the_tools_can_make_and_check_it():
    given = Product(
        "bfloat16", 4, 2, WIDTH, FEATURES, epilogue=("silu",), kind="quantized_moe", weights="int4"
    )
    case = Case.of(given.stand_in())
    operands = case.draw(DEVICE)
    case.check(case.ours(*operands), case.exact(operands), "the layer")
    assert type(case.problem).from_json(case.problem.as_json()) == case.problem
    assert Case.of(case.example.products(case.problem)[0]).problem == case.problem


@pytest.mark.parametrize("most", [24] + [1088] * ON_GPU)
def test_fewer_tokens_run_the_launch_list_of_their_range(most, monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})
    x, gate_up, down, experts, weights, *biases = layer("int4", most)
    for tokens in most - 7, most - 2:
        inputs = x[:tokens], gate_up, down, experts[:tokens], weights[:tokens], *biases
        result = gemmery.moe(*inputs[:5], down_bias=biases[0], gate_up_bias=biases[1])
        assert_near(result, exact(inputs, silu_gate), 0.03)
