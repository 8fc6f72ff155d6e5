"""Binds encoded launch lists to a device for `_native.c`, which `pip install` builds if it can."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmery.runtime import device as devices
from gemmery.runtime import torch_private
from gemmery.runtime.encoding import Encoded
from gemmery.runtime.guards import extension

# In the order of the struct `cuda` there.
_FUNCTIONS = (
    "cuGetErrorName",
    "cuCtxGetDevice",
    "cuStreamGetId",
    "cuStreamIsCapturing",
    "cuTensorMapEncodeTiled",
    "cuTensorMapReplaceAddress",
    "cuLaunchKernelEx",
)


@functools.cache
def _use_driver() -> None:
    from gemmery.runtime import driver

    extension.use_driver(struct.pack(f"{len(_FUNCTIONS)}P", *map(driver.address_of, _FUNCTIONS)))


@functools.cache
def _kernel(source: Any, name: str, device: torch.device) -> tuple[int, int]:
    """Its handle, and the device's ordinal."""
    from gemmery.runtime import driver

    with devices.selected(device):
        return int(driver.load(source.cubin(), name)), torch.cuda.current_device()


class Loaded:
    """With its kernels on `device`, and its tensors in the order of `roles`."""

    def __init__(self, encoded: Encoded, roles: Sequence[Any], device: torch.device) -> None:
        _use_driver()
        self._encoded, self._words, self._tensors = encoded, encoded.words[:], 0
        for at, (source, name) in encoded.kernels.items():
            self._words[at], self._ordinal = _kernel(source, name, device)
        indices = {role: i for i, role in enumerate(roles)}
        for at, role in encoded.roles.items():
            self._words[at], self._tensors = indices[role], max(self._tensors, indices[role] + 1)
        self._stream = functools.partial(torch_private.raw_stream, device.index)
        self._current_device = torch_private.current_cuda_device if torch.cuda.device_count() > 1 else None

    @property
    def fits(self) -> bool:
        return (
            self._tensors <= extension.MOST_TENSORS
            and self._encoded.scalars <= extension.MOST_SCALARS
            and self._encoded.most_parameters <= extension.MOST_PARAMETERS
            and self._encoded.most_parameter_bytes <= extension.MOST_PARAMETER_BYTES
        )

    def replay(
        self,
        allocators: Sequence[Any],
        returned: int | slice,
        missing_rows: int,
        in_python: Callable[..., Any],
        writes_out: bool = False,
    ) -> Any:
        """It leaves to `in_python` a graph's capture, another current device and a thread with no context."""
        words, encoded = self._words[:], self._encoded
        for at, without in encoded.rows.items():
            words[at] = without(missing_rows)
        program = words.tobytes(), encoded.parameters, self._ordinal, self._tensors, encoded.scalars
        asked = self._stream, self._current_device, encoded.counter
        mark_written = torch_private.increment_versions if writes_out else None
        return extension.Replay(*program, tuple(allocators), returned, *asked, in_python, mark_written)
