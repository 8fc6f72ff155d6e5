"""The time that no kernel can beat."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Numbers
from gemmery.values.target import units

# By the name of a resource, the microseconds for which each configuration must keep it busy.
Floors = Mapping[str, Numbers]

_SHARED_BYTES_PER_CYCLE = 128  # of an NVIDIA SM: 32 banks of 4 bytes


class Bound(NamedTuple):
    time_us: float
    bottleneck: str


def arithmetic_floor(problem: Problem, gpu: Gpu, flops: Numbers) -> Floors:
    """For one SM to do `flops` of the problem's operations, at the highest clock."""
    name, flops_per_us = units(problem, gpu)
    return {name: flops * (problem.mma.passes * gpu.sms * gpu.rated_mhz / (flops_per_us * gpu.max_mhz))}


def shared_memory_floor(gpu: Gpu, read_bytes: Numbers) -> Floors:
    """For one SM to read that much. Only NVIDIA's rate is known here."""
    time_us = read_bytes / (_SHARED_BYTES_PER_CYCLE * gpu.max_mhz)
    return {"shared memory": time_us} if gpu.arch.startswith("sm_") else {}


def cold_dram_floor(problem: Problem, gpu: Gpu) -> Floors:
    """For the timer's cold cache, where calls rotate over copies of the inputs that span three times L2."""
    inputs = problem.operands.keys() - problem.outputs
    span_bytes = sum(map(problem.span_bytes, inputs))
    input_bytes = sum(min(problem.size_bytes(role), problem.span_bytes(role)) for role in inputs)
    # Even with a perfect replacement policy, the copies share L2. The output may stay there.
    cached_bytes = gpu.l2_bytes / max(1, math.ceil(3 * gpu.l2_bytes / max(span_bytes, 1)))
    output_bytes = sum(map(problem.size_bytes, problem.outputs))
    dram_bytes = max(0, input_bytes - cached_bytes) + max(0, output_bytes - gpu.l2_bytes)
    return {"DRAM": dram_bytes / gpu.dram_bytes_per_us}


def lower_bound(problem: Problem, gpu: Gpu) -> Bound:
    """The longer of the arithmetic at the highest clock and the traffic that cannot be avoided."""
    # Operands may start in L2, and the output may end there.
    dram_us = max(0, problem.total_bytes - 2 * gpu.l2_bytes) / gpu.dram_bytes_per_us
    floors = {**arithmetic_floor(problem, gpu, problem.flops / gpu.sms), "DRAM": dram_us}
    return max(Bound(time_us, name) for name, time_us in floors.items())
