"""From a PyTorch device to the description of its GPU."""

import contextlib
import functools
from typing import Any

import torch

from gemmery.values.gpu import Gpu, identify

# One "SM", so that the model favours few, large tiles: the interpreter pays for each operation.
INTERPRETER = identify("Triton's interpreter", "interpreter", sms=1, shared_bytes=1 << 20, l2_bytes=0)


def default() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_available():
        return torch.device("xpu", torch.xpu.current_device())
    return torch.device("cpu")


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type == "xpu":
        facts = torch.xpu.get_device_properties(device)
        return identify(facts.name, "xpu", facts.gpu_subslice_count, 64 << 10, l2_bytes=0)
    if device.type != "cuda":
        return None
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_bytes = facts.gcnArchName.split(":")[0], 64 << 10
    else:
        arch, shared_bytes = f"sm_{facts.major}{facts.minor}", facts.shared_memory_per_block_optin
    return identify(facts.name, arch, facts.multi_processor_count, shared_bytes, facts.L2_cache_size)


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current one."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
