"""What follows from a configuration of the portable kernel."""

from collections.abc import Sequence

import numpy as np

from gemmery.values import dtypes, mfma
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Numbers, ceil_div, round_up
from gemmery.values.target import is_cdna, matrix_instructions

Menu = Sequence[tuple[int, ...]]
PERSISTENT_ROWS = 128  # from here on a tile runs persistent.py's kernel, where TMA can copy the operands


class Tiling:
    """The geometry of one configuration, or of a whole space at once."""

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        self.m, self.n, self.k = choices["tile_m"], choices["tile_n"], choices["tile_k"]
        self.warps, self.stages = choices["warps"], choices["stages"]
        self.instruction, self.waves_per_eu = choices.get("instruction", 0), choices.get("waves_per_eu", 0)
        self.tiles = problem.batch * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)
        self.split_k = round_up(ceil_div(max(problem.k, 1), choices["splits"]), self.k)
        self.splits = ceil_div(max(problem.k, 1), self.split_k)
        self.stage_bytes = (self.m + len(problem.B_ROLES) * self.n) * self.k * problem.a.element_bytes
        self.partials_bytes = (self.splits > 1) * self.splits * partial_bytes(problem)
        # A single row keeps an accumulator for each term of a step.
        rows = self.m + (self.m == 1) * (self.k - 1)
        self.accumulators_bytes = rows * self.n * (len(problem.B_ROLES) * _accumulator_bytes(problem))
        self.persistent = suits_tma(problem, gpu) & (self.m >= PERSISTENT_ROWS) & (self.splits == 1)
        ring_bytes = pipeline_bytes(problem, gpu, self.stages, self.stage_bytes)
        ring_bytes = ring_bytes + self.persistent * staging_bytes(self.m, self.n)
        self.shared_bytes = (self.m > 1) * np.maximum(ring_bytes, exchange_bytes(problem, self.m, self.n))


def persistent_programs(gpu: Gpu, t: Tiling) -> Numbers:
    """How many programs of persistent.py's kernel an SM runs at once."""
    return np.maximum(1, gpu.shared_bytes // np.maximum(t.shared_bytes, 1))


def widens(problem: Problem, gpu: Gpu) -> bool:
    """Whether float8 is multiplied as float16, or TF32 as float32.

    Only a CDNA chip's own float8 is left as it is: NVIDIA's float8 instructions drop bits of the sum.
    """
    if problem.mma.unit == "tf32":
        return gpu.is_amd and not mfma.find(gpu.arch, "tf32", "tf32")
    return problem.mma.unit == "float8" and not (
        is_cdna(gpu) and mfma.find(gpu.arch, problem.a.dtype, problem.b.dtype)
    )


def _has_tma(gpu: Gpu) -> bool:
    """And tensor cores that read what it has copied."""
    return gpu.generation > 0 and not through_registers(gpu)


def suits_tma(problem: Problem, gpu: Gpu) -> bool:
    if not _has_tma(gpu) or problem.fused:
        return False
    operands = problem.a.along_rows(), problem.b.along_rows()
    steps = problem.batch * ceil_div(problem.m, 128) * ceil_div(problem.n, 128) * ceil_div(problem.k, 64)
    return (
        problem.a.dtype == problem.out.dtype in dtypes.HALVES
        and problem.n % 8 == 0  # so that no store ends inside 16 bytes
        and 0 < problem.k < 2**30
        and max(problem.m, problem.n, steps) < 2**30  # TMA's coordinates and the fused loop have 32 bits
        and all(
            x.col_stride == 1 and x.row_stride and x.rows_aligned_to(16) for x in (*operands, problem.out)
        )
    )


def staging_bytes(m: Numbers, n: Numbers) -> Numbers:
    """For half of a 16-bit tile on its way out, and for barriers."""
    return m * n + 128


def _accumulator_bytes(problem: Problem) -> int:
    return dtypes.BYTES[dtypes.accumulator(problem.a.dtype)]


def partial_bytes(problem: Problem) -> int:
    return len(problem.B_ROLES) * problem.batch * problem.m * problem.n * _accumulator_bytes(problem)


def exchange_bytes(problem: Problem, m: Numbers, n: Numbers) -> Numbers:
    """To meet other operands, a whole tile of accumulators may change threads by way of shared memory."""
    meets = problem.fused or problem.mma.planes > 1
    return m * n * (meets * _accumulator_bytes(problem))


def pipeline_bytes(problem: Problem, gpu: Gpu, stages: Numbers, stage_bytes: Numbers) -> Numbers:
    if is_cdna(gpu) and matrix_instructions(problem, gpu):
        # The newest stage waits in registers. gfx950 may load it straight into LDS, and then pads each.
        padded_bytes = stages * (stage_bytes + stage_bytes // 16)
        return padded_bytes if gpu.arch == "gfx950" else np.maximum(stages - 1, 1) * stage_bytes
    # Triton may take more to convert or transpose a tile before it is multiplied.
    spare = 2 if problem.mma.unit == "float8" or problem.mma.planes > 1 else problem.a.element_bytes != 2
    return (stages + spare - (through_registers(gpu) & (stages > 1))) * stage_bytes


def through_registers(gpu: Gpu) -> bool:
    """Whether NVIDIA's tensor cores take their operands from registers, and not from shared memory."""
    return gpu.generation // 10 not in (0, 9, 10, 11)
