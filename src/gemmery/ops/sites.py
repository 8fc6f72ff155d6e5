"""A place in a program mostly repeats its last call. Recognising that costs less than `dispatch.key_of`."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import dispatch
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.options import current_options
from gemmery.planner import stored
from gemmery.runtime import device as devices
from gemmery.runtime.torch_private import in_forward_mode, tensor_check, tf32_allowed

_MOST_SITES = 1 << 16


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sites: dict[int, tuple[Hashable, int, bool, Callable[..., bool], dispatch.Call]] = {}


_thread = _Thread()


def _state(tensors: Sequence[Any]) -> Hashable:
    """All that a plan depends on but the tensors' sizes, strides and kinds. None if one is misaligned."""
    addresses = 0
    for x in tensors:
        if x is not None:
            addresses |= x.data_ptr()
    if addresses & 15:
        return None
    return current_options(), stored.generation, tf32_allowed(), devices.partitioned and devices.current_sms()


def fixed_runner() -> dispatch.Runner:
    """`run` for a place in compiled code whose tensors always have the same sizes, strides and dtypes."""
    last = threading.local()

    def run_fixed(settings: Settings, inputs: Inputs, out: Tensor | None, *scalars: float) -> Any:
        if (state := _state(inputs)) and getattr(last, "state", None) == state:
            try:
                return last.call(inputs, out, *scalars)
            except torch.OutOfMemoryError:
                pass
        result = dispatch.run(settings, inputs, out, *scalars)
        if state and (call := dispatch.prepared(settings, inputs, out)):
            last.state, last.call = state, call
        return result

    return run_fixed


def note(site: int, call: dispatch.Call, tensors: Sequence[Tensor]) -> None:
    """Of a call that nothing watches and that needs no gradient, with the tensors among its inputs."""
    if len(_thread.sites) >= _MOST_SITES:
        _thread.sites.clear()
    if state := _state(tensors):
        _thread.sites[site] = state, len(tensors), torch.is_grad_enabled(), tensor_check(*tensors), call


def repeat(site: int, inputs: Inputs, tensors: Sequence[Any]) -> Any:
    """The result of the site's last call for these inputs, or None if they or the thread's state differ."""
    if (last := _thread.sites.get(site)) is None:
        return None
    state, count, differentiating, check, call = last
    for x in tensors:  # `check` would abort the process on a tensor without strides
        if type(x) not in dispatch.PLAIN_TYPES or x.is_nested or x.layout != torch.strided:
            return None
    if len(tensors) != count or not check(*tensors) or torch.is_grad_enabled() != differentiating:
        return None
    try:
        return call(inputs, None, 1, 1) if _state(tensors) == state and not in_forward_mode() else None
    except torch.OutOfMemoryError:
        return None
