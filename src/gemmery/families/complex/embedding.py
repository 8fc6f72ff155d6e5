"""A complex GEMM as a real one of twice the depth and width, in two steps.

A row of complex numbers is already a row of real ones. So once A, the output and the addends have contiguous
rows, a complex `Gemm` is an `EmbeddedGemm` on the same memory. Where no kernel reads B's blocks in place,
they are written out, which leaves a real `Gemm`. Its terms are those of plain complex arithmetic.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values import dtypes
from gemmery.values.children import EmbeddedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import Gemm, Problem
from gemmery.values.space import ceil_div, round_up

_MODULE = "gemmery.families.complex.kernels"


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    rows: int
    cols: int
    signs: tuple[int, ...]
    height: int  # the rows written for each row read
    transposes: bool
    reads_rows: bool  # whether the source's rows are contiguous
    writes_rows: bool
    overlaps: bool


class Copy(NamedTuple):
    """Of `shape` complex elements. Both operands are real: their strides step over whole elements."""

    source: Operand
    target: Operand
    shape: tuple[int, int, int]
    signs: tuple[int, ...]

    @property
    def written(self) -> int:
        """In real numbers."""
        batches, rows, cols = self.shape
        return batches * rows * cols * len(self.signs)

    def call(self, gpu: Gpu) -> Call:
        (batches, rows, cols), source, target = self.shape, self.source, self.target
        reads_rows, writes_rows = (x.col_stride == 2 or cols == 1 for x in (source, target))
        transposes = source.row_stride == 2 and not reads_rows
        tile = (32, 32) if transposes else (8, 128)
        height = len(self.signs) // 2
        form = Form(*tile, self.signs, height, transposes, reads_rows, writes_rows, overlaps(gpu))
        sizes = Varying(rows), 2 * rows if transposes else 0, 2 * cols, *source.strides, *target.strides
        grid = batches * ceil_div(rows, form.rows) * ceil_div(cols, form.cols), 1, 1
        return Call(_MODULE, "copy", (source, target), sizes, form, grid, warps=4, stages=1)


class Embedding(NamedTuple):
    transposed: bool  # it is of outᵀ = bᵀ @ aᵀ
    product: Problem
    # For each role that the GEMM cannot use in place: the length of its stand-in, and the copy.
    copies: dict[str, tuple[int, Copy]]

    @property
    def traffic_bytes(self) -> int:
        return sum(2 * copy.written for _, copy in self.copies.values()) * self.product.a.element_bytes


def _as_pairs(x: Operand) -> Operand:
    batch, row, col = x.strides
    return Operand(dtypes.PARTS[x.dtype], 2 * batch, 2 * row, 2 * col, x.alignment_bytes)


def _stand_in(source: Operand, shape: tuple[int, int, int], signs: tuple[int, ...]) -> tuple[int, Copy]:
    """A copy with aligned, contiguous rows. What is broadcast over batches or rows stays so."""
    (batches, rows, cols), height = shape, len(signs) // 2
    batches, rows = batches if source.batch_stride else 1, rows if source.row_stride or height == 2 else 1
    pitch = round_up(2 * cols, 16 // source.element_bytes)
    target = Operand(source.dtype, height * rows * pitch * (batches > 1), pitch * (height * rows > 1), 2)
    return batches * height * rows * pitch, Copy(source, target, (batches, rows, cols), signs)


def _real(kind: type[Problem], like: Problem, scale: int, operands: dict[str, Operand]) -> Problem:
    real = like.with_operands(operands)
    own: dict[str, Any] = {x.name: getattr(real, x.name) for x in fields(real)}
    own.update(n=scale * real.n, k=scale * real.k)
    return kind(**own)


def _embed(problem: Problem, transposed: bool) -> Embedding:
    operands, copies = {}, {}
    for role, x in problem.operands.items():
        pairs, shape = _as_pairs(x), problem.shape(role)
        sign = -1 if x.conjugate and role not in ("a", "b") else 1  # those two conjugate by the blocks' signs
        if role == "b":
            pairs = pairs._replace(row_stride=x.row_stride, col_stride=x.col_stride)
        elif sign < 0 or (x.col_stride != 1 and shape[2] > 1):
            copies[role] = _stand_in(pairs, shape, (1, sign))
            pairs = copies[role][1].target._replace(col_stride=1)
        else:
            pairs = pairs._replace(col_stride=1)
        operands[role] = pairs._replace(conjugate=x.conjugate and sign > 0)
    if "out" in copies:
        length, copy = copies["out"]
        copies["out"] = length, copy._replace(source=copy.target, target=copy.source)
    return Embedding(transposed, _real(EmbeddedGemm, problem, 2, operands), copies)


def _write_out(problem: EmbeddedGemm) -> Embedding:
    """The blocks lie as B does, so that nothing is transposed."""
    b, (batch, rows, cols), signs = problem.b, problem.shape("b"), problem.signs
    if k_major := b.row_stride == 1 and b.col_stride != 1:
        b, rows, cols, signs = b.transposed(), cols, rows, (signs[0], signs[2], signs[1], signs[3])
    pairs = b._replace(row_stride=2 * b.row_stride, col_stride=2 * b.col_stride)
    length, copy = _stand_in(pairs, (batch, rows // 2, cols // 2), signs)
    blocks = copy.target._replace(col_stride=1)
    operands = {"a": problem.a._replace(conjugate=False), "b": blocks.transposed() if k_major else blocks}
    return Embedding(False, _real(Gemm, problem, 1, operands), {"b": (length, copy)})


@functools.lru_cache(64)
def embedding(problem: Problem) -> Embedding:
    """The next step. Either operand can become the blocks, and the way that copies less is taken."""
    if isinstance(problem, EmbeddedGemm):
        return _write_out(problem)
    if problem.batch_invariant or not isinstance(problem, Gemm):
        return _embed(problem, False)
    ways = _embed(problem, False), _embed(problem.transposed(), True)
    return min(ways, key=lambda x: x.traffic_bytes + x.product.size_bytes("b"))
