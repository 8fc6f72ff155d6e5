"""A frozen quantized layer in eager training: one launch for the weight's values, then PyTorch's GEMM.

The backward pass needs those values anyway. Nothing here depends on the number of tokens, so a new one needs
no plan.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops import checkpoints, linear_node, operator
from gemmery.ops.autocast import autocast_dtype
from gemmery.ops.dispatch import PLAIN_TYPES
from gemmery.ops.options import current_options
from gemmery.ops.quantized.dequantizing import dequantize
from gemmery.ops.quantized.weight import Packed
from gemmery.planner import policy
from gemmery.runtime import torch_private


def product(x: Tensor, weight: Packed | Tensor, bias: Tensor | None, own: bool) -> Tensor:
    """`own` is whether the GEMM is `linear_node`'s."""
    with torch_private.no_autocast():
        values = dequantize(weight, x.dtype) if isinstance(weight, Packed) else weight
        return linear_node.product(x, values, bias, True) if own else F.linear(x, values, bias)


def input_gradient(grad: Tensor, weight: Packed | Tensor, own: bool) -> Tensor:
    with torch_private.no_autocast():
        values = dequantize(weight, grad.dtype) if isinstance(weight, Packed) else weight
        own = own and linear_node.is_plain_gradient(grad)
        return linear_node.product(grad.contiguous(), values, None, False) if own else grad @ values


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Packed) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(weight.codes)
        return torch_private.as_base(product(x, weight, bias, False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018  (it raises if the weight has been overwritten)
        wants_x, wants_bias, _ = ctx.needs_input_grad
        return (
            input_gradient(grad, ctx.weight, False) if wants_x else None,
            grad if wants_bias else None,
            None,
        )


_Linear.__name__ = "gemmery::dequantized_linear"  # what a profiler's trace calls it


def takes(x: Tensor, weight: Packed, adapted: bool = False) -> bool:
    """Otherwise the quantized GEMM is to run."""
    if type(x) not in PLAIN_TYPES or x.shape[-1:] != (weight.k,) or weight.activations:
        return False
    pays = policy.trains_dequantized(x.shape[:-1].numel(), weight.shape.numel(), adapted)
    return pays and x.is_floating_point() and current_options().by_default and not operator.is_tracing()


def linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    """None unless it `takes` them, or did in a checkpoint's first pass."""
    if not checkpoints.as_at_first(id(weight), takes(x, weight)):
        return None
    if (dtype := autocast_dtype(x)) and x.dtype != torch.float64:
        x, bias = x.to(dtype), bias if bias is None else bias.to(dtype)
    return _Linear.apply(x, bias, weight) if bias is None or bias.dtype == x.dtype else None
