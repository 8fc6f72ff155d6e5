"""One interface to what measuring needs of a CPU, a CUDA or ROCm GPU, or an Intel XPU.

The XPU's adapter, and CUDA's under ROCm, have never run on real hardware.
"""

import contextlib
import functools
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from gemmery.runtime.sensors import sensors_of

# The host's clock between synchronisations; events around plain calls; events around a graph of them.
Clock = Literal["host", "events", "graphs"]
Work = Callable[[], object]

_SETTLING_LAUNCHES = 128
_CYCLES_PER_S = 2e9  # at most
_SHORTEST_LEAD_S, _LONGEST_LEAD_S = 50e-6, 1e-3


def _from_linux(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def processor() -> str:
    model = _from_linux("/proc/cpuinfo", r"^model name\s*: (.*\S)")
    return model or platform.processor() or platform.machine()


def out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's own GPU allocators raise an error of a special class."""
    words = "(?i)out.of.(device.|host.)?memory|allocate memory|enough memory|ALLOC_FAILED"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(words, str(error)))


class Adapter:
    """A CPU, and what the others have in common with it."""

    clocks: tuple[Clock, ...] = ("host",)  # the last is the best

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return f"CPU ({processor()})"

    def driver(self) -> str | None:
        return None

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40

    def room_bytes(self) -> int:
        """The most that is safe to ask for. Linux would grant more, and then kill the process."""
        available_kib = _from_linux("/proc/meminfo", r"^MemAvailable:\s*(\d+)")
        container_bytes = _from_linux("/sys/fs/cgroup/memory.max", r"^(\d+)")
        room = int(available_kib) << 10 if available_kib else self.memory_bytes()
        return min(room, int(container_bytes or room))

    def release(self) -> None:
        """Hands unused memory back."""

    def synchronize(self) -> None:
        """Waits until all work has been done."""

    def pool(self) -> Any:
        """Memory for the graphs of one measurement to share."""

    def timed(self, work: Work, clock: Clock, pool: Any = None) -> Callable[[], float]:
        """A function that does the work, and returns how many microseconds that took."""

        def run() -> float:
            self.synchronize()
            start_s = time.perf_counter()
            work()
            self.synchronize()
            return (time.perf_counter() - start_s) * 1e6

        return run


class _Gpu(Adapter):
    clocks: tuple[Clock, ...] = ("host", "events")

    def __init__(self, device: torch.device) -> None:
        self.device, self.module = device, getattr(torch, device.type)

    def name(self) -> str:
        return self.module.get_device_properties(self.device).name

    def memory_bytes(self) -> int:
        return self.module.get_device_properties(self.device).total_memory

    def room_bytes(self) -> int:
        return self.memory_bytes()

    def release(self) -> None:
        self.module.empty_cache()

    def synchronize(self) -> None:
        self.module.synchronize(self.device)

    def timed(self, work: Work, clock: Clock, pool: Any = None) -> Callable[[], float]:
        if clock == "host":
            return super().timed(work, clock)
        start, end = (self.module.Event(enable_timing=True) for _ in range(2))

        def run() -> float:
            start.record()
            work()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3

        return run


class _Xpu(_Gpu):
    def driver(self) -> str | None:
        return self.module.get_device_properties(self.device).driver_version


class _Cuda(_Gpu):
    clocks = ("host", "events", "graphs")

    def driver(self) -> str | None:
        sensors = sensors_of(self.device)
        return sensors.driver() if sensors else None

    def pool(self) -> Any:
        return self.module.graph_pool_handle()

    @functools.cached_property
    def _capture_stream(self) -> Any:
        """Only one, since cuBLAS keeps a workspace for every stream that it has seen."""
        stream = self.module.Stream(self.device)
        # Once two streams have each had a few launches, every kernel in every graph takes 0.2 to 0.4 µs
        # longer. Captures would bring that about midway through a run, so it is brought about now.
        for each in (None, stream):  # None is the current one
            with self.module.stream(each):
                for _ in range(_SETTLING_LAUNCHES):
                    self.module._sleep(1)
        return stream

    def _captured(self, work: Work, pool: Any) -> Work:
        graph = self.module.CUDAGraph()
        with self.module.stream(self._capture_stream):
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # A failed capture leaves PyTorch's random generator unusable, until another one ends.
                with contextlib.suppress(RuntimeError), self.module.graph(self.module.CUDAGraph()):
                    self.module._sleep(1)
                raise ValueError(
                    "the function cannot be captured in a CUDA graph; time it with graphs=False"
                ) from error
        return graph.replay

    def timed(self, work: Work, clock: Clock, pool: Any = None) -> Callable[[], float]:
        if clock != "graphs":
            return super().timed(work, clock)
        replay, lead_s, begun_s = self._captured(work, pool), _SHORTEST_LEAD_S, 0.0

        def submit() -> None:
            nonlocal lead_s
            replay()
            lead_s = min(max(2 * (time.perf_counter() - begun_s), _SHORTEST_LEAD_S), _LONGEST_LEAD_S)

        by_events = super().timed(submit, "events")

        def run() -> float:
            nonlocal begun_s
            # The GPU spins while the host submits the graph, for twice as long as that took last time.
            self.module._sleep(int(lead_s * _CYCLES_PER_S))
            begun_s = time.perf_counter()
            return by_events()

        return run


@functools.cache
def adapter_of(device: torch.device) -> Adapter:
    return {"cuda": _Cuda, "xpu": _Xpu}.get(device.type, Adapter)(device)
