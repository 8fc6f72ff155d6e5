"""Small layers that train eagerly as one autograd node, at lengths that share launch lists."""

import copy

import pytest
import torch
from helpers import assert_near, assert_product, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemmery
from gemmery.ops import linear_node

DTYPE = torch.bfloat16


@pytest.fixture(autouse=True)
def by_default():
    with gemmery.options(backend="auto"):
        yield


@pytest.mark.parametrize(("m", "n"), [(2048, 8192), (512, 2048), (128, 896), (8, 24)])
def test_a_weights_gradient_at_any_length(m, n):
    grad, x = random(4200, m, dtype=DTYPE), random(4200, n, dtype=DTYPE)
    for k in (256, 257, 383, 384, 513, 767, 1024, 1025, 1151, 1281, 1535, 1537, 2047, 3073, 4095):
        a, b = grad.clone(), x.clone()
        a[k:], b[k:] = torch.nan, torch.nan
        assert_product(linear_node._run(linear_node._by_columns, a[None, :k], b[None, :k]), a[:k].T, b[:k])


def step(model, x, wrap=lambda call, x: call(x), autocast=False):
    x = x.detach().requires_grad_()
    with torch.autocast("cuda", DTYPE, enabled=autocast):
        y = wrap(model, x)
    model.zero_grad()
    y.backward(x.detach().flip(-1).to(y.dtype))
    return y, x.grad, *(p.grad for p in model.parameters())


def mlp(dtype):
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).to("cuda", dtype)


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_pytorchs_and_checkpointing_changes_no_bit(autocast):
    model = mlp(torch.float32 if autocast else DTYPE)
    exact, x = copy.deepcopy(model).double(), random(3, 111, 256, dtype=model[0].weight.dtype)
    found = step(gemmery.accelerate(model), x, autocast=autocast)
    assert_near(found, step(exact, x.double()), 0.02)
    assert type(found[0].grad_fn.next_functions[0][0])._forward_cls is linear_node._Linear
    for reentrant in (False, True):
        again = step(model, x, lambda call, x, r=reentrant: checkpoint(call, x, use_reentrant=r), autocast)
        assert all(map(torch.equal, found, again))


@pytest.mark.parametrize("backends", [("auto", "own"), ("own", "auto")])
def test_a_checkpoints_passes_may_have_other_options(backends):
    layer, x = gemmery.accelerate(mlp(DTYPE))[0], random(3, 111, 256, dtype=DTYPE).requires_grad_()
    with gemmery.options(backend=backends[0]):
        y = checkpoint(layer, x, use_reentrant=False)
    with gemmery.options(backend=backends[1]):
        y.backward(y.detach())
    assert_product(x.grad, y.detach(), layer.weight.detach())


def test_second_derivatives_and_batched_gradients():
    def derivatives(model, x):
        y = model(x := x.detach().requires_grad_())
        grads = torch.stack((y.detach(), y.detach().flip(0)))
        batched = torch.autograd.grad(y, model[0].weight, grads, retain_graph=True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return *batched, *torch.autograd.grad(grad.square().sum(), [*model.parameters()])

    model, x = mlp(DTYPE), random(300, 256, dtype=DTYPE)
    exact = derivatives(copy.deepcopy(model).double(), x.double())
    assert_near(derivatives(gemmery.accelerate(model), x), exact, 0.05)


def test_a_wrong_input_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gemmery.accelerate(mlp(DTYPE))(random(300, 248, dtype=DTYPE))
