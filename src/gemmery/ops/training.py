"""A layer that trains eagerly with its activation or gate in one epilogue, and their gradient in another."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemmery.ops import dispatch, operator
from gemmery.ops.fused.operation import settings_for, training_layer
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.pointwise import pre_gradients
from gemmery.values.activations import activated
from gemmery.values.expression import Expr
from gemmery.values.formula import ACC, SCALARS, Formula, gradients

Call = tuple[Settings, Inputs]

_GEMM = Settings("gemm")
_HALVES = (torch.float16, torch.bfloat16)
_KNOWN_BY_OUTPUT = ("relu", "sigmoid")  # PyTorch keeps no pre-activation for these, and so less memory
_NO_SCALARS = (0.0,) * len(SCALARS)


class Kept(NamedTuple):
    """A layer's output as a matrix, and the pre-activations that its gradient needs."""

    activation: str
    output: Tensor
    pres: Sequence[Tensor]

    def shaped_like(self, x: Tensor) -> Tensor:
        return self.output.view(*x.shape[:-1], self.output.shape[1])


def keep(activation: str, x: Tensor, b: Tensor, third: Tensor | None, gated: bool) -> Kept | None:
    """activation(x @ b + third), or activation(x @ b) * (x @ third), if one kernel of gemmery's is to do it.

    It saves other tensors than PyTorch does, so it is for attempts of `checkpoints.fused_alike`.
    """
    if not fuses(activation, x.dtype, gated) or x.ndim < 2 or not x.is_contiguous() or not x.numel():
        return None
    if operator.is_tracing_apart() or (third is not None and third.dtype != x.dtype):
        return None
    settings, inputs = forward_call(activation, x.flatten(0, -2), b, third, gated)
    if not dispatch.runs_own(settings, inputs):
        return None
    output, *pres = operator.run(settings, inputs, None, *_NO_SCALARS)
    return Kept(activation, output, pres)


def forward_call(activation: str, x: Tensor, b: Tensor, third: Tensor | None, gated: bool) -> Call:
    settings = settings_for(training_layer(activation, third is not None and not gated, gated))
    return settings, (x, b, *[None] * (not gated), third)


def fuses(activation: str, dtype: torch.dtype, gated: bool) -> bool:
    return dtype in _HALVES and (gated or activation not in _KNOWN_BY_OUTPUT)


@functools.cache
def activation_gradient(activation: str, gated: bool) -> Formula:
    """Of the pre-activations `x0` and `x1`, if the GEMM is the gradient of the layer's output."""
    pres = [Expr("x0"), *[Expr("x1")] * gated]
    return Formula(gradients(activated(activation, *pres), Expr("rounded", ACC), *pres))


def backward_call(activation: str, grad: Tensor, b: Tensor, pres: Sequence[Tensor]) -> Call:
    return settings_for(activation_gradient(activation, len(pres) == 2)), (grad, b, None, *pres)


def backpropagated(activation: str, grad: Tensor, b: Tensor, pres: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients of a layer's pre-activations, if that of its output is grad @ b."""
    settings, inputs = backward_call(activation, grad, b, pres)
    if torch.is_grad_enabled() or operator.is_tracing_apart() or not dispatch.runs_own(settings, inputs):
        return pre_gradients(activation, operator.run(_GEMM, (grad, b)), *pres)
    return operator.run(settings, inputs, None, *_NO_SCALARS)
