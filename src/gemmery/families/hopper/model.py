"""The work that the Hopper kernel does under each configuration, for the cost model."""

import numpy as np

from gemmery.families.hopper.factors import packed_bytes
from gemmery.families.hopper.tiling import Tiling
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, ceil_div


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    t = Tiling(problem, gpu, choices)
    cycle_us = 1 / gpu.rated_mhz
    waves = ceil_div(t.tiles * t.slices, t.capacity)
    steps = waves * t.steps
    loaded_bytes = problem.planes * (t.a_bytes / t.cluster[1] + t.b_bytes / t.cluster[0])
    return {
        SERIAL: {
            "launch": 2.0,
            "pack": (packed_bytes(problem) > 0) * 2 + 2 * packed_bytes(problem) / gpu.dram_bytes_per_us,
            "split": (t.splits > 1) * (1 + t.part_bytes / 40e3) + (t.slices > 1) * 2,
            "tile": waves * 0.3 + t.halved * 0.01,
        },
        "tensor cores": {"wgmma": steps * problem.terms * t.warpgroups * np.maximum(2 * t.width, 64 + t.width) * cycle_us},
        "L2": {"l2": t.tiles * t.slices * t.cluster_size * t.steps * loaded_bytes / 6e6},
        "SM": {"ingest": steps * t.stage_bytes / 64 * cycle_us},
        "DRAM": {"dram": problem.total_bytes / gpu.dram_bytes_per_us},
    }
