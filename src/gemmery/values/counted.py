"""The products of a fused loss whose tokens are sorted by falling target, so that the ignored ones come last.

Only the GPU reads `counts`, a vector of int32. Its first element says how many tokens to multiply: at least
LEAST_COUNT, or 0 to leave the output as it is. Element 1 + i counts the targets from i * COUNTED_CLASSES on.
"""

from dataclasses import dataclass

from gemmery.values.operand import Operand
from gemmery.values.problem import Problem

LEAST_COUNT, COUNTED_CLASSES, SUMMED_CLASSES = 512, 64, 256


@dataclass(frozen=True, kw_only=True)
class CountedGemm(Problem):
    counts: Operand


@dataclass(frozen=True, kw_only=True)
class CountedRowsGemm(CountedGemm):
    """epilogue(a @ b), with a row for each token. It writes whole tiles."""

    op = "counted_rows"


@dataclass(frozen=True, kw_only=True)
class CountedKGemm(CountedGemm):
    """epilogue(a @ b), with a term for each token and a row for each class. It reads whole stages.

    `b2` is what rounding took from `b`. It is added back for the large terms: those of each row's targets.
    """

    op = "counted_k"
    B_ROLES = ("b", "b2")
    LEAST_DEVICE_K = LEAST_COUNT

    b2: Operand

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True, kw_only=True)
class ExponentialGemm(CountedRowsGemm):
    """2 ** (alpha * (a @ b - offset)), and 0 at each row's target.

    A row of `marks` has its offset, in float32's bits, and its target. For every SUMMED_CLASSES of its
    columns, `sums` gets their sum and their offset. That is their largest logit if the row's own offset
    would make the sum too large.
    """

    op = "exponential"

    marks: Operand
    sums: Operand

    def shape(self, role: str) -> tuple[int, int, int]:
        return (1, self.m, 1) if role in ("marks", "sums") else super().shape(role)
