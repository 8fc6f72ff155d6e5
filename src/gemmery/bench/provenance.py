"""Where a result was measured, and with what software. Nothing here names a host or a user."""

import datetime
import importlib.metadata
import platform
from typing import Any

import torch

from gemmery.runtime import device as devices
from gemmery.runtime.adapters import adapter_of, processor
from gemmery.runtime.sensors import sensors_of


def installed(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def require(extra: str, purpose: str, *packages: str) -> None:
    if not all(map(installed, packages)):
        raise ValueError(f'{purpose} needs {" and ".join(packages)}: pip install "gemmery[{extra}]"')


def versions() -> dict[str, str | None]:
    return {
        "gemmery": installed("gemmery"),  # None when run from a source tree
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cublas": installed("nvidia-cublas", "nvidia-cublas-cu12"),
        "triton": installed("triton", "triton-rocm", "triton-xpu", "pytorch-triton", "triton-windows"),
        "python": platform.python_version(),
    }


def provenance(device: torch.device) -> dict[str, Any]:
    """The keys `device`, `machine`, `versions` and `created`, for the top level of a saved result."""
    adapter, gpu, sensors = adapter_of(device), devices.gpu_of(device), sensors_of(device)
    return {
        "device": adapter.name(),
        "machine": {
            "arch": gpu.arch if gpu else platform.machine(),
            "sms": gpu and gpu.sms,
            "memory_gib": round(adapter.memory_bytes() / 2**30),
            "driver": adapter.driver(),
            "power_limit_w": sensors and sensors.power_limit_w(),
            "processor": processor(),
            "threads": torch.get_num_threads(),
            "system": platform.system(),
        },
        "versions": versions(),
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
