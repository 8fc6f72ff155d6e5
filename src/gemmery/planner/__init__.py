"""From a problem to a plan, with no trial runs: the calibrated model ranks every configuration."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gemmery.families import FAMILIES
from gemmery.planner.calibration import shipped
from gemmery.search.family import Family
from gemmery.values import formats
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Config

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


def methods(problem: Problem, gpu: Gpu) -> Iterator[tuple[Family, Problem]]:
    """Each variant of the problem, with each family that can solve it here."""
    for variant in variants(problem):
        for family in FAMILIES.values():
            if family.accepts(variant, gpu) and not family.missing(gpu):
                yield family, variant


def own_plan(problem: Problem, gpu: Gpu, only: str | None = None) -> Plan | None:
    """The best of gemmery's kernels, or of one family's, if any can run."""
    best, best_us, ranked = None, float("inf"), 0
    for family, variant in methods(problem, gpu):
        if only not in (None, family.NAME) or not len(space := family.space(variant, gpu)):
            continue
        times_us = shipped().model(family.NAME, variant).time_us(family.work(variant, gpu, space.columns))
        index, ranked = int(times_us.argmin()), ranked + len(space)
        if times_us[index] < best_us:
            best, best_us = (family.NAME, space[index], variant.precision), float(times_us[index])
        if problem.batch_invariant:  # another family or precision would give other bits
            break
    if best is None:
        return None
    return Plan(best[0], f"the model ranks it first of {ranked} configurations", *best[1:], best_us)


def plan(problem: Problem, gpu: Gpu | None, backend: str, only: str | None = None) -> Plan:
    if backend == VENDOR:
        return Plan(VENDOR, "the backend is 'vendor'")
    if gpu is None:
        return Plan(VENDOR, "the operands are not on a GPU")
    if not problem.batch * problem.m * problem.n:
        return Plan(VENDOR, "the result is empty")
    # The vendor promises no invariance, so it is no rival there.
    if backend == "auto" and not problem.batch_invariant and (reason := shipped().case_for_vendor(problem, gpu)):
        return Plan(VENDOR, reason)
    if found := own_plan(problem, gpu, only):
        return found
    lacking = {need for family in FAMILIES.values() if family.accepts(problem, gpu) and (need := family.missing(gpu))}
    return Plan(VENDOR, f"this machine lacks {' and '.join(sorted(lacking))}" if lacking else "no kernel takes it")
