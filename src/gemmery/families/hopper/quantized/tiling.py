"""What follows from a configuration. Whatever gives `Numbers` also works on a whole space at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gemmery.families.hopper.tiling import block_bytes
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.quantized import BLOCK, QuantizedGemm
from gemmery.values.space import Choices, Numbers, ceil_div, round_up

BARRIER_BYTES, _MOST_STAGES = 1024, 31
# The widest tile of each kernel. From 96 on a kernel also has the narrower ones, in steps of 16.
KERNEL_WIDTHS = np.array([8, 16, 32, 48, 64, 96, 128, 192, 256])
# By consumer warpgroups: the registers of a producer and of a consumer, once the first has handed some over.
_REGISTER_SHARES = np.array([(0, 0), (0, 0), (40, 232), (32, 160), (32, 112)])
_FLOAT8_REGISTER_SHARES = np.array([(0, 0), (0, 0), (24, 240), (32, 160), (32, 112)])


def scale_bytes(problem: QuantizedGemm) -> int:
    """Of one row's scales in a stage. Those of 8-bit codes do not go through shared memory."""
    if not problem.scales or problem.bits == 8:
        return 0
    return problem.scales.element_bytes * (BLOCK // problem.group_size)


class Tiling:
    """The choices are:

    width: the rows of x in a tile.
    slabs: its rows of weights, in 64s.
    lanes, splits: into how many parts K is split within a block, and across a cluster.
    resident: how many blocks fit on an SM. The second may be the next kernel's.
    paired: whether two blocks share their loads of x.
    """

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        assert isinstance(problem, QuantizedGemm)
        self.problem, self.gpu, self.float8 = problem, gpu, problem.a.element_bytes == 1
        self.width, self.slabs, self.lanes = choices["width"], choices["slabs"], choices["lanes"]
        self.splits, self.resident, self.paired = choices["splits"], choices["resident"], choices["paired"]
        self.split_k = self.lanes * self.splits > 1
        self.wave = np.array(gpu.clusters)[self.splits - 1]  # the tiles that give each SM one block
        self.producers = np.where((self.width > 64) | (self.slabs > 2) | problem.stacked, 1, 2)
        self.kernel_width = KERNEL_WIDTHS[KERNEL_WIDTHS.searchsorted(self.width)]
        # See multiply.cuh. The first two change the bits of a result.
        free = not (problem.batch_invariant or self.float8)
        self.by_warps = free & (self.width <= (16 if problem.bits == 4 else 32 * (problem.groups == 1)))
        roomy = free & (self.width == 64) & (self.resident == 1) & (problem.bits == 4)
        self.scales_sums = (self.by_warps | roomy) & (problem.group_size == BLOCK)
        even = self.slabs * self.lanes % 2 == 0
        self.strips = 1 + (self.by_warps & (self.width == 16) & even & (problem.bits == 4))

        self.rows = 64 * self.slabs - 16 * self._gives_up_a_strip  # of weights, in a tile
        self.warps = self.rows // 16 * self.lanes // self.strips
        self.warpgroups = ceil_div(self.warps, 4)
        self.columns = self.rows // problem.sides  # of each weight, in a tile
        self.tiles_of_results = [ceil_div(problem.widths[x], self.columns) for x in problem.results]
        self.col_tiles = round_up(sum(self.tiles_of_results), 1 + self.paired)

        self.weight_bytes = self.rows * (BLOCK * problem.bits // 8 + scale_bytes(problem))  # of a stage
        self.stage_bytes = round_up(
            problem.a.element_bytes * BLOCK * self.kernel_width + self.weight_bytes, 1024
        )
        self.table_bytes = 8 * (problem.batch + 2) if problem.stacked else 0
        free_bytes = block_bytes(gpu, halved=self.resident - 1) - BARRIER_BYTES - self.table_bytes
        # Each stage is always filled by the same producer, and drained by the same lane.
        step = np.where(self.lanes > 1, np.lcm(self.lanes, self.producers), 1)
        self.stages = (np.minimum(free_bytes // self.stage_bytes, _MOST_STAGES) // step) * step

    @property
    def _gives_up_a_strip(self) -> Numbers:
        """Warps need not come in fours, and tiles that are 16 rows shorter may load the SMs more evenly."""
        p = self.problem

        def tiles_per_sm(rows: Numbers) -> Numbers:
            return ceil_div(sum(ceil_div(p.widths[x] * p.sides, rows) for x in p.results), self.wave.clip(1))

        whole, shorter = tiles_per_sm(64 * self.slabs), tiles_per_sm(64 * self.slabs - 16)
        may = self.by_warps & (self.strips == 1) & (self.slabs <= 2) & (self.width >= p.m) & (not p.stacked)
        return may & (shorter == whole) & (shorter <= self.resident)

    @property
    def row_tiles(self) -> Numbers:
        return self.problem.row_slots(self.width)

    @property
    def widths(self) -> Sequence[int]:
        """Those that the kernel has instructions for. An expert's last rows may need any."""
        if self.width <= 64 or self.float8:
            return [int(self.width)]
        if self.problem.offs:
            return 32, *range(64, self.kernel_width + 1, 16)
        return range(KERNEL_WIDTHS[self.width > KERNEL_WIDTHS][-1] + 16, self.kernel_width + 1, 16)

    @property
    def blocks(self) -> int:
        """The grid's blocks for each split. They are persistent, unless K is split."""
        tiles = self.row_tiles * self.col_tiles
        most = (2 * self.gpu.clusters[1] if self.paired else self.gpu.sms) * self.resident
        return int(tiles if self.split_k else min(tiles, most))

    def _needed_registers(self, steps: int) -> Numbers:
        """Of a consumer: sums, two runs of widened weights, two rows' scales, and the rest."""
        scale_registers = scale_bytes(self.problem) // 2
        if self.float8:
            return 3 * self.kernel_width // 4 + 8 * steps + 8 * self.problem.groups + 22
        if self.problem.scheme == "int8" and self.problem.scales:
            scale_registers = 6 * self.problem.groups + 4
        sums = self.kernel_width // 2 * (1 + (self.scales_sums & (self.width == 64)))
        codes = (self.by_warps & (self.problem.bits == 8)) * (3 * self.width // 4) * self.problem.sides
        return sums * self.strips**2 + 8 * steps + scale_registers * self.strips + codes + 38

    @cached_property
    def _even_registers(self) -> Numbers:
        """The registers of a thread, if all get the same. Each quarter of an SM has 512 x 32."""
        warps = ceil_div(self.resident * (self.warps + self.producers), 4)
        return np.minimum((512 // warps // 8) * 8, 248)

    @cached_property
    def register_shares(self) -> tuple[Numbers, Numbers]:
        """Of a producer and of a consumer, or zeros where an even share must do."""
        wanted = (self.resident == 1) & (self._needed_registers(1) > self._even_registers)
        shares = _FLOAT8_REGISTER_SHARES if self.float8 else _REGISTER_SHARES
        return tuple(shares[self.warpgroups * wanted].T)

    def _has_registers_for(self, steps: int, spare: int = 0) -> Numbers:
        return self._needed_registers(steps) + spare <= np.maximum(
            self._even_registers, self.register_shares[1]
        )

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can hand over registers."""
        return int(32 * self.warps + (128 if self.register_shares[0] else 32 * self.producers))

    @property
    def steps(self) -> int:
        """How many wgmmas are issued together, while the next ones' weights are widened."""
        if self.width <= 64 and not self.float8 and self._has_registers_for(4):
            return 4
        return 1 + self._has_registers_for(2, spare=2)

    @property
    def fits(self) -> Numbers:
        """A lane releases a stage only once it has begun the next, so with fewer than two it would hang."""
        partial_bytes = self.split_k * self.rows * self.lanes * self.kernel_width * 4
        return (
            self._has_registers_for(1)
            & (self.stages >= np.maximum(3, 2 * self.lanes))
            & (partial_bytes <= self.stages * self.stage_bytes)
            & (self.splits <= self.problem.blocks)
            & ((self.paired == 0) | ~self.split_k)
            & (np.array(self.gpu.clusters)[np.maximum(self.splits - 1, self.paired)] > 0)
        )
