"""The call path: guard, allocate, patch, launch. A call seen before costs one lookup and one replay."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops import layers
from gemmery.ops import options as option_blocks
from gemmery.ops.operation import Description, Fallback, Inputs, Operation, Settings
from gemmery.ops.options import BACKENDS, Options, check_choice, current_options, overridden
from gemmery.planner import VENDOR, Plan, ahead, policy, ranges, stored
from gemmery.runtime import device as devices
from gemmery.runtime import guards, interpreter, torch_private
from gemmery.runtime.guards import PLAIN_TYPES, Guard
from gemmery.runtime.replay import Call, Wrap
from gemmery.runtime.strides import span, strides_follow_length
from gemmery.values.gpu import Gpu

# Stands in for the settings of a caller that has PyTorch's way at hand. It prepares a call from the inputs
# and `out`, and gives `declined` for one that the caller is to run itself.
Offer = Callable[[Inputs, Tensor | None], Call]
ClashTest = Callable[[Inputs, Tensor], bool]

_MOST_CALLS = 16384  # each takes up to a few kilobytes

calls: dict[Any, Any] = {}  # the prepared ones, which all threads share
observer: Any = None  # wraps each call that is prepared, as the ledger of `gemmery run` does


def _circumstances() -> Hashable:
    return current_options(), stored.generation, devices.partitioned and devices.current_sms()


def key_of(settings: Any, inputs: Inputs, out: Tensor | None, guard: Guard = guards.layout) -> Hashable:
    """All that a call's plan depends on. None for tensors that are more than their memory."""
    return (layout := guard(inputs, out)) and (settings, layout, _circumstances())


def remember(key: Any, call: Any) -> Any:
    if len(calls) >= _MOST_CALLS:
        calls.clear()
    calls[key] = call
    return call


def declined(*_: object) -> None:
    """The prepared call that leaves the work to its caller."""


def run(
    settings: Settings | Offer,
    inputs: Inputs,
    out: Tensor | None,
    *scalars: float,
    guard: Guard = guards.layout,
) -> Any:
    """The result. None for an offer that is declined, and wherever `key_of` gives that."""
    if (key := key_of(settings, inputs, out, guard)) is None:
        return None
    if (call := calls.get(key)) is None:
        call = remember(
            key,
            settings(inputs, out) if callable(settings) else prepare(settings, inputs, out, caller=settings),
        )
    try:
        return call(inputs, out, *scalars)
    except torch.OutOfMemoryError:
        options = current_options()
        if not policy.may_retreat(options.backend, options.batch_invariant):
            raise
    # PyTorch's kernels need no workspace. Later calls stay with them, since each failure empties its cache.
    if callable(settings):
        call = declined
    else:
        call = vendor_call(operation := Operation.of(settings, inputs, out), operation.pytorch(options))
    result = call(inputs, out, *scalars)
    remember(key, call)
    return result


def repeat(settings: Settings | Offer, inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
    """`run` in C, which callers try before their own checks. Dynamo must not be tracing them.

    NotImplemented unless the call or its layer is prepared, and it fits in memory and is not being traced.
    Under autocast it takes only offers, which see to the casts.
    """
    return NotImplemented


recall = repeat  # as if under `no_grad`, for a prepared call that gives an answer and computes nothing


def attempt(offer: Offer, *call: Any) -> Any:
    """`repeat`, and failing that `run`. None if the offer is declined, or memory has run out."""
    result = repeat(offer, *call)
    return run(offer, *call) if result is NotImplemented else result


def _situation() -> tuple[Any, ...]:
    """All that `repeat` needs of a thread, and the address of its dispatch keys.

    The answer is kept while those keys and the variables below are unchanged. With no address it is not.
    """
    # The SMs follow the stream, and autograd's threads take on the options of whoever starts a pass.
    lasts = not (devices.partitioned or (option_blocks.entered and torch_private.is_foreign_thread()))
    keys_at = torch_private.dispatch_keys_address() if lasts else 0
    return calls, _circumstances(), torch_private.is_traced(), torch_private.autocasting(), keys_at


if guards.extension:
    _VARIABLES = (
        (globals(), "calls"),
        (vars(option_blocks), "last_change"),
        (vars(stored), "generation"),
        (vars(devices), "partitioned"),
        torch_private.FORWARD_MODE_LEVEL,
    )
    guards.extension.use_calls(_situation, _VARIABLES, torch.OutOfMemoryError)
    repeat, recall = guards.extension.repeat, guards.extension.recall


def runs_own(settings: Settings, inputs: Inputs) -> bool:
    """Whether the call is sound, and a kernel of gemmery's would run it."""
    with torch.no_grad():
        key = key_of((runs_own, settings), inputs, None)
    if key is not None and key not in calls:
        try:
            operation = Operation.of(settings, inputs)
        except (TypeError, ValueError):
            return False
        remember(key, choose(operation).plan.family != VENDOR)
    return calls.get(key, False)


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
    """Whether any GEMM on this device would run gemmery's own kernels."""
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
    fallback: Fallback

    def prepare(self, layer: layers.Layer | None = None, wrap: Wrap | None = None) -> Call:
        operation, description, gpu, plan, fallback = self
        if gpu is None or plan.family == VENDOR:
            return vendor_call(operation, fallback)
        if description.scattered:
            return _gathering_call(operation.meta_copy(), description.scattered)
        options = current_options()
        layer = layer or layers.Layer(operation, description, gpu, fallback.direct)
        if not (options.planner or description.transposed):
            ahead.notice(description.problem, gpu, options.backend, fallback.direct)
        if operation.out is None:
            call = layer.call(plan, None, wrap)
        else:
            program, missing_rows = layer.writing(plan), plan.missing(description.problem.m)
            clashes = _clash_test(operation, operation.out)
            call = _writing_call(operation.settings, program.call(missing_rows=missing_rows), clashes)
            call = wrap(call) if wrap else call
            call = call if clashes else program.writing(call, missing_rows)
        return observer.chosen(self, call) if observer else call


def choose(operation: Operation) -> Choice:
    options = current_options()
    gpu, description = gpu_for(operation.device, options.backend), operation.describe(options)
    fallback = operation.pytorch(options)
    if any(0 in shape for shape in operation.shapes):
        return Choice(operation, description, gpu, Plan(VENDOR, "the result is empty"), fallback)
    as_described = options.planner or description.scattered
    if not as_described and (special := operation.special_case(description.problem)):
        problem, reason = special
        if (plan := policy.untuned(problem, gpu, options.backend)).family != VENDOR:
            plan = replace(plan, reason=f"{reason} {plan.reason}")
            return Choice(operation, Description(problem), gpu, plan, fallback)
    plan = options.plan(description.problem, gpu, fallback.direct)
    return Choice(operation, description, gpu, plan, fallback)


def prepare(
    settings: Settings,
    inputs: Inputs,
    out: Tensor | None = None,
    declines: bool = False,
    eager: bool = False,
    caller: Settings | Offer | None = None,
) -> Call:
    """If it `declines`, it leaves to the caller what is unsound and what PyTorch's kernels are to run.

    An `eager` caller stands in for PyTorch in a program's own code, where the host's time counts too.
    A `caller` names itself if it would pass on these inputs and this call unchanged, whatever their rows.
    """
    if eager and out is None and _is_cut(inputs):
        like = inputs[0].new_empty(inputs[0].shape), *inputs[1:]
        return _on_a_copy(
            prepare(settings, like, declines=True, eager=True, caller=caller if declines else None)
        )
    by_layer = out is None and not current_options().planner
    key = by_layer and key_of((layers.Layer, settings), inputs, None, layers.layout)
    if layer := calls.get(key):
        call = _in_layer(layer, settings, declines, eager, inputs)
        _let_resize(caller, inputs, functools.partial(_resize, layer, settings, declines, eager))
        return call

    try:
        operation = Operation.of(settings, inputs, out)
    except (TypeError, ValueError) as refusal:
        if not declines:
            raise
        return observer.refused(inputs, refusal, declined) if observer else declined
    _, description, gpu, plan, fallback = choice = choose(operation)
    if key and gpu and not description.scattered:
        layer = layers.Layer(operation, description, gpu, fallback.direct)
        if layer.serves(inputs):
            remember(key, layer)
            _let_resize(caller, inputs, functools.partial(_resize, layer, settings, declines, eager))
    if plan.if_eager and (eager or (not declines and policy.functions_take_ties(description.problem))):
        return choice._replace(plan=plan.if_eager).prepare(
            layer, None if eager else _outside_graphs(settings, inputs)
        )
    if declines and plan.family == VENDOR:
        return observer.chosen(choice, declined) if observer else declined
    return choice.prepare(layer)


def _in_layer(layer: layers.Layer, settings: Settings, declines: bool, eager: bool, inputs: Inputs) -> Call:
    """`prepare`, for inputs that this layer serves."""
    rows = inputs[0].shape[:-1]
    plan = layer.plan(rows.numel())
    if plan.if_eager and (eager or not declines):
        call = layer.call(plan := plan.if_eager, rows, None if eager else _outside_graphs(settings, inputs))
    elif plan.family != VENDOR:
        call = layer.call(plan, rows)
    elif declines:
        call = declined
    else:
        return vendor_call(operation := Operation.of(settings, inputs), operation.pytorch(current_options()))
    return observer.planned(layer.described(rows.numel()), inputs[0].device, plan, call) if observer else call


def _let_resize(caller: Settings | Offer | None, inputs: Inputs, resize: Callable[..., Call | None]) -> None:
    """Has `repeat` go straight to `resize` with calls that differ from this one only in the rows of A."""
    if caller and guards.extension and layers.has_rows_only_in_a(inputs):
        remember((caller, _circumstances(), guards.extension.layout_without_rows(inputs)), resize)


def _resize(
    layer: layers.Layer, settings: Settings, declines: bool, eager: bool, key: Hashable, inputs: Inputs
) -> Call | None:
    if not ranges.LEAST_M <= inputs[0].shape[:-1].numel() <= ranges.MOST_M:
        return None
    if inputs[0].is_contiguous():
        return remember(key, _in_layer(layer, settings, declines, eager, inputs))
    if eager and _is_cut(inputs):
        return remember(key, _on_a_copy(_in_layer(layer, settings, True, True, inputs)))
    return None


def _is_cut(inputs: Inputs) -> bool:
    """Without a copy, each new length of a sequence would be a new problem, and take milliseconds to plan."""
    return inputs[1].ndim == 2 and strides_follow_length(inputs[0])


def _on_a_copy(call: Call) -> Call:
    if call is declined:
        return call
    return lambda inputs, *rest: call((inputs[0].contiguous(), *inputs[1:]), *rest)


def _outside_graphs(settings: Settings, inputs: Inputs) -> Wrap:
    """For a kernel that gains only on the host, which a graph does not pay for. That gets PyTorch's."""
    if inputs[0].is_cuda:
        torch.cuda.current_blas_handle()  # each thread needs one, and cannot make it while capturing
    thread = threading.get_ident()

    def call(own: Call, inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
        if not (devices.capturing() and threading.get_ident() == thread):
            return own(inputs, out, *scalars)
        with overridden(backend=VENDOR):
            return run(settings, inputs, out, *scalars)

    return lambda own: functools.partial(call, own)


def vendor_call(operation: Operation, fallback: Fallback) -> Call:
    compute, into, like = fallback.compute, fallback.into, operation.out
    if operation.SEVERAL:
        return lambda inputs, _, *scalars: tuple(x.contiguous() for x in compute(inputs, *scalars))
    if like is None:
        return lambda inputs, _, *scalars: compute(inputs, *scalars).contiguous()
    in_place = into and type(like) in PLAIN_TYPES and like.is_contiguous()
    clashes = _clash_test(operation, like) if in_place else None

    def writing(inputs: Inputs, out: Any, *scalars: float) -> Tensor:
        if into and in_place and not (clashes and clashes(inputs, out)):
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


def _writing_call(settings: Settings, launch: Call, clashes: ClashTest | None) -> Call:
    def writing(inputs: Inputs, out: Any, *scalars: float) -> Tensor:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"gemmery.{settings.function}: out is an inference tensor, and inference mode is off"
            )
        if clashes and clashes(inputs, out):
            return out.copy_(run(settings, inputs, None, *scalars))
        launch((out, *inputs), None, *scalars)
        torch_private.increment_versions((out,))
        return out

    return writing


def _clash_test(operation: Operation, like: Tensor) -> ClashTest | None:
    """Whether writing `out` could change an input before it has been read. None if the guard rules it out."""
    if guards.are_apart(operation.in_order(operation.inputs), like):
        return None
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
