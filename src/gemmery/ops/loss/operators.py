"""The loss as PyTorch operators, with their derivatives."""

from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.families.softmax import sorting
from gemmery.ops import operator
from gemmery.ops.loss import passes, separate_softmax
from gemmery.ops.loss.call import Call, Results, options_for
from gemmery.ops.loss.launches import kernel
from gemmery.ops.options import Using, current_options
from gemmery.runtime import torch_private

NAME = "linear_cross_entropy"


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, and rounded once."""
    if operator.is_tracing():
        return (grad * factor).to(dtype)
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.scalars, ctx.options = inputs[6:], current_options()
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _unsorted(call: Call, found: Results, factor: Tensor) -> Tensor:
    """The input's gradient, for a sortable call."""
    x, places = call.x, found.places
    if not operator.is_tracing() and x.numel():
        tensors = found.x_grad, places, factor, (out := x.new_empty(x.shape))
        if kernel(operator.run, sorting.unsort_rows, (call.tokens, x.shape[1]), tensors, x.shape[0]):
            return out
    places = places[: x.shape[0]]
    return _scaled(found.x_grad[places], factor, x.dtype).masked_fill(places[:, None] < 0, 0)


def _gradients(call: Call, found: Results, factor: Tensor) -> list[Tensor | None]:
    x, (wants_x, wants_head, wants_bias), x_grad, head_grad = call.x, call.wants, None, None
    sortable, keeps = call.sortable, call.keeps_logits
    if keeps and sortable:
        multiply = _head_operator if operator.is_tracing_apart() else passes.head_gradient
        head_grad = multiply(found.held, found.rows, found.counts, factor, call.head.shape[0])
    elif keeps:
        logits, rows = found.held[:, : call.head.shape[0]], passes.padded_rows(call)
        with Using(options_for(x)):
            head_grad = separate_softmax.head_gradient(logits, rows, found.counts, factor, operator.run)
    elif wants_head:
        head_grad = _scaled(found.held, factor, x.dtype)
    if wants_x and sortable:
        x_grad = _unsorted(call, found, factor)
    elif wants_x:
        x_grad = _scaled(found.x_grad[: x.shape[0]], factor, x.dtype)
    return [x_grad, head_grad, _scaled(found.bias_grad, factor, x.dtype) if wants_bias else None]


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = ctx.saved_tensors
    call = Call(*saved[:5], None, *ctx.scalars)._replace(wants=list(ctx.needs_input_grad[:3]))  # type: ignore[call-arg]

    def gradients(upstream: Tensor) -> list[Tensor | None]:
        if torch.is_grad_enabled() or torch_private.transforming():
            return _unfused_gradients(call, upstream)
        if call.summed:
            found = Results(upstream, *saved[5:])
            return _gradients(call, found, found.factor * upstream)
        found = Results(*run(*call._replace(upstream=upstream)))
        return _gradients(call, found, found.factor)

    with Using(ctx.options), torch_private.no_autocast():
        found = torch_private.for_each_gradient(gradients, upstream)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def unfused(call: Call) -> Tensor:
    """The loss as PyTorch computes it, from the whole logits."""
    losses = F.cross_entropy(
        call.criterion.squashed(F.linear(call.x, call.head, call.bias).to(call.wide)),
        call.target,
        None if call.class_weights is None else call.class_weights.to(call.wide),
        ignore_index=call.ignore_index,
        reduction="none",
        label_smoothing=call.label_smoothing,
    )
    if not call.averaged:
        return losses.sum() if call.summed else losses
    nothing = (total := call.counted_weight()) == 0
    return (losses.sum() / (total + nothing)).masked_fill(nothing, torch.nan)


def _unfused_gradients(call: Call, upstream: Tensor) -> list[Tensor | None]:
    layer = dict(zip(Call._fields, call[:3], strict=False))
    wanted = [*compress(layer, call.wants)]
    found = operator.recomputed(lambda given: unfused(call._replace(**given)), layer, wanted, upstream)
    return [found.get(name) for name in layer]


OPERATOR = operator.define(
    NAME,
    "(Tensor x, Tensor head, Tensor? bias, Tensor target, Tensor? class_weights, Tensor? upstream, "
    "int ignore_index, float label_smoothing, float softcap, float temperature, bool summed, bool[] wants, "
    f"bool averaged=False, int padding=0) -> ({', '.join(['Tensor'] * len(Results._fields))})",
    passes.compute,
    lambda *args: tuple(Results.blank(Call(*args))),
)
_eager = operator.differentiable(OPERATOR, passes.compute, _remember, _backward)
_head_operator = operator.define(
    "head_gradient",
    "(Tensor held, Tensor rows, Tensor counts, Tensor factor, SymInt classes) -> Tensor",
    passes.head_gradient,
    lambda _, rows, *rest: rows.new_empty(rest[-1], rows.shape[2]),
)


def run(*args: Any) -> tuple[Tensor, ...]:
    """From the fields of a `Call` to those of its `Results`."""
    return (OPERATOR if operator.is_tracing() or args[0].is_meta else _eager)(*args)
