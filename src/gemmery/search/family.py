"""The protocol that a family of kernels follows. A family is a module.

One that has `unrivalled(problem)` can spare the planner the ranking of the families after it.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

from gemmery.search.bound import Floors
from gemmery.search.cost import Work
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Space


class Family(Protocol):
    NAME: str

    def accepts(self, problem: Problem, gpu: Gpu) -> bool:
        """Whether its kernels can solve this problem on this GPU. This is an allow-list."""

    def missing(self, gpu: Gpu) -> str | None:
        """The software that it needs and this machine lacks, if any."""

    def space(self, problem: Problem, gpu: Gpu) -> Space:
        """The configurations worth considering. Each of them is correct.

        For a batch-invariant problem all give the same bits, whatever its `m` and `batch`.
        """

    def work(self, problem: Problem, gpu: Gpu, choices: Choices) -> Work:
        """What the GPU has to do under each configuration."""

    def build(self, problem: Problem, gpu: Gpu, config: Config) -> Steps:
        """Its launch list, on the roles of the problem's operands. This needs no GPU and compiles nothing."""


@runtime_checkable
class Bounded(Protocol):
    """A family whose configurations have limits of their own, beside the DRAM traffic that all share."""

    def floors(self, problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
        """Times that each configuration cannot beat, even as the mean of many calls in a row."""


@runtime_checkable
class Composite(Protocol):
    """A family whose plans are made of plans, as FFTW's are.

    Its `work` counts only its own kernels, and its `build` also takes the launch list of each child.
    A choice named `child_1`, `child_2`, ... lets a search pick that child's plan: 0 is the model's best.
    """

    def children(self, problem: Problem, gpu: Gpu) -> Sequence[Problem]:
        """The problems that it hands back to the planner."""


@runtime_checkable
class Splitting(Protocol):
    """A family that splits float32 operands into planes, which a second GEMM can use as they are."""

    def planes(self, problem: Problem, gpu: Gpu, config: Config) -> dict[str, tuple[Hashable, int]]:
        """By role: what tells these planes from others of the same memory, and their size in bytes."""

    def build_on_planes(self, problem: Problem, gpu: Gpu, config: Config, ready: Collection[Any]) -> Steps:
        """With the planes of each role in the buffer `(role, "planes")`. Those of `ready` are filled."""
