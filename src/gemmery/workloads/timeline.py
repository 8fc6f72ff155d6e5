"""How much of a trace's time some of its operators take."""

import functools
from array import array
from typing import Any

import numpy as np

from gemmery.workloads.workload import TimeShare

_MOST_THREADS = 100_000
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")  # categories, on ROCm too


class Timeline:
    """An operator's kernels run after it returns. Each has the correlation number of the launch inside it."""

    def __init__(self) -> None:
        self._threads: dict[str, int] = {}
        self._extents_us: dict[int, tuple[float, float]] = {}  # of each thread's operators
        self._launches = array("d")  # thread, time and correlation
        self._kernels = array("d")  # correlation and duration

    def thread(self, process: Any, thread: Any) -> int:
        if len(self._threads) > _MOST_THREADS:
            raise ValueError(f"the trace has more than {_MOST_THREADS:,} threads, which is the limit")
        return self._threads.setdefault(f"{process} {thread}"[:200], len(self._threads))

    @property
    def numbers(self) -> int:
        """How many it holds."""
        return len(self._launches) + len(self._kernels)

    def add_operator(self, thread: int, start_us: float, end_us: float) -> None:
        if end_us > start_us:
            first_us, last_us = self._extents_us.get(thread, (start_us, end_us))
            self._extents_us[thread] = min(first_us, start_us), max(last_us, end_us)

    def add_other(self, category: str, thread: int, start_us: float, end_us: float, correlation: Any) -> None:
        if type(correlation) is not int or correlation.bit_length() > 53:
            return
        if category == "kernel":
            self._kernels.extend((correlation, end_us - start_us))
        elif category in _LAUNCHES:
            self._launches.extend((thread, start_us, correlation))

    @functools.cached_property
    def _gpu_us(self) -> dict[float, tuple[np.ndarray, np.ndarray]]:
        """For each thread, its launches' times in order, and its kernels' time before each and in all."""
        kernels = np.frombuffer(self._kernels).reshape(-1, 2)
        launches = np.frombuffer(self._launches).reshape(-1, 3)
        numbers, places = np.unique(np.concatenate((kernels[:, 0], launches[:, 2])), return_inverse=True)
        launched_us = np.bincount(places[: len(kernels)], kernels[:, 1], len(numbers))[places[len(kernels) :]]
        found = {}
        for thread in np.unique(launches[:, 0]).tolist():
            own = np.flatnonzero(launches[:, 0] == thread)
            own = own[launches[own, 1].argsort()]
            found[thread] = launches[own, 1], np.concatenate(([0], launched_us[own].cumsum()))
        return found

    def share(self, spans: np.ndarray) -> TimeShare | None:
        """Of the GPU's time if there are kernels, and else of the host's. A span is (thread, start, end)."""
        if total_us := sum(before_us[-1] for _, before_us in self._gpu_us.values()):
            inside_us = sum(
                np.diff(before_us[times_us.searchsorted(spans[spans[:, 0] == thread, 1:])]).sum()
                for thread, (times_us, before_us) in self._gpu_us.items()
            )
            return TimeShare(float(inside_us / total_us), "GPU")
        total_us = sum(end_us - start_us for start_us, end_us in self._extents_us.values())
        return TimeShare(float((spans[:, 2] - spans[:, 1]).sum() / total_us), "host") if total_us else None
