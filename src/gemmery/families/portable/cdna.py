"""What differs on AMD's CDNA chips: the tiles on offer, what a program takes up, and two more choices.

instruction    M and N of the MFMA instruction, or 0 for none
waves_per_eu   how many waves the compiler must fit into a SIMD's registers, or 0 to leave that to it
"""

import numpy as np

from gemmery.families.portable.tiling import Tiling
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Numbers, Space
from gemmery.values.target import SIMDS, TARGETS, matrix_instructions

# As in menus.py. The next size, 256 x 256, spills under one Triton or another.
TILES = (
    (16, 16, 256, 1, 2),
    (16, 64, 256, 4, 3),
    (32, 32, 256, 4, 3),
    (32, 128, 128, 4, 3),
    (64, 64, 128, 4, 3),
    (64, 64, 256, 4, 3),
    (128, 64, 128, 4, 3),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (256, 128, 128, 8, 3),
)
_WAVES_PER_EU = (0, 2, 3, 4)
# Of a thread: what it needs beside its accumulators and the stage on its way to LDS, and how many of those
# the compiler can usually do without. Both are read from compiled kernels.
_WORKING_REGISTERS, _SPARE_REGISTERS = 96, 32


def options(problem: Problem, gpu: Gpu) -> Space:
    """The further choices. Instructions of different sizes add in different orders."""
    sizes = [x.size for x in matrix_instructions(problem, gpu)][: 1 if problem.batch_invariant else None]
    return Space.of(
        ("instruction", "waves_per_eu"), [(0, 0), *((size, n) for size in sizes for n in _WAVES_PER_EU)]
    )


def _registers(problem: Problem, gpu: Gpu, t: Tiling) -> Numbers:
    """Roughly, of a thread. A chip with two files of them keeps the accumulators in one by themselves."""
    register_bytes = 4 * gpu.lanes * t.warps
    accumulators = t.accumulators_bytes * (1 + (problem.mma.planes > 1)) // register_bytes
    others = (t.m > 1) * (t.stage_bytes // register_bytes) + _WORKING_REGISTERS
    return np.maximum(accumulators, others) if gpu.arch == "gfx908" else accumulators + others


def _blocks(gpu: Gpu, t: Tiling, registers: Numbers) -> Numbers:
    limits = TARGETS[gpu.arch].resident_blocks(t.warps, registers, t.shared_bytes)
    return np.minimum.reduce(np.broadcast_arrays(*limits.values()))


def fits(problem: Problem, gpu: Gpu, t: Tiling) -> Numbers:
    """Whether a program fits, has an instruction for each wave, and leaves room for the waves it asks for."""
    registers = _registers(problem, gpu, t)
    plain = (t.m == 1) | (not matrix_instructions(problem, gpu))
    fills = (t.instruction <= np.minimum(t.m, t.n)) & (t.instruction**2 * t.warps <= t.m * t.n)
    waves = SIMDS * t.waves_per_eu
    shares = (waves % t.warps == 0) & (waves <= t.warps * _blocks(gpu, t, registers - _SPARE_REGISTERS))
    return (_blocks(gpu, t, registers) > 0) & (plain == (t.instruction == 0)) & fills & shares


def resident(problem: Problem, gpu: Gpu, t: Tiling) -> Numbers:
    """The programs that a compute unit runs at once. A higher `waves_per_eu` adds none, as it may spill."""
    blocks = _blocks(gpu, t, _registers(problem, gpu, t))
    return np.where(t.waves_per_eu, np.minimum(blocks, SIMDS * t.waves_per_eu // t.warps), blocks)


def penalty(t: Tiling) -> Numbers:
    """A factor on the work, in place of measurements. AMD's tuning guide for the MI300X advises the 16 x 16
    instruction and two stages, and `waves_per_eu` only for a kernel that is known to need it."""
    return 1.02 ** (1 * (t.instruction == 32) + (t.waves_per_eu > 0) + (t.stages > 2))
