"""Fits the cost models' weights to measurements, and judges the planner's picks by them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from records import Record
from scipy.optimize import least_squares

from gemmery.families import FAMILIES
from gemmery.planner.calibration import VERSION, Calibration, kind, model_name
from gemmery.search.cost import SERIAL, CostModel, Work
from gemmery.values.gpu import known_gpus

# How strongly a weight is held to the one it starts from, against errors in the logarithm of time.
_STIFFNESS = 0.05
# An error common to all of a problem's plans changes no pick, so most of it is forgiven.
_FORGIVEN = 0.7


class Table:
    """The work and the measured time of every plan that one model covers."""

    def __init__(self) -> None:
        self.works: list[Work] = []
        self.times_us: list[np.ndarray] = []
        self.relevance: list[np.ndarray] = []

    def add(self, work: Work, times_us: np.ndarray, best_us: float) -> None:
        self.works.append(work)
        self.times_us.append(times_us)
        # Plans near the best must be told apart. The others need only look bad.
        self.relevance.append(
            np.maximum((best_us / times_us) ** 2, 0.25) * (24 / max(24, len(times_us))) ** 0.5
        )

    def fit(self, start: CostModel, stiffness: float) -> CostModel:
        terms = [(resource, name) for resource, named in self.works[0].items() for name in named]
        rows = zip(self.works, self.times_us, strict=True)
        work = np.concatenate(
            [[np.broadcast_to(w[r][name], us.shape) for r, name in terms] for w, us in rows], axis=1
        ).T
        member = np.array([[r == resource for resource in self.works[0]] for r, _ in terms], float)
        serial = list(self.works[0]).index(SERIAL)
        parallel = np.arange(member.shape[1]) != serial
        log_times, relevance = np.log(np.concatenate(self.times_us)), np.concatenate(self.relevance)
        counts = np.array([len(us) for us in self.times_us])
        starts = np.cumsum(counts) - counts
        origin = np.log([*(start.weights.get(name, 1.0) for _, name in terms), start.overlap])

        def weigh(errors: np.ndarray) -> np.ndarray:
            weighted = relevance[:, None] * errors
            means = np.add.reduceat(weighted, starts) / np.add.reduceat(relevance, starts)[:, None]
            return weighted - _FORGIVEN * relevance[:, None] * means.repeat(counts, axis=0)

        def predict(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """`CostModel.time_us`, and the derivatives of its logarithm by `x`."""
            weighted, order = work * np.exp(x[:-1]), np.exp(x[-1])
            busy = weighted @ member + 1e-9
            norm = ((busy[:, parallel] ** order).sum(axis=1) ** (1 / order))[:, None]
            slopes = np.where(parallel, np.minimum(busy / norm, 1) ** (order - 1), 1)
            by_order = (slopes * busy * np.log(busy / norm))[:, parallel].sum(axis=1, keepdims=True)
            time_us = busy[:, [serial]] + norm
            return time_us, np.hstack((weighted * (slopes @ member.T), by_order)) / time_us

        found = least_squares(
            lambda x: np.append(weigh(np.log(predict(x)[0]) - log_times[:, None]), stiffness * (x - origin)),
            origin,
            lambda x: np.vstack((weigh(predict(x)[1]), stiffness * np.eye(len(x)))),
            bounds=([-9] * len(terms) + [0], [6] * len(terms) + [3]),
            loss="soft_l1",
            f_scale=0.05,
            max_nfev=60,
        )
        *weights, overlap = (float(f"{value:.4g}") for value in np.exp(found.x))
        return CostModel(dict(zip((name for _, name in terms), weights, strict=True)), overlap)


def _methods(record: Record) -> list[tuple[str, Work, np.ndarray]]:
    """For each family and precision in a record: its model's name, its plans' work and their times."""
    found = []
    ordered = sorted(record.timed, key=lambda pair: (pair[0].family, pair[0].precision or ""))
    for _, group in itertools.groupby(ordered, key=lambda pair: (pair[0].family, pair[0].precision)):
        plans, times_us = zip(*group, strict=True)
        problem = plans[0].applied_to(record.case.problem)
        choices = {name: np.array([plan.config[name] for plan in plans]) for name in plans[0].config}
        work = FAMILIES[plans[0].family].work(problem, known_gpus()[record.gpu], choices)
        found.append((model_name(plans[0].family, problem), work, np.array(times_us)))
    return found


def picked_us(record: Record, models: dict[str, CostModel]) -> float:
    """The measured time of the plan that the models rank first."""
    estimates = ((models[name].time_us(work), times_us) for name, work, times_us in _methods(record))
    return min((estimate.min(), times_us[estimate.argmin()]) for estimate, times_us in estimates)[1]


def regret(record: Record, calibration: Calibration) -> float:
    return picked_us(record, calibration.models) / min(us for _, us in record.timed) - 1


def fit(records: Sequence[Record], gpus: Sequence[str]) -> dict[str, Any]:
    """The content of `calibration.json`."""
    tables: dict[str, Table] = defaultdict(Table)
    for record in records:
        for name, work, times_us in _methods(record):
            tables[name].add(work, times_us, min(us for _, us in record.timed))
    # A family's best-measured model is where its others start from.
    models: dict[str, CostModel] = {}
    for name in sorted(tables, key=lambda name: -sum(map(len, tables[name].times_us))):
        kin = next(
            (model for other, model in models.items() if other.split()[0] == name.split()[0]), CostModel()
        )
        models[name] = tables[name].fit(kin, _STIFFNESS)

    races = defaultdict(list)
    for record in records:
        problem, speedup = record.case.problem, record.vendor_us / picked_us(record, models)
        races[kind(problem)].append([problem.batch, problem.m, problem.n, problem.k, round(speedup, 3)])
    fitted = {
        name: {"overlap": model.overlap, "weights": model.weights} for name, model in sorted(models.items())
    }
    return {"version": VERSION, "gpus": list(gpus), "models": fitted, "races": dict(sorted(races.items()))}
