"""A training step splits a float32 operand once, and gets the bits that splitting it twice would give."""

import collections
import contextlib

import pytest
import torch
from helpers import random
from torch import nn

import gemmery
from gemmery.families.hopper import packer
from gemmery.runtime import planes

SIZE = 384  # every matrix is square, so that any two could be taken for each other


@pytest.fixture(autouse=True)
def in_planes():
    with gemmery.options(precision="bf16x6"):
        yield


@pytest.fixture
def splits(monkeypatch):
    """How often the operand at each address has been split."""
    counts, afresh, put = collections.Counter(), packer.Packer.afresh, planes.SharedPlanes.put
    monkeypatch.setattr(packer.Packer, "afresh", lambda *args: counts.update(args[1][:2]) or afresh(*args))
    monkeypatch.setattr(planes.SharedPlanes, "put", lambda *x: counts.update([x[1].data_ptr()]) or put(*x))
    monkeypatch.setattr(planes, "_half_is_free", lambda _: True)
    return counts


def operands():
    return random(SIZE, SIZE).requires_grad_(), nn.Linear(SIZE, SIZE, device="cuda"), random(SIZE, SIZE)


def assert_gradients(found, x, layer, grad):
    with torch.no_grad():
        expected = gemmery.matmul(grad, layer.weight), gemmery.matmul(grad.T, x)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(("way", "x_splits"), [("layer", 1), ("function", 1), ("enable", 2), ("compiled", 2)])
def test_how_often_each_operand_is_split(splits, way, x_splits):
    x, layer, grad = operands()
    call = {
        "layer": lambda: gemmery.accelerate(layer),
        "function": lambda: lambda x: gemmery.linear(x, layer.weight, layer.bias),
        "enable": lambda: layer,
        "compiled": lambda: torch.compile(gemmery.accelerate(layer)),
    }[way]()
    for _ in range(2):
        splits.clear()
        with gemmery.enable() if way == "enable" else contextlib.nullcontext():
            found = torch.autograd.grad(call(x), (x, layer.weight), grad)
        assert [splits[t.data_ptr()] for t in (x, layer.weight, grad)] == [x_splits, 2, 1]
        assert_gradients(found, x, layer, grad)
        x.data.normal_(), grad.data.normal_()


def test_a_weight_that_changes_between_the_passes(splits):
    x, layer, grad = operands()
    y = gemmery.accelerate(layer)(x)
    layer.weight.data.normal_()
    assert_gradients(torch.autograd.grad(y, (x, layer.weight), grad), x, layer, grad)


def test_a_hook_that_multiplies_the_gradient_and_then_changes_it():
    x, layer, grad = operands()

    def hook(incoming):
        incoming @ incoming
        return incoming.mul_(2)

    with gemmery.enable():
        (y := layer(x)).register_hook(hook)
        found = torch.autograd.grad(y, (x, layer.weight), grad)
    assert_gradients(found, x, layer, grad)


@pytest.mark.parametrize("reason", ["short of memory", "hooked"])
def test_no_planes_are_kept_where_memory_matters(monkeypatch, reason):
    x, layer, _ = operands()
    monkeypatch.setattr(planes, "_half_is_free", lambda _: reason == "hooked")
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    layer, before = gemmery.accelerate(layer), torch.cuda.memory_allocated()
    with hooks if reason == "hooked" else contextlib.nullcontext():
        y = layer(x)
    assert torch.cuda.memory_allocated() - before == y.nbytes


@pytest.mark.parametrize("enabled", [False, True])
def test_no_planes_outlive_the_backward_pass(enabled):
    x, layer, grad = operands()
    before = torch.cuda.memory_allocated()
    with gemmery.enable() if enabled else contextlib.nullcontext():
        y = (layer if enabled else gemmery.accelerate(layer))(x)
        (x_grad,) = torch.autograd.grad(y, x, grad, retain_graph=True)
    assert torch.cuda.memory_allocated() - before == y.nbytes + x_grad.nbytes


def test_an_overflow_is_noticed_in_planes_that_another_product_made(splits):
    x, layer, grad = operands()
    grad[5, 7] = 1e37
    found = torch.autograd.grad(gemmery.accelerate(layer)(x), (x, layer.weight), grad)
    assert all(t.isfinite().all() for t in found)
    assert_gradients(found, x, layer, grad)
