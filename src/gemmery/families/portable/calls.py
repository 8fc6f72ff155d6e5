"""Turns a configuration into calls of the kernels."""

from dataclasses import dataclass, replace

from gemmery.families.portable import printing
from gemmery.families.portable.tiling import Tiling, persistent_programs, widens
from gemmery.runtime.triton_kernel import Call, Descriptor, Varying, overlaps
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

_MODULE, _PERSISTENT = "gemmery.families.portable.kernels", "gemmery.families.portable.persistent"


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    tile_m: int
    tile_n: int
    tile_k: int
    precision: str
    epilogue: printing.Printed
    widens: bool  # float8 is multiplied as float16, or TF32 as float32
    has_planes: bool
    splits_k: bool
    overlaps: bool
    # Whether an operand has a descriptor that sees its transpose.
    a_transposed: bool
    b_transposed: bool
    b2: int  # its place among the tensors, or b's if there is none


def _sizes(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    sizes = [Varying(problem.m), problem.n, problem.k, tiling.split_k]
    if problem.m > 1 and problem.a.row_stride == 1:  # wide loads along M need to know what divides it
        sizes[0] = problem.m
    for role, operand in problem.operands.items():
        batch_stride, row_stride, col_stride = operand.strides
        if problem.m == 1 and role in ("a", "out", "c", "residual"):
            # Any stride will do, and that of a contiguous matrix shares its kernel with more rows.
            row_stride = problem.k if role == "a" else problem.n
        sizes += batch_stride, row_stride, col_stride
    return tuple(sizes)


def _descriptor(problem: Problem, role: str, box: tuple[int, int]) -> Descriptor:
    """Of the operand or of its transpose, whichever has contiguous rows."""
    operand, (batches, *shape) = problem.operands[role], problem.shape(role)
    order = 1 if operand.col_stride == 1 else -1
    (rows, cols), (pitch, _) = shape[::order], operand.strides[1:][::order]
    return Descriptor(
        list(problem.operands).index(role),
        (batches if operand.batch_stride else 1, rows, cols),
        (operand.batch_stride or rows * pitch, pitch, 1),
        (1, *box[::order]),
    )


def _persistent(call: Call, problem: Problem, gpu: Gpu, t: Tiling) -> Call:
    a, b, boxes = problem.a, problem.b, {"a": (t.m, t.k), "b": (t.k, t.n), "out": (t.m, t.n // 2)}
    sizes = problem.m, problem.n, problem.k, t.tiles, a.batch_stride > 0, b.batch_stride > 0
    return replace(
        call,
        module=_PERSISTENT,
        sizes=tuple(map(Varying, sizes)),
        grid=(min(t.tiles, int(persistent_programs(gpu, t)) * gpu.sms), 1, 1),
        descriptors=tuple(_descriptor(problem, role, box) for role, box in boxes.items()),
    )


def calls(problem: Problem, gpu: Gpu, tiling: Tiling) -> list[Call]:
    places = {role: i for i, role in enumerate(problem.operands)}
    form = Form(
        tiling.m,
        tiling.n,
        tiling.k,
        problem.precision or "",
        printing.epilogue(problem.formula, tuple(places)),
        widens=widens(problem, gpu),
        has_planes=problem.mma.planes > 1,
        splits_k=tiling.splits > 1,
        overlaps=overlaps(gpu),
        a_transposed=tiling.persistent and problem.a.col_stride != 1,
        b_transposed=tiling.persistent and problem.b.col_stride != 1,
        b2=places.get("b2", 1),
    )
    tensors, sizes = tuple(problem.operands.values()), _sizes(problem, tiling)
    if form.splits_k:
        tensors += (Operand(dtypes.accumulator(problem.a.dtype), 0, 0, 1),)
    product = Call(
        _MODULE,
        "product",
        tensors,
        sizes,
        form,
        (tiling.tiles, tiling.splits, 1),
        tiling.warps,
        tiling.stages,
        near=gpu.lanes == 64 and all(problem.span_bytes(role) < 2**31 for role in places),
        scalars=problem.scalars,
    )
    if tiling.instruction:
        hints = ("matrix_instr_nonkdim", tiling.instruction), ("waves_per_eu", tiling.waves_per_eu)
        product = replace(product, hints=hints)
    if tiling.persistent:
        return [_persistent(product, problem, gpu, tiling)]
    if not form.splits_k:
        return [product]
    adder = replace(form, tile_m=1, tile_n=128, tile_k=0)
    programs = problem.batch * problem.m * ceil_div(problem.n, adder.tile_n)
    return [
        product,
        Call(_MODULE, "add_parts", tensors, sizes, adder, (programs, 1, 1), 1, 1, scalars=problem.scalars),
    ]
