"""Calls of the kernels in `row_kernels.py`, which move and gate the rows around a layer's products.

Every tensor that has no operand among the arguments is contiguous and aligned.
"""

from dataclasses import dataclass

from gemmery.families.portable import printing
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import weighted_gate, weighted_gate_gradients
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div

PAIR_LIMIT = 2**24  # so that pairs, and the programs that cover their rows, are counted in 32 bits
_MODULE = "gemmery.families.portable.experts.row_kernels"
_INDICES = Operand("int32", 0, 0, 1)
_COLUMNS = 1024  # of a row, for each program or step


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    block: int
    overlaps: bool
    top: int = 0
    formula: printing.Printed | None = None


def _call(name: str, tensors: tuple[Operand, ...], sizes: tuple[int, ...], form: Form, programs: int) -> Call:
    return Call(_MODULE, name, tensors, sizes, form, (programs, 1, 1), 4 if form.block <= _COLUMNS else 16, 1)


def _like(x: Operand) -> Operand:
    return Operand(x.dtype, 0, 0, 1)


def sort_block(pairs: int) -> int:
    return 512 if pairs <= 1024 else 8192


def sort(gpu: Gpu, experts: Operand, pairs: int, count: int) -> Call:
    form = Form(sort_block(pairs), overlaps(gpu))
    # Knowing what divides their number lets the pairs be loaded several at a time.
    return _call("sort", (experts, *[_INDICES] * 3), (pairs, Varying(count)), form, count + 1)


def spread(gpu: Gpu, x: Operand, tokens: int, top: int, width: int) -> Call:
    form, programs = Form(_COLUMNS, overlaps(gpu), top), tokens * ceil_div(width, _COLUMNS)
    return _call("spread", (x, _INDICES, _like(x)), (width, x.row_stride, x.col_stride), form, programs)


def collect(
    gpu: Gpu, rows: Operand, out: Operand, tokens: int, top: int, width: int, *scale: Operand
) -> Call:
    form, programs = Form(_COLUMNS, overlaps(gpu), top), tokens * ceil_div(width, _COLUMNS)
    sizes = width, rows.row_stride, rows.col_stride
    return _call("collect", (rows, _INDICES, out, *scale), sizes, form, programs)


def gate(gpu: Gpu, both: Operand, scale: Operand, pairs: int, width: int, activation: str | None) -> Call:
    form = Form(
        _COLUMNS, overlaps(gpu), formula=printing.function(weighted_gate(activation), "gate", "up", "scale")
    )
    return _call("gate", (both, scale, _INDICES, _like(both)), (width,), form, pairs)


def gate_gradients(
    gpu: Gpu, both: Operand, scale: Operand, grad: Operand, pairs: int, width: int, activation: str | None
) -> Call:
    formula = printing.function(weighted_gate_gradients(activation), "gate", "up", "scale", "grad")
    form = Form(_COLUMNS, overlaps(gpu), formula=formula)
    tensors = both, scale, _INDICES, grad, _like(both), _like(scale)
    return _call("gate_gradients", tensors, (width,), form, pairs)
