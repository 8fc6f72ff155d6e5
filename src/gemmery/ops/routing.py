"""The steps around a layer's grouped products: sorting, spreading tokens to rows, gating, and collecting.

Each is written in PyTorch, and is an operator too, which runs one kernel and saves nothing large but its
input. Spreading and collecting are each other's gradient, so no backward pass needs an atomic sum.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.families import portable
from gemmery.families.portable.experts import rows as kernels
from gemmery.ops import dispatch
from gemmery.ops.grouped import matrices_of
from gemmery.ops.options import current_options
from gemmery.ops.pointwise import evaluate
from gemmery.runtime import replay, torch_private
from gemmery.runtime.triton_kernel import Call
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import weighted_gate, weighted_gate_gradients


class Steps(NamedTuple):
    """A pair is a token and one of its experts. Sorted row i belongs to pair `order[i]`.

    `places` has each pair's row, or ~row if its expert is unknown. Those rows come after the last of `ends`.
    """

    sort: Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]  # to ends, order and places
    spread: Callable[[Tensor, Tensor, Tensor], Tensor]  # tokens, order and places, to rows
    gate: Callable[[Tensor, Tensor, Tensor, str | None], Tensor]  # both halves, scales, order and activation
    # Rows, order and places, to tokens. Scales may follow where no gradient is needed.
    collect: Callable[..., Tensor]


def _sort(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    known = (experts >= 0) & (experts < count)
    numbers, order = experts.where(known, count).flatten().sort(stable=True)
    arange = functools.partial(torch.arange, device=experts.device)
    ends = torch.searchsorted(numbers, arange(count, dtype=numbers.dtype), right=True, out_int32=True)
    rows = arange(order.shape[0], dtype=torch.int32)
    places = rows.scatter(0, order, rows).view(experts.shape)
    return ends, order.int(), places.where(known, ~places).contiguous()


def _spread(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return x[order // max(places.shape[1], 1)]


def sorted_scales(scales: Tensor, order: Tensor) -> Tensor:
    """As a column. Each is taken once, so that no two gradients are added."""
    return scales.flatten().gather(0, order.long())[:, None]


def _gate_inputs(both: Tensor, scales: Tensor, order: Tensor) -> dict[str, Tensor]:
    gate, up = both.tensor_split(2, 1)
    return {"gate": gate, "up": up, "scale": sorted_scales(scales, order)}


def _gate(both: Tensor, scales: Tensor, order: Tensor, activation: str | None) -> Tensor:
    return evaluate(weighted_gate(activation), _gate_inputs(both, scales, order))[0].to(both.dtype)


def _gate_gradients(
    both: Tensor, scales: Tensor, order: Tensor, grad: Tensor, activation: str | None
) -> tuple[Tensor, Tensor]:
    """By the derivative's formula, since autograd is switched off inside an operator."""
    inputs = _gate_inputs(both.to(torch.promote_types(both.dtype, torch.float32)), scales, order)
    *halves, terms = evaluate(weighted_gate_gradients(activation), inputs | {"grad": grad})
    sums = terms.sum(1).to(scales.dtype)
    return torch.cat(halves, 1).to(both.dtype), sums.scatter(0, order.long(), sums).view(scales.shape)


def _collect(rows: Tensor, order: Tensor, places: Tensor, scales: Tensor | None = None) -> Tensor:
    """The rows of unknown experts are zero, since grouped products have made them."""
    terms = rows[places.where(places >= 0, ~places)]
    if scales is not None:
        terms = terms * scales.where(places >= 0, 0)[..., None]
    return terms.sum(1).to(rows.dtype)


PYTORCH = Steps(_sort, _spread, _gate, _collect)


def _gpu(x: Tensor, pairs: Tensor) -> Gpu | None:
    """What runs the kernels, if anything does."""
    options = current_options()
    gpu = dispatch.gpu_for(x.device, options.backend) if dispatch.may_run_own(x.device, options) else None
    fits = x.numel() and 0 < pairs.numel() < kernels.PAIR_LIMIT
    return gpu if gpu and fits and not portable.missing(gpu) else None


def _launch(call: Call, gpu: Gpu, *tensors: Tensor) -> None:
    key = call, tensors[0].device
    launch = dispatch.calls.get(key) or dispatch.remember(key, replay.bind_triton(call, gpu, key[1]))
    launch(tensors, 1, 1)


def _sorted_blanks(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    new = functools.partial(experts.new_empty, dtype=torch.int32)
    return new(count), new(experts.numel()), new(experts.shape)


def _sort_kernel(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    if not (gpu := _gpu(experts, experts)):
        return _sort(experts, count)
    experts, results = experts.contiguous(), _sorted_blanks(experts, count)
    _launch(kernels.sort(gpu, matrices_of(experts.view(-1)), experts.numel(), count), gpu, experts, *results)
    return results


def _spread_blank(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(order.shape[0], x.shape[1])


def _spread_kernel(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    if not (gpu := _gpu(x, order)):
        return _spread(x, order, places).contiguous()
    rows, (tokens, top) = _spread_blank(x, order, places), places.shape
    _launch(kernels.spread(gpu, matrices_of(x), tokens, top, x.shape[1]), gpu, x, places, rows)
    return rows


def _collect_blank(rows: Tensor, order: Tensor, places: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


def _collect_kernel(rows: Tensor, order: Tensor, places: Tensor, scales: Tensor | None = None) -> Tensor:
    if not (gpu := _gpu(rows, order)):
        return _collect(rows, order, places, scales).contiguous()
    out, (tokens, top) = _collect_blank(rows, order, places), places.shape
    extra = [] if scales is None else [scales.contiguous()]
    sizes = tokens, top, rows.shape[1]
    call = kernels.collect(gpu, matrices_of(rows), matrices_of(out), *sizes, *map(matrices_of, extra))
    _launch(call, gpu, rows, places, out, *extra)
    return out


def _gate_blank(both: Tensor, *_: Any) -> Tensor:
    return both.new_empty(both.shape[0], both.shape[1] // 2)


def _gate_kernel(both: Tensor, scales: Tensor, order: Tensor, activation: str | None) -> Tensor:
    if not (gpu := _gpu(both, order)):
        return _gate(both, scales, order, activation).contiguous()
    both, scales, out = both.contiguous(), scales.contiguous(), _gate_blank(both)
    call = kernels.gate(gpu, matrices_of(both), matrices_of(scales), out.shape[0], out.shape[1], activation)
    _launch(call, gpu, both, scales, order, out)
    return out


def _gate_gradient_blanks(both: Tensor, scales: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return both.new_empty(both.shape), scales.new_empty(scales.shape)


def _gate_gradients_kernel(
    both: Tensor, scales: Tensor, order: Tensor, grad: Tensor, activation: str | None
) -> tuple[Tensor, Tensor]:
    both, scales, grad = (x.contiguous() for x in (both, scales, grad))
    results = _gate_gradient_blanks(both, scales)
    if not (gpu := _gpu(both, order)):
        found = _gate_gradients(both, scales, order, grad, activation)
        return results[0].copy_(found[0]), results[1].copy_(found[1])
    operands = matrices_of(both), matrices_of(scales), matrices_of(grad)
    call = kernels.gate_gradients(gpu, *operands, grad.shape[0], grad.shape[1], activation)
    _launch(call, gpu, both, scales, order, grad, *results)
    return results


_library = torch.library.Library("gemmery_routing", "FRAGMENT")  # tools take all of "gemmery" for operations


def _define(name: str, kernel: Callable[..., Any], blanks: Callable[..., Any]) -> Any:
    schema = torch.library.infer_schema(kernel, mutates_args=())
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, blanks, "Meta")
    return getattr(torch.ops.gemmery_routing, name).default


OPERATORS = Steps(
    _define("sort_pairs", _sort_kernel, _sorted_blanks),
    _define("spread_rows", _spread_kernel, _spread_blank),
    _define("gate_rows", _gate_kernel, _gate_blank),
    _define("collect_rows", _collect_kernel, _collect_blank),
)
_gate_gradients_operator = _define("gate_rows_backward", _gate_gradients_kernel, _gate_gradient_blanks)


def _save_routing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _adjoint(other: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return other(grad, *ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 1)


def _save_gate(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _gate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The kernel has no gradient of its own, so a second derivative goes through PyTorch."""
    gradients: Any = _gate_gradients if torch.is_grad_enabled() else _gate_gradients_operator
    return *gradients(*ctx.saved_tensors, grad, ctx.activation), None, None


for _operator, _backward, _save in (
    (OPERATORS.spread, functools.partial(_adjoint, OPERATORS.collect), _save_routing),
    (OPERATORS.collect, functools.partial(_adjoint, OPERATORS.spread), _save_routing),
    (OPERATORS.gate, _gate_backward, _save_gate),
):
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=_library)  # type: ignore[arg-type]


def steps_for(*tensors: Tensor) -> Steps:
    """The operators have no rules for function transforms, tracers or tensor subclasses."""
    if torch.compiler.is_dynamo_compiling():
        return OPERATORS
    if torch_private.transforming() or torch_private.in_forward_mode() or torch_private.jit_tracing():
        return PYTORCH
    plain = all(type(x) in dispatch.PLAIN_TYPES for x in tensors)
    # A checkpoint's two passes must save the same tensors, though their options may differ.
    wanted = (
        dispatch.may_run_own(tensors[0].device, current_options()) or torch_private.saved_tensors_are_hooked()
    )
    return OPERATORS if plain and wanted else PYTORCH
