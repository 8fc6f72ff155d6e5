"""The work that the portable kernel does under each configuration, for the cost model."""

import numpy as np

from gemmery.families.portable import cdna
from gemmery.families.portable.tiling import Tiling, persistent_programs
from gemmery.search.cost import SERIAL, TRAITS, Work
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import Choices
from gemmery.values.target import is_cdna, units

# Nominal rates, which calibration corrects: bytes per cycle and SM, and cycles.
L2_RATE, LAUNCH_CYCLES, LOAD_CYCLES = 32, 2000, 1000
REGISTER_BYTES = 256 << 10


def _narrowness(operand: Operand) -> float:
    """How many more loads it takes than if all were 16 bytes wide."""
    rows = operand.along_rows()
    widths = (width for width in (16, 8, 4) if rows.col_stride == 1 and rows.rows_aligned_to(width))
    return 16 / max(next(widths, 1), operand.element_bytes) - 1


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    t = Tiling(problem, gpu, choices)
    cycle_us = 1 / gpu.rated_mhz
    launch_us, latency_us, l2_us = LAUNCH_CYCLES * cycle_us, LOAD_CYCLES * cycle_us, cycle_us / L2_RATE

    # Programs and steps on the busiest SM, which runs `resident` programs at a time.
    load, k_steps = t.tiles * t.splits * (1 / gpu.sms), t.split_k / t.k
    programs, row, split = np.ceil(load), t.m == 1, t.splits > 1
    if is_cdna(gpu):
        resident, stages = cdna.resident(problem, gpu, t), np.minimum(t.stages, 2)
        k_steps = k_steps * cdna.penalty(t)
    else:
        by_registers = REGISTER_BYTES // (2 * t.accumulators_bytes + 5120 * t.warps)
        resident = np.maximum(1, np.minimum(gpu.shared_bytes // (t.shared_bytes + 8192), by_registers))
        resident, stages = np.where(t.persistent, persistent_programs(gpu, t), resident), t.stages
    steps, rounds = programs * k_steps, np.ceil(programs / resident)
    turns = rounds * k_steps

    step_us = t.k * (problem.a.element_bytes * l2_us)
    a_us = np.minimum(t.m, problem.m) * step_us
    b_us = np.minimum(t.n, problem.n) * step_us * len(problem.B_ROLES)
    narrow_a, narrow_b = _narrowness(problem.a), _narrowness(problem.b)
    across_a, across_b = problem.a.col_stride != 1, problem.b.row_stride != 1
    flop_us = len(problem.B_ROLES) * problem.mma.passes * 2 * gpu.sms / units(problem, gpu).flops_per_us
    product_us = ~row * t.m * t.n * t.k * flop_us
    # Warps tile the block about squarely, and each reads its own rows and columns.
    read_us = ~row * t.stage_bytes * np.sqrt(t.warps) * (l2_us / 4)
    narrow_us = a_us * (narrow_a / 4) + b_us * (narrow_b / 4)
    store_us = t.m * t.n * (problem.out.element_bytes * l2_us)

    return {
        SERIAL: {
            "launch": launch_us,
            "last store": store_us,
            "last epilogue": store_us * problem.fused,
            "reduction launch": split * launch_us,
            "reduction latency": t.splits * (latency_us / 16),
            "partials": t.partials_bytes * (1 / gpu.dram_bytes_per_us),
        },
        "arithmetic": {
            "products": steps * product_us,
            "operand reads": steps * read_us,
            "reads across K": steps * (a_us * across_a + b_us * across_b),
            "narrow loads": steps * narrow_us,
            "row products": row * steps * t.accumulators_bytes * (l2_us / 8),
            "programs": programs * (latency_us / 20),
            "stores": programs * store_us * (1 + _narrowness(problem.out) / 4),
        },
        "latency": {
            "rounds": rounds * latency_us,
            "step latency": turns / stages * latency_us,
            "narrow latency": turns * (latency_us * (narrow_a + narrow_b > 0)),
            "warp arithmetic": turns * (product_us + read_us + narrow_us) / t.warps,
        },
        "L2": {"loads": steps * (a_us + b_us)},
        "DRAM": {"operands": problem.total_bytes / gpu.dram_bytes_per_us},
        TRAITS: {
            "row": row,
            "persistent": t.persistent,
            "tile rows": np.sqrt(t.m * (1 / 64)),
            "tile columns": np.sqrt(t.n * (1 / 64)),
            "warps": t.warps * 0.25,
            "few programs": 1 / programs,
            "full waves": load / programs,
            "few resident": 1 / resident,
            "few steps": 1 / k_steps,
            "a across K": across_a,
            "b across K": across_b,
            "element size": problem.a.element_bytes / 4,
            "planes": problem.mma.planes,
            "plain FMA": problem.mma.unit == "float32",
            "sides": len(problem.B_ROLES),
        },
    }
