"""The cost model: from the work that a configuration does to the time that it takes.

A family counts its work in named terms, each in microseconds at the GPU's nominal rates, and puts
each under the resource that it occupies. Calibration gives each term a weight. Resources work side
by side, so the busiest one decides; terms under `SERIAL` overlap with nothing.

That leaves errors of about a tenth, from how blocks land on SMs and requests meet in L2. A small
network corrects them. It sees only proportions, namely each term's share of the time and the
`TRAITS`, so it stays within what it has learnt however large the problem is.

Terms under `RISKS` stand for what no timing on an idle GPU shows. They are added last, and never fitted.

Weights and features go by name, so a family may reorder its terms or add one. A family that has no
calibration may give its whole estimate as one term under `SERIAL`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmery.values.space import Numbers

SERIAL, TRAITS, RISKS = "serial", "traits", "risks"
_SHORTLIST = 64  # the network has seen only promising configurations, and corrects only those
Work = Mapping[str, Mapping[str, Numbers]]  # terms by resource, and the traits under TRAITS
Layers = Sequence[tuple[np.ndarray, np.ndarray]]  # weights and biases, with ReLU between them


class Table(NamedTuple):
    """Work, with a row for each term or trait and a column for each configuration."""

    names: tuple[str, ...]  # of the terms
    features: tuple[str, ...]  # what a correction may see: terms, resources, then traits
    resources: np.ndarray  # for each resource, ones at its terms; SERIAL is the first
    terms_us: np.ndarray
    traits: np.ndarray
    risk_us: Numbers

    @classmethod
    def of(cls, work: Work, count: int) -> "Table":
        resources = {SERIAL: {}, **work}
        traits, risk_us = resources.pop(TRAITS, {}), sum(resources.pop(RISKS, {}).values())
        rows = np.empty((sum(map(len, resources.values())) + len(traits), count), np.float32)
        for i, values in enumerate(x for named in (*resources.values(), traits) for x in named.values()):
            rows[i] = values
        outline = tuple((resource, tuple(terms)) for resource, terms in resources.items())
        names, features, membership = _describe(outline, tuple(traits))
        return cls(names, features, membership, rows[: len(names)], rows[len(names) :], risk_us)


@functools.cache
def _describe(
    outline: tuple[tuple[str, tuple[str, ...]], ...], traits: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...], np.ndarray]:
    names = tuple(name for _, terms in outline for name in terms)
    if len(set(names)) < len(names):
        raise ValueError(f"two resources have a term of the same name, among {', '.join(names)}")
    features = (
        *(f"term {name}" for name in names),
        *(f"resource {resource}" for resource, _ in outline),
        *(f"trait {name}" for name in traits),
    )
    sizes = [len(terms) for _, terms in outline]
    return names, features, np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=1)


@functools.cache
def _places(wanted: tuple[str, ...], present: tuple[str, ...]) -> np.ndarray:
    if lost := [name for name in wanted if name not in present]:
        raise LookupError(f"the calibration needs {', '.join(lost)}, which the family no longer has")
    return np.array([present.index(name) for name in wanted])


class Correction(NamedTuple):
    features: tuple[str, ...]
    layers: Layers

    def factors(self, names: tuple[str, ...], values: np.ndarray) -> np.ndarray:
        """On the time of each configuration, from a row of `values` for each of `names`."""
        x = values[_places(self.features, names)]
        for i, (weights, biases) in enumerate(self.layers):
            x = weights @ (np.maximum(x, 0) if i else x) + biases[:, None]
        return np.exp(x[0])


class CostModel(NamedTuple):
    weights: Mapping[str, float] = {}  # a term without one counts as it is
    # Overlap is never perfect: resources combine as a norm of this order, in place of their maximum.
    overlap: float = 4.0
    correction: Correction | None = None

    def analyse(self, table: Table, most: int | None = None) -> tuple[np.ndarray, Numbers, np.ndarray]:
        """The uncorrected times, which are the `most` best, and the features of those."""
        weights = np.array([self.weights.get(name, 1.0) for name in table.names], np.float32)
        busy_us = (table.resources * weights) @ table.terms_us
        most_us = busy_us[1:].max(axis=0, initial=0) + np.float32(1e-9)
        norm = ((busy_us[1:] / most_us) ** self.overlap).sum(axis=0) ** (1 / self.overlap)
        time_us = busy_us[0] + most_us * norm
        best = time_us.argpartition(most)[:most] if most and len(time_us) > most else slice(None)
        parts_us = np.concatenate((table.terms_us[:, best] * weights[:, None], busy_us[:, best]))
        return time_us, best, np.concatenate((parts_us / (time_us[best] + 1e-9), table.traits[:, best]))

    def time_us(self, table: Table) -> np.ndarray:
        time_us, best, features = self.analyse(table, _SHORTLIST)
        if self.correction:
            corrected_us = time_us[best] * self.correction.factors(table.features, features)
            time_us = np.maximum(time_us, 1.1 * corrected_us.min())  # the others stay behind
            time_us[best] = corrected_us
        return time_us + table.risk_us
