"""Backward passes that are given a stack of gradients, as by `jacobian(vectorize=True)`."""

import pytest
import torch
from helpers import DEVICE, random
from torch import nn
from torch.autograd.functional import hessian, jacobian

import gemmery


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def loss(reduction):
    return lambda x, w, b: gemmery.linear_cross_entropy(
        x, w, integers(2, -100), linear_bias=b, reduction=reduction
    )


def through(*layers):
    model = gemmery.accelerate(nn.Sequential(*layers).to(DEVICE))
    return lambda x, weight: torch.func.functional_call(model, {"0.weight": weight}, x)


def quantized(x):
    weight = gemmery.quantize(torch.arange(256.0, device=DEVICE).sin().view(2, 128).half(), "int8")
    return gemmery.linear(x.half(), weight, activation="silu").float()


CALLS = {
    "matmul": (gemmery.matmul, [(2, 1, 4), (4, 2)]),
    "dot": (gemmery.matmul, [(4,), (4,)]),
    "gemm": (
        lambda a, b, c, s: gemmery.gemm(a, b, c, beta=2, scale_a=s, activation="relu"),
        [(2, 4), (4, 2), (2,), (2, 1)],
    ),
    "linear": (gemmery.linear, [(2, 1, 4), (2, 4), (2,)]),
    "activated": (lambda x, w: gemmery.linear(x, w, activation="gelu"), [(2, 4), (2, 4)]),
    "gated": (gemmery.gated_linear, [(2, 4), (2, 4), (2, 4)]),
    "multi": (lambda x, v, w: gemmery.multi_linear(x, [v, w])[1], [(2, 4), (3, 4), (2, 4)]),
    "axpy": (lambda x, y: gemmery.axpy(0.3, x, y), [(2, 1), (2,)]),
    "gemv": (gemmery.gemv, [(2, 4), (4,), (2,)]),
    "gesummv": (gemmery.gesummv, [(2, 4), (2, 4), (4,)]),
    "grouped": (
        lambda a, b, c: gemmery.grouped_mm(a, b, offs=integers(1, 2), bias=c),
        [(2, 4), (2, 4, 2), (2, 2)],
    ),
    "moe": (
        lambda x, up, down, scales: gemmery.moe(x, up, down, integers([1], [0]), scales),
        [(2, 2), (2, 4, 2), (2, 2, 2), (2, 1)],
    ),
    "losses": (loss("none"), [(2, 4), (3, 4), (3,)]),
    "mean loss": (loss("mean"), [(2, 4), (3, 4), (3,)]),
    "quantized": (quantized, [(1, 128)]),
    "layers": (through(nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 2)), [(2, 1, 4), (3, 4)]),
}


@pytest.mark.parametrize("backend", ["own", "auto"])
@pytest.mark.parametrize("name", CALLS)
def test_a_vectorized_jacobian_is_the_looped_one(name, backend):
    function, shapes = CALLS[name]
    operands = tuple(random(*shape).requires_grad_() for shape in shapes)
    with gemmery.options(backend=backend):
        expected, y = jacobian(function, operands), function(*operands)
        vectorized = jacobian(function, operands, vectorize=True)
        basis = torch.eye(y.numel(), device=DEVICE).view(-1, *y.shape)
        mapped = torch.vmap(lambda v: torch.autograd.grad(y, operands, v, materialize_grads=True))(basis)
    mapped = [x.view(like.shape) for x, like in zip(mapped, expected, strict=True)]
    close = {"rtol": 2e-3, "atol": 2e-3} if name == "quantized" else {}
    torch.testing.assert_close([vectorized, mapped], [expected, expected], **close)


# PyTorch's own vectorized forward mode fails on a multiple of `vector @ matrix`, which gesummv computes.
@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("quantized", "gesummv")])
def test_forward_mode_and_second_derivatives(name):
    function, shapes = CALLS[name]
    operands = tuple(random(*shape) for shape in shapes)

    def derivatives(vectorize):
        first = jacobian(lambda x: function(x, *operands[1:]), x, create_graph=True, vectorize=vectorize)
        return torch.autograd.grad(first.square().sum() + x.sum(), x)

    x = operands[0].clone().requires_grad_()
    with gemmery.options(backend="auto"):
        expected = jacobian(function, operands), derivatives(False)
    forward = jacobian(function, operands, vectorize=True, strategy="forward-mode")
    torch.testing.assert_close((forward, derivatives(True)), expected, rtol=1e-3, atol=1e-4)


def test_a_vectorized_hessian():
    x, weight, bias = random(2, 2), random(3, 2), random(3)

    def function(x):
        return loss("mean")(gemmery.linear(x, x, activation="silu"), weight, bias)

    torch.testing.assert_close(hessian(function, x, vectorize=True), hessian(function, x))
