"""How each operand reaches TMA: where it lies, or as a packed copy in the workspace."""

import functools
from dataclasses import dataclass, replace

from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import round_up


@dataclass(frozen=True)
class TmaOperand:
    """A or a B as `batches` matrices of `rows` contiguous rows, which is how TMA reads it."""

    role: str
    source: Operand  # the caller's tensor, with its rows and columns in this sense
    k_major: bool  # whether the rows run along K
    batches: int
    rows: int
    cols: int
    pitch_bytes: int
    batch_pitch_bytes: int
    packed_bytes: int  # 0 where TMA reads the caller's tensor

    @property
    def is_a(self) -> bool:
        return self.role.startswith("a")

    @property
    def line_step(self) -> int:
        """A tile holds a multiple of this many rows of A or columns of B: whole swizzles, or whole boxes."""
        return 8 if self.k_major else 64

    @property
    def lines(self) -> int:
        """The extent that is not K."""
        return self.rows if self.k_major else self.cols


def element_bytes(problem: Problem) -> int:
    """The size of what the tensor cores read."""
    return 2 if problem.mma.planes > 1 else problem.a.element_bytes


def _describe(problem: Problem, role: str, lines: int, matrix: Operand) -> TmaOperand:
    """`matrix` is (lines, k)."""
    size = element_bytes(problem)
    # wgmma transposes only 16-bit tiles, and a gated tile's halves are not whole boxes wide.
    transposable = size in (2, 8) and (role == "a" or problem.b_tiles == 1)
    k_major = not (transposable and matrix.row_stride == 1 and matrix.col_stride != 1)
    source, rows, cols = (matrix, lines, problem.k) if k_major else (matrix.transposed(), problem.k, lines)
    batches = problem.batch if source.batch_stride else 1
    in_place = (
        problem.mma.planes == 1
        and (source.col_stride == 1 or cols == 1)
        and (source.row_stride > 0 or rows == 1)
        and source.rows_aligned_to(16)
    )
    # Rows that start on a line of L2 load faster, but short ones would be mostly padding.
    pitch_bytes = round_up(cols * size, 128 if cols * size >= 1024 else 16)
    if in_place:
        pitch_bytes = source.row_stride * size or pitch_bytes
    batch_pitch_bytes = (source.batch_stride * size if in_place else 0) or rows * pitch_bytes
    copy_bytes = 0 if in_place else round_up(batches * problem.mma.planes * batch_pitch_bytes, 128)
    return TmaOperand(role, source, k_major, batches, rows, cols, pitch_bytes, batch_pitch_bytes, copy_bytes)


@functools.lru_cache(64)
def tma_operands(problem: Problem) -> tuple[TmaOperand, ...]:
    """In the order of the kernel's tensor maps: A, each B, and any second A; or one pair after another."""
    if len(parts := problem.by_depth.items()) > 1:
        return tuple(replace(x, role=x.role + suffix) for suffix, part in parts for x in tma_operands(part))
    weights = (
        _describe(problem, role + suffix, part.n, part.operands[role].transposed())
        for suffix, part in problem.by_output.items()
        for role in part.B_ROLES
    )
    a, *a2 = (_describe(problem, role, problem.m, problem.operands[role]) for role in problem.A_ROLES)
    return (a, *weights, *a2)


def packed_bytes(problem: Problem) -> int:
    return sum(x.packed_bytes for x in tma_operands(problem))
