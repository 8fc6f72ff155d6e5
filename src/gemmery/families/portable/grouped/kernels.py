"""The portable grouped GEMM. `tensors` starts with a, b, out and offs.

`sizes` is m, n, k, the number of groups, each operand's strides, the rows of tiles, and a gather's top.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.portable.arithmetic import multiply_add
from gemmery.families.portable.epilogue import address
from gemmery.families.portable.kernels import tile_coordinate
from gemmery.families.rounding import narrow, widen


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _spans(tensors: tl.tuple, sizes: tl.tuple, total: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Each slot's number, start and end. The slot after the last group has the rest of the axis."""
    slots = tl.arange(0, form.group_slots)
    offs = tensors[3] + slots.to(tl.int64) * sizes[15]
    before = tl.where(slots > 0, tl.load(offs - sizes[15], (slots > 0) & (slots <= sizes[3]), total), 0)
    starts = tl.minimum(tl.associative_scan(before, 0, _larger), total)
    return slots, starts, tl.minimum(tl.maximum(tl.load(offs, slots < sizes[3], total), starts), total)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _tile_of_rows(tensors: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """A group, the tile's first row, where its rows end, and its first column. A spare tile has no rows."""
    slots, starts, ends = _spans(tensors, sizes, sizes[0], form)
    # The tiles are ordered as if each group's rows had been padded to whole tiles.
    _, row, col = tile_coordinate(tl.program_id(0), (sizes[len(sizes) - 2] * form.tile_m, sizes[1]), form)
    padded = tl.cdiv(ends - starts, form.tile_m) * form.tile_m
    within = row - (tl.cumsum(padded, 0) - padded)
    mine = (within >= 0) & (within < padded)
    return _pick(slots, mine), _pick(starts + within, mine), _pick(ends, mine), col


@triton.jit
def _compute_tile(
    tensors: tl.tuple, sizes: tl.tuple, tile: tl.tuple, start: tl.tensor, terms: tl.tensor, form: tl.constexpr
) -> None:
    group, row, end, col = tile
    rows, cols = row + tl.arange(0, form.tile_m), col + tl.arange(0, form.tile_n)
    ks = tl.arange(0, form.tile_k)
    # Past the last group nothing is read, and so zeros are written.
    real = group[None] < sizes[3]
    rows_read, cols_read = (rows < end) & real, (cols < sizes[1]) & real
    sources = rows
    if form.order > 0:
        sources = tl.load(tensors[form.order] + rows, rows_read, 0) // sizes[len(sizes) - 1]

    a = address(tensors, sizes, 0, group, sources, start + ks)
    b = address(tensors, sizes, 1, group, start + ks, cols)
    up = address(tensors, sizes, 1, group, start + ks, cols + sizes[1])
    wide: tl.constexpr = tl.float64 if tensors[0].dtype.element_ty == tl.float64 else tl.float32
    acc = tl.full((form.tile_m, form.tile_n), 0, wide)
    up_acc, step = acc, tl.full((), form.tile_k, tl.int64)
    # At least one step: a path around the loop can make ptxas run Hopper's wgmmas one at a time.
    for done in range(0, tl.maximum(tl.where(group < sizes[3], terms, 0), 1), form.tile_k):
        ks_inside = ks < terms - done
        left = tl.load(a, rows_read[:, None] & ks_inside[None, :], 0.0)
        b_inside = ks_inside[:, None] & cols_read[None, :]
        acc = multiply_add(left, tl.load(b, b_inside, 0.0), acc, form)
        if form.order > 0:
            up_acc = multiply_add(left, tl.load(up, b_inside, 0.0), up_acc, form)
        a += step * sizes[6]
        b += step * sizes[8]
        up += step * sizes[8]

    bias, up_bias = acc, acc  # unread if there is none
    if form.bias > 0:
        read = rows_read[:, None] & cols_read[None, :]
        bias = widen(tl.load(address(tensors, sizes, form.bias, group, rows, cols), read, 0.0), wide)
        if form.order > 0:
            up_bias = tl.load(address(tensors, sizes, form.bias, group, rows, cols + sizes[1]), read, 0.0)
    acc = form.epilogue.function(acc, up_acc, bias, widen(up_bias, wide))
    inside = (rows < end)[:, None] & (cols < sizes[1])[None, :]
    tl.store(address(tensors, sizes, 2, group, rows, cols), narrow(acc, tensors[2].dtype.element_ty), inside)


@triton.jit
def grouped_product(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    wait_for_previous_kernel(form)
    if form.jagged == "k":
        group, row, col = tile_coordinate(tl.program_id(0), sizes, form)
        slots, starts, ends = _spans(tensors, sizes, sizes[2], form)
        start, terms = _pick(starts, slots == group), _pick(ends - starts, slots == group)
        _compute_tile(tensors, sizes, (group, row, sizes[0], col), start, terms, form)
    else:
        group, row, end, col = _tile_of_rows(tensors, sizes, form)
        if row < end:
            _compute_tile(tensors, sizes, (group, row, end, col), 0, sizes[2], form)
