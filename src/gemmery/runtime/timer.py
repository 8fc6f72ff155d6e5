"""The one timer. Contenders take turns, and each sample is the mean of a short run of calls.

On CUDA and ROCm a run is a graph, timed by events, so that the host's time stays out. Elsewhere it
is timed by the host's clock, between two synchronisations.
"""

import functools
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from gemmery.runtime import device as devices
from gemmery.runtime.adapters import Clock, adapter_of
from gemmery.runtime.strides import span, twin
from gemmery.runtime.watch import Watch
from gemmery.values.measurement import Measurement

Cache = Literal["cold", "warm"]
Name = TypeVar("Name", bound=Hashable)
Run = Callable[[], float]  # returns microseconds per call

_METHODS = {"host": "host clock", "events": "events", "graphs": "graph replays"}
_MOST_CALLS = 512
_UNKNOWN_CACHE_BYTES = 32 << 20
_COOLING_S = 0.5


def effort(samples: int | None = None) -> dict[str, Any]:
    """The settings for a measurement that a user will see: exactly `samples`, or else as many as it takes."""
    adaptive = {"samples": 10, "tight": 0.005, "patience_s": 1.5}
    return {"rest": True, "watch": True} | (adaptive if samples is None else {"samples": samples})


class Stopwatch:
    """Times functions of one set of arguments.

    For a cold cache, calls rotate over copies of the tensors among the arguments, which together
    are `flush_bytes`, or else three times the cache. If too few copies would do that, the cache is
    flushed before each run, and a run uses no copy twice.

    In a graph, a call may start while the one before it ends. To keep them `apart`, a tiny kernel runs
    after each, and its own time is taken off. Programmatic dependent launch is off meanwhile.
    """

    def __init__(
        self,
        args: Sequence[Any],
        device: torch.device,
        cache: Cache = "cold",
        graphs: bool = True,
        most_copies: int = 256,
        *,
        clock: Clock | None = None,
        flush_bytes: int | None = None,
        apart: bool = False,
    ) -> None:
        if cache not in ("cold", "warm"):
            raise ValueError(f"unknown cache {cache!r}; use 'cold' or 'warm'")
        self.device, self._adapter = device, adapter_of(device)
        self.clock: Clock = clock or ("graphs" if graphs and "graphs" in self._adapter.clocks else "host")
        self.method = f"{_METHODS[self.clock]}, {cache} cache"
        self.sets: list[Sequence[Any]] = [args]
        self._flusher = None
        if cache == "cold":
            gpu = devices.gpu_of(device)
            wanted_bytes = flush_bytes or 3 * ((gpu and gpu.l2_bytes) or _UNKNOWN_CACHE_BYTES)
            set_bytes = sum(span(x) * x.element_size() for x in args if self._rotates(x))
            copies = min(math.ceil(wanted_bytes / set_bytes), most_copies) if set_bytes else 1
            self.sets += [[twin(x) if self._rotates(x) else x for x in args] for _ in range(copies - 1)]
            if copies * set_bytes < wanted_bytes:
                self._flusher = torch.zeros(wanted_bytes // 4, dtype=torch.float32, device=device)
        self._rotation = itertools.cycle(self.sets)
        self._spacer, self._spacer_us = None, 0.0
        if apart and self.clock == "graphs":
            self._spacer, self.method = torch.zeros(1, device=device), f"{self.method}, calls apart"
            self._spacer_us = self.measure({"": lambda *_: None}, samples=5, sample_us=500)[""].median_us

    def _rotates(self, arg: Any) -> bool:
        is_dense = isinstance(arg, torch.Tensor) and arg.layout == torch.strided
        return is_dense and arg.device.type == self.device.type

    def _calls(self, fn: Callable[..., Any], count: int) -> None:
        # Graphs all start from the first copy. Plain calls go on from where the last one stopped.
        rotation = itertools.cycle(self.sets) if self.clock == "graphs" else self._rotation
        before = devices.graph_overlap.set(devices.graph_overlap.get() and self._spacer is None)
        try:
            for args in itertools.islice(rotation, count):
                fn(*args)
                if self._spacer is not None:
                    self._spacer.neg_()
        finally:
            devices.graph_overlap.reset(before)

    def _run(self, fn: Callable[..., Any], count: int, pool: Any) -> Run:
        timed = self._adapter.timed(functools.partial(self._calls, fn, count), self.clock, pool)

        def run() -> float:
            if self._flusher is not None:
                self._flusher.max()  # reading leaves no dirty lines for the contender to write back
            # Faulty events can stand still, or run backwards.
            return max(timed() - count * self._spacer_us, 1e-3) / count

        return run

    def _prepare(
        self, fn: Callable[..., Any], warmup: int, sample_us: float, expected_us: float | None, pool: Any
    ) -> Run:
        self._calls(fn, max(warmup, 1))  # the first call may compile
        self._adapter.synchronize()
        # A graph must hold whole rotations, or its next replay would find its operands in the cache.
        unit = len(self.sets) if self.clock == "graphs" else 1
        most_calls = _MOST_CALLS if self._flusher is None else len(self.sets)
        # The trial's graph must live until the next one has been captured into their common pool.
        trial = None if expected_us or unit >= most_calls else self._run(fn, unit, pool)
        call_us = trial() if trial else expected_us or sample_us
        units = max(1, int(min(sample_us / call_us, most_calls) // unit))
        return trial if trial and units == 1 else self._run(fn, units * unit, pool)

    def _rounds(self, runs: list[tuple[Name, Run]], rest: bool) -> Iterator[dict[Name, float]]:
        """A sample of each contender, without end."""

        def sample(run: Run) -> float:
            start_s, time_us = time.perf_counter(), run()
            if rest:
                time.sleep(time.perf_counter() - start_s)
            return time_us

        # The order reverses each time, since one contender's heat slows the next.
        for order in itertools.cycle((runs, runs[::-1])):
            yield {name: sample(run) for name, run in order}

    def measure(
        self,
        contenders: Mapping[Name, Callable[..., Any]],
        warmup: int = 3,
        samples: int = 20,
        sample_us: float = 4000,
        expected_us: float | None = None,
        patience_s: float = math.inf,
        tight: float | None = None,
        rest: bool = False,
        watch: bool = False,
    ) -> dict[Name, Measurement]:
        """A sample takes about `sample_us`. Knowing roughly how long a call takes saves a trial run.

        With `tight`, sampling goes on past `samples` until every 95% interval is within that share of
        its mean. After `patience_s` it ends anyway, though never before three samples.

        With `rest`, a GPU idles for as long as each sample took. That keeps it under its power limit,
        where its clock would wander. With `watch`, the results carry sensor readings and warnings.
        """
        if samples < 1 or warmup < 0:
            raise ValueError(f"samples must be at least 1 and warmup at least 0, not {samples} and {warmup}")
        if tight and patience_s == math.inf:
            raise ValueError("an interval may never get tight, so tight needs patience_s")
        rest, run_id, wanted = rest and self.device.type != "cpu", os.urandom(8), samples
        method = f"{self.method}, bursts" if rest else self.method
        taken: list[dict[Name, float]] = []

        def results() -> dict[Name, Measurement]:
            # If the first samples were not enough, the device was probably still settling.
            kept = taken[samples:] if len(taken) >= 2 * samples else taken
            columns = {name: tuple(x[name] for x in kept) for name in contenders}
            return {name: Measurement(times, method, run_id=run_id) for name, times in columns.items()}

        with devices.selected(self.device):
            watcher, pool = Watch(self.device, self.clock) if watch else None, self._adapter.pool()
            runs = [
                (name, self._prepare(fn, warmup, sample_us, expected_us, pool))
                for name, fn in contenders.items()
            ]
            rounds, deadline_s = self._rounds(runs, rest), time.perf_counter() + patience_s
            next(rounds)  # thrown away
            while len(taken) < min(3, samples) or time.perf_counter() <= deadline_s:
                taken.append(next(rounds))
                if watcher:
                    watcher.look()
                if len(taken) == wanted:
                    if not tight or all(result.spread <= tight for result in results().values()):
                        break
                    wanted *= 2  # testing after every sample would let a lucky streak end the run
        return {name: watcher.annotate(x) if watcher else x for name, x in results().items()}

    def sustained(self, fn: Callable[..., Any], seconds: float) -> Measurement:
        """Runs `fn` without rest, and keeps the second half, by when the clock should have settled."""
        (whole,) = self.measure({"": fn}, samples=sys.maxsize, patience_s=seconds, watch=True).values()
        if self.device.type != "cpu":
            time.sleep(_COOLING_S)  # for whatever is timed next
        return replace(
            whole,
            samples_us=whole.samples_us[len(whole.samples_us) // 2 :],
            readings=whole.readings[len(whole.readings) // 2 :],
            method=f"{self.method}, sustained",
        )
