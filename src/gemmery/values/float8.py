"""A cast to e4m3 with a scale for each row, or for each column, as the GEMMs of a layer need their operands.

A scale is the least power of two that brings the largest magnitude into e4m3's range. It is infinite where
that is not finite, which makes NaN of every result that it reaches.
"""

from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Any, NamedTuple

from gemmery.values.dtypes import FLOATS
from gemmery.values.expression import Expr
from gemmery.values.formula import Formula
from gemmery.values.operand import Operand
from gemmery.values.problem import GatedGemm
from gemmery.values.quantized import BLOCK, LEAST_SCALE
from gemmery.values.space import round_up

PADDING = 128  # zeros fill K to a multiple of this, so that each row of codes starts on a line of L2
IDENTITY = Formula.of(Expr("x0"))


class Wanted(IntFlag):
    """What to make of a matrix. float8 GEMMs need K contiguous, so codes by columns are transposed."""

    ROWS = 1  # codes and scales
    COLUMN_SCALES = 2
    COLUMN_CODES = 4  # without COLUMN_SCALES, by those of an earlier cast
    COLUMNS = 6


def results(m: int, n: int, wanted: int) -> dict[str, tuple[tuple[int, int], str]]:
    """The shape and dtype of each tensor that is made of an m x n matrix, by name."""
    codes = "float8_e4m3fn"
    every = (
        (Wanted.ROWS, "row_codes", (m, round_up(n, PADDING)), codes),
        (Wanted.ROWS, "row_scales", (m, 1), "float32"),
        (Wanted.COLUMN_CODES, "column_codes", (n, round_up(m, PADDING)), codes),
        (Wanted.COLUMN_SCALES, "column_scales", (n, 1), "float32"),
    )
    return {name: (shape, dtype) for flag, name, shape, dtype in every if wanted & flag}


class Rounding(NamedTuple):
    """Of activations in inference, as `QuantizedGemm` defines it. A scale need not be a power of two."""

    scheme: str
    largest_code: float
    by_blocks: bool  # each 128 elements have a scale, and those of one block of K lie side by side, padded
    in_nibble_order: bool
    least_scale: float = LEAST_SCALE


@dataclass(frozen=True)
class Cast:
    """Of each output of a formula, whose m x n operands are `x0`, `x1` and so on.

    The role of a result is its name and the index of its output, as in `row_codes0`.
    """

    m: int
    n: int
    operands: tuple[Operand, ...]
    wanted: tuple[int, ...]
    formula: Formula = IDENTITY
    keeps_zeros: bool = True  # zeros in all operands give zeros, so that padding needs no care
    rounding: Rounding | None = None  # in place of the above, where only rows are wanted

    def as_json(self) -> list[Any]:
        """Of a cast in training, without m, on which no kernel depends."""
        operands = [[x.dtype, *x.strides, x.alignment_bytes] for x in self.operands]
        return [self.n, operands, self.wanted, self.formula.text]

    @classmethod
    def from_json(cls, n: Any, operands: Any, wanted: Any, text: Any) -> "Cast":
        cast = cls(PADDING, n, tuple(Operand(*x) for x in operands), tuple(wanted), Formula.parse(text))
        numbers = [n - 1, *wanted, *(number for x in operands for number in x[1:])]
        whole = all(type(number) is int and number >= 0 for number in numbers)
        readable = {f"x{i}" for i, x in enumerate(cast.operands) if x.dtype in FLOATS}
        complete = {*cast.formula.inputs} <= readable and len(cast.formula.outputs) == len(wanted)
        if not (whole and complete and 0 < len(readable) == len(operands)):
            raise TypeError("not a cast")
        return cast


@dataclass(frozen=True, kw_only=True)
class Float8Gate(GatedGemm):
    """Of block-scaled operands. `out` is in e4m3, and `scale_out` gets a scale for each 128 of a row."""

    op = "float8_gate"
    BENCHMARKED_AS = None  # type: ignore[assignment]
    TRANSPOSABLE = RIVALLED = False
    HAND_WRITTEN_EPILOGUE, TILE_COLUMNS = "float8", 2 * BLOCK

    scale_b2: Operand
    scale_out: Operand

    @cached_property
    def operands(self) -> dict[str, Operand]:
        assert self.a.scales and self.b.scales
        matrices = {"a": self.a, "b": self.b, "out": self.out, "b2": self.b2}
        scales = {"scale_a": self.a.scales.values, "scale_b": self.b.scales.values, "scale_b2": self.scale_b2}
        return matrices | scales | {"scale_out": self.scale_out}

    def shape(self, role: str) -> tuple[int, int, int]:
        return (1, self.m, self.n // BLOCK) if role == "scale_out" else super().shape(role.removesuffix("2"))
