"""The work that the portable kernel does under each configuration, for the cost model."""

import numpy as np

from gemmery.families.portable.tiling import Tiling
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Matrix, Problem
from gemmery.values.space import Choices, ceil_div

# Nominal rates, which calibration corrects: bytes per cycle and SM, and cycles.
SHARED_RATE, L2_RATE = 128, 32
LAUNCH_CYCLES, LOAD_CYCLES = 2000, 1000


def _narrowness(matrix: Matrix) -> float:
    """How many more loads it takes than if all were 16 bytes wide."""
    rows = matrix if matrix.col_stride == 1 else matrix.transposed()
    widths = [width for width in (16, 8, 4) if rows.col_stride == 1 and rows.rows_aligned_to(width)]
    return 16 / max([*widths, matrix.element_bytes]) - 1


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    t = Tiling(problem, gpu, choices)
    cycle_us = 1 / gpu.rated_mhz
    launch_us, dram_us, l2_us = LAUNCH_CYCLES * cycle_us, 1 / gpu.dram_bytes_per_us, cycle_us / L2_RATE

    programs, depth_steps = ceil_div(t.tiles * t.splits, gpu.sms), t.depth // t.k  # on the busiest SM
    steps, row = programs * depth_steps, t.m == 1
    sums_bytes = problem.sides * np.where(row, t.k, t.m) * t.n * t.sum_bytes
    registers_bytes = 2 * sums_bytes + t.warps * 32 * 4 * 40
    resident = np.clip(
        np.minimum(
            gpu.shared_bytes // np.maximum(t.shared_bytes(problem), 1), (256 << 10) // registers_bytes
        ),
        1,
        32,
    )
    rounds = ceil_div(programs, resident)

    a_bytes, b_bytes = (
        lines * t.k * problem.a.element_bytes
        for lines in (np.minimum(t.m, problem.m), problem.sides * np.minimum(t.n, problem.n))
    )
    narrow_bytes = a_bytes * _narrowness(problem.a) + b_bytes * _narrowness(problem.b)
    step_us = (
        2 * problem.sides * problem.terms * t.m * t.n * t.k * gpu.sms / gpu.flops_per_us(problem.arithmetic)
    )
    # Warps tile the block about squarely, and each reads its own rows and columns.
    read_us = ~row * t.stage_bytes * np.sqrt(t.warps) * (cycle_us / SHARED_RATE)
    turned = (problem.a.col_stride != 1) * a_bytes + (problem.b.row_stride != 1) * b_bytes
    store_us = t.m * t.n * problem.out.element_bytes * l2_us

    return {
        SERIAL: {
            "launch": ~row * launch_us,
            "row launch": row * launch_us,
            "last store": store_us,
            "sum launch": (t.splits > 1) * launch_us,
            "sum latency": (t.splits > 1) * t.splits * LOAD_CYCLES * cycle_us / 16,
            "parts": t.parts_bytes * dram_us,
        },
        "arithmetic": {
            "products": ~row * steps * step_us,
            "small products": ~row * (t.m < 64) * steps * step_us,
            "operand reads": steps * read_us,
            "reads along K": ~row * steps * (a_bytes + b_bytes - turned) * l2_us / 4,
            "reads across K": ~row * steps * turned * l2_us / 4,
            "narrow loads": steps * narrow_bytes * l2_us / 4,
            "row products": row * steps * t.n * t.k * cycle_us / 64,
            "row sums": row * programs * sums_bytes * cycle_us / SHARED_RATE,
            "steps": steps * t.warps * 8 * cycle_us,
            "programs": programs * 50 * cycle_us,
            "stores": programs * store_us * (1 + _narrowness(problem.out) / 4),
        },
        "latency": {
            "rounds": rounds * LOAD_CYCLES * cycle_us,
            "step latency": ~row * rounds * depth_steps * LOAD_CYCLES * cycle_us / 4,
            "row step latency": row * rounds * depth_steps * LOAD_CYCLES * cycle_us,
            "narrow latency": rounds * depth_steps * (narrow_bytes > 0) * LOAD_CYCLES * cycle_us,
            "warp arithmetic": ~row * rounds * depth_steps * (step_us + read_us) * 4 / t.warps / 2,
        },
        "L2": {"loads": steps * (a_bytes + b_bytes) * l2_us},
        "DRAM": {
            "operands": ~row * problem.total_bytes * dram_us,
            "streamed operands": row * problem.total_bytes * dram_us,
        },
    }
