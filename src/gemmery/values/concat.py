"""A sum of GEMMs, as the gradient of an input that several layers share."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gemmery.values.operand import Operand
from gemmery.values.problem import Gemm, Problem


@dataclass(frozen=True, kw_only=True)
class ConcatGemm(Problem):
    """a @ b + a2 @ b2 + a3 @ b3: one GEMM, as if the operands were concatenated. `k` counts all terms."""

    op = "concat"
    SUFFIXES: ClassVar = ("", "2", "3")  # of each GEMM's roles

    k2: int
    k3: int = 0
    a2: Operand
    b2: Operand
    a3: Operand | None = None
    b3: Operand | None = None

    @cached_property
    def by_depth(self) -> dict[str, Problem]:
        x, depths = self.operands, (self.k - self.k2 - self.k3, self.k2, self.k3)
        return {
            suffix: Gemm(self.batch, self.m, self.n, k, x[f"a{suffix}"], x[f"b{suffix}"], self.out)
            for suffix, k in zip(self.SUFFIXES, depths, strict=True)
            if f"a{suffix}" in x
        }

    def shape(self, role: str) -> tuple[int, int, int]:
        return super().shape(role) if role == "out" else self.by_depth[role[1:]].shape(role[0])
