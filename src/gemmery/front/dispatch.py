"""The call path. A call seen before costs one dictionary lookup, one allocation and its launches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery import planner
from gemmery.families import FAMILIES
from gemmery.front import reference
from gemmery.front.describe import Description, describe, tf32_allowed
from gemmery.front.options import BACKENDS, Options, check_choice, overridden, thread
from gemmery.front.request import FACTORS, INPUTS, Request, Settings, by_role
from gemmery.planner import stored
from gemmery.planner.calibration import shipped
from gemmery.runtime import device as devices
from gemmery.runtime import interpreter
from gemmery.runtime.strides import span
from gemmery.search.family import with_factors_swapped
from gemmery.values.gpu import Gpu

Inputs = Sequence[Any]  # in the order of INPUTS, with None for those not given
Call = Callable[[Inputs, Tensor | None, float, float], Tensor]

_MOST_CALLS = 8192  # prepared calls that a thread keeps; each takes a few kilobytes
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run(settings: Settings, inputs: Inputs, out: Tensor | None, alpha: float, beta: float) -> Any:
    """The result, or None for tensors that are more than their memory, such as those that need a gradient."""
    options = thread.options
    key: tuple[Any, ...] = (settings, options, stored.generation)
    x: Any
    for x in inputs if out is None else (out, ..., *inputs):
        if type(x) in PLAIN_TYPES:
            if (x.requires_grad and torch.is_grad_enabled()) or x.is_neg():
                return None
            try:
                key += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
            except RuntimeError:  # it is not dense
                return None
        elif x is None or x is ...:
            key += (x,)
        else:
            return None
    if torch.float32 in key:
        key += (tf32_allowed(),)

    calls = thread.calls
    call = calls.get(key)
    if call is None:
        if options.searches and devices.capturing():  # a later call will still be the first sight
            with overridden(searches=False):
                return run(settings, inputs, out, alpha, beta)
        call = _prepare(Request.of(settings, inputs, out), options)
        if len(calls) >= _MOST_CALLS:
            del calls[next(iter(calls))]
        calls[key] = call
    return call(inputs, out, alpha, beta)


def gpu_for(device: torch.device, backend: str) -> Gpu | None:
    """What would run gemmery's own kernels for tensors on `device`."""
    check_choice("GEMMERY_BACKEND", backend, BACKENDS)
    if device.type != "cpu" or backend != "own":
        return devices.gpu_of(device)
    if devices.default().type != "cpu" and not interpreter.active():
        return None
    if not interpreter.switch_on():
        raise RuntimeError(
            "without a GPU the backend 'own' needs Triton's interpreter, but Triton is already imported; "
            "set GEMMERY_BACKEND=own and import gemmery first"
        )
    return devices.INTERPRETER


def may_run_own(device: torch.device, options: Options) -> bool:
    """Whether any product on this device would run gemmery's own kernels."""
    return _may_run_own(device, options, stored.generation)


@functools.lru_cache(64)
def _may_run_own(device: torch.device, options: Options, generation: int) -> bool:
    gpu = None if options.backend == "vendor" else gpu_for(device, options.backend)
    insists = options.backend == "own" or options.batch_invariant or options.searches
    return gpu is not None and (insists or gpu.name in shipped().gpus or stored.knows(gpu))


def described(request: Request, options: Options) -> Description:
    fresh = torch.empty(request.shape, dtype=request.dtype, device="meta")
    return describe(request, fresh if request.out is None else request.out, options)


def _prepare(request: Request, options: Options) -> Call:
    gpu, description = gpu_for(request.inputs["a"].device, options.backend), described(request, options)
    if gpu and options.backend != "vendor" and 0 in request.shape:
        return _own_call(request, lambda *_: None)
    if gpu and options.searches and not description.scattered:
        from gemmery.front.searching import tuner

        tuner.on_first_sight(description.problem, request.inputs["a"].device, options.backend)
    plan = options.plan(description.problem, gpu)
    if gpu is None or plan.family == planner.VENDOR:
        return vendor_call(request.hollow(), options)
    if description.scattered:
        return _gathering_call(request.hollow(), description.scattered)
    with devices.selected(request.inputs["a"].device):
        launch = FAMILIES[plan.family].build(plan.applied_to(description.problem), gpu, plan.config)
    if description.transposed:
        launch = with_factors_swapped(description.problem.transposed(), launch)
    return _own_call(request, launch)


def vendor_call(request: Request, options: Options) -> Call:
    compute, orient = reference.prepare(request, options), request.signature.orient

    def call(inputs: Inputs, out: Tensor | None, alpha: float, beta: float) -> Tensor:
        result = compute(orient(by_role(inputs)), alpha, beta)
        return result.contiguous() if out is None else out.copy_(result)

    return call


def _gathering_call(request: Request, scattered: frozenset[str]) -> Call:
    """Copies the operands whose batches no single stride reaches, as `torch.matmul` does, and starts over."""

    def gather(role: str, x: Tensor) -> Tensor:
        if role in (*FACTORS, "scale_a", "scale_b") and request.signature.op != "axpy":
            return x.expand(*request.matrix_shape[:-2], *x.shape[-2:]).contiguous()
        return x.expand(request.shape).contiguous()

    def call(inputs: Inputs, out: Tensor | None, alpha: float, beta: float) -> Tensor:
        gathered = [
            gather(role, x) if role in scattered else x for role, x in zip(INPUTS, inputs, strict=False)
        ]
        result = run(request.settings, gathered, None, alpha, beta)
        return result if out is None else out.copy_(result)

    return call


def _own_call(request: Request, launch: Callable[[Sequence[Tensor], float, float], None]) -> Call:
    device = request.inputs["a"].device
    allocate = devices.allocator(request.shape, request.dtype, device)

    def allocating(inputs: Inputs, _: Tensor | None, alpha: float, beta: float) -> Tensor:
        a, b, *rest = inputs
        out = allocate()
        launch((a, b, out, *[x for x in rest if x is not None]) if rest else (a, b, out), alpha, beta)
        return out

    if request.out is None:
        return devices.pinned_to(device, allocating)
    settings, clashes = request.settings, _clash_test(request, request.out)

    def writing(inputs: Inputs, out: Any, alpha: float, beta: float) -> Tensor:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"gemmery.{settings.function}: out is an inference tensor, and inference mode is off"
            )
        if clashes(inputs, out):
            return out.copy_(run(settings, inputs, None, alpha, beta))
        launch((*inputs[:2], out, *[x for x in inputs[2:] if x is not None]), alpha, beta)
        torch.autograd.graph.increment_version(out)
        return out

    return devices.pinned_to(device, writing)


def _clash_test(request: Request, like: Tensor) -> Callable[[Inputs, Tensor], bool]:
    """Whether writing `out` could change an input before it has been read."""
    out_bytes, checks = span(like) * like.itemsize, []
    for role, x in request.inputs.items():
        elementwise = role in ("c", "residual") or request.signature.op == "axpy"
        twin = elementwise and (x.shape, x.stride(), x.dtype) == (like.shape, like.stride(), like.dtype)
        checks.append((INPUTS.index(role), span(x) * x.itemsize, twin))

    def clashes(inputs: Inputs, out: Tensor) -> bool:
        start = out.data_ptr()
        for index, size_bytes, twin in checks:
            offset = inputs[index].data_ptr() - start
            if -size_bytes < offset < out_bytes and not (twin and offset == 0):
                return True
        return False

    return clashes
