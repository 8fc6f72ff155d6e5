"""A Triton kernel for `axpy`, on any GPU."""

from dataclasses import dataclass

from gemmery.runtime.triton_kernel import Call, overlaps
from gemmery.runtime.triton_kernel import missing as missing
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.problem import Axpy, Problem
from gemmery.values.space import Choices, Config, Space, ceil_div

NAME = "elementwise"
_SPACE = Space.of(("block_bytes", "warps"), ((2048, 4), (4096, 4), (8192, 4), (16384, 8)))


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    block: int
    flat: bool
    overlaps: bool


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is Axpy


def space(problem: Problem, gpu: Gpu) -> Space:
    return _SPACE


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    programs = ceil_div(ceil_div(problem.size_bytes("out"), choices["block_bytes"]), gpu.sms)
    return {
        SERIAL: {"launch": 1.0, "last program": choices["block_bytes"] / 1e5},
        "SM": {"programs": programs * 0.01},
        "DRAM": {"dram": problem.total_bytes / gpu.dram_bytes_per_us},
    }


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    count, tensors = problem.batch * problem.m * problem.n, tuple(problem.operands.values())
    form = Form(config["block_bytes"] // problem.a.element_bytes, count == problem.n, overlaps(gpu))
    sizes = (count, problem.m, problem.n, *(stride for x in tensors for stride in x.strides))
    grid = ceil_div(count, form.block), 1, 1
    call = Call(f"{__name__}.kernels", "axpy", tensors, sizes, form, grid, config["warps"], 1)
    return [call.on(*problem.operands)]
