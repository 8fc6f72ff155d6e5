"""The types of problem that gemm.cu solves: each one's scheduler, and what it asks of the operands."""

from collections.abc import Callable
from typing import NamedTuple

from gemmery.families.cuda import printing
from gemmery.families.hopper import loss, schedulers
from gemmery.families.hopper.kernels import Kind
from gemmery.families.hopper.operands import packed_bytes
from gemmery.families.hopper.tiling import ROW_BYTES
from gemmery.values import dtypes
from gemmery.values.children import EmbeddedGemm, ResidueGemm
from gemmery.values.concat import ConcatGemm
from gemmery.values.float8 import Float8Gate
from gemmery.values.fused import FusedDualGemm, FusedGemm
from gemmery.values.gram import Gram
from gemmery.values.loss import DeviceKGemm, DeviceMGemm, ExponentialGemm
from gemmery.values.problem import GatedGemm, Gemm, MultiGemm, Problem, SwappedGate


class Variant(NamedTuple):
    scheduler: schedulers.Scheduler
    accepts: Callable[[Problem], bool] = lambda _: True


def _unpacked(problem: Problem) -> bool:
    return not packed_bytes(problem)


def _has_no_empty_output(problem: Problem) -> bool:
    return _unpacked(problem) and not any(x.empty for x in problem.by_output.values())


def _has_whole_stages(problem: Problem) -> bool:
    depths_bytes = (x.k * x.a.element_bytes for x in problem.by_depth.values())
    return _unpacked(problem) and all(size and size % ROW_BYTES == 0 for size in depths_bytes)


def _can_mirror(problem: Problem) -> bool:
    """Only 16-bit elements can be stored transposed, and slabs are not triangles."""
    halves = {problem.a.dtype, problem.out.dtype} <= {*dtypes.HALVES}
    return halves and problem.out.col_stride == 1 and _unpacked(problem)


def _has_epilogue(problem: Problem) -> bool:
    has_epilogue = len(problem.outputs) == 1 or Kind.of(problem).overlaps
    return has_epilogue and printing.printable(problem.formula)


VARIANTS: dict[type[Problem], Variant] = {
    Gemm: Variant(schedulers.DENSE),
    GatedGemm: Variant(schedulers.DENSE),
    SwappedGate: Variant(schedulers.DENSE),
    Float8Gate: Variant(schedulers.DENSE, _unpacked),
    FusedGemm: Variant(schedulers.DENSE, _has_epilogue),
    FusedDualGemm: Variant(schedulers.DENSE, _has_epilogue),
    # B's 2x2 blocks are formed as B is split into planes.
    EmbeddedGemm: Variant(schedulers.DENSE, lambda problem: problem.precision == "bf16x6"),
    ResidueGemm: Variant(schedulers.DENSE),
    DeviceMGemm: Variant(loss.DEVICE_M, _unpacked),
    ExponentialGemm: Variant(loss.DEVICE_M, _unpacked),
    DeviceKGemm: Variant(loss.DEVICE_K, _unpacked),
    ConcatGemm: Variant(schedulers.CONCAT, _has_whole_stages),
    Gram: Variant(schedulers.TRIANGLE, _can_mirror),
    MultiGemm: Variant(schedulers.MULTI, _has_no_empty_output),
}
