"""A linear layer and its cross-entropy, a chunk of tokens at a time, in three GEMMs with the gradients.

A scalar loss has the same gradients whatever follows it, but for one factor. So the forward pass makes them
while it has each chunk's logits, and the backward pass applies the factor.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gemmery.ops.autocast import gemm_dtype
from gemmery.ops.dispatch import PLAIN_TYPES
from gemmery.ops.loss.call import Call, Criterion
from gemmery.ops.loss.operators import NAME, run, unfused
from gemmery.ops.loss.passes import padded
from gemmery.ops.operation import dtype_name, real_number
from gemmery.ops.options import check_choice
from gemmery.runtime import torch_private
from gemmery.values import dtypes


def _needs_unfused(call: Call) -> bool:
    """The operator has no rule for function transforms, nor for subclasses such as DTensor."""
    if torch.compiler.is_compiling():
        return False
    plain = all(x is None or type(x) in PLAIN_TYPES for x in call[:5])
    foreign = not (plain or torch_private.dispatch_mode_count())
    transformed = torch_private.transforming() or torch_private.in_forward_mode()
    return foreign or transformed or torch_private.jit_tracing()


def _error(message: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"gemmery.{NAME}: {message}")


def _check_tensors(named: dict[str, Tensor]) -> None:
    x, head = named["input"], named["linear_weight"]
    if not x.ndim or head.ndim != 2 or x.shape[-1] != head.shape[1] or not head.shape[0]:
        shapes = f"{tuple(x.shape)} and {tuple(head.shape)}"
        raise _error(f"input and linear_weight must be (..., K) and (classes, K), with a class, not {shapes}")
    if dtype_name(x.dtype) not in dtypes.FLOATS:
        raise _error(f"input must be {' or '.join(dtypes.FLOATS)}, not {dtype_name(x.dtype)}", TypeError)
    for name, tensor in named.items():
        if tensor.device != x.device:
            raise _error(f"input is on {x.device} but {name} is on {tensor.device}")
        if name in ("linear_weight", "linear_bias") and tensor.dtype != x.dtype:
            raise _error(f"input is {x.dtype} but {name} is {tensor.dtype}", TypeError)
        if name in ("linear_bias", "weight") and tensor.shape != head.shape[:1]:
            raise _error(f"{name} must have the shape ({head.shape[0]},), not {tuple(tensor.shape)}")
    if named["target"].dtype not in (torch.int64, torch.int32, torch.uint8):
        raise _error(f"target must hold the numbers of classes, not {named['target'].dtype}", TypeError)
    if named["target"].shape != x.shape[:-1]:
        raise _error(f"target must have the shape {tuple(x.shape[:-1])}, not {tuple(named['target'].shape)}")
    if "weight" in named and named["weight"].requires_grad and torch.is_grad_enabled():
        raise _error("the classes' weight has no gradient, so it must not require one")


def _checked_criterion(label_smoothing: Any, softcap: Any, temperature: Any) -> Criterion:
    found = Criterion(
        real_number(NAME, "label_smoothing", label_smoothing),
        0.0 if softcap is None else real_number(NAME, "softcap", softcap),
        real_number(NAME, "temperature", temperature),
    )
    if not 0 <= found.label_smoothing <= 1:
        raise _error(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    for name, value in (("softcap", softcap), ("temperature", temperature)):
        if value is not None and not 0 < value < math.inf:
            raise _error(f"{name} must be positive and finite, not {value}")
    return found


def checked_call(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Call:
    """From the arguments of `linear_cross_entropy`."""
    named = {"input": input, "linear_weight": linear_weight, "target": target}
    named |= {name: x for name, x in (("linear_bias", linear_bias), ("weight", weight)) if x is not None}
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise _error(f"{name} must be a tensor, not {type(x).__name__}", TypeError)
    if torch_private.autocasting():
        named |= {name: x.to(gemm_dtype(x)) for name, x in named.items() if name not in ("target", "weight")}
    _check_tensors(named)
    check_choice("reduction", reduction or "", ("mean", "sum", "none"))
    ignore_index = -100 if ignore_index is None else ignore_index
    if not isinstance(ignore_index, int):
        raise _error(f"ignore_index must be an int, not {type(ignore_index).__name__}", TypeError)
    criterion = _checked_criterion(label_smoothing, softcap, temperature)

    targets, summed = target.reshape(-1).long(), reduction != "none"
    rows = named["input"].reshape(targets.shape[0], input.shape[-1])
    layer = rows, named["linear_weight"], named.get("linear_bias")
    wants = [summed and torch.is_grad_enabled() and x is not None and x.requires_grad for x in layer]
    call = Call(*layer, targets, weight, None, ignore_index, *criterion, summed, wants, reduction == "mean")
    compiled = torch.compiler.is_compiling() or type(rows) not in PLAIN_TYPES
    return call if compiled or _needs_unfused(call) else padded(call)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """The cross entropy of a linear layer's output, in float32 or float64, computed in chunks of tokens.

    Args:
        input: (..., K).
        linear_weight, linear_bias: the layer's, of (classes, K) and (classes,).
        target: a class for each row of `input`.
        weight, reduction, ignore_index, label_smoothing: as in `torch.nn.functional.cross_entropy`.
        temperature, softcap: logits are divided by the first, and then become `softcap * tanh(z / softcap)`.

    Example:
        >>> hidden, head = torch.randn(8, 32), torch.nn.Linear(32, 100, bias=False)
        >>> gemmery.linear_cross_entropy(hidden, head.weight, torch.randint(100, (8,))).backward()
    """
    settings = reduction, ignore_index, label_smoothing, softcap, temperature
    call = checked_call(input, linear_weight, target, linear_bias, weight, *settings)
    loss = unfused(call) if _needs_unfused(call) else run(*call)[0]
    return loss if call.summed else loss.view(target.shape).clone()
