"""Small layers that train eagerly as one autograd node, at lengths that share launch lists."""

import copy

import pytest
import torch
from helpers import DEVICE, arch, assert_near, assert_product, needs_cuda, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemmery
from gemmery.ops import dispatch, linear_node

DTYPE = torch.bfloat16
ROWS, WIDTH = (111, 256) if DEVICE == "cuda" else (2, 8)
on_hopper = pytest.mark.skipif(arch() != "sm_90", reason="needs a Hopper GPU")


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})
    if arch() != "sm_90":
        monkeypatch.setattr(linear_node, "takes", lambda *_: True)
    with gemmery.options(backend="auto"):
        yield


@on_hopper
@pytest.mark.parametrize(("m", "n"), [(2048, 8192), (512, 2048), (128, 896), (8, 24)])
def test_a_weights_gradient_at_any_length(m, n):
    grad, x = random(4200, m, dtype=DTYPE), random(4200, n, dtype=DTYPE)
    for k in (256, 257, 383, 384, 513, 767, 1024, 1025, 1151, 1281, 1535, 1537, 2047, 3073, 4095):
        a, b = grad.clone(), x.clone()
        a[k:], b[k:] = torch.nan, torch.nan
        result = dispatch.attempt(linear_node._by_columns, (a[None, :k], b[None, :k]), None, 1, 1)
        assert_product(result, a[:k].T, b[:k])


def step(model, x, wrap=lambda call, x: call(x), autocast=False):
    x = x.detach().requires_grad_()
    with torch.autocast(DEVICE, DTYPE, enabled=autocast):
        y = wrap(model, x)
    model.zero_grad()
    y.backward(x.detach().flip(-1).to(y.dtype))
    return y, x.grad, *(p.grad for p in model.parameters())


def mlp(dtype):
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)).to(
        DEVICE, dtype
    )


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=needs_cuda)])
def test_gradients_are_pytorchs_and_checkpointing_changes_no_bit(autocast):
    model = mlp(torch.float32 if autocast else DTYPE)
    exact, x = copy.deepcopy(model).double(), random(3, ROWS, WIDTH, dtype=model[0].weight.dtype)
    found = step(gemmery.accelerate(model), x, autocast=autocast)
    assert_near(found, step(exact, x.double()), 0.02)
    assert type(found[0].grad_fn)._forward_cls is linear_node._Linear
    for reentrant in (False, True):
        again = step(model, x, lambda call, x, r=reentrant: checkpoint(call, x, use_reentrant=r), autocast)
        assert all(map(torch.equal, found, again))


@pytest.mark.parametrize("backends", [("auto", "own"), ("own", "auto")])
def test_a_checkpoints_passes_may_have_other_options(backends):
    layer, x = gemmery.accelerate(mlp(DTYPE))[0], random(3, ROWS, WIDTH, dtype=DTYPE).requires_grad_()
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

    model, x = mlp(DTYPE), random(3 * ROWS, WIDTH, dtype=DTYPE)
    exact = derivatives(copy.deepcopy(model).double(), x.double())
    assert_near(derivatives(gemmery.accelerate(model), x), exact, 0.05)


@pytest.mark.parametrize("frozen", ["input", "weight", "nothing"])
def test_a_conv1d_with_an_input_or_a_weight_that_is_frozen(frozen):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(2 * WIDTH, WIDTH).to(DEVICE, DTYPE)
    conv.weight.requires_grad_(frozen != "weight")

    def results(layer, x):
        y = layer(x := x.detach().requires_grad_(frozen != "input"))
        leaves = [t for t in (x, *layer.parameters()) if t.requires_grad]
        return y, *torch.autograd.grad(y.mul_(2).sum(), leaves)

    x = random(3, ROWS, WIDTH, dtype=DTYPE)
    exact = results(copy.deepcopy(conv).double(), x.double())
    assert_near(results(gemmery.accelerate(conv), x), exact, 0.02)


def test_a_wrong_input_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gemmery.accelerate(mlp(DTYPE))(random(3 * ROWS, WIDTH + 8, dtype=DTYPE))
