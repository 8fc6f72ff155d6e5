"""alpha * a + b. `tensors` is a, b and out; `sizes` is their count of elements, m, n and their strides."""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.rounding import narrow, widen


@triton.jit
def _address(
    tensors: tl.tuple, sizes: tl.tuple, operand: tl.constexpr, index: tl.tensor, flat: tl.constexpr
) -> tl.tensor:
    if flat:
        offset = index * sizes[5 + 3 * operand]
    else:
        batch, row, col = index // sizes[2] // sizes[1], index // sizes[2] % sizes[1], index % sizes[2]
        offset = batch * sizes[3 + 3 * operand] + row * sizes[4 + 3 * operand] + col * sizes[5 + 3 * operand]
    return tensors[operand] + offset


@triton.jit
def axpy(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * form.block + tl.arange(0, form.block)
    inside = index < sizes[0]
    dtype: tl.constexpr = tensors[2].dtype.element_ty
    wide: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    wait_for_previous_kernel(form)
    a = widen(tl.load(_address(tensors, sizes, 0, index, form.flat), inside), wide)
    b = widen(tl.load(_address(tensors, sizes, 1, index, form.flat), inside), wide)
    tl.store(
        _address(tensors, sizes, 2, index, form.flat),
        narrow(tl.full((), scalars[0], wide) * a + b, dtype),
        inside,
    )
