"""The call path. A call seen before costs one dictionary lookup, one allocation and its launches."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.operation import Description, Inputs, Operation, Settings, Way
from gemmery.ops.options import BACKENDS, Options, check_choice, current_options
from gemmery.planner import VENDOR, Plan, ahead, policy, stored
from gemmery.runtime import device as devices
from gemmery.runtime import interpreter
from gemmery.runtime.strides import span
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.search.family import Launch, with_operands_swapped
from gemmery.values.gpu import Gpu
from gemmery.values.gram import Gram
from gemmery.values.problem import Gemm

Call = Callable[..., Any]  # takes the inputs, out and the scalars
Runner = Callable[..., Any]  # such as `run`

_MOST_CALLS = 8192  # prepared calls that a thread keeps; each takes a few kilobytes
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_COMPLEX = frozenset((torch.complex64, torch.complex128))


class _Thread(threading.local):
    def __init__(self) -> None:
        # Prepared calls hold their kernel's parameters, so threads do not share them.
        self.calls: dict[Any, Any] = {}


thread = _Thread()
observer: Any = None  # wraps each call that is prepared, as the ledger of `gemmery run` does


def key_of(settings: Any, inputs: Inputs, out: Tensor | None) -> tuple[Any, ...] | None:
    """All that a call's plan depends on. None for tensors that are more than their memory."""
    key: tuple[Any, ...] = (settings, current_options(), stored.generation)
    if devices.partitioned:
        key += (devices.current_sms(),)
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
    if (dtype := getattr(inputs[0], "dtype", None)) is torch.float32:
        return *key, tf32_allowed()
    if dtype in _COMPLEX:
        return *key, tf32_allowed(), *(x is not None and x.is_conj() for x in (out, *inputs))
    return key


def remember(key: Any, call: Any) -> Any:
    calls = thread.calls
    if len(calls) >= _MOST_CALLS:
        del calls[next(iter(calls))]
    calls[key] = call
    return call


def run(settings: Settings, inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
    """The result, or None wherever `key_of` gives that, as for a tensor that needs a gradient."""
    if (key := key_of(settings, inputs, out)) is None:
        return None
    call = thread.calls.get(key) or remember(key, prepare(Operation.of(settings, inputs, out)))
    try:
        return call(inputs, out, *scalars)
    except torch.OutOfMemoryError:
        options = current_options()
        if not policy.may_retreat(options.backend, options.batch_invariant):
            raise
    # PyTorch's kernels need no workspace. Later calls stay with them, since each failure empties its cache.
    operation = Operation.of(settings, inputs, out)
    call = vendor_call(operation, operation.pytorch(options))
    result = call(inputs, out, *scalars)
    remember(key, call)
    return result


def prepared(settings: Settings, inputs: Inputs, out: Tensor | None = None) -> Call | None:
    """The call, if this thread has run it before."""
    return thread.calls.get(key_of(settings, inputs, out))


def runs_own(settings: Settings, inputs: Inputs) -> bool:
    """Whether the call is sound, and a kernel of gemmery's would run it."""
    with torch.no_grad():
        key = key_of((runs_own, settings), inputs, None)
    if key is not None and key not in thread.calls:
        try:
            operation = Operation.of(settings, inputs)
        except (TypeError, ValueError):
            return False
        remember(key, choose(operation).plan.family != VENDOR)
    return thread.calls.get(key, False)


def gpu_for(device: torch.device, backend: str) -> Gpu | None:
    """What would run gemmery's own kernels for tensors on `device`."""
    check_choice("GEMMERY_BACKEND", backend, BACKENDS)
    if device.type != "cpu" or backend != "own":
        return devices.gpu_of(device)
    if not interpreter.active() and devices.present():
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
    gpu = None if options.backend == VENDOR else gpu_for(device, options.backend)
    return policy.may_choose_own(gpu, options.backend, options.batch_invariant)


class Choice(NamedTuple):
    """Who is to run a call."""

    operation: Operation
    description: Description
    gpu: Gpu | None
    plan: Plan
    way: Way

    def prepare(self) -> Call:
        operation, description, gpu, plan, way = self
        if gpu is None or plan.family == VENDOR:
            return vendor_call(operation, way)
        if description.scattered:
            return _gathering_call(operation.hollow(), description.scattered)
        problem, options = description.problem, current_options()
        if not (options.planner or description.transposed):
            ahead.notice(problem, gpu, options.backend)
        with devices.selected(operation.device):
            launch = plan.build(problem, gpu)
        if description.transposed and isinstance(problem, Gemm):
            launch = with_operands_swapped(problem.transposed(), launch)
        call = _own_call(operation, launch)
        return observer.chosen(self, call) if observer else call


def choose(operation: Operation) -> Choice:
    options = current_options()
    gpu, description = gpu_for(operation.device, options.backend), operation.describe(options)
    way = operation.pytorch(options)
    if any(0 in shape for shape in operation.shapes):
        return Choice(operation, description, gpu, Plan(VENDOR, "the result is empty"), way)
    return Choice(operation, description, gpu, options.plan(description.problem, gpu, way.direct), way)


def choose_gram(operation: Operation) -> Choice | None:
    """One triangle, for a call whose operands start at one address, if a kernel of gemmery's is to run it."""
    options = current_options()
    if not operation.mirrored or options.planner or options.batch_invariant:
        return None
    gpu, description = gpu_for(operation.device, options.backend), operation.describe(options)
    if description.scattered or (problem := Gram.like(description.problem)) is None:
        return None
    if (plan := policy.untuned(problem, gpu, options.backend)).family == VENDOR:
        return None
    plan = replace(plan, reason=f"the result is symmetric, and for one triangle {plan.reason}")
    return Choice(operation, Description(problem), gpu, plan, operation.pytorch(options))


def prepare(operation: Operation, usual: Callable[[Operation], Call] = lambda x: choose(x).prepare()) -> Call:
    """A key holds no addresses, so the few calls that might be `x @ x.mT` compare theirs each time."""
    if not operation.mirrored:
        return usual(operation)
    settings = operation.settings
    calls: dict[bool, Call] = {}

    def comparing(inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
        same = inputs[0].data_ptr() == inputs[1].data_ptr()
        if same not in calls:
            now = Operation.of(settings, inputs, out)
            calls[same] = gram.prepare() if same and (gram := choose_gram(now)) else usual(now)
        return calls[same](inputs, out, *scalars)

    return comparing


def vendor_call(operation: Operation, way: Way) -> Call:
    compute, into, like = way.compute, way.into, operation.out
    if operation.SEVERAL:
        return lambda inputs, _, *scalars: tuple(x.contiguous() for x in compute(inputs, *scalars))
    if like is None:
        return lambda inputs, _, *scalars: compute(inputs, *scalars).contiguous()
    clashes = (
        _clash_test(operation, like) if into and type(like) in PLAIN_TYPES and like.is_contiguous() else None
    )

    def writing(inputs: Inputs, out: Any, *scalars: float) -> Tensor:
        if into and clashes and not clashes(inputs, out):
            into(inputs, out)
            return out
        return out.copy_(compute(inputs, *scalars))

    return writing


def _gathering_call(operation: Operation, scattered: frozenset[str]) -> Call:
    """Copies the operands whose batches no single stride reaches, as `torch.matmul` does, and starts over."""

    def call(inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
        pairs = zip(operation.INPUTS, inputs, strict=False)
        gathered = [operation.gathered(role, x) if role in scattered else x for role, x in pairs]
        result = run(operation.settings, gathered, None, *scalars)
        return result if out is None else out.copy_(result)

    return call


def _own_call(operation: Operation, launch: Launch) -> Call:
    device, settings = operation.device, operation.settings
    allocate, *further = (devices.allocator(shape, operation.dtype, device) for shape in operation.shapes)

    def allocating(inputs: Inputs, _: Tensor | None, *scalars: float) -> Tensor:
        a, b, *rest = inputs
        out = allocate()
        launch((a, b, out, *[x for x in rest if x is not None]) if rest else (a, b, out), *scalars)
        return out

    def allocating_several(inputs: Inputs, _: Tensor | None, *scalars: float) -> tuple[Tensor, ...]:
        a, b, *rest = inputs
        out, others = allocate(), [allocate_other() for allocate_other in further]
        launch((a, b, out, *[x for x in rest if x is not None], *others), *scalars)
        return out, *others

    if operation.out is None:
        return devices.pinned_to(device, allocating_several if operation.SEVERAL else allocating)
    clashes = _clash_test(operation, operation.out)

    def writing(inputs: Inputs, out: Any, *scalars: float) -> Tensor:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"gemmery.{settings.function}: out is an inference tensor, and inference mode is off"
            )
        if clashes(inputs, out):
            return out.copy_(run(settings, inputs, None, *scalars))
        launch((*inputs[:2], out, *[x for x in inputs[2:] if x is not None]), *scalars)
        torch.autograd.graph.increment_version(out)
        return out

    return devices.pinned_to(device, writing)


def _clash_test(operation: Operation, like: Tensor) -> Callable[[Inputs, Tensor], bool]:
    """Whether writing `out` could change an input before it has been read."""
    out_bytes, checks = span(like) * like.itemsize, []
    for role, x in operation.inputs.items():
        elementwise = role in ("c", "residual") or not operation.IS_PRODUCT
        twin = elementwise and (x.shape, x.stride(), x.dtype) == (like.shape, like.stride(), like.dtype)
        checks.append((operation.INPUTS.index(role), span(x) * x.itemsize, twin))

    def clashes(inputs: Inputs, out: Tensor) -> bool:
        start = out.data_ptr()
        for index, size_bytes, twin in checks:
            offset = inputs[index].data_ptr() - start
            if -size_bytes < offset < out_bytes and not (twin and offset == 0):
                return True
        return False

    return clashes
