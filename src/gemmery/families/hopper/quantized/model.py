"""The time that a configuration takes. The constants follow sweeps on an H100."""

import numpy as np

from gemmery.families.hopper.quantized.tiling import Tiling
from gemmery.values.quantized import BLOCK
from gemmery.values.space import Numbers, ceil_div

_WIDENING_CYCLES = 21  # for the weights of one instruction
_SUMMING_CYCLES = 15  # the same without their scales, and for mma.sync
_PROMOTING_CYCLES = 60  # that float8's tables and promotion add to a lone warpgroup's instruction
_LATENCY_CYCLES = 30  # that a lone warpgroup adds to each instruction
_L2_BYTES_PER_CYCLE, _DRAM_SHARE = 40, 0.9
_START_US, _LATE_START_US, _CLUSTER_US = 1.5, 1.5, 0.7
_CROWDING_US = 2  # large clusters of blocks that may share an SM do so, while other SMs idle
_SLAB_TAIL_US = 2.5  # that the last tiles of experts lose if they have several slabs, and so are few


def _mean_width(t: Tiling) -> Numbers:
    """A group's pieces are equal, and a wide kernel pads them by half a step."""
    if not t.problem.offs:
        return t.width
    return np.where(
        t.width > 64, np.minimum(t.problem.m / t.problem.busy_row_tiles(t.width) + 8, t.width), t.width
    )


def _sm_us(t: Tiling, waves: Numbers) -> Numbers:
    """Of the busiest SM."""
    width, together = _mean_width(t), t.slabs * t.lanes * np.minimum(waves, t.resident)
    widening_cycles = np.where(t.scales_sums & (t.problem.bits == 4), _SUMMING_CYCLES, _WIDENING_CYCLES)
    step_cycles = np.hypot(width / 2, widening_cycles + width / 8) + _LATENCY_CYCLES / together**1.5
    x_bytes = BLOCK * t.problem.a.element_bytes  # of a row in a stage, of which an instruction takes 32
    step_cycles = step_cycles + t.float8 * (_PROMOTING_CYCLES + width / 6) / together
    load_cycles = (x_bytes * width / (1 + t.paired) + t.weight_bytes) / _L2_BYTES_PER_CYCLE
    block_cycles = np.maximum((x_bytes // 32) * t.slabs * step_cycles, load_cycles) + 0.1 * load_cycles
    end_cycles = 4 * width * t.slabs + t.split_k * (200 + 8 * width * t.warpgroups)
    blocks = ceil_div(t.problem.blocks, t.splits * t.lanes) * t.lanes
    return waves * (blocks * block_cycles + end_cycles) / t.gpu.rated_mhz


def estimate_us(t: Tiling) -> Numbers:
    problem, gpu = t.problem, t.gpu
    waves = problem.busy_row_tiles(t.width) * t.col_tiles / t.wave
    # On average the last claimed tile ends half a tile's time after the others.
    waves = np.where(problem.stacked & (waves > t.resident), waves + 0.5, np.ceil(waves))
    # A short pipeline has too little in flight.
    dram_us = problem.read_bytes / (_DRAM_SHARE * gpu.dram_bytes_per_us) * (1 + 0.7 / t.stages**2)
    dram_us = dram_us + problem.stacked * (waves > t.resident) * np.minimum(t.slabs - 1, 1) * _SLAB_TAIL_US
    # The next kernel starts late if it must wait for a block's room. 4-bit kernels make up less of that.
    late = np.where((t.resident == 1) | (waves > 2), 1, (waves - 1) * (0.75 if problem.bits == 4 else 0.4))
    start_us = _START_US + late * _LATE_START_US + (t.splits > 1) * _CLUSTER_US * waves
    crowding_us = (t.splits > 2) * (t.resident == 2) * _CROWDING_US
    return start_us + crowding_us + (_sm_us(t, waves) ** 4 + dram_us**4) ** 0.25
