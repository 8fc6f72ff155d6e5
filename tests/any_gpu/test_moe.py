import pytest
import torch
from helpers import DEVICE, assert_near, following, no_vendor_product, plans_for, random

import gemmery
from gemmery.ops.experts import routing
from gemmery.ops.operation import Settings
from gemmery.ops.pointwise import ACTIVATE

EXPERTS, TOP = 3, 2
TOKENS, WIDTH, FEATURES = (150, 136, 520) if DEVICE == "cuda" else (5, 8, 24)
# The hidden rows are rounded too.
SHARES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def layer(tokens=TOKENS, dtype=torch.float32, top=TOP, biased=False):
    """Some expert numbers are unknown, and some are repeated."""
    arguments = {
        "x": random(tokens, FEATURES, dtype=dtype),
        "gate_up": random(EXPERTS, 2 * WIDTH, FEATURES, dtype=dtype) / FEATURES**0.5,
        "down": random(EXPERTS, FEATURES, WIDTH, dtype=dtype) / WIDTH**0.5,
        "experts": torch.randint(EXPERTS, (tokens, top), device=DEVICE),
        "weights": random(tokens, top, dtype=dtype),
    }
    arguments["experts"][1::2, :1], arguments["experts"][2::3, -1:] = -1, 2**32
    if biased:
        arguments["gate_up_bias"] = random(EXPERTS, 2 * WIDTH, dtype=dtype)
        arguments["down_bias"] = random(EXPERTS, FEATURES, dtype=dtype)
    return arguments


def exact(x, gate_up, down, experts, weights, activation="silu", gate_up_bias=None, down_bias=None):
    """Every token through every expert."""
    shares = (weights.double()[..., None] * (experts[..., None] == torch.arange(EXPERTS, device=DEVICE))).sum(
        1
    )
    both = torch.einsum("th,enh->ten", x.double(), gate_up.double())
    gate, up = (both if gate_up_bias is None else both + gate_up_bias).chunk(2, -1)
    rows = torch.einsum("ten,ehn->teh", ACTIVATE[activation](gate) * up, down.double())
    return ((rows if down_bias is None else rows + down_bias) * shares[..., None]).sum(1)


@pytest.mark.parametrize("dtype, top, biased", [(torch.bfloat16, 3, True), (torch.float32, 1, False)])
def test_every_family_gives_the_layer(dtype, top, biased):
    arguments = layer(4, dtype, top, biased)
    plans = {plan.family: plan for plan in reversed(plans_for(lambda: gemmery.moe(**arguments)))}
    assert plans.keys() == {"experts-direct", "experts-sorting"}
    for plan in plans.values():
        with following(plan), no_vendor_product():
            result = gemmery.moe(**arguments)
        assert_near(result, exact(**arguments), SHARES[dtype])


@pytest.mark.parametrize("backend", ["own", "vendor", "auto"])
def test_any_strides_and_an_unknown_experts_weight_is_not_read(backend):
    arguments = layer(dtype=torch.float16)
    arguments["weights"] = arguments["weights"].float()
    expected = exact(**arguments)
    arguments["weights"][1, 0] = torch.nan
    with gemmery.options(backend=backend):
        result = gemmery.moe(**{name: x.mT.contiguous().mT for name, x in arguments.items()})
    assert_near(result, expected, SHARES[torch.float16])


@pytest.mark.parametrize("activation", ACTIVATE)
@pytest.mark.parametrize("backend", ["own", "vendor"])
def test_the_gates_gradients(backend, activation):
    leaves = random(2, 2 * WIDTH).requires_grad_(), random(1, 2).requires_grad_()
    order, upstream = torch.tensor([1, 0], dtype=torch.int32, device=DEVICE), random(2, WIDTH)
    with gemmery.options(backend=backend):
        found = torch.autograd.grad(routing.gate_rows(*leaves, order, activation), leaves, upstream)
    gate, up = leaves[0].chunk(2, 1)
    expected = torch.autograd.grad(ACTIVATE[activation](gate) * up * leaves[1].T.flip(0), leaves, upstream)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "backend, activation, biased", [("own", "silu", False), ("own", "relu", True), ("auto", "gelu", True)]
)
def test_gradients(backend, activation, biased):
    arguments = layer(biased=biased)
    leaves = [x.requires_grad_() for x in arguments.values() if x.is_floating_point()]
    with gemmery.options(backend=backend):
        result = gemmery.moe(**arguments, activation=activation)
    expected, upstream = exact(**arguments, activation=activation), torch.randn_like(result)
    assert_near(result, expected, SHARES[torch.float32])
    gradients = (
        torch.autograd.grad(result, leaves, upstream),
        torch.autograd.grad(expected, leaves, upstream.double()),
    )
    assert_near(*gradients, SHARES[torch.float32])


def test_second_derivatives_and_function_transforms():
    arguments = layer(2)
    x = arguments.pop("x").requires_grad_()

    def second(function):
        (first,) = torch.autograd.grad(function(x, **arguments).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    torch.testing.assert_close(second(gemmery.moe), second(exact), atol=1e-2, rtol=1e-3)
    with gemmery.options(backend="vendor"):
        found = torch.func.grad(lambda x: gemmery.moe(x, **arguments).sum())(x)
    assert_near(found, torch.autograd.grad(exact(x, **arguments).sum(), x)[0], SHARES[torch.float32])


def test_the_operator_has_gradients_of_its_own():
    """An exported program calls it, whether or not its inputs need them."""
    arguments = layer(1)
    x = arguments["x"].requires_grad_()
    result = torch.ops.gemmery.moe(*arguments.values(), None, None, 1, 1, *Settings("moe", activation="silu"))
    assert_near(
        *(torch.autograd.grad(y.sum(), x)[0] for y in (result, exact(**arguments))), SHARES[torch.float32]
    )


def test_batch_invariance():
    arguments = layer(9)
    alone = {name: x if x.ndim == 3 else x[2:3] for name, x in arguments.items()}
    with gemmery.options(batch_invariant=True):
        assert torch.equal(gemmery.moe(**arguments)[2:3], gemmery.moe(**alone))


def test_meta_tensors_give_shapes():
    arguments = {name: x.to("meta").requires_grad_(x.is_floating_point()) for name, x in layer().items()}
    gemmery.moe(**arguments).sum().backward()
    assert arguments["down"].grad.shape == (EXPERTS, FEATURES, WIDTH)


def test_training_keeps_no_output_of_an_expert():
    arguments, kept = layer(), {}
    given = {x.requires_grad_().data_ptr() for x in arguments.values() if x.is_floating_point()}

    def keep(x):
        if x.is_floating_point() and x.data_ptr() not in given:
            kept[x.data_ptr()] = x.numel()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        gemmery.moe(**arguments)
    assert sum(kept.values()) == TOKENS * TOP * (FEATURES + 3 * WIDTH)


@pytest.mark.parametrize("tokens, top", [(0, 2), (3, 0)])
@pytest.mark.parametrize("learning", [False, True])
def test_no_pairs_give_zeros(tokens, top, learning):
    arguments = layer(tokens, top=top)
    arguments["down"].requires_grad_(learning)
    assert torch.equal(gemmery.moe(**arguments), torch.zeros_like(arguments["x"]))


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize(
    "name, change, kind, message",
    [
        ("x", lambda x: x[None], ValueError, r"x .* must have the shape \(T, H\)"),
        (
            "gate_up",
            lambda x: x[:, 1:],
            ValueError,
            f"gate_up .* must have the shape .{EXPERTS}, {2 * WIDTH}, ",
        ),
        ("down", torch.Tensor.half, TypeError, "down must be float32, not float16"),
        ("experts", torch.Tensor.float, TypeError, "experts must be int64 or int32, not float32"),
        ("experts", lambda x: None, TypeError, "experts must be a tensor"),
        ("weights", lambda x: x[:, :1], ValueError, f"weights .* must have the shape .{TOKENS}, {TOP}."),
        ("down_bias", lambda x: x[0], ValueError, "down_bias .* must have the shape"),
    ],
)
def test_mistakes_are_named(name, change, kind, message, learning):
    arguments = layer(biased=True)
    arguments["x"].requires_grad_(learning)
    with pytest.raises(kind, match=message):
        gemmery.moe(**arguments | {name: change(arguments[name])})


def test_the_routing_operators_that_exported_programs_name():
    arguments, old = layer(), torch.ops.gemmery_routing
    x, scales = arguments["x"].requires_grad_(), arguments["weights"]
    _, order, places = old.sort_pairs(experts=arguments["experts"], count=EXPERTS)
    both = old.spread_rows(x=x, order=order, places=places)
    rows = old.gate_rows(both=both, scales=scales, order=order, activation="silu")
    result = old.collect_rows(rows=rows, order=order, places=places)
    gate, up = x.chunk(2, 1)
    expected = ACTIVATE["silu"](gate) * up * scales.where(places >= 0, 0).sum(1, keepdim=True)
    assert_near(result, expected, SHARES[torch.float32])
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, expected)), SHARES[torch.float32])
