"""The products of a fused loss whose ignored tokens come last. `count`, an int32, says how many come first.

Only the GPU reads it. It is 0, which leaves the output as it is, or at least LEAST_COUNT.
"""

from dataclasses import dataclass

from gemmery.values.operand import Operand
from gemmery.values.problem import Problem

LEAST_COUNT = 512
SUMMED_CLASSES = 256


@dataclass(frozen=True, kw_only=True)
class CountedGemm(Problem):
    count: Operand


@dataclass(frozen=True, kw_only=True)
class CountedRowsGemm(CountedGemm):
    """epilogue(a @ b), for whole tiles that cover `count` rows."""

    op = "counted_rows"


@dataclass(frozen=True, kw_only=True)
class CountedKGemm(CountedGemm):
    """epilogue(a @ b), over whole stages that cover `count` terms."""

    op = "counted_k"


@dataclass(frozen=True, kw_only=True)
class ExponentialGemm(CountedRowsGemm):
    """2 ** (alpha * (a @ b - offset)), and 0 at each row's target.

    A row of `marks` starts with its offset, in float32's bits, and its target. For every SUMMED_CLASSES of
    its columns, `sums` gets their sum and their offset. That is their largest logit if the row's own offset
    would make the sum too large.
    """

    op = "exponential"

    marks: Operand
    sums: Operand

    def shape(self, role: str) -> tuple[int, int, int]:
        return (1, self.m, 1) if role in ("marks", "sums") else super().shape(role)
