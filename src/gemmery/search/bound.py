"""The time that no kernel can beat."""

from typing import NamedTuple

from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem


class Bound(NamedTuple):
    time_us: float
    bottleneck: str


def lower_bound(problem: Problem, gpu: Gpu) -> Bound:
    """The longer of the arithmetic at the highest clock and the traffic that cannot be avoided."""
    flops_per_us = gpu.flops_per_us(problem.arithmetic) * gpu.max_mhz / gpu.rated_mhz
    unit = "FMA units" if problem.arithmetic == "float32" else "tensor cores"
    # Operands may start in L2, and the output may end there.
    dram_bytes = max(0, problem.total_bytes - 2 * gpu.l2_bytes)
    return max(
        Bound(problem.terms * problem.flops / flops_per_us, unit),
        Bound(dram_bytes / gpu.dram_bytes_per_us, "DRAM"),
    )
