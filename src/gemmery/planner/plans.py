"""A plan: the choice made for a problem. Running it decides nothing."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from gemmery.families import FAMILIES
from gemmery.runtime import triton_compiler
from gemmery.search.family import Composite
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Step, Steps, TritonStep
from gemmery.values.problem import Problem
from gemmery.values.space import Config

if TYPE_CHECKING:
    from gemmery.runtime.replay import Launch

VENDOR = "vendor"


def binaries(step: Step, gpu: Gpu) -> list[Binary]:
    """Its kernel, and any that a graph may add for it."""
    if isinstance(step, TritonStep):
        return [triton_compiler.binary(step.call, gpu)]
    own = (step, step.placement.prefetcher) if step.placement and step.streamed else (step,)
    return [Binary(x.name, x.source.cubin(), x.threads, x.shared_bytes) for x in own]


@dataclass(frozen=True)
class Plan:
    family: str  # a key of FAMILIES, or VENDOR
    reason: str
    config: Config = field(default_factory=dict)
    precision: str | None = None
    estimate_us: float | None = None
    children: tuple["Plan", ...] = ()  # for each problem that a composite family hands back
    uncalibrated: bool = False  # of PyTorch's: `gemmery calibrate` might give the GEMM to gemmery
    if_eager: "Plan | None" = None  # of PyTorch's: gemmery's, which is as fast and quicker to launch
    ms: range = range(0)  # each M that it serves with the launch list of the last, if it is a range's plan
    steps: Steps | None = field(default=None, compare=False, repr=False)  # that list, once it is built

    def __hash__(self) -> int:
        return hash(self.choice)

    def missing(self, m: int) -> int:
        """How many rows a call lacks of those that the launch list is for."""
        return self.ms[-1] - m if m in self.ms else 0

    @property
    def choice(self) -> Hashable:
        """Equal for plans that run the same thing, whatever their reasons."""
        return self.family, self.precision, frozenset(self.config.items())

    def as_json(self) -> dict[str, Any]:
        return {"family": self.family, "precision": self.precision, "config": self.config}

    def applied_to(self, problem: Problem) -> Problem:
        return replace(problem, precision=self.precision)

    def _with_children(self, problem: Problem, gpu: Gpu) -> Iterator[tuple["Plan", Problem]]:
        family = FAMILIES[self.family]
        problems = family.children(problem, gpu) if isinstance(family, Composite) else ()
        return zip(self.children, problems, strict=True)

    def launches(self, problem: Problem, gpu: Gpu) -> Steps:
        """Its launch list. This needs no GPU, and compiles nothing."""
        if problem.m in self.ms and self.steps is not None:
            return self.steps
        if problem.m in self.ms:
            return replace(self, ms=range(0)).launches(replace(problem, m=self.ms[-1]), gpu)
        problem = self.applied_to(problem)
        inner = [plan.launches(child, gpu) for plan, child in self._with_children(problem, gpu)]
        return FAMILIES[self.family].build(problem, gpu, self.config, *inner)

    def kernels(self, problem: Problem, gpu: Gpu) -> Hashable:
        """Equal for plans that need the same compilations."""
        return frozenset(step.kernel for step in self.launches(problem, gpu))

    def compile(self, problem: Problem, gpu: Gpu) -> list[Binary]:
        """Every kernel that it may run, the GEMM first. This needs no GPU."""
        found = [binary for step in self.launches(problem, gpu) for binary in binaries(step, gpu)]
        return list(dict.fromkeys([max(found, key=lambda x: x.shared_bytes), *found]))

    def build(self, problem: Problem, gpu: Gpu) -> "Launch":
        """A function of the problem's tensors, in the order of its `operands`, and then of its scalars."""
        from gemmery.runtime import replay  # a process that only plans needs no PyTorch

        steps, roles = self.launches(problem, gpu), list(problem.operands)
        return replay.bind(steps, roles, gpu, missing_rows=self.missing(problem.m))
