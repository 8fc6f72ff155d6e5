"""`torch.ops.gemmery.run`: every operation as one PyTorch operator, for calls that PyTorch must see.

Those are calls under `torch.compile`, `vmap` or a tracer. The operator's wrappers cost several times the host
time of the call itself, so the others go straight to `dispatch`, or by way of autograd alone.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from gemmery.front import dispatch
from gemmery.front.dispatch import Inputs
from gemmery.front.gradients import gradients, needs_values
from gemmery.front.options import thread
from gemmery.front.request import ADDENDS, FACTORS, INPUTS, Request, Settings, by_role

_library = torch.library.Library("gemmery", "DEF")
_library.define(
    f"run({', '.join(f'Tensor? {role}' for role in INPUTS)}, float alpha, float beta, "
    "str function, ScalarType? out_dtype, str? precision, str? activation, bool has_alpha) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.gemmery.run.default

_is_compiling = torch.compiler.is_dynamo_compiling
_autocasting = torch._C._is_any_autocast_enabled
_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing = torch._C._is_tracing


def run(
    settings: Settings, inputs: Inputs, out: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> Tensor:
    """Where every call of the API starts."""
    watched = _is_compiling() or _transforming() or _dispatch_modes() or _tracing()
    eager = not (watched or forward_ad._current_level >= 0)
    if eager and not _autocasting():
        result = dispatch.run(settings, inputs, out, alpha, beta)
        if result is not None:
            return result

    if not _is_compiling() and not _are_tensors(*inputs, out):
        Request.of(settings, inputs, out)  # says what is wrong
    if out is None and _autocasting() and settings.function != "axpy":
        settings, inputs = _autocast(settings, inputs)
    args = *inputs, *[None] * (len(INPUTS) - len(inputs)), alpha, beta, *settings
    if eager and out is None and dispatch.may_run_own(inputs[0].device, thread.options):
        result = GemmeryRun.apply(*args)
        if result is not None:
            return result

    if not _is_compiling():
        request = Request.of(settings, inputs, out)
        if _better_left_to_pytorch(request):
            with torch._C._DisableAutocast():
                return dispatch.vendor_call(request, thread.options)(inputs, out, alpha, beta)
    result = _operator(*args)
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise ValueError(f"gemmery.{settings.function}: out does not have the result's shape and format")
    return result if out is None else out.copy_(result)


def _are_tensors(first: Any, *optional: Any) -> bool:
    return isinstance(first, Tensor) and all(x is None or isinstance(x, Tensor) for x in optional)


def _better_left_to_pytorch(request: Request) -> bool:
    """Its own kernels would run anyway, or the operator has no rule for what surrounds the call."""
    plain = all(type(x) in dispatch.PLAIN_TYPES for x in request.inputs.values())
    if plain and not (dispatch.may_run_own(request.inputs["a"].device, thread.options) or _recording()):
        return True
    transforms = {layer.key() for layer in get_interpreter_stack() or ()} - {TransformType.Vmap}
    foreign = not (plain or torch.compiler.is_compiling() or _dispatch_modes())  # such as DTensor
    return bool(transforms) or foreign or forward_ad._current_level >= 0 or _tracing()


def _recording() -> bool:
    """Whether `gemmery.record` is watching, which must see a call whole."""
    return any(hasattr(torch._C._get_dispatch_stack_at(i), "workload") for i in range(_dispatch_modes()))


def _autocast(settings: Settings, inputs: Inputs) -> tuple[Settings, Inputs]:
    """As `torch.addmm` does. A float32 residual keeps its format and gives it to the result, as `+` would."""
    device_type = inputs[0].device.type
    if not torch.amp.is_autocast_available(device_type) or not torch.is_autocast_enabled(device_type):
        return settings, inputs
    dtype, cast = torch.get_autocast_dtype(device_type), list(inputs)
    for i, x in enumerate(inputs):
        if (
            x is None
            or INPUTS[i].startswith("scale")
            or x.dtype not in (torch.float16, torch.bfloat16, torch.float32)
        ):
            continue
        if INPUTS[i] == "residual" and x.dtype == torch.float32:
            settings = settings._replace(out_dtype=settings.out_dtype or torch.float32)
        elif inputs[0].itemsize > 1:
            cast[i] = x.to(dtype)
    return settings._replace(precision=None), cast


def _unpack(args: tuple[Any, ...]) -> tuple[Settings, Inputs, float, float]:
    count = len(INPUTS)
    return Settings(*args[count + 2 :]), args[:count], args[count], args[count + 1]


def _compute(*args: Any) -> Tensor | None:
    settings, inputs, alpha, beta = _unpack(args)
    with torch._C._DisableAutocast(), torch.set_grad_enabled(False):
        result = dispatch.run(settings, inputs, None, alpha, beta)
    # PyTorch's kernels may return a view, which autograd would not let the caller change in place.
    return result.detach() if result is not None and result._is_view() else result


def _describe(*args: Any) -> Tensor:
    request = Request.of(*_unpack(args)[:2])
    return args[0].new_empty(request.shape, dtype=request.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings, tensors, ctx.alpha, ctx.beta = _unpack(inputs)
    given = by_role(tensors)
    ctx.kept = needs_values(ctx.settings, given)
    ctx.save_for_backward(*map(given.get, ctx.kept))
    # The backward pass runs on another thread, and perhaps after an `options` block has ended.
    ctx.options = thread.options


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
    wanted = list(itertools.compress(INPUTS, ctx.needs_input_grad))
    before, thread.options = thread.options, ctx.options  # cheaper than `overridden`
    try:
        with torch._C._DisableAutocast():
            found = gradients(ctx.settings, inputs, ctx.alpha, ctx.beta, grad, wanted, run)
    finally:
        thread.options = before
    return *(found[role] if role in wanted else None for role in INPUTS), *[None] * (2 + len(ctx.settings))


class GemmeryRun(torch.autograd.Function):
    """The operator and its derivative without the dispatcher. Gives None wherever `dispatch.run` does."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor | None:
        result = _compute(*args)
        if result is not None:
            _remember(ctx, args, result)
        return result

    backward = staticmethod(_backward)


GemmeryRun.__name__ = _operator.name()  # what a profiler's trace calls it


def _mapped(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    """The rule for `vmap`: every input becomes a batch of matrices, with the mapped dimension in front."""
    settings, inputs, alpha, beta = _unpack(args)
    stacks = {
        role: x[None] if (dim := dims[INPUTS.index(role)]) is None else x.movedim(dim, 0)
        for role, x in by_role(inputs).items()
    }
    request = Request(settings, {role: x.new_empty(()).expand(x.shape[1:]) for role, x in stacks.items()})

    def widen(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])

    def lift(role: str, x: Tensor) -> Tensor:
        if request.signature.op == "axpy":
            return widen(x, request.shape)
        if role in ADDENDS:
            return widen(x, request.shape).expand(-1, *request.shape).reshape(len(x), *request.matrix_shape)
        if role not in FACTORS:
            x = x.reshape(len(x)) if request.inputs[role].numel() == 1 else x
        elif x.ndim == 2:
            x = x.unsqueeze(1 if role == "a" else 2)
        else:
            x = request.signature.orient({role: x})[role]
        return widen(x, request.matrix_shape)

    lifted = {role: lift(role, x) for role, x in stacks.items()}
    lifted |= {role: x.expand(info.batch_size, *x.shape[1:]) for role, x in lifted.items() if role in FACTORS}
    general = settings._replace(function=request.signature.op)
    result = _operator(*map(lifted.get, INPUTS), alpha, beta, *general)
    return result.reshape(info.batch_size, *request.shape), 0


_library.impl("run", _compute, "CompositeExplicitAutograd")
_library.impl("run", _describe, "Meta")
torch.library.register_autograd(_operator, _backward, setup_context=_remember, lib=_library)
torch.library.register_vmap(_operator, _mapped, lib=_library)
