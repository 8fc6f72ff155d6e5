"""y + scaling * (x * mask) @ down.T @ up.T, for 16-bit activations and an adapter that may be float32.

The activations are multiplied as they lie in memory, and the result is rounded once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.families import lora
from gemmery.ops import dispatch, operator
from gemmery.ops.operation import Inputs, dtype_name
from gemmery.ops.quantized import training as frozen
from gemmery.ops.quantized.weight import Packed
from gemmery.planner import ahead
from gemmery.runtime import device as devices
from gemmery.runtime import torch_private
from gemmery.runtime.replay import Program
from gemmery.values.operand import Operand

Layout = tuple[tuple[int, ...], torch.dtype]
_FORWARD = "x", "down", "up", "mask", "y"
_BACKWARD = "x", "down", "up", "mask", "grad", "hidden", "base_grad"


def _operand(*tensors: Tensor | None) -> Operand:
    """Of contiguous tensors that share a dtype."""
    given = [x for x in tensors if x is not None]
    dtype = dtype_name(given[0].dtype).replace("bool", "uint8")
    return Operand(dtype, 0, 0, 1, math.gcd(16, *[x.data_ptr() for x in given]))


def facts_of(x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, *activations: Tensor | None) -> Any:
    """The fields of an `Adapter`, after its GPU."""
    operands = _operand(x, *activations), _operand(down, up), None if mask is None else _operand(mask)
    return down.shape[1], up.shape[0], down.shape[0], *operands


@functools.lru_cache(1024)
def _program(device: torch.device, results: tuple[str, ...], adds: bool, *facts: Any) -> Program:
    adapter = lora.Adapter(dispatch.gpu_for(device, "own"), *facts)  # type: ignore[arg-type]
    if ahead.speculates(adapter.gpu, "own"):
        ahead.compile_now(adapter.every_step(), adapter.gpu)
    if "out" in results:
        return Program(adapter.forward(), results, _FORWARD, adapter.gpu, device)
    return Program(adapter.backward("x_grad" in results, adds), results, _BACKWARD, adapter.gpu, device)


def _prepared(inputs: Inputs, results: dict[str, Layout], summed_width: int) -> dispatch.Call:
    """It returns these results, and then its scratch memory."""
    x, (rank, width), device = inputs[0], inputs[1].shape, inputs[0].device
    tokens = x.numel() // width
    results["partials"] = (tokens, lora.parts(summed_width), lora.padded_rank(rank)), torch.float32
    program = _program(device, tuple(results), inputs[-1] is not None, *facts_of(*inputs))
    allocators = [devices.allocator(*layout, device) for layout in results.values()]
    return program.call(allocators, True, lora.MOST_TOKENS - tokens)


def _hidden_shape(x: Tensor, down: Tensor) -> tuple[int, ...]:
    return *x.shape[:-1], 2 * lora.padded_rank(int(down.shape[0]))


def _offer_forward(inputs: Inputs, _: object) -> dispatch.Call:
    x, down, _, _, y = inputs
    results = {"out": (y.shape, y.dtype), "hidden": (_hidden_shape(x, down), x.dtype)}
    return _prepared(inputs, results, x.shape[-1])


def _offer_backward(wants_x: bool, inputs: Inputs, _: object) -> dispatch.Call:
    x, down, up, _, grad, hidden, _ = inputs
    like = {"x_grad": x} if wants_x else {}
    like |= {"down_grad": down, "up_grad": up, "hidden_grad": hidden}
    return _prepared(inputs, {role: (t.shape, t.dtype) for role, t in like.items()}, grad.shape[-1])


_BACKWARD_OFFERS = {wants_x: functools.partial(_offer_backward, wants_x) for wants_x in (False, True)}


def _run(offer: dispatch.Offer, tensors: Inputs, scaling: float) -> Any:
    """None if the kernels cannot read the tensors, or memory has run out."""
    return dispatch.attempt(offer, [x if x is None else x.contiguous() for x in tensors], None, scaling, 1)


def _forward(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, y: Tensor, scaling: float
) -> tuple[Tensor, Tensor]:
    if found := _run(_offer_forward, (x, down, up, mask, y), scaling):
        return found[:2]
    with torch_private.no_autocast():
        hidden = F.linear(dropped(x.float(), mask), down.float()) * scaling
        out = (y + F.linear(hidden, up.float())).to(y.dtype)
    hidden = F.pad(hidden, (0, lora.padded_rank(len(down)) - len(down)))
    return out.contiguous(), torch.cat((hidden, hidden - hidden.to(x.dtype)), -1).to(x.dtype)


def dropped(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _gradients_by_pytorch(tensors: Inputs, scaling: float) -> list[Tensor]:
    """These have gradients of their own, and take a batch of `grad`."""
    x, down, up, mask, grad, _, base_grad = tensors
    with torch_private.no_autocast():
        rows = dropped(x.float(), mask).reshape(-1, x.shape[-1])
        scaled = grad.reshape(-1, up.shape[0]).float() * scaling
        hidden, hidden_grad = rows @ down.float().T, scaled @ up.float()
        x_grad = dropped((hidden_grad @ down.float()).reshape(x.shape), mask)
        found = x_grad if base_grad is None else x_grad + base_grad, hidden_grad.T @ rows, scaled.T @ hidden
    return [part.to(like.dtype) for part, like in zip(found, (x, down, up), strict=True)]


def _gradients(*args: Any) -> list[Tensor]:
    """Of x if that is wanted, and of both matrices."""
    *tensors, scaling, wants_x = args
    if found := _run(_BACKWARD_OFFERS[wants_x], tensors, scaling):
        return list(found[:-2])
    return _gradients_by_pytorch(tensors, scaling)[not wants_x :]


def _three_gradients(tensors: Inputs, grad: Tensor, scaling: float, wants_x: bool) -> Sequence[Tensor | None]:
    if torch.is_grad_enabled() or torch_private.is_batched(grad) or torch_private.transforming():
        return _gradients_by_pytorch(tensors, scaling)
    found = (_GRADIENTS if operator.is_tracing() else _gradients)(*tensors, scaling, wants_x)
    return found if wants_x else (None, *found)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.scaling = inputs[5]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    *saved, hidden = ctx.saved_tensors
    found = _three_gradients((*saved, grad, hidden, None), grad, ctx.scaling, ctx.needs_input_grad[0])
    return *found, None, grad, None


_ADAPTER = "Tensor x, Tensor down, Tensor up, Tensor? mask"
OPERATOR = operator.define(
    "lora",
    f"({_ADAPTER}, Tensor y, float scaling) -> (Tensor, Tensor)",
    torch.no_grad()(_forward),
    lambda x, down, up, mask, y, _: (y.new_empty(y.shape), x.new_empty(_hidden_shape(x, down))),
)
_GRADIENTS = operator.define(
    "lora_gradients",
    f"({_ADAPTER}, Tensor grad, Tensor hidden, Tensor? base_grad, float scaling, bool wants_x) -> Tensor[]",
    torch.no_grad()(_gradients),
    lambda *args: [x.new_empty(x.shape) for x in args[not args[-1] : 3]],
)
_eager = operator.differentiable(OPERATOR, _forward, _remember, _backward)


class AdaptedLinear(torch.autograd.Function):
    """`adapted` with its frozen layer, in eager training. One node takes less host time than five.

    It takes x, down, up, the mask, the scaling, the layer's weight and bias, and whether the layer's GEMMs
    are `linear_node`'s.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, down, up, mask, ctx.scaling, weight, bias, ctx.own = args
        ctx.packed = weight if isinstance(weight, Packed) else None
        out, hidden = _forward(x, down, up, mask, frozen.product(x, weight, bias, ctx.own), ctx.scaling)
        ctx.save_for_backward(x, down, up, mask, hidden, weight.codes if ctx.packed else weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, hidden, weight), wants_x = ctx.saved_tensors, ctx.needs_input_grad[0]
        base_grad = frozen.input_gradient(grad, ctx.packed or weight, ctx.own) if wants_x else None
        return *_three_gradients((*saved, grad, hidden, base_grad), grad, ctx.scaling, wants_x), *[None] * 5


adapted_linear = torch_private.untransformed_apply(AdaptedLinear)


def takes(x: Tensor, down: Tensor, up: Tensor) -> bool:
    """Whether the kernels run an adapter of these shapes."""
    fits = down.ndim == up.ndim == 2 and down.shape == (up.shape[1], x.shape[-1])
    alike = down.dtype == up.dtype != torch.float64 and x.device == down.device == up.device
    return fits and alike and down.shape[0] <= lora.MOST_RANK and x.numel() > 0 and up.numel() > 0


def adapted(x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, y: Tensor, scaling: float) -> Tensor:
    """For tensors that it `takes`, where gemmery's kernels run. `y` has x's dtype and rows."""
    if operator.is_tracing():
        return OPERATOR(x, down, up, mask, y, scaling)[0]
    return (_eager if torch.is_grad_enabled() else _forward)(x, down, up, mask, y, scaling)[0]
