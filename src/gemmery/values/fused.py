"""A GEMM with any formula as its epilogue."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gemmery.values.formula import SCALARS, Formula
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem


@dataclass(frozen=True, kw_only=True)
class FusedGemm(Problem):
    """The formula's operands are `x0` to `x5`, and its results `out` to `out4`, which have one dtype."""

    op = BENCHMARKED_AS = "fused"
    OPERANDS: ClassVar = ("x0", "x1", "x2", "x3", "x4", "x5")
    OUTPUTS: ClassVar = ("out", "out2", "out3", "out4")

    text: str  # of the formula
    b2: Operand | None = None
    x0: Operand | None = None
    x1: Operand | None = None
    x2: Operand | None = None
    x3: Operand | None = None
    x4: Operand | None = None
    x5: Operand | None = None
    out2: Operand | None = None
    out3: Operand | None = None
    out4: Operand | None = None

    @cached_property
    def formula(self) -> Formula:
        return Formula.parse(self.text)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.OUTPUTS[: len(self.formula.outputs)]

    @property
    def scalars(self) -> int:
        return len(SCALARS)

    @property
    def fused(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class FusedDualGemm(FusedGemm):
    """The formula also reads a @ b2."""

    op = "fused_dual"
    BENCHMARKED_AS = "gated"
    B_ROLES = ("b", "b2")
