"""The loss as PyTorch operators, with their derivatives, and as a list of GEMMs for the tools."""

from itertools import compress
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops import operator
from gemmery.ops.loss import fused_softmax, separate_softmax
from gemmery.ops.loss.call import Call, Results, options_for
from gemmery.ops.operation import Inputs, Operation, Run, Settings
from gemmery.ops.options import Using
from gemmery.runtime import torch_private

NAME = "linear_cross_entropy"
_ROUND_TOKENS = 1024


def _algorithm(sortable: bool, x: Tensor, head: Tensor) -> ModuleType:
    return fused_softmax if sortable and fused_softmax.takes(x, head) else separate_softmax


def padded(call: Call) -> Call:
    """With ignored tokens up to a round number, so that batches of changing lengths repeat their calls.

    Only where the GEMMs skip those tokens.
    """
    tokens = len(call.x)
    missing = -tokens % min(_ROUND_TOKENS, 1 << (tokens - 1).bit_length())
    if not missing:
        return call
    with Using(options_for(call.x)):
        if _algorithm(call.sortable, call.x, call.head) is not fused_softmax:
            return call
    x, target = F.pad(call.x, (0, 0, 0, missing)), F.pad(call.target, (0, missing), value=call.ignore_index)
    return call._replace(x=x, target=target)


def _forward(call: Call, algorithm: ModuleType, run: Run) -> Results:
    found, x = Results.blank(call), call.x
    rows = min(call.chunk_tokens, x.shape[0])
    workspace = found.held if call.keeps_logits else x.new_empty(rows, call.pitch)
    algorithm.forward(call, found, workspace, run)
    if call.sortable:
        found.x_grad[-1:].zero_()
    return found


def _compute(*args: Any) -> tuple[Tensor, ...]:
    call = Call(*args)
    with Using(options_for(call.x)), torch_private.no_autocast(), torch.no_grad():
        return tuple(_forward(call, _algorithm(call.sortable, call.x, call.head), operator.run))


def _head_gradient(held: Tensor, rows: Tensor, counts: Tensor, factor: Tensor, classes: int) -> Tensor:
    """Of a sortable call that has kept its logits. Either forward pass leaves what either GEMM needs."""
    with Using(options_for(rows)), torch_private.no_autocast():
        algorithm = _algorithm(True, rows, held)
        return algorithm.head_gradient(held[:, :classes], rows, counts, factor, operator.run)


def dry_run(call: Call, backward: bool = False) -> list[Operation]:
    """The GEMMs that a call would run, on meta tensors. With kept logits, the backward pass has one."""
    operations = []

    def note(settings: Settings, inputs: Inputs, out: Tensor | None, *_: float) -> Tensor:
        operations.append(operation := Operation.of(settings, inputs, out))
        operation.device = call.x.device
        return operation.out_or_stand_in()

    def on_meta(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    with Using(options_for(call.x)), torch.no_grad():
        algorithm = _algorithm(call.sortable, call.x, call.head)
        meta = Call._make(on_meta(x) if isinstance(x, Tensor) else x for x in call)
        found = _forward(meta, algorithm, note)
        if backward and call.keeps_logits:
            rows = found.rows if call.sortable else meta.x[None]
            algorithm.head_gradient(found.held[:, : len(call.head)], rows, found.counts, found.factor, note)
    return operations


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


def _needs_operator() -> bool:
    """`gemmery.record` is to see the backward pass's GEMM itself."""
    return torch.compiler.is_dynamo_compiling() or (operator.is_tracing() and not operator.only_recording())


def _gradients(call: Call, found: Results, factor: Tensor) -> list[Tensor | None]:
    x, (wants_x, wants_head, wants_bias), x_grad, head_grad = call.x, call.wants, None, None
    if call.keeps_logits and call.sortable:
        multiply = _head_operator if _needs_operator() else _head_gradient
        head_grad = multiply(found.held, found.rows, found.counts, factor, call.head.shape[0])
    elif call.keeps_logits:
        logits = found.held[:, : call.head.shape[0]]
        head_grad = separate_softmax.head_gradient(logits, x[None], found.counts, factor, operator.run)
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
            return _unfused_gradients(call, upstream)
        if call.summed:
            found = Results(upstream, *saved[5:])
            return _gradients(call, found, found.factor * upstream[:1].sum())  # equal for all tokens
        found = Results(*run(*call._replace(upstream=upstream)))
        return _gradients(call, found, found.factor)

    with Using(ctx.options), torch_private.no_autocast():
        return *torch_private.for_each_gradient(gradients, upstream), *[None] * 9


def unfused(call: Call) -> Tensor:
    """Each token's loss as PyTorch computes it, from the whole logits."""
    return F.cross_entropy(
        call.criterion.squashed(F.linear(call.x, call.head, call.bias).to(call.wide)),
        call.target,
        None if call.class_weights is None else call.class_weights.to(call.wide),
        ignore_index=call.ignore_index,
        reduction="none",
        label_smoothing=call.label_smoothing,
    )


def _unfused_gradients(call: Call, upstream: Tensor) -> list[Tensor | None]:
    layer = dict(zip(Call._fields, call[:3], strict=False))
    wanted = [*compress(layer, call.wants)]
    found = operator.recomputed(lambda given: unfused(call._replace(**given)), layer, wanted, upstream)
    return [found.get(name) for name in layer]


OPERATOR = operator.define(
    NAME,
    "(Tensor x, Tensor head, Tensor? bias, Tensor target, Tensor? class_weights, Tensor? upstream, "
    "int ignore_index, float label_smoothing, float softcap, float temperature, bool summed, bool[] wants) "
    f"-> ({', '.join(['Tensor'] * len(Results._fields))})",
    _compute,
    lambda *args: tuple(Results.blank(Call(*args))),
)
_eager = operator.differentiable(OPERATOR, _compute, _remember, _backward)
_head_operator = operator.define(
    "head_gradient",
    "(Tensor held, Tensor rows, Tensor counts, Tensor factor, SymInt classes) -> Tensor",
    _head_gradient,
    lambda _, rows, *rest: rows.new_empty(rest[-1], rows.shape[2]),
)


def run(*args: Any) -> tuple[Tensor, ...]:
    """From the fields of a `Call` to those of its `Results`."""
    return (OPERATOR if operator.is_tracing() or args[0].is_meta else _eager)(*args)
