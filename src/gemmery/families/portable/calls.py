"""Turns a configuration into calls of the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gemmery.families.portable import printing
from gemmery.families.portable.tiling import Tiling, persistent_programs, widens
from gemmery.runtime.triton_kernel import Call, Descriptor, Varying, overlaps
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Rows, Steps, Workspace, sparing
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import Config, ceil_div

_MODULE, _PERSISTENT = "gemmery.families.portable.kernels", "gemmery.families.portable.persistent"


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel. `add_parts` needs no more than this."""

    tile_m: int
    tile_n: int
    epilogue: printing.Printed
    b2: int  # its place among the tensors, or b's if there is none
    overlaps: bool
    splits_k: bool = False
    widens: bool = False  # float8 is multiplied as float16, or TF32 as float32
    precision: str = ""


@dataclass(frozen=True, kw_only=True)
class DenseForm(Form):
    tile_k: int
    has_planes: bool
    # Whether an operand has a descriptor that sees its transpose.
    a_transposed: bool
    b_transposed: bool


def _sizes(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    sizes = [Rows(problem.m), problem.n, problem.k, tiling.split_k]
    if problem.m > 1 and problem.a.row_stride == 1:  # wide loads along M need to know what divides it
        sizes[0] = problem.m
        if problem.n > 1 and problem.b.col_stride == 1:  # a weight's gradient, whose K counts tokens
            sizes[2] = Varying(problem.k)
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


def with_reduction(call: Call, roles: Iterable[str], rows: int, n: int) -> Steps:
    """The call on these operands. If it splits K, it leaves partials, which a second call adds up."""
    form, dtype = call.form, dtypes.accumulator(call.tensors[0].dtype)
    if not form.splits_k:
        return [call.on(*roles)]
    tensors = *call.tensors, Operand(dtype, 0, 0, 1)
    partials = Workspace(call.grid[1] * (1 + (form.b2 != 1)) * rows * n * dtypes.BYTES[dtype])
    by_rows = Form(1, 128, form.epilogue, form.b2, form.overlaps)
    grid = Rows(rows, lambda count: count * ceil_div(n, by_rows.tile_n)), 1, 1
    adder = Call(_MODULE, "add_parts", tensors, call.sizes, by_rows, grid, 1, 1, scalars=call.scalars)
    return [x.on(*roles, partials) for x in (replace(call, tensors=tensors), adder)]


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    t, roles = Tiling(problem, gpu, config), tuple(problem.operands)
    form = DenseForm(
        t.m,
        t.n,
        printing.epilogue(problem.formula, roles),
        b2=roles.index("b2" if "b2" in roles else "b"),
        overlaps=overlaps(gpu),
        splits_k=t.splits > 1,
        widens=widens(problem, gpu),
        precision=problem.precision or "",
        tile_k=t.k,
        has_planes=problem.mma.planes > 1,
        a_transposed=t.persistent and problem.a.col_stride != 1,
        b_transposed=t.persistent and problem.b.col_stride != 1,
    )
    tiles = Rows(problem.m, lambda m: problem.batch * ceil_div(m, t.m) * ceil_div(problem.n, t.n))
    tensors, grid = tuple(problem.operands.values()), (tiles, t.splits, 1)
    call = Call(_MODULE, "product", tensors, _sizes(problem, t), form, grid, t.warps, t.stages)
    near = gpu.lanes == 64 and all(problem.span_bytes(role) < 2**31 for role in roles)
    hints = ("matrix_instr_nonkdim", t.instruction), ("waves_per_eu", t.waves_per_eu)
    call = replace(call, hints=hints if t.instruction else (), near=near, scalars=problem.scalars)
    call = _persistent(call, problem, gpu, t) if t.persistent else call
    steps = with_reduction(call, roles, problem.batch * problem.m, problem.n)
    return sparing(problem.m - 1, steps) if isinstance(call.sizes[0], Rows) and problem.batch == 1 else steps
