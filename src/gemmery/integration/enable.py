"""Reaches every GEMM of the process, by taking the place of PyTorch's kernels for its operators.

That is below autograd, autocast, tensor subclasses and dispatch modes, which therefore see no change.
"""

import functools
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmery.integration import inductor
from gemmery.integration.aten import TRANSLATORS, Translator
from gemmery.ops import dispatch
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.options import current_options
from gemmery.planner import policy
from gemmery.runtime import device as devices
from gemmery.runtime import interpreter, torch_private

# After a block the kernels stay for this many calls, which cost about as much as installing them again.
_MOST_IDLE_CALLS = 16
# These take only tensors, unless by keyword. A call is then translated just once, when it is prepared.
_COMMON = ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv")
_SHORT_BATCH = ValueError(
    "gemmery.enable: a short batched GEMM gains less than planning each new shape costs"
)

_idle_calls = itertools.count(1)
_lock = threading.Lock()
_claims: set["_Claim"] = set()  # the calls of `enable` that are still in force
_installed: dict[str, "_Kernels"] = {}  # by dispatch key
_removed: list[Any] = []  # the last kernels to go, kept alive for a thread that was just entering one


def _is_short_batch(a: Tensor, b: Tensor) -> bool:
    if not (a.ndim == 3 and len(a) > 1 and current_options().by_default):
        return False
    on_tensor_cores = a.itemsize < 4 or (a.dtype == torch.float32 and torch_private.tf32_allowed())
    return not policy.plans_batches(
        2 * a.numel() * b.shape[-1], on_tensor_cores, dispatch.gpu_for(a.device, "auto")
    )


def _prepare(settings: Settings, inputs: Inputs, out: Tensor | None) -> dispatch.Call:
    if not (dispatch.observer or dispatch.may_run_own(inputs[0].device, current_options())):
        return dispatch.declined
    if _is_short_batch(*inputs[:2]):
        if dispatch.observer:
            return dispatch.observer.refused(inputs, _SHORT_BATCH, dispatch.declined)
        return dispatch.declined
    # PyTorch may resize an `out` that gemmery refuses, or raise its own error.
    return dispatch.prepare(settings, inputs, out, declines=True, eager=True)


@functools.cache
def _offer(settings: Settings) -> dispatch.Offer:
    return functools.partial(_prepare, settings)


def _prepare_untranslated(translate: Translator, operands: Inputs, _: None) -> dispatch.Call:
    """For A, B and any addend, in that order, since a guard notes whether the first two share memory."""
    if (found := translate(*operands[2:], *operands[:2])) is None:
        return dispatch.declined
    call, absent = _prepare(found.settings, found.inputs, None), found.inputs[2:-1]
    if call is dispatch.declined or len(operands) == 2:
        return call
    return lambda x, *rest: call((x[0], x[1], *absent, x[2]), *rest)


@functools.cache
def _untranslated_offer(translate: Translator) -> dispatch.Offer:
    return functools.partial(_prepare_untranslated, translate)


def _run(offer: dispatch.Offer, *call: Any) -> Any:
    learning = torch.is_grad_enabled()
    torch_private.set_grad_enabled(False)  # autograd has done its part by now
    try:
        return dispatch.attempt(offer, *call)
    finally:
        torch_private.set_grad_enabled(learning)


def _kernel(overload: str, key: Any) -> Callable[..., Tensor]:
    translate, in_place = _overloads()[overload], overload.endswith("_")
    original = torch.library.get_kernel(f"aten::{overload}", key).call_boxed
    keys, common = torch.DispatchKeySet(key), overload in _COMMON
    offer = _untranslated_offer(translate)

    def translated(*args: Any, out: Tensor | None = None, **scalars: Any) -> Any:
        if (found := translate(*args, **scalars)) is None:
            return None
        return _run(
            _offer(found.settings), found.inputs, args[0] if in_place else out, found.alpha, found.beta
        )

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        result = None
        if not _claims:
            if next(_idle_calls) % _MOST_IDLE_CALLS == 0:
                _remove_kernels()
        elif kwargs or not common:
            result = translated(*args, **kwargs)
        else:
            operands = args if len(args) == 2 else (args[1], args[2], args[0])
            if (result := dispatch.repeat(offer, operands, None, 1, 1)) is NotImplemented:
                result = _run(offer, operands, None, 1, 1)
        return original(keys, *args, **kwargs) if result is None else result

    return kernel


@functools.cache
def _overloads() -> dict[str, Translator]:
    """The translator of each one that this PyTorch has."""
    return {
        packet + suffix: translate
        for name, translate in TRANSLATORS.items()
        for packet, suffix in ((name, ""), (name, ".out"), (f"{name}_", ""))
        if hasattr(getattr(torch.ops.aten, packet, None), suffix[1:] or "default")
    }


class _Kernels:
    """gemmery's, in place of PyTorch's for one dispatch key. They go with this object's last reference."""

    def __init__(self, key: str) -> None:
        parsed = getattr(torch.DispatchKey, key)  # `get_kernel` takes longer to parse a name than to work
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library = torch_private.overriding(key, {x: _kernel(x, parsed) for x in _overloads()})
        self.handles = [torch.library.get_kernel(f"aten::{x}", parsed) for x in _overloads()]


def _others_wait() -> bool:
    """Whether all other threads are blocked in the standard library. `Thread.run` may be calling PyTorch."""
    return all(
        frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
        and frame.f_code.co_name != "run"
        and not any(outer.f_globals is globals() for outer, _ in traceback.walk_stack(frame))
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
    )


def _remove_kernels() -> None:
    """Removing a running kernel would free it. So while another thread is busy, they stay and fall back."""
    with _lock:
        if _installed and not _claims and _others_wait():
            _removed[:] = [kernels.handles for kernels in _installed.values()]
            _installed.clear()


@functools.cache
def _gpu_keys() -> tuple[str, ...]:
    return ("XPU" if torch.xpu.is_available() else "CUDA",) if devices.present() else ()


class _Claim:
    def __init__(self) -> None:
        keys = (*_gpu_keys(), "CPU") if interpreter.active() or dispatch.observer else _gpu_keys()
        with _lock:
            for key in keys:
                if key not in _installed:
                    _installed[key] = _Kernels(key)
            _claims.add(self)
            inductor.take_every_graph(True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with _lock:
            _claims.discard(self)
            inductor.take_every_graph(bool(_claims))


def enable() -> _Claim:
    """From now on gemmery runs each of PyTorch's GEMMs that it wins, on all threads.

    That covers `@`, `einsum`, `F.linear`, the backward pass and compiled code. In a `with` statement it holds
    for the block, and blocks may nest or overlap.

    Example:
        >>> with gemmery.enable():
        ...     c = torch.randn(64, 32) @ torch.randn(32, 16)
    """
    return _Claim()


def disable() -> None:
    """Ends `enable`. Accelerated models and gemmery's own functions go on as before.

    Example:
        >>> gemmery.disable()
    """
    with _lock:
        _claims.clear()
        inductor.take_every_graph(False)
    _remove_kernels()
