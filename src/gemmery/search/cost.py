"""The cost model: from the work that a configuration does to the time that it takes.

A family counts its work in named terms, each in microseconds at the GPU's nominal rates, and puts
each under the resource that it occupies. Calibration gives each term a weight. Resources work side
by side, so the busiest one decides; terms under `SERIAL` overlap with nothing.

That leaves errors of about a tenth, from how blocks land on SMs and requests meet in L2. A small
network corrects them. It sees only proportions, namely each term's share of the time and the
`TRAITS`, so it stays within what it has learnt however large the problem is.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmery.values.space import Numbers

SERIAL, TRAITS = "serial", "traits"
Work = Mapping[str, Mapping[str, Numbers]]  # SERIAL comes first, and TRAITS last
Layers = Sequence[tuple[np.ndarray, np.ndarray]]  # weights and biases, with ReLU between them


class Table(NamedTuple):
    """Work, with a row for each term or trait and a column for each configuration."""

    names: list[str]  # of the terms
    resources: np.ndarray  # for each resource, ones at its terms
    terms_us: np.ndarray
    traits: np.ndarray

    @classmethod
    def of(cls, work: Work, count: int) -> "Table":
        rows = np.empty((sum(map(len, work.values())), count), np.float32)
        for i, values in enumerate(values for named in work.values() for values in named.values()):
            rows[i] = values
        sizes = [len(named) for resource, named in work.items() if resource != TRAITS]
        names = [name for resource, named in work.items() if resource != TRAITS for name in named]
        resources = np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=1)
        return cls(names, resources, rows[: len(names)], rows[len(names) :])


class CostModel(NamedTuple):
    weights: Mapping[str, float] = {}  # a term without one counts as it is
    # Overlap is never perfect: resources combine as a norm of this order, in place of their maximum.
    overlap: float = 4.0
    correction: Layers = ()  # gives the logarithm of a factor

    def analyse(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The time before its correction, and what the correction sees."""
        weights = np.array([self.weights.get(name, 1.0) for name in table.names], np.float32)
        terms_us = table.terms_us * weights[:, None]
        busy_us = table.resources @ terms_us
        most_us = busy_us[1:].max(axis=0) + np.float32(1e-9)
        time_us = busy_us[0] + most_us * ((busy_us[1:] / most_us) ** self.overlap).sum(axis=0) ** (
            1 / self.overlap
        )
        return time_us, np.concatenate((terms_us / time_us, busy_us / time_us, table.traits))

    def time_us(self, table: Table) -> np.ndarray:
        time_us, x = self.analyse(table)
        if not self.correction:
            return time_us
        for i, (weights, biases) in enumerate(self.correction):
            x = weights @ (np.maximum(x, 0) if i else x) + biases[:, None]
        return time_us * np.exp(x[0])
