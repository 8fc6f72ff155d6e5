"""The cost model: from the work that a configuration does to the time that it takes.

A family counts its work in named terms, each in microseconds at the GPU's nominal rates, and puts
each under the resource that it occupies. Calibration gives each term a weight. Resources work side
by side, so the busiest one decides; terms under `SERIAL` overlap with nothing.

That leaves errors of about a tenth, from how blocks land on SMs and requests meet in L2. A small
network corrects them. It sees only proportions, namely each term's share of the time and the
`TRAITS`, so it stays within what it has learnt however large the problem is.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmery.values.space import Numbers

SERIAL, TRAITS = "serial", "traits"
_SHORTLIST = 64  # the network has seen only promising configurations, and corrects only those
Work = Mapping[str, Mapping[str, Numbers]]  # SERIAL comes first, and TRAITS last
Layers = Sequence[tuple[np.ndarray, np.ndarray]]  # weights and biases, with ReLU between them


@functools.cache
def _membership(sizes: tuple[int, ...]) -> np.ndarray:
    return np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=1)


class Table(NamedTuple):
    """Work, with a row for each term or trait and a column for each configuration."""

    names: list[str]  # of the terms
    resources: np.ndarray  # for each resource, ones at its terms
    terms_us: np.ndarray
    traits: np.ndarray

    @classmethod
    def of(cls, work: Work, count: int) -> "Table":
        *resources, traits = work.values()
        terms = {name: values for named in resources for name, values in named.items()}
        rows = np.empty((len(terms) + len(traits), count), np.float32)
        for i, values in enumerate((*terms.values(), *traits.values())):
            rows[i] = values
        return cls(
            list(terms), _membership(tuple(map(len, resources))), rows[: len(terms)], rows[len(terms) :]
        )


class CostModel(NamedTuple):
    weights: Mapping[str, float] = {}  # a term without one counts as it is
    # Overlap is never perfect: resources combine as a norm of this order, in place of their maximum.
    overlap: float = 4.0
    correction: Layers = ()  # gives the logarithm of a factor

    def analyse(self, table: Table, most: int | None = None) -> tuple[np.ndarray, Numbers, np.ndarray]:
        """The uncorrected times, which are the `most` best, and what the correction sees of those."""
        weights = np.array([self.weights.get(name, 1.0) for name in table.names], np.float32)
        busy_us = (table.resources * weights) @ table.terms_us
        most_us = busy_us[1:].max(axis=0) + np.float32(1e-9)
        time_us = busy_us[0] + most_us * ((busy_us[1:] / most_us) ** self.overlap).sum(axis=0) ** (
            1 / self.overlap
        )
        best = time_us.argpartition(most)[:most] if most and len(time_us) > most else slice(None)
        shares = (
            np.concatenate((table.terms_us[:, best] * weights[:, None], busy_us[:, best])) / time_us[best]
        )
        return time_us, best, np.concatenate((shares, table.traits[:, best]))

    def time_us(self, table: Table) -> np.ndarray:
        time_us, best, x = self.analyse(table, _SHORTLIST)
        if not self.correction:
            return time_us
        for i, (weights, biases) in enumerate(self.correction):
            x = weights @ (np.maximum(x, 0) if i else x) + biases[:, None]
        corrected_us = time_us[best] * np.exp(x[0])
        time_us = np.maximum(time_us, 1.1 * corrected_us.min())  # the others stay behind
        time_us[best] = corrected_us
        return time_us
