"""Activations, gates and their derivatives in the epilogues of layers that train."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, arch, assert_near, random
from torch import nn
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import gemmery
from gemmery.integration import small_layers
from gemmery.integration.inductor import rewriting
from gemmery.ops import dispatch
from gemmery.planner import ahead, policy, stored
from gemmery.values.expression import Expr
from gemmery.values.formula import ACC, Formula

ROWS, WIDTH = (150, 288) if DEVICE == "cuda" else (3, 8)
DTYPE = torch.bfloat16
SHARE = 0.06  # a step rounds to bfloat16 several times
FUSED = ("forward", "gated forward", "backward")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down, self.act = nn.Linear(2 * WIDTH, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Clamped(Gated):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x).clamp(max=7))


class SpelledOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.float().pow(3)))).to(x.dtype)


def mlp(activation):
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), activation, nn.Linear(2 * WIDTH, WIDTH))


def name_of(settings):
    if settings.function == "matmul" and settings.out_dtype == torch.float32:
        return "again"  # a forward GEMM, unrounded
    if not settings.function.startswith("fused"):
        return settings.function
    formula = Formula.parse(settings.activation)
    return "backward" if Expr("rounded", ACC) in formula.nodes else FUSED[formula.accumulators - 1]


@pytest.fixture
def calls(monkeypatch):
    """The calls that are prepared. A sum of products is PyTorch's, except on Hopper."""
    found, prepare, runs_own, wins = [], dispatch.prepare, dispatch.runs_own, rewriting._wins
    monkeypatch.setattr(stored, "generation", object())  # autograd's thread keeps prepared calls too
    monkeypatch.setattr(
        dispatch, "prepare", lambda s, *x, **k: found.append(name_of(s)) or prepare(s, *x, **k)
    )
    if arch() != "sm_90":
        monkeypatch.setattr(dispatch, "runs_own", lambda s, x: s.function == "concat" or runs_own(s, x))
        monkeypatch.setattr(
            rewriting, "_wins", lambda x, **k: x.settings.function == "concat" or wins(x, **k)
        )
    torch.compiler.reset()
    with config.patch(shape_padding=False, fx_graph_cache=False):
        yield found


def step(call, parameters, x):
    x = x.detach().requires_grad_()
    y = call(x)
    return y, *torch.autograd.grad(y, (x, *parameters), x.detach().flip(-1))


def check(model, wrap=lambda model: model):
    model, x = model.to(DEVICE, DTYPE), random(2, ROWS, WIDTH, dtype=DTYPE)
    exact = copy.deepcopy(model).double()
    ours = step(wrap(gemmery.accelerate(model)), [*model.parameters()], x)
    assert_near(ours, step(exact, [*exact.parameters()], x.double()), SHARE)


def fused(calls):
    return [name for name in calls if name in FUSED]


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("make", "forward"), [(Gated, "gated forward"), (lambda: mlp(nn.GELU()), "forward")], ids=["gate", "gelu"]
)
def test_both_passes_are_fused(make, forward, wrap, calls):
    check(make(), wrap)
    assert fused(calls) == [forward, "backward"]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (Gated, DTYPE),
        (lambda: mlp(nn.GELU()), DTYPE),
        (lambda: mlp(nn.GELU()), torch.float32),
        (lambda: nn.Sequential(nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH)), DTYPE),
    ],
)
def test_a_short_batch_foresees_the_gemms_of_a_long_one(make, dtype, calls, monkeypatch):
    foreseen, called = [], []
    monkeypatch.setattr(small_layers, "_foreseen", set())
    monkeypatch.setattr(policy, "least_trained_rows", lambda *_: 2 * ROWS + 1)
    monkeypatch.setattr(ahead, "expect_more_rows", lambda problems, *_: foreseen.extend(problems))
    monkeypatch.setattr(dispatch, "choose", lambda x, f=dispatch.choose: called.append(f(x)) or called[-1])
    model = gemmery.accelerate(make().to(DEVICE, dtype))
    step(model, [*model.parameters()], random(2, ROWS, WIDTH, dtype=dtype))
    assert {*ahead.layers_of(foreseen)} == {*ahead.layers_of(x.description.problem for x in called)}


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, n) for n in (128, 64, 64, 192))

    def forward(self, x):
        mixed = torch.cat([layer(x).sin() for layer in self.layers], -1).cumsum(-1)
        return mixed[..., -WIDTH:]


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (Gated, lambda model: model),
        (Gated, torch.compile),
        (Projections, partial(torch.compile, dynamic=True)),
    ],
    ids=["eager", "compiled", "four layers"],
)
def test_a_shared_inputs_gradient_is_one_product(make, wrap, calls):
    check(make(), wrap)
    assert calls.count("concat") == 1


def test_an_activation_that_is_spelled_out_under_dynamic_shapes(calls):
    check(mlp(SpelledOutGelu()), lambda model: torch.compile(model, dynamic=True))
    assert fused(calls) == ["forward", "backward"]


def test_a_gate_that_has_no_name(calls):
    check(Clamped(), torch.compile)
    assert fused(calls) == ["gated forward", "backward"]


def test_a_checkpoint_fuses_too(calls):
    check(Gated(), lambda model: lambda x: checkpoint(model, x, use_reentrant=False))
    assert {*fused(calls)} == {"gated forward", "backward"}


def test_a_hook_on_the_next_layer_sees_its_inputs_gradient(calls):
    model, seen = Gated(), []
    model.down.register_full_backward_hook(lambda _, grads, __: seen.append(grads[0]))
    check(model)
    assert_near(seen[:1], seen[1:], SHARE)
    assert fused(calls) == ["gated forward"]


def test_frozen_layers_pass_the_gradient_on(calls):
    model, x = Gated().to(DEVICE, DTYPE).requires_grad_(False), random(ROWS, WIDTH, dtype=DTYPE)
    exact = step(copy.deepcopy(model).double(), [], x.double())
    assert_near(step(gemmery.accelerate(model), [], x), exact, SHARE)
    assert fused(calls) == ["gated forward", "backward"]


def test_second_derivatives(calls):
    def penalty(model, x):
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(
            grad.square().sum(), [model.gate.weight, model.up.weight, model.down.weight]
        )

    model, x = Gated().to(DEVICE, DTYPE), random(ROWS, WIDTH, dtype=DTYPE)
    exact = penalty(copy.deepcopy(model).double(), x.double())
    assert_near(penalty(gemmery.accelerate(model), x), exact, 0.15)
    assert "gated forward" in calls


@pytest.mark.parametrize("gated", [False, True])
def test_the_functions_need_no_product_again(gated, calls):
    weights = [random(WIDTH, WIDTH, dtype=DTYPE), random(*[WIDTH] * (1 + gated), dtype=DTYPE)]
    weights, x = [(w / WIDTH**0.5).requires_grad_() for w in weights], random(2, ROWS, WIDTH, dtype=DTYPE)
    wide = [w.detach().double().requires_grad_() for w in weights]

    def exact(x):
        return F.silu(F.linear(x, wide[0])) * F.linear(x, wide[1]) if gated else F.silu(F.linear(x, *wide))

    function = gemmery.gated_linear if gated else gemmery.linear
    assert_near(
        step(lambda x: function(x, *weights, activation="silu"), weights, x),
        step(exact, wide, x.double()),
        SHARE,
    )
    assert calls[0] in FUSED and "again" not in calls
