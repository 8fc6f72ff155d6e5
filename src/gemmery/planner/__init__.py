"""From a problem to a plan, with no trial runs: the calibrated model ranks every configuration."""

import itertools
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gemmery.families import FAMILIES
from gemmery.planner import calibration
from gemmery.planner.plans import VENDOR, Plan
from gemmery.search.bound import lower_bound
from gemmery.search.cost import Table
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Config, Numbers, Space

__all__ = ["VENDOR", "Plan", "Ranking", "own_plan", "ranking", "variants"]


def variants(problem: Problem, gpu: Gpu | None = None) -> list[Problem]:
    """The problem in each precision that it may use. On AMD's chips plain float32 is the fastest."""
    native = gpu and gpu.is_amd and "ieee" in problem.precisions
    precisions = ("ieee",) if native else problem.precisions
    return [problem if p == problem.precision else replace(problem, precision=p) for p in precisions]


class _Ranked(NamedTuple):
    family: str
    precision: str | None
    space: Space
    times_us: Numbers
    children: dict[str, list[Plan]]  # by the name of the choice that picks among each one's plans

    def plan(self, index: int, reason: str) -> Plan:
        time_us, config = float(self.times_us[index]), self.space[index]
        children = tuple(plans[config.get(name, 0)] for name, plans in self.children.items())
        return Plan(self.family, reason, config, self.precision, time_us, children)


def _child_plans(child: Problem, gpu: Gpu, searched: bool) -> list[Plan]:
    """The best one, and then any others that its parent may choose, in an order that no model changes."""
    found = Ranking(child, gpu)
    return [found.best, *(found.near_best(math.inf) if searched else ())] if found.best else []


def _rank(problem: Problem, gpu: Gpu, only: str | None = None, exhaustive: bool = False) -> list[_Ranked]:
    """The estimated times of each family and precision that can solve the problem here, and might win."""
    found: list[_Ranked] = []
    for variant, family in itertools.product(variants(problem, gpu), FAMILIES.values()):
        if only not in (None, family.NAME) or not family.accepts(variant, gpu) or family.missing(gpu):
            continue
        if (
            found
            and not exhaustive
            and lower_bound(variant, gpu).time_us > min(x.times_us.min() for x in found)
        ):
            continue
        # A test for the protocol `Composite` would be a twentieth of the time that planning takes.
        problems = family.children(variant, gpu) if hasattr(family, "children") else ()
        space, named = family.space(variant, gpu), {f"child_{i}": x for i, x in enumerate(problems, 1)}
        children = {name: _child_plans(x, gpu, name in space.names) for name, x in named.items()}
        for name in children.keys() & space.names:
            space = space.where(space.columns[name] < len(children[name]))
        if all(children.values()) and len(space):
            table = Table.of(family.work(variant, gpu, space.columns), len(space))
            times_us = calibration.of_family(family.NAME).model(variant, gpu).time_us(table)
            for name, plans in children.items():
                times_us = times_us + np.take([x.estimate_us or 0 for x in plans], space.columns.get(name, 0))
            found.append(_Ranked(family.NAME, variant.precision, space, times_us, children))
            settled = not exhaustive and hasattr(family, "unrivalled") and family.unrivalled(variant)
            # Under batch invariance, another family or precision would give other bits.
            if problem.batch_invariant or settled:
                break
    return found


def ranking(problem: Problem, gpu: Gpu, exhaustive: bool = True) -> list[Plan]:
    """Every plan of gemmery's own, the most promising first; or only those that the planner weighs."""
    found = _rank(problem, gpu, exhaustive=exhaustive)
    plans = (x.plan(index, "it was asked for") for x in found for index in range(len(x.space)))
    return sorted(plans, key=lambda plan: plan.estimate_us or 0)


class Ranking:
    """One problem's plans, which are ranked when they are first needed, and only once."""

    def __init__(self, problem: Problem, gpu: Gpu, only: str | None = None) -> None:
        self.problem, self.gpu, self._only = problem, gpu, only

    @cached_property
    def _likely(self) -> list[_Ranked]:
        return _rank(self.problem, self.gpu, self._only)

    @cached_property
    def _all(self) -> list[_Ranked]:
        return _rank(self.problem, self.gpu, self._only, exhaustive=True)

    @cached_property
    def best(self) -> Plan | None:
        if not self._likely:
            return None
        best, index = min(((x, x.times_us.argmin()) for x in self._likely), key=lambda x: x[0].times_us[x[1]])
        count = sum(len(x.space) for x in self._likely)
        return best.plan(index, f"the model ranks it first of {count} configurations")

    def near_best(self, factor: float) -> list[Plan]:
        """Those whose estimate is within this factor of the best."""
        limit_us = factor * min((x.times_us.min() for x in self._likely), default=0)
        return [
            x.plan(i, "it was asked for") for x in self._likely for i in (x.times_us <= limit_us).nonzero()[0]
        ]

    def find(self, family: str, precision: str | None, config: Config) -> Plan | None:
        """This plan, if it is one of the problem's."""

        def among(ranked: list[_Ranked]) -> _Ranked | None:
            return next((x for x in ranked if (x.family, x.precision) == (family, precision)), None)

        found = among(self._likely) or among(self._all)
        index = found.space.index(config) if found else None
        return None if found is None or index is None else found.plan(index, "it was asked for")


def own_plan(problem: Problem, gpu: Gpu, only: str | None = None) -> Plan | None:
    """The best of gemmery's plans, or of one family's, if any kernel can run."""
    return Ranking(problem, gpu, only).best
