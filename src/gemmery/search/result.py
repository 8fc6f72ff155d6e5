"""What a search has found out so far."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmery.search.bound import Bound
from gemmery.search.candidates import Candidates


def finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


class Trial(NamedTuple):
    row: int
    time_us: float  # infinite if it failed
    failure: str | None = None


Watch = Callable[[Trial], None]


class Result:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.trials: list[Trial] = []
        self.untried = np.ones(len(candidates), bool)
        self.best_us = math.inf
        self.history: list[tuple[float, float]] = []  # `best_us` and `proven_us` after each trial
        self.stopped_by = ""  # the name of a rule, or "proof" once no untried candidate can win

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.untried[trial.row] = False
        self.best_us = min(self.best_us, trial.time_us)
        self.history.append((self.best_us, self.proven_us))

    @property
    def size(self) -> int:
        return len(self.candidates)

    @property
    def evaluations(self) -> int:
        return len(self.trials)

    @property
    def fastest(self) -> list[Trial]:
        """The trials that passed, the best first."""
        return sorted((trial for trial in self.trials if not trial.failure), key=lambda trial: trial.time_us)

    def unpruned(self, distance_percent: float = 0) -> np.ndarray:
        """The untried candidates whose bound lets them beat the best by more than this."""
        return self.untried & (self.candidates.bounds_us * (1 + distance_percent / 100) < self.best_us)

    @property
    def pruned(self) -> int:
        return int(self.untried.sum() - self.unpruned().sum())

    @property
    def bound(self) -> Bound:
        """Of the whole space, whatever has been tried."""
        return self.candidates.bound()

    @property
    def proven_us(self) -> float:
        """No candidate is faster than this: each has been timed, or has a bound that says so."""
        return min(self.best_us, self.candidates.bound(self.untried).time_us)

    @property
    def gap(self) -> float:
        """The most by which the best can be slower than the best of the whole space, as a fraction."""
        proven_us = self.proven_us
        return self.best_us / proven_us - 1 if 0 < proven_us < math.inf else math.inf

    def summary(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "evaluations": self.evaluations,
            "failed": self.evaluations - len(self.fastest),
            "pruned": self.pruned,
            "gap": finite(self.gap),
            "bound_us": self.bound.time_us,
            "bottleneck": self.bound.bottleneck,
            "stopped_by": self.stopped_by,
        }
