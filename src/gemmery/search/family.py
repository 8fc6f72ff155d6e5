"""The protocol that a family of kernels follows. A family is a module."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, runtime_checkable

from gemmery.search.bound import Floors
from gemmery.search.cost import Work
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu
from gemmery.values.problem import SWAPPED_ROLES, Gemm, Problem
from gemmery.values.space import Choices, Config, Space

# Takes the problem's tensors in the order of its `operands`, then its scalars. It belongs to the thread
# that built it, and runs on the device that was current then.
Launch = Callable[..., None]


def with_operands_swapped(problem: Gemm, transposed: Launch) -> Launch:
    """A launch for `problem`, from one for `problem.transposed()`."""
    roles = list(problem.operands)
    order = [roles.index(SWAPPED_ROLES.get(role, role)) for role in problem.transposed().operands]
    return lambda tensors, *scalars: transposed([tensors[i] for i in order], *scalars)


class Family(Protocol):
    NAME: str

    def accepts(self, problem: Problem, gpu: Gpu) -> bool:
        """Whether its kernels can solve this problem on this GPU. This is an allow-list."""

    def missing(self, gpu: Gpu) -> str | None:
        """The software that it needs and this machine lacks, if any."""

    def unrivalled(self, problem: Problem) -> bool:
        """Whether the families after it need not be ranked."""

    def space(self, problem: Problem, gpu: Gpu) -> Space:
        """The configurations worth considering. Each of them is correct.

        For a batch-invariant problem all give the same bits, whatever its `m` and `batch`.
        """

    def work(self, problem: Problem, gpu: Gpu, choices: Choices) -> Work:
        """What the GPU has to do under each configuration."""

    def floors(self, problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
        """Times that each configuration cannot beat, even as the mean of many calls in a row."""

    def kernel(self, problem: Problem, gpu: Gpu, config: Config) -> Hashable:
        """Equal for configurations that run the same binaries."""

    def compile(self, problem: Problem, gpu: Gpu, config: Config) -> Sequence[Binary]:
        """The binaries that a configuration runs, the product's first. This needs no GPU."""

    def build(self, problem: Problem, gpu: Gpu, config: Config) -> Launch: ...


@runtime_checkable
class Composite(Protocol):
    """A family whose plans are made of plans, as FFTW's are.

    Its `work` counts only its own kernels, and its `build` also takes the launch of each child.
    """

    def children(self, problem: Problem, gpu: Gpu) -> Sequence[Problem]:
        """The problems that it hands back to the planner."""


@runtime_checkable
class Confident(Protocol):
    """A family that says for itself where it beats PyTorch, as one must whose problems were never raced."""

    def wins(self, problem: Problem, gpu: Gpu) -> bool | None:
        """None leaves it to the races. This is asked only on GPUs like those that gemmery was measured on."""
