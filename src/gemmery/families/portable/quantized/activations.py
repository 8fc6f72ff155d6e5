"""8-bit activations, as a plan of plans: a kernel quantizes the input for a GEMM in 8 bits.

An int4 weight is rounded to float8 in that GEMM's registers, or else by another launch before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmery.families.portable import float8
from gemmery.families.portable import missing as missing
from gemmery.families.portable.quantized.calls import Places, readable, result_operands
from gemmery.runtime.triton_kernel import Call, overlaps
from gemmery.search.cost import SERIAL, Work
from gemmery.values import dtypes
from gemmery.values.float8 import PADDING, Cast, Rounding, Wanted
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Place, Step, Steps, TritonStep, Workspace, rebound, sparing
from gemmery.values.operand import Operand, Scales
from gemmery.values.problem import Gemm, Problem
from gemmery.values.quantized import BLOCK, LARGEST_CODES, SCHEMES, QuantizedGemm
from gemmery.values.space import Choices, Config, Space, ceil_div, round_up

NAME = "float8-activations"  # as stored plans have it, though it serves int8 too
MODULE = "gemmery.families.portable.quantized.activation_kernels"
WEIGHT_ROWS = 64  # of int4, whose scales one program finds
_MOST_FUSED_ROWS = 2560  # more repay writing an int4 weight in float8 once, since a dense GEMM is faster
_ROW_SCALES = Operand("float32", 0, 0, 1)


@dataclass(frozen=True)
class WideningForm:
    """What is constant in a compiled `widen_to_float8`."""

    groups: int
    weight: Places
    converts: bool
    overlaps: bool
    rows: int = 32
    scheme: str = "int4"


def accepts(problem: Problem, gpu: Gpu) -> bool:
    if type(problem) is not QuantizedGemm or not problem.activations or problem.a.dtype not in dtypes.HALVES:
        return False
    most_k = 2**17 if problem.activations == "int8" else 2**30  # whose sums have 32 bits
    sizes_fit = 0 < problem.k < most_k and max(problem.m, problem.n) * problem.blocks < 2**30
    return sizes_fit and (problem.bits == 8 or (problem.is_packed("") and readable(problem)))


def unrivalled(problem: Problem) -> bool:
    return True


def _quantized_input(problem: QuantizedGemm) -> Operand:
    if problem.rounds_blocks:  # the scales of one block of K lie side by side
        scales = Scales(Operand("float32", 0, 1, round_up(problem.m, PADDING)), 1, BLOCK)
    else:
        scales = Scales(Operand("float32", 0, 1, 0))
    return Operand(SCHEMES[problem.activations].codes, 0, BLOCK * problem.blocks, 1, scales=scales)


def _in_float8(problem: QuantizedGemm) -> QuantizedGemm:
    """What is left of an int4 GEMM once its input is quantized."""
    a = _quantized_input(problem)
    return replace(problem, k=a.row_stride, a=a, activations="", scales_n=_ROW_SCALES)


def _widens(problem: QuantizedGemm, gpu: Gpu) -> bool:
    """Only Hopper has a kernel for float8 times int4, and its instructions are 32 deep."""
    few_rows = problem.m <= _MOST_FUSED_ROWS or problem.batch_invariant
    has_kernel = gpu.arch == "sm_90" and problem.group_size >= 32 and problem.b.rows_aligned_to(16)
    return problem.bits == 4 and not (has_kernel and few_rows)


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    assert isinstance(problem, QuantizedGemm)
    a, b, k = _quantized_input(problem), problem.b, problem.k
    if _widens(problem, gpu):
        b, k, scales = a, a.row_stride, Scales(_ROW_SCALES)
    elif problem.bits == 4:
        return [_in_float8(problem)]
    elif problem.scales:
        scales = Scales(problem.scales.transposed(), BLOCK, BLOCK)
    else:
        scales = Scales(problem.operands["scales_n"])
    sizes, operands = (1, problem.m, problem.n, k), (a, b.transposed()._replace(scales=scales), problem.out)
    return [Gemm(*sizes, *operands, epilogue=problem.epilogue, batch_invariant=problem.batch_invariant)]


def _cast(p: QuantizedGemm) -> Cast:
    rounding = Rounding(p.activations, LARGEST_CODES[p.activations], p.rounds_blocks, p.bits == 4)
    return Cast(p.m, p.k, (p.a,), (Wanted.ROWS,), rounding=rounding)


def space(problem: Problem, gpu: Gpu) -> Space:
    assert isinstance(problem, QuantizedGemm)
    return Space.of(("rows",), [(float8.scan_tile(_cast(problem), gpu).rows,)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    assert isinstance(problem, QuantizedGemm)
    widens = _widens(problem, gpu)
    traffic_us = (3 * problem.m + 1.5 * widens * problem.n) * problem.k / gpu.dram_bytes_per_us
    return {SERIAL: {"launch": 2.0 * (1 + widens)}, "DRAM": {"dram": traffic_us}}


def _widen(p: QuantizedGemm, gpu: Gpu, codes: Place, row_scales: Place) -> Step:
    roles, written = ("a", "b", "out", "scales", "scales_n"), Operand("uint8", 0, p.k, 1)
    operands = result_operands(p) | {"a": written, "out": written}
    tensors = tuple(operands[role] for role in roles)
    form = WideningForm(p.groups, Places.of(roles), gpu.generation >= 89, overlaps(gpu))
    sizes = 0, p.n, p.k, 0, *(stride for x in tensors for stride in x.strides)
    grid = ceil_div(p.n, form.rows) * p.blocks, 1, 1
    call = Call(MODULE, "widen_to_float8", tensors, sizes, form, grid, warps=4, stages=1)
    return call.on(codes, "b", codes, "scales", row_scales)


def _beside_int4(p: QuantizedGemm, scan: TritonStep, row_scales: Place) -> TritonStep:
    """The same step, which also finds the scales of the weight's rows."""
    call, scales = scan.call, Operand("int32", 0, 0, 1)
    call = replace(
        call,
        module=MODULE,
        name="scan_beside_int4",
        tensors=(*call.tensors, scales, _ROW_SCALES),
        sizes=(*call.sizes, p.n, p.operands["scales"].batch_stride),
        form=replace(call.form, groups=p.groups),
        grid=(max(call.grid[0], ceil_div(p.n, WEIGHT_ROWS)), 2, 1),
    )
    return call.on(*scan.addresses, "scales", row_scales)


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    assert isinstance(problem, QuantizedGemm)
    p, pitch = problem, _quantized_input(problem).row_stride
    scales = Workspace(4 * (p.blocks if p.rounds_blocks else 1) * round_up(p.m, PADDING))
    places: dict[str, Place] = {"a": Workspace(p.m * pitch), "scale_a": scales}
    places["scale_b"] = "scales" if p.scales else "scales_n"
    (scan,) = float8.steps(_cast(p), gpu)
    steps: list[Step] = [scan]
    if p.bits == 4:
        places["scales_n"] = Workspace(4 * p.n)
        steps = [_beside_int4(p, scan, places["scales_n"])]
    if _widens(p, gpu):
        places |= {"b": Workspace(p.n * pitch), "scale_b": places["scales_n"]}
        steps.append(_widen(_in_float8(p), gpu, places["b"], places["scales_n"]))
    steps = rebound(steps, {"x0": "a", "row_codes0": places["a"], "row_scales0": scales})
    return [*sparing(p.m - 1, steps), *rebound(inner[0], places)]
