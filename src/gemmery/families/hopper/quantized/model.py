"""The time that a configuration takes. The constants follow sweeps on an H200."""

import numpy as np

from gemmery.families.hopper.quantized.tiling import Tiling
from gemmery.values.quantized import BLOCK
from gemmery.values.space import Numbers, ceil_div

# For the weights of one instruction. int4's are looked up if x is float8.
_WIDENING_CYCLES = {"int4": 23, "mxfp4": 27, "nvfp4": 33, "float8": 32, "int8": 30}
_LOOKUP_CYCLES = 58
_LATENCY_CYCLES = 27  # that a lone warpgroup adds to each instruction
_REDUCTION_CYCLES = 1300
_SHARING_COST = 0.05  # of wgmma in blocks that have half an SM's stages and registers
_L2_BYTES_PER_CYCLE, _DRAM_SHARE = 60, 0.9
_START_US, _LATE_START_US, _CLUSTER_US = 0.6, 2.1, 0.7
_CROWDING_US = 2  # large clusters of blocks that may share an SM do so, while other SMs idle
_SLAB_TAIL_US = 2.3  # that the last tiles of experts lose if they have several slabs, and so are few


def _mean_width(t: Tiling) -> Numbers:
    """A group's pieces are equal. A wide kernel pads them by half a step, and to at least 32 rows."""
    if not t.problem.offs:
        return t.width
    padded = np.clip(t.problem.m / t.problem.busy_row_tiles(t.width) + 8, 32, t.width)
    return np.where(t.width > 64, padded, t.width)


def _sm_us(t: Tiling, waves: Numbers) -> Numbers:
    """Of the busiest SM."""
    width, together = _mean_width(t), t.slabs * t.lanes * np.minimum(waves, t.resident)
    widening_cycles = _LOOKUP_CYCLES if t.float8 else _WIDENING_CYCLES[t.problem.scheme]
    step_cycles = widening_cycles + 0.36 * width + (_LATENCY_CYCLES + 0.15 * width) / together**1.6
    x_bytes = BLOCK * t.problem.a.element_bytes  # of a row in a stage, of which an instruction takes 32
    load_cycles = (x_bytes * width / (1 + t.paired) + t.weight_bytes) / _L2_BYTES_PER_CYCLE
    block_cycles = np.maximum((x_bytes // 32) * t.slabs * step_cycles, load_cycles) + 0.02 * load_cycles
    block_cycles = block_cycles * (1 + _SHARING_COST * (t.resident - 1) * (1 - t.by_warps))
    reduction_cycles = _REDUCTION_CYCLES + width * (4.1 * t.warpgroups + 2.9 * t.splits)
    end_cycles = 4.8 * width * t.slabs + t.split_k * reduction_cycles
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
