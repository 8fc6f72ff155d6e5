"""Every plan for a problem, in the form that the search takes."""

import itertools

import numpy as np

from gemmery.families import FAMILIES
from gemmery.planner import Plan, ranking
from gemmery.search.bound import Bound, cold_dram_floor
from gemmery.search.candidates import Candidates
from gemmery.search.family import Bounded
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem


def _method(plan: Plan) -> tuple[str, str]:
    return plan.family, plan.precision or ""


def candidates(problem: Problem, gpu: Gpu) -> tuple[list[Plan], Candidates]:
    """A plan for each row. Only a GPU whose rates are known has bounds."""
    plans = sorted(ranking(problem, gpu), key=_method)
    floors: dict[str, np.ndarray] = {}
    for _, group in itertools.groupby(range(len(plans)) if gpu.known else (), lambda i: _method(plans[i])):
        rows = list(group)
        first = plans[rows[0]]
        choices = {name: np.array([plans[i].config[name] for i in rows]) for name in first.config}
        family = FAMILIES[first.family]
        own = family.floors(first.applied_to(problem), gpu, choices) if isinstance(family, Bounded) else {}
        for name, times_us in {**own, **cold_dram_floor(problem, gpu)}.items():
            floors.setdefault(name, np.zeros(len(plans)))[rows] = times_us

    keys = list(dict.fromkeys(name for plan in plans for name in plan.config))
    table = [(plan.family, plan.precision, *map(plan.config.get, keys)) for plan in plans]
    estimates_us = np.array([plan.estimate_us for plan in plans])
    return plans, Candidates(("family", "precision", *keys), table, floors, estimates_us)


def bound(problem: Problem, gpu: Gpu) -> Bound:
    """The time that none of gemmery's plans can beat on a cold cache."""
    plans, table = candidates(problem, gpu)
    return table.bound() if plans else Bound(0.0, "nothing")
