"""From a problem to a plan, with no trial runs: the calibrated model ranks every configuration."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gemmery.families import FAMILIES
from gemmery.planner.calibration import shipped
from gemmery.search.cost import Table
from gemmery.values import formats
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Config, Numbers, Space

VENDOR = "vendor"


@dataclass(frozen=True)
class Plan:
    family: str  # a key of FAMILIES, or VENDOR
    reason: str
    config: Config = field(default_factory=dict)
    precision: str | None = None
    estimate_us: float | None = None

    def applied_to(self, problem: Problem) -> Problem:
        return replace(problem, precision=self.precision)


def variants(problem: Problem) -> list[Problem]:
    """The problem in each precision that it may use."""
    free = problem.a.dtype == "float32" and problem.precision is None and problem.op != "axpy"
    return [replace(problem, precision=p) for p in formats.FULL_RANGE_PRECISIONS] if free else [problem]


def _estimates(
    problem: Problem, gpu: Gpu, only: str | None = None, exhaustive: bool = False
) -> Iterator[tuple[str, str | None, Space, Numbers]]:
    """Each family and precision that can solve the problem here, with its space and the times in it."""
    for variant, family in itertools.product(variants(problem), FAMILIES.values()):
        usable = only in (None, family.NAME) and family.accepts(variant, gpu) and not family.missing(gpu)
        if usable and len(space := family.space(variant, gpu)):
            table = Table.of(family.work(variant, gpu, space.columns), len(space))
            yield (
                family.NAME,
                variant.precision,
                space,
                shipped().model(family.NAME, variant, gpu).time_us(table),
            )
            # Under batch invariance, another family or precision would give other bits.
            if problem.batch_invariant or (family.unrivalled(variant) and not exhaustive):
                return


def ranking(problem: Problem, gpu: Gpu, exhaustive: bool = True) -> list[Plan]:
    """Every plan of gemmery's own, the most promising first; or only those that the planner weighs."""
    plans = [
        (float(time_us), Plan(family, "it was asked for", config, precision, float(time_us)))
        for family, precision, space, times_us in _estimates(problem, gpu, exhaustive=exhaustive)
        for config, time_us in zip(space, times_us, strict=True)
    ]
    return [plan for _, plan in sorted(plans, key=lambda pair: pair[0])]


def own_plan(problem: Problem, gpu: Gpu, only: str | None = None) -> Plan | None:
    """The first of `ranking`, or of one family's part of it, if any kernel can run."""
    found = list(_estimates(problem, gpu, only))
    if not found:
        return None
    family, precision, space, times_us = min(found, key=lambda entry: entry[3].min())
    reason = f"the model ranks it first of {sum(len(entry[2]) for entry in found)} configurations"
    return Plan(family, reason, space[times_us.argmin()], precision, float(times_us.min()))


def plan(problem: Problem, gpu: Gpu | None, backend: str, only: str | None = None) -> Plan:
    if backend == VENDOR:
        return Plan(VENDOR, "the backend is 'vendor'")
    if gpu is None:
        return Plan(VENDOR, "the operands are not on a GPU")
    if not problem.batch * problem.m * problem.n:
        return Plan(VENDOR, "the result is empty")
    # The vendor promises no invariance, so it is no rival there.
    if (
        backend == "auto"
        and not problem.batch_invariant
        and (reason := shipped().case_for_vendor(problem, gpu))
    ):
        return Plan(VENDOR, reason)
    if found := own_plan(problem, gpu, only):
        return found
    lacking = {
        need for family in FAMILIES.values() if family.accepts(problem, gpu) and (need := family.missing(gpu))
    }
    return Plan(
        VENDOR, f"this machine lacks {' and '.join(sorted(lacking))}" if lacking else "no kernel takes it"
    )
