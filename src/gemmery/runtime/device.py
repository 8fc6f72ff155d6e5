"""From a PyTorch device to the description of its GPU."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import torch

from gemmery.runtime import torch_private
from gemmery.values.gpu import Gpu, identify, known_gpus
from gemmery.values.target import TARGETS, standing_in

Result = TypeVar("Result")

# One "SM", so that the model favours few, large tiles: the interpreter pays for each operation.
INTERPRETER = identify("Triton's interpreter", "interpreter", sms=1, shared_bytes=1 << 24, l2_bytes=0)
# Whether a GEMM in a graph may start beside other libraries' kernels.
graph_overlap = ContextVar("graph_overlap", default=os.environ.get("GEMMERY_HEAD_START", "").strip() != "0")
partitioned = False  # once a green context has been seen, prepared calls must tell contexts apart


def present() -> bool:
    """Whether the machine has a GPU. This does not start CUDA, which a forked child cannot."""
    return bool(torch.cuda.device_count()) or torch.xpu.is_available()


def default() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_available():
        return torch.device("xpu", torch.xpu.current_device())
    return torch.device("cpu")


@functools.cache
def has_cuda_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def gpu_of(device: torch.device) -> Gpu | None:
    """As much of it as a launch on the current stream may use."""
    global partitioned
    gpu = _whole(device)
    if gpu is None or gpu.generation < 80 or not has_cuda_bindings():
        return gpu
    from gemmery.runtime import partition

    ordinal = torch_private.current_cuda_device() if device.index is None else device.index
    if (sms := partition.sms(ordinal)) is None:  # there is no context yet
        return gpu
    partitioned |= sms < gpu.sms
    return _as_seen(ordinal, min(sms, gpu.sms))


def current_sms() -> int | None:
    """For the key of a prepared call, once `partitioned` is true."""
    from gemmery.runtime import partition

    return partition.sms(torch_private.current_cuda_device())


@functools.cache
def _as_seen(ordinal: int, sms: int) -> Gpu | None:
    from gemmery.runtime import partition

    gpu = _whole(torch.device("cuda", ordinal))
    if gpu and sms < gpu.sms:
        gpu = gpu.partition(sms)
    if gpu and gpu.arch == "sm_90" and gpu.name not in known_gpus():
        gpu = replace(gpu, clusters=partition.clusters(ordinal, gpu.shared_bytes, sms))
    return gpu


@functools.cache
def _whole(device: torch.device) -> Gpu | None:
    gpu, arch = _hardware(device), os.environ.get("GEMMERY_ARCH", "").strip().lower()
    return standing_in(gpu, arch) if gpu and arch else gpu


def _hardware(device: torch.device) -> Gpu | None:
    facts: Any  # PyTorch's stubs lack some of the fields
    if device.type == "xpu":
        facts = torch.xpu.get_device_properties(device)
        return identify(facts.name, "xpu", facts.gpu_subslice_count, 64 << 10, l2_bytes=0)
    if device.type != "cuda":
        return None
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = facts.gcnArchName.split(":")[0]
        shared_bytes = TARGETS[arch].block_shared_bytes if arch in TARGETS else 64 << 10
        return identify(facts.name, arch, facts.multi_processor_count, shared_bytes, facts.L2_cache_size)
    return identify(
        facts.name,
        f"sm_{facts.major}{facts.minor}",
        facts.multi_processor_count,
        facts.shared_memory_per_block_optin,
        facts.L2_cache_size,
        max_mhz=facts.clock_rate / 1e3,
        dram_gb_per_s=2 * facts.memory_clock_rate * facts.memory_bus_width / 8e6,  # the clock is in kHz
    )


def capturing() -> bool:
    """Whether launches are going into a graph. The default stream's never do, which is quicker to see."""
    on_a_stream = torch.cuda.is_initialized() and torch_private.raw_stream(
        torch_private.current_cuda_device()
    )
    return bool(on_a_stream) and torch.cuda.is_current_stream_capturing()


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current one."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.get_device_module(device).device(device)


@functools.cache
def _is_alone(device: torch.device) -> bool:
    return device.type == "cpu" or torch.get_device_module(device).device_count() == 1


def pinned_to(device: torch.device, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, run with `device` as the current one. On a machine with one GPU that is free."""
    if _is_alone(device):
        return function
    current = (
        torch_private.current_cuda_device
        if device.type == "cuda"
        else torch.get_device_module(device).current_device
    )

    def pinned(*args: Any) -> Result:
        if current() == device.index:
            return function(*args)
        with selected(device):
            return function(*args)

    return pinned


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * (shape[i] or 1)
    return tuple(strides)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes contiguous tensors on `device`, which must be the current one."""
    # Inductor's own shortcut past the dispatcher takes half the time of `torch.empty`.
    if device.type == "cuda":
        strides = contiguous_strides(shape)
        return functools.partial(torch_private.empty_strided_cuda, tuple(shape), strides, dtype)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)
