"""Replays a launch list: allocate, patch, launch."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmery.runtime import device as devices
from gemmery.runtime import encoding, guards, native, triton_driver, triton_launcher
from gemmery.runtime.python_replay import written
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Address, Steps, Workspace, lay_out, rebound

Call = Callable[..., Any]  # takes the inputs, an `out` that a replay ignores, and the scalars
Launch = Callable[..., None]  # takes a tensor for each role, and the scalars
Wrap = Callable[[Call], Call]
Allocate = Callable[[], torch.Tensor]


class Program:
    """A launch list for one device, compiled.

    A replay's tensors are its results, one allocation for all workspaces if there are any, and its inputs.
    """

    def __init__(
        self, steps: Steps, results: Sequence[Any], inputs: Sequence[Any], gpu: Gpu, device: torch.device
    ) -> None:
        """`results` and `inputs` are their roles."""
        self.gpu, self.device, self._native = gpu, device, None
        if not (encoded := getattr(steps, "encoded", None)):
            if triton_launcher.uses_driver(gpu):
                steps = triton_driver.for_driver(steps, gpu)
            encoded = guards.extension and encoding.encoded(steps)
        self.workspace_bytes = encoded.workspace_bytes if encoded else lay_out(steps)[1]
        self._steps, self._roles = steps, (*results, *[Workspace] * bool(self.workspace_bytes), *inputs)
        if encoded and guards.extension:
            loaded = native.Loaded(encoded, self._roles, device)
            self._native = loaded if loaded.fits else None

    @functools.cached_property
    def steps(self) -> Steps:
        """With indices in place of their buffers."""
        places = {role: Address(i) for i, role in enumerate(self._roles)}
        for workspace, offset_bytes in lay_out(self._steps)[0].items():
            places[workspace] = places[Workspace]._replace(offset_bytes=offset_bytes)
        return rebound(self._steps, places)

    @functools.cached_property
    def _workspace(self) -> list[Allocate]:
        """PyTorch's allocator reuses it only for later work on this stream, and knows about graphs."""
        if not self.workspace_bytes:
            return []
        return [devices.allocator((self.workspace_bytes,), torch.uint8, self.device)]

    def writing(self, general: Call, missing_rows: int) -> Call:
        """A quicker way to `general`, which passes a call's `out` as this program's first input."""
        if self._native is None:
            return general
        return self._native.replay(self._workspace, slice(0), missing_rows, general, writes_out=True)

    def call(
        self,
        results: Sequence[Allocate] = (),
        several: bool = False,
        missing_rows: int = 0,
        wrap: Wrap | None = None,
    ) -> Call:
        """It returns the first tensor that these allocate, or a tuple of all. Any thread may call it.

        `wrap` gets at every call that Python replays, as are all that a graph captures.
        """
        allocators = [*results, *self._workspace]
        returned = 0 if results and not several else slice(len(results))
        in_python = _in_python(self, allocators, returned, missing_rows)
        in_python = wrap(in_python) if wrap else in_python
        if self._native is None:
            return in_python
        return self._native.replay(allocators, returned, missing_rows, in_python)


def bind(
    steps: Steps, roles: Sequence[Any], gpu: Gpu, device: torch.device | None = None, missing_rows: int = 0
) -> Launch:
    """For a caller that has every tensor already, on this device or else on the current one."""
    device = device or (torch.device("cpu") if gpu == devices.INTERPRETER else devices.default())
    call = Program(steps, (), roles, gpu, device).call(missing_rows=missing_rows)
    return lambda tensors, *scalars: call(tensors, None, *scalars)


def _in_python(
    program: Program, allocators: list[Allocate], returned: int | slice, missing_rows: int
) -> Call:
    thread = threading.local()

    def call(*args: Any) -> Any:
        try:
            replay = thread.replay
        except AttributeError:
            replay = thread.replay = written(
                program.steps, program.gpu, program.device, allocators, returned, missing_rows
            )
        return replay(*args)

    return devices.pinned_to(program.device, call)
