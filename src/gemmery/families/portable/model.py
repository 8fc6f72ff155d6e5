"""The work that the portable kernel does under each configuration, for the cost model."""

import numpy as np

from gemmery.families.portable.tiling import Tiling
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, ceil_div


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    t = Tiling(problem, gpu, choices)
    steps = ceil_div(t.tiles * t.splits, gpu.sms) * (t.depth // t.k)
    flops = 2 * problem.sides * problem.terms * t.m * t.n * t.k
    return {
        SERIAL: {"launch": 3.0, "split": (t.splits > 1) * 2.0, "step": steps * 0.1},
        "math": {"math": 2 * steps * flops * gpu.sms / gpu.flops_per_us(problem.arithmetic)},
        "L2": {"l2": steps * t.stage_bytes / 20e3},
        "DRAM": {"dram": np.full(len(t.m), problem.total_bytes / gpu.dram_bytes_per_us)},
    }
