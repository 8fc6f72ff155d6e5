"""The one timer. Contenders take turns, and each sample is the mean of a short run of calls.

On CUDA and ROCm a run is a graph, timed by events, so that the host's time stays out. Elsewhere it
is timed by the host's clock, between two synchronisations.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from gemmery.runtime import device as devices
from gemmery.values.measurement import Measurement

Cache = Literal["cold", "warm"]
Name = TypeVar("Name", bound=Hashable)
Run = Callable[[], float]  # returns microseconds per call

_MOST_CALLS = 512
_UNKNOWN_CACHE_BYTES = 32 << 20


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment."""
    lead = tensor.storage_offset() % (16 // min(16, tensor.element_size()))
    memory = tensor.detach().as_strided((lead + span(tensor),), (1,), tensor.storage_offset() - lead).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), lead).requires_grad_(tensor.requires_grad)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Stopwatch:
    """Times functions of one set of arguments.

    For a cold cache, calls rotate over copies of the tensors among the arguments, which together
    are three times the cache. If too few copies would do that, the cache is flushed before each
    run, and a run uses each copy once.
    """

    def __init__(
        self,
        args: Sequence[Any],
        device: torch.device,
        cache: Cache = "cold",
        graphs: bool = True,
        most_copies: int = 256,
    ) -> None:
        if cache not in ("cold", "warm"):
            raise ValueError(f"unknown cache {cache!r}; use 'cold' or 'warm'")
        self.device, self.graphs = device, graphs and device.type == "cuda"
        self.method = f"{'graph replays' if self.graphs else 'host clock'}, {cache} cache"
        self.sets: list[Sequence[Any]] = [args]
        self._flusher = None
        if cache == "cold":
            gpu = devices.gpu_of(device)
            wanted_bytes = 3 * ((gpu and gpu.l2_bytes) or _UNKNOWN_CACHE_BYTES)
            set_bytes = sum(span(x) * x.element_size() for x in args if self._rotates(x))
            copies = min(math.ceil(wanted_bytes / set_bytes), most_copies) if set_bytes else 1
            self.sets += [[_twin(x) if self._rotates(x) else x for x in args] for _ in range(copies - 1)]
            if copies * set_bytes < wanted_bytes:
                self._flusher = torch.zeros(wanted_bytes // 4, dtype=torch.float32, device=device)

    def _rotates(self, arg: Any) -> bool:
        return (
            isinstance(arg, torch.Tensor)
            and arg.device.type == self.device.type
            and arg.layout == torch.strided
        )

    def _calls(self, fn: Callable[..., Any], count: int) -> None:
        for i in range(count):
            fn(*self.sets[i % len(self.sets)])

    def _flush(self) -> None:
        if self._flusher is not None:
            self._flusher.max()  # reading leaves no dirty lines for the contender to write back

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def _by_host_clock(self, fn: Callable[..., Any], count: int) -> Run:
        def run() -> float:
            self._flush()
            self._synchronize()
            start_s = time.perf_counter()
            self._calls(fn, count)
            self._synchronize()
            return (time.perf_counter() - start_s) * 1e6 / count

        return run

    def _by_graph(self, fn: Callable[..., Any], count: int, pool: Any) -> Run:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(self.device)):
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._calls(fn, count)
                finally:
                    graph.capture_end()
            except RuntimeError as error:
                raise ValueError(
                    "the function cannot be captured in a CUDA graph; time it with graphs=False"
                ) from error
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def run() -> float:
            self._flush()
            torch.cuda._sleep(100_000)  # cycles, during which the host submits the graph
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3 / count

        return run

    def _prepare(
        self, fn: Callable[..., Any], warmup: int, sample_us: float, expected_us: float | None, pool: Any
    ) -> Run:
        self._calls(fn, max(warmup, 1))  # the first call may compile
        self._synchronize()
        time_calls = functools.partial(self._by_graph, pool=pool) if self.graphs else self._by_host_clock
        if self._flusher is not None:
            return time_calls(fn, len(self.sets)) if self.graphs else time_calls(fn, min(len(self.sets), 8))
        # The trial's graph must live until the next one has been captured into their common pool.
        trial = None if expected_us else time_calls(fn, len(self.sets))
        call_us = max(trial() if trial else expected_us or 0, 1e-3)
        rounds = max(1, int(min(sample_us / call_us, _MOST_CALLS) // len(self.sets)))
        return trial if trial and rounds == 1 else time_calls(fn, rounds * len(self.sets))

    def race(
        self,
        contenders: Mapping[Name, Callable[..., Any]],
        warmup: int = 3,
        samples: int = 20,
        sample_us: float = 4000,
        expected_us: float | None = None,
        patience_s: float = math.inf,
    ) -> dict[Name, Measurement]:
        """A sample takes about `sample_us`. Knowing roughly how long a call takes saves a trial run.

        After `patience_s` the race ends early, though never before three samples.
        """
        if samples < 1 or warmup < 0:
            raise ValueError(f"samples must be at least 1 and warmup at least 0, not {samples} and {warmup}")
        with devices.selected(self.device):
            pool = torch.cuda.graph_pool_handle() if self.graphs else None
            runs = {
                name: self._prepare(fn, warmup, sample_us, expected_us, pool)
                for name, fn in contenders.items()
            }
            times_us: dict[Name, list[float]] = {name: [] for name in runs}
            # The order turns round each time, since one contender's heat slows the next. The first
            # round is thrown away.
            deadline_s = time.perf_counter() + patience_s
            for turn in range(samples + 1):
                if turn > 3 and time.perf_counter() > deadline_s:
                    break
                for name in list(runs)[:: -1 if turn % 2 else 1]:
                    times_us[name].append(runs[name]())
        return {name: Measurement(tuple(times[1:]), self.method) for name, times in times_us.items()}
