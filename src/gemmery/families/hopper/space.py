"""The configurations of the Hopper kernel that are worth considering for a problem."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from gemmery.families.hopper.kernels import HALVED_WIDTH, Kind, kernel_widths
from gemmery.families.hopper.operands import packed_bytes, tma_operands
from gemmery.families.hopper.tiling import NARROW, Grid, Tiling, can_transpose, scales_whole_blocks
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import GatedGemm, Gemm, Problem
from gemmery.values.space import Numbers, Space

_NAMES = ("warpgroups", "width", "swapped", "cluster_m", "cluster_n", "cluster_k", "sliced", "halved")
HOT_US = 100  # of arithmetic, from which on a GEMM runs at the power limit
_SHARING = ((1, 1), (2, 1), (1, 2))
# These give the last five choices, without and with split K.
_WHOLE_CLUSTERS = [(m, n, 1, 0, halved) for m, n in _SHARING for halved in (0, 1)]
# Clusters of three, and of two by four, are left out: they seldom win, and can lose a third with no warning.
_SPLIT_CLUSTERS = [
    *((1, 1, k, 0, halved) for k in (2, 4, 8) for halved in (0, 1)),
    (1, 2, 2, 0, 0),
    *((m, n, 1, 1, 0) for m, n in (*_SHARING, (2, 2))),
]
_SWAPPED_SPLIT_CLUSTERS = [(1, 1, 2, 0, 0), (1, 2, 2, 0, 0), (1, 2, 1, 1, 0)]


class _Menu(NamedTuple):
    """The configurations that fit in an SM, with their properties that do not depend on the shape."""

    space: Space
    narrowest: Numbers
    narrower_cols: Numbers  # of a tile of the next narrower width
    whole_boxes: Numbers
    unusual_width: Numbers


@functools.cache
def _menu(kind: Kind, gpu: Gpu, most_warpgroups: int, splitting: bool, swapping: bool) -> _Menu:
    rows, narrower = [], []
    sorts = (
        [(0, False, _WHOLE_CLUSTERS)]
        + [(1, False, _WHOLE_CLUSTERS)] * swapping
        + [(0, True, _SPLIT_CLUSTERS)] * splitting
        + [(1, True, _SWAPPED_SPLIT_CLUSTERS)] * (swapping and splitting)
    )
    for swapped, split, clusters in sorts:
        launched = kind._replace(a_tiles=kind.b_tiles, b_tiles=1) if swapped else kind
        for warpgroups in range(1, 4 if swapped else most_warpgroups + 1):
            widths = itertools.chain([0], *kernel_widths(launched, warpgroups, split))
            for (previous, width), cluster in itertools.product(itertools.pairwise(widths), clusters):
                rows.append((warpgroups, width, swapped, *cluster))
                narrower.append(previous)
    menu = Space.of(_NAMES, rows)

    # Full tiles take the most shared memory, the more so where both operands lie across K.
    across = Operand(kind.dtype, 0, 1, 1024), Operand(kind.dtype, 0, 1024, 1)
    precision = next((name for name, planes in dtypes.PLANES.items() if planes == kind.planes), None)
    widest = GatedGemm if kind.b_tiles == 2 else Gemm
    operands = {"a": across[0], **dict.fromkeys((*widest.B_ROLES, "out"), across[1])}
    t = Tiling(widest.of(1, 1024, 1024, 1024, operands, precision=precision), gpu, menu.columns)
    fits = (t.stages >= 2 + (kind.planes == 1)) & (t.exchange_bytes <= t.free_bytes)
    fits &= t.light | (t.halved == 0)
    cols, width = (np.array(narrower, np.int64) // t.b_tiles)[fits], t.width[fits]
    unusual_width = (width > NARROW) & (width % 32 > 0)
    return _Menu(menu.where(fits), cols == 0, np.maximum(cols, 1), width % 64 == 0, unusual_width)


def _can_swap_gate(problem: Problem) -> bool:
    halves = {problem.a.dtype, problem.out.dtype} <= set(dtypes.HALVES)
    return problem.TRANSPOSABLE and halves and not packed_bytes(problem)


def space(problem: Problem, gpu: Gpu) -> Space:
    kind = Kind.of(problem)
    if tile := kind.sole_tile:
        pairs = problem.a.dtype != "float64" and gpu.clusters[1] > 0
        return Space.of(_NAMES, [(*tile, 0, *x, 1, 0, 0) for x in (_SHARING[1:] if pairs else _SHARING[:1])])
    # Only a small output may need split K to fill the GPU.
    small = problem.batch * problem.m * problem.n <= gpu.sms * (192 * 192 if kind.mirrored else 128 * 128)
    splitting = small and not (problem.batch_invariant or problem.LEAST_DEVICE_K)
    swapping = problem.m > 128 and (can_transpose(problem) or _can_swap_gate(problem))
    swapping &= not problem.block_scaled
    menu = _menu(kind, gpu, min(3, (problem.m + 63) // 64), splitting, swapping)
    g = Grid(problem, gpu, menu.space.columns)
    split, swapped = g.splits > 1, g.swapped == 1

    # A width must need fewer tiles than the next narrower one, or be a whole number of boxes.
    tight = menu.narrowest | (g.cols_at(menu.narrower_cols) > g.cols) | (menu.whole_boxes & (g.tile_n <= g.n))
    tight |= kind.mirrored  # a triangle's count of tiles does not follow from its columns
    # Each warpgroup and each block of a cluster must have something to do.
    busy = g.m > np.maximum(g.tile_m - 64, g.tile_m * (g.cluster[0] - 1))
    busy &= g.n > g.tile_n * (g.cluster[1] - 1)
    # Narrow tiles and split K are for filling the GPU.
    room = g.capacity << g.halved
    needed = (g.width >= np.minimum(96, g.n)) | (g.tiles <= 2 * room)
    filling = ~split | ((g.tiles <= room) & (2 * g.splits <= g.k_blocks))
    # A launch has packed copies or partials, never both. Partials take 21 MB at most.
    repacked = problem.mma.planes == 1 and packed_bytes(problem) > 0
    sliceable = (g.sliced == 0) | ((g.slices > 2 - g.swapped) & (not repacked))
    # Part of a GPU, such as a green context, may have no room for a large cluster.
    keep = tight & busy & needed & filling & sliceable & (g.capacity > 0)
    # Unusual widths and swapped split K are only for a few hundred rows with the operands swapped. They are
    # left out where swapping changes the layout, which would need more kernels.
    a, b, *_ = tma_operands(problem)
    in_between = ((g.warpgroups == 1) | split) & menu.unusual_width
    for_ragged_rows = in_between | (swapped & split)
    keep &= ~for_ragged_rows | (swapped & (g.splits <= 4) & (a.k_major == b.k_major))
    if problem.tile_operands:  # swapped, only split K reads these along their rows
        keep &= ~swapped | split
    if problem.block_scaled and not scales_whole_blocks(problem):  # as float8.cuh needs
        keep &= g.width < HALVED_WIDTH
    # At the power limit, less traffic means more speed. Calibration's samples are too short to show that,
    # so such GEMMs always multicast if they have enough tiles.
    if problem.mma.passes * problem.flops / gpu.flops_per_us(problem.mma.unit) > HOT_US:
        keep &= (g.cluster[0] * g.cluster[1] > 1) | (np.minimum(g.rows, g.cols) < 4) | (kind.mirrored & split)
    return menu.space.where(keep)
