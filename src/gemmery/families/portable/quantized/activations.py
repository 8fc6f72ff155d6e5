"""float8 activations, as a plan of plans: a kernel quantizes the input for a block-scaled GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass

from gemmery.families.portable import missing as missing
from gemmery.families.portable.quantized.calls import MODULE, as_read
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.search.cost import SERIAL, Work
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps, Workspace, rebound
from gemmery.values.operand import Operand, Scales
from gemmery.values.problem import Gemm, Problem
from gemmery.values.quantized import BLOCK, LEAST_SCALE, QuantizedGemm
from gemmery.values.space import Choices, Config, Space, ceil_div, round_up

NAME = "float8-activations"


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    rows: int
    converts: bool  # the GPU has an instruction that rounds to e4m3
    overlaps: bool
    least_scale: float = LEAST_SCALE


def accepts(problem: Problem, gpu: Gpu) -> bool:
    if type(problem) is not QuantizedGemm or not problem.activations or problem.a.dtype not in dtypes.HALVES:
        return False
    sizes_fit = 0 < problem.k < 2**30 and problem.m * problem.blocks < 2**30
    return sizes_fit and not (problem.scales and problem.scales_n)


def unrivalled(problem: Problem) -> bool:
    return True


def _quantized_input(problem: Problem) -> Operand:
    """The scales of one block of K lie side by side, so that a tile's are one short copy."""
    scales = Scales(Operand("float32", 0, 1, round_up(problem.m, 4)), 1, BLOCK)
    return Operand("float8_e4m3fn", 0, round_up(problem.k, 16), 1, scales=scales)


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    assert isinstance(problem, QuantizedGemm)
    if problem.scales:
        scales = Scales(problem.scales.transposed(), BLOCK, BLOCK)
    else:
        assert problem.scales_n
        scales = Scales(problem.scales_n, 1, BLOCK)
    operands = _quantized_input(problem), problem.b.transposed()._replace(scales=scales), problem.out
    sizes = 1, problem.m, problem.n, problem.k
    return [Gemm(*sizes, *operands, epilogue=problem.epilogue, batch_invariant=problem.batch_invariant)]


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("rows",), [(32,)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    traffic_us = 3 * problem.m * problem.k / gpu.dram_bytes_per_us
    return {SERIAL: {"launch": 2.0}, "DRAM": {"dram": traffic_us}}


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    a = _quantized_input(problem)
    assert a.scales
    tensors = problem.a, as_read(a), a.scales.values
    *strides, scales_stride = (stride for x in tensors for stride in x.strides)
    sizes = Varying(problem.m), 0, problem.k, 0, *strides, Varying(scales_stride)
    form = Form(config["rows"], gpu.generation >= 89, overlaps(gpu))
    grid = ceil_div(problem.m, form.rows) * ceil_div(problem.k, BLOCK), 1, 1
    call = Call(MODULE, "quantize_rows", tensors, sizes, form, grid, warps=4, stages=1)
    codes = Workspace(problem.m * a.row_stride)
    scales = Workspace(4 * ceil_div(problem.k, BLOCK) * scales_stride)
    scale_b = "scales" if "scales" in problem.operands else "scales_n"
    product = rebound(inner[0], {"a": codes, "scale_a": scales, "scale_b": scale_b})
    return [call.on("a", codes, scales), *product]
