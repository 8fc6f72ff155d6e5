"""Cuts a GEMM with one large packed operand into slabs, which use one workspace in turn."""

from dataclasses import replace
from typing import NamedTuple

from gemmery.families.hopper.operands import packed_bytes, tma_operands
from gemmery.families.hopper.tiling import Grid
from gemmery.values.launches import Address
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

_LEAST_BYTES = 64 << 20  # of a slab's packed lines: enough to hide its launches
_MOST_WAVES = 1.03  # of all slabs together, as a share of the whole GEMM's


class Slab(NamedTuple):
    problem: Problem
    places: dict[str, Address]  # of its operands, within the whole GEMM's


def slabs(problem: Problem, grid: Grid) -> list[Slab]:
    """The thinnest slabs that add almost no time. Each packs the smaller operand again."""
    a_bytes = tma_operands(problem)[0].packed_bytes
    small_bytes, large_bytes = sorted((a_bytes, packed_bytes(problem) - a_bytes))
    along_m = a_bytes == large_bytes
    # A strip is a row or a column of tiles.
    extent, strips = (problem.m, grid.rows) if along_m else (problem.n, grid.cols)
    strip_lines = grid.tile_m * grid.cluster[0] if along_m else grid.tile_n * grid.cluster[1]

    def waves(count: int) -> int:
        return ceil_div(grid.tiles // strips * count, grid.capacity)

    def slab(first: int, lines: int) -> Slab:
        whole = problem.B_ROLES if along_m else ("a",)
        places = {
            role: Address(role, first * x.element_bytes * (x.row_stride if along_m else x.col_stride))
            for role, x in problem.operands.items()
            if role not in whole
        }
        return Slab(replace(problem, m=lines) if along_m else replace(problem, n=lines), places)

    least = ceil_div(strips * max(2 * small_bytes, _LEAST_BYTES), large_bytes or 1)
    for count in range(least, strips * 3 // 4 + 1) if grid.splits == 1 and not problem.block_scaled else ():
        lines, all_waves = count * strip_lines, strips // count * waves(count) + waves(strips % count)
        if lines % 16 == 0 and all_waves <= _MOST_WAVES * waves(strips):  # operands keep their alignment
            return [slab(first, min(lines, extent - first)) for first in range(0, extent, lines)]
    return [slab(0, extent)]
