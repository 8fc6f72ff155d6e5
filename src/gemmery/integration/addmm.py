"""A layer's GEMM for training. It saves exactly what PyTorch's own saves, and in the same order.

Activation checkpointing pairs the tensors of its two passes by position, and each may take either path.
"""

from typing import Any

import torch
from torch import Tensor

from gemmery.ops import operator, training
from gemmery.ops.dense import laid_out_like
from gemmery.ops.operation import Settings
from gemmery.ops.options import Using, current_options
from gemmery.runtime import torch_private

_MATMUL, _GEMM = Settings("matmul"), Settings("gemm")


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if operator.is_tracing_apart() else operator.run(_MATMUL, (a, b))


class _Addmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bias: Tensor | None, a: Tensor, b: Tensor, activation: Any, *pres: Tensor
    ) -> Tensor:
        """If `a` is an activation or a gate of `pres`, its gradient goes straight to those."""
        wants_a, wants_b = ctx.needs_input_grad[1:3]
        saved = a if wants_b else None, b if wants_a else None
        ctx.order = -1 if bias is None else 1  # `mm` saves its second operand first, and `addmm` its first
        ctx.save_for_backward(*saved[:: ctx.order], *pres)
        ctx.options, ctx.like_b, ctx.activation = current_options(), b.stride(-1), activation
        with torch_private.no_autocast():
            y = operator.run(_GEMM, (a, b) if bias is None else (a, b, None, None, None, None, bias))
        return torch_private.as_base(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        (a, b), pres = saved[:2][:: ctx.order], saved[2:]

        def gradients(grad: Tensor) -> tuple[Tensor | None, ...]:
            a_grad = None if b is None or pres else _multiply(grad, b.t())
            pre_grads = training.backpropagated(ctx.activation, grad, b.t(), pres) if pres else ()
            b_grad = None if a is None else laid_out_like(ctx.like_b, a, grad, _multiply)
            return grad if ctx.needs_input_grad[0] else None, a_grad, b_grad, None, *pre_grads

        with Using(ctx.options), torch_private.no_autocast():
            return tuple(torch_private.for_each_gradient(gradients, grad))


_Addmm.__name__ = "gemmery::addmm"  # what a profiler's trace calls it


def saves_as_pytorch(x: Tensor) -> bool:
    """PyTorch saves other tensors for an input that does not fold into a matrix."""
    return x.ndim == 2 or (x.ndim > 2 and x.is_contiguous())


def addmm(bias: Tensor | None, x: Tensor, b: Tensor) -> Tensor:
    """x @ b + bias"""
    if x.ndim == 2:
        return _Addmm.apply(bias, x, b, None)
    return _Addmm.apply(bias, torch.atleast_2d(x).flatten(0, -2), b, None).view(*x.shape[:-1], b.shape[1])


def addmm_after(bias: Tensor | None, kept: training.Kept, b: Tensor) -> Tensor:
    """The same for the output of a layer before it, which nothing else may use."""
    return _Addmm.apply(bias, kept.output, b, kept.activation, *kept.pres)
