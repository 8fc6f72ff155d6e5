"""A linear layer and its cross-entropy, a chunk of tokens at a time, in three products with the gradients.

A scalar loss has the same gradients whatever follows it, but for one factor. So the forward pass makes them
while it has each chunk's logits, and the backward pass applies the factor.
"""

import math
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops import loss_sorted, operator
from gemmery.ops.dispatch import PLAIN_TYPES
from gemmery.ops.gemm import gemm, matmul
from gemmery.ops.loss_call import Call, Results, options_for
from gemmery.ops.loss_rows import Criterion, cross_entropy_
from gemmery.ops.operation import dtype_name, real_number
from gemmery.ops.options import Using, check_choice
from gemmery.runtime import torch_private
from gemmery.values import dtypes
from gemmery.values.counted import LEAST_COUNT

_NAME = "linear_cross_entropy"


def _in_order(call: Call, workspace: Tensor, found: Results) -> None:
    """For any call and any GPU. The softmax is a pass of its own."""
    x, head, step, (tokens, classes) = call.x, call.head, call.chunk_tokens, (len(call.x), len(call.head))
    losses, (wants_x, wants_head, wants_bias) = found.losses, call.wants
    labels = call.labels(found.factor)
    if wants_bias:
        found.bias_grad.zero_()
    for first in range(0, tokens, step):
        rows, padded = slice(first, min(first + step, tokens)), workspace[: tokens - first]
        logits = gemm(x[rows], head.T, bias=call.bias, out=padded[:, :classes])
        cross_entropy_(padded, classes, labels.of(rows), call.criterion, any(call.wants), losses[rows])
        if wants_x:
            matmul(logits, head, out=found.x_grad[rows], out_dtype=call.wide)
        if wants_head and not call.keeps_logits:
            gemm(logits.T, x[rows], found.held if first else None, out=found.held, out_dtype=call.wide)
        if wants_bias:
            found.bias_grad.add_(logits.sum(0, dtype=call.wide))
    if call.sortable:
        torch.arange(tokens, out=found.places)
        if call.keeps_logits:
            found.rows[0].copy_(x)
            found.counts.zero_()[0].fill_(max(tokens, LEAST_COUNT))


def _compute(*args: Any) -> tuple[Tensor, ...]:
    call, found = Call(*args), Results.blank(*args)
    x, size = call.x, min(call.chunk_tokens, len(call.x))
    workspace = found.held if call.keeps_logits else x.new_empty(size, call.pitch)
    with Using(options_for(x)), torch_private.no_autocast(), torch.no_grad():
        if call.sortable and (gpu := loss_sorted.gpu_for(x := x.contiguous(), call.head)):
            loss_sorted.compute(call._replace(x=x), gpu, workspace, found)
        else:
            _in_order(call, workspace, found)
        if call.sortable:
            found.x_grad[-1:].zero_()
    return tuple(found)


def _head_gradient(held: Tensor, rows: Tensor, counts: Tensor, factor: Tensor, classes: int) -> Tensor:
    """Of a sortable call that has kept its logits."""
    logits = held[:, :classes]
    with Using(options_for(rows)), torch_private.no_autocast():
        if gpu := loss_sorted.gpu_for(rows, held):
            return loss_sorted.head_gradient(gpu, logits, rows, counts, factor)
        return gemm(logits.T, rows[0], scale_a=factor)


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, and rounded once."""
    if operator.is_tracing():
        return (grad * factor).to(dtype)
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.scalars, ctx.options = inputs[6:], options_for(inputs[0])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(call: Call, found: Results, factor: Tensor) -> list[Tensor | None]:
    x, (wants_x, wants_head, wants_bias), x_grad, head_grad = call.x, call.wants, None, None
    if call.keeps_logits and call.sortable:
        multiply = _head_operator if _needs_operators(x) else _head_gradient
        head_grad = multiply(found.held, found.rows, found.counts, factor, call.head.shape[0])
    elif call.keeps_logits:
        logits = found.held[:, : call.head.shape[0]]
        wide = x.dtype == torch.float64  # scales are float32
        head_grad = matmul(logits.T, x) * factor if wide else gemm(logits.T, x, scale_a=factor)
    elif wants_head:
        head_grad = _scaled(found.held, factor, x.dtype)
    if wants_x:
        x_grad = _scaled(found.x_grad, factor, x.dtype)
        x_grad = x_grad.index_select(0, found.places) if call.sortable else x_grad
    return [x_grad, head_grad, _scaled(found.bias_grad, factor, x.dtype) if wants_bias else None]


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(Call._fields)
    saved = ctx.saved_tensors
    call = Call(*saved[:5], None, *ctx.scalars)._replace(wants=list(ctx.needs_input_grad[:3]))  # type: ignore[call-arg]

    def gradients(upstream: Tensor) -> list[Tensor | None]:
        if torch.is_grad_enabled() or torch_private.transforming():
            return _two_calls_gradients(call, upstream)
        if call.summed:
            found = Results(upstream, *saved[5:])
            return _gradients(call, found, found.factor * upstream[:1].sum())  # all tokens have the same
        found = Results(*_run(*call._replace(upstream=upstream)))
        return _gradients(call, found, found.factor)

    with Using(ctx.options), torch_private.no_autocast():
        return *torch_private.for_each_gradient(gradients, upstream), *[None] * 9


def _two_calls(call: Call) -> Tensor:
    """Each token's loss as PyTorch computes it, from the whole logits."""
    return F.cross_entropy(
        call.criterion.squashed(F.linear(call.x, call.head, call.bias).to(call.wide)),
        call.target,
        None if call.class_weights is None else call.class_weights.to(call.wide),
        ignore_index=call.ignore_index,
        reduction="none",
        label_smoothing=call.label_smoothing,
    )


def _two_calls_gradients(call: Call, upstream: Tensor) -> list[Tensor | None]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or the gradient of a tied head would include the path through x, and autograd add it again.
        layer = [None if x is None else x.view_as(x) for x in call[:3]]
        losses, wanted = _two_calls(Call._make([*layer, *call[3:]])), [*compress(layer, call.wants)]
        found = iter(torch.autograd.grad(losses, wanted, upstream, create_graph=differentiable))  # type: ignore[arg-type]
    return [next(found) if wants else None for wants in call.wants]


class _Eager(torch.autograd.Function):
    """The operator without the dispatcher, so that `gemmery.record` sees its products."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        _remember(ctx, args, results := _compute(*args))
        return results

    backward = staticmethod(_backward)


_Eager.__name__ = f"gemmery::{_NAME}"  # what a profiler's trace calls it
_library = torch.library.Library("gemmery", "FRAGMENT")
_library.define(
    f"{_NAME}(Tensor x, Tensor head, Tensor? bias, Tensor target, Tensor? class_weights, Tensor? upstream, "
    "int ignore_index, float label_smoothing, float softcap, float temperature, bool summed, bool[] wants) "
    f"-> ({', '.join(['Tensor'] * len(Results._fields))})",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = getattr(torch.ops.gemmery, _NAME).default
_library.impl(_NAME, _compute, "CompositeExplicitAutograd")
_library.impl(_NAME, lambda *args: tuple(Results.blank(*args)), "Meta")
torch.library.register_autograd(_operator, _backward, setup_context=_remember, lib=_library)
_library.define(
    "head_gradient(Tensor held, Tensor rows, Tensor counts, Tensor factor, SymInt classes) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_head_operator = torch.ops.gemmery.head_gradient.default
_library.impl("head_gradient", _head_gradient, "CompositeExplicitAutograd")
_library.impl("head_gradient", lambda _, rows, *rest: rows.new_empty(rest[-1], rows.shape[2]), "Meta")


def _needs_operators(x: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or x.is_meta:
        return True
    return operator.is_tracing() and not operator.only_recording()


def _run(*args: Any) -> tuple[Tensor, ...]:
    return (_operator if _needs_operators(args[0]) else _Eager.apply)(*args)


def _needs_two_calls(tensors: list[Tensor]) -> bool:
    """The operator has no rule for function transforms, nor for subclasses such as DTensor."""
    if torch.compiler.is_compiling():
        return False
    foreign = not (all(type(x) in PLAIN_TYPES for x in tensors) or torch_private.dispatch_mode_count())
    return (
        foreign
        or torch_private.transforming()
        or torch_private.in_forward_mode()
        or torch_private.jit_tracing()
    )


def _error(message: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"gemmery.{_NAME}: {message}")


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
        real_number(_NAME, "label_smoothing", label_smoothing),
        0.0 if softcap is None else real_number(_NAME, "softcap", softcap),
        real_number(_NAME, "temperature", temperature),
    )
    if not 0 <= found.label_smoothing <= 1:
        raise _error(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    for name, value in (("softcap", softcap), ("temperature", temperature)):
        if value is not None and not 0 < value < math.inf:
            raise _error(f"{name} must be positive and finite, not {value}")
    return found


def _as_autocast(named: dict[str, Tensor]) -> dict[str, Tensor]:
    device_type = named["input"].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return named
    dtype, layer = torch.get_autocast_dtype(device_type), ("input", "linear_weight", "linear_bias")
    narrow = (torch.float16, torch.bfloat16, torch.float32)
    return {name: x.to(dtype) if name in layer and x.dtype in narrow else x for name, x in named.items()}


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
    """cross_entropy(linear(input, linear_weight, linear_bias), target, weight) in float32, or float64.

    `input` is (..., K), and `target` holds a class for each of its rows. Logits are divided by `temperature`,
    and then capped as `softcap * tanh(z / softcap)`.
    """
    named = {"input": input, "linear_weight": linear_weight, "target": target}
    named |= {name: x for name, x in (("linear_bias", linear_bias), ("weight", weight)) if x is not None}
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise _error(f"{name} must be a tensor, not {type(x).__name__}", TypeError)
    named = _as_autocast(named)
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
    args = *layer, targets, weight, None, ignore_index, *criterion, summed, wants
    losses = _two_calls(Call(*args)) if _needs_two_calls([*named.values()]) else _run(*args)[0]
    if reduction != "mean":
        return losses.sum() if summed else losses.view(target.shape).clone()
    counted = targets != ignore_index
    if weight is not None:
        counted = weight.to(losses.dtype)[targets.clamp(0, weight.shape[0] - 1)] * counted
    total = counted.sum()
    nothing = total == 0  # as in PyTorch, the mean is then NaN and its gradients are zero
    return (losses.sum() / (total + nothing)).masked_fill(nothing, math.nan)
