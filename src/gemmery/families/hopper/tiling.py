"""The free choices of the Hopper kernel, and all that follows from them."""

import numpy as np

from gemmery.families.hopper.operands import element_bytes, tma_operands
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Numbers, ceil_div, round_up

ROW_BYTES = 128  # a stage is this deep
STAGING_BYTES = 64 * ROW_BYTES  # what a warpgroup stages of its output at a time
MAX_STAGES = 32
BARRIER_BYTES = 16 * MAX_STAGES + 32  # two for each stage, two more, and the scheduler's slots
RESERVED_BYTES = 1024  # the driver's own share of each block's shared memory
NARROW = 128


def can_transpose(problem: Problem) -> bool:
    """Whether the kernel can transpose its output on the way out, as store.cuh does for 16 bits."""
    return problem.out.element_bytes == 2 and problem.TRANSPOSABLE and problem.b_tiles == 1


def scales_whole_blocks(problem: Problem) -> bool:
    """Whether it has block scales, of which B's are not for single columns."""
    return problem.block_scaled and bool(problem.b.scales and problem.b.scales.block_mn > 1)


def block_bytes(gpu: Gpu, halved: Numbers) -> Numbers:
    """The most shared memory of a block that takes an SM, or half of one."""
    return ((gpu.shared_bytes + RESERVED_BYTES) >> halved) - RESERVED_BYTES


class Grid:
    """How tiles cover the output, for one configuration or for a whole space at once.

    warpgroups, width       a tile is 64 * warpgroups by width
    swapped                 the operands change places, so that the width runs along M
    cluster_m, cluster_n    neighbouring tiles that share their loads
    cluster_k, sliced       K is split across a cluster, or through the workspace
    halved                  a block takes half of an SM, so that two can overlap
    """

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        self.choices = choices
        self.warpgroups, self.width, self.halved = choices["warpgroups"], choices["width"], choices["halved"]
        self.cluster = choices["cluster_m"], choices["cluster_n"], choices["cluster_k"]
        self.swapped, self.sliced = choices["swapped"], choices["sliced"]
        self.m, self.n = self.either(problem.m, problem.n), self.either(problem.n, problem.m)
        tiles = len(problem.A_ROLES), problem.b_tiles
        self.a_tiles, self.b_tiles = self.either(*tiles), self.either(*tiles[::-1])
        self.tile_m, self.tile_n = 64 * self.warpgroups, self.width // self.b_tiles
        self.cluster_size = self.cluster[0] * self.cluster[1] * self.cluster[2]

        # From here on, tiles are counted in whole clusters.
        self.rows = ceil_div(self.m, self.tile_m * self.cluster[0])
        parts = problem.by_output.values()
        self._extents = [part.n for part in parts] if len(parts) > 1 else [self.n]
        self.cols = self.cols_at(self.tile_n)
        self.batch_tiles = self._triangle() if problem.SYMMETRIC else self.rows * self.cols
        self.tiles = problem.batch * self.batch_tiles
        self.capacity = np.array((0, *gpu.clusters))[self.cluster_size]
        self.k_blocks = ceil_div(problem.k * element_bytes(problem), ROW_BYTES)
        # A split through the workspace is always the one that just fills the GPU.
        self.slices = np.maximum(1, np.minimum(self.sliced * self.capacity // self.tiles, self.k_blocks // 4))
        self.splits = self.cluster[2] * self.slices

    def cols_at(self, tile_n: Numbers) -> Numbers:
        """The clusters across N if tiles were this wide. No tile spans two outputs."""
        return ceil_div(sum(ceil_div(n, tile_n) for n in self._extents), self.cluster[1])

    def _triangle(self) -> Numbers:
        """The clusters that reach the diagonal or lie below it."""
        col = np.arange(np.max(self.cols, initial=0)).reshape(-1, *[1] * np.ndim(self.cols))
        above = (col * self.tile_n * self.cluster[1]) // (self.tile_m * self.cluster[0])
        return ((col < self.cols) * (self.rows - above)).sum(axis=0)

    def either(self, usual: Numbers, swapped: Numbers) -> Numbers:
        """One of two numbers, by whether the operands have changed places."""
        return usual if usual == swapped else usual + (swapped - usual) * self.swapped


class Tiling(Grid):
    """The same, with what each block keeps in shared memory."""

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        super().__init__(problem, gpu, choices)
        a, b, *_ = tma_operands(problem)
        self.steps = ceil_div(self.k_blocks, self.splits)
        # Whether two blocks fit in an SM's registers. Promotion and float64 take twice the accumulators.
        doubled = problem.mma.planes > 1 or problem.a.dtype in (*dtypes.FLOAT8S, "float64")
        self.light = (self.a_tiles * self.width <= NARROW) & (self.warpgroups <= (1 if doubled else 2))

        # With few rows, only those are loaded. wgmma also reads whatever follows them in shared
        # memory, which affects only rows of the output that do not exist.
        a_rows, b_rows = (round_up(x.lines, x.line_step) for x in (a, b))
        self.a_bytes = self.a_tiles * ROW_BYTES * np.minimum(self.tile_m, self.either(a_rows, b_rows))
        spare_lines = self.either(b.line_step, a.line_step) - 1
        self.b_bytes = ROW_BYTES * ((self.width + spare_lines) & ~spare_lines)
        self.stage_bytes = problem.mma.planes * (self.a_bytes + self.b_bytes)
        # Beside each stage, as staged_scales.cuh lays them out.
        self.scale_bytes = (
            (self.warpgroups > 1) * (4 * self.tile_m + 16) if scales_whole_blocks(problem) else 0
        )

        self.live_rows = np.minimum(self.tile_m, self.m)
        self.owned_rows = ceil_div(self.live_rows, self.cluster[2])
        slab_bytes = self.owned_rows * (self.width | 8) * 4
        self.partial_bytes = self.cluster[2] * slab_bytes
        self.exchange_bytes = (self.cluster[2] > 1) * (2 * self.partial_bytes - slab_bytes)
        self.partials_bytes = self.sliced * self.tiles * self.cluster_size * self.slices * self.partial_bytes

        self.free_bytes = block_bytes(gpu, self.halved) - BARRIER_BYTES
        # After the stages comes the output's staging, or with split K only the room that wgmma reads past A.
        self.tail_bytes = self.warpgroups * STAGING_BYTES - (self.splits > 1) * self.a_bytes
        room = (self.free_bytes - self.tail_bytes) // (self.stage_bytes + self.scale_bytes)
        self.stages = np.minimum(room, MAX_STAGES)
