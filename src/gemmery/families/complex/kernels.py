"""Copies complex matrices into the real ones that stand for them."""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel


@triton.jit
def _parts(
    matrix: tl.tensor, row: tl.tensor, col: tl.tensor, sizes: tl.tuple, strides: tl.tuple, tile: tl.constexpr
) -> tl.tuple:
    """The real and imaginary parts of the tile at (row, col). `strides` count real numbers."""
    rows, places = row + tl.arange(0, tile[0])[:, None], 2 * col + tl.arange(0, 2 * tile[1])[None, :]
    offsets = rows * strides[0] + (places if tile[2] else (places >> 1) * strides[1] + (places & 1))
    pairs = tl.load(matrix + offsets, (rows < sizes[0]) & (places < sizes[1]))
    return pairs.reshape(tile[0], tile[1], 2).split()


@triton.jit
def _signed(x: tl.tensor, sign: tl.constexpr) -> tl.tensor:
    return x if sign > 0 else x * -1  # Triton's own negation subtracts from zero, and loses -0


@triton.jit
def copy(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """Writes each element as (re, im), and if there are four signs, as (im, re) in the row below too.

    `sizes` is the rows, twice the rows, twice the columns, and the strides of the source and of the target.
    """
    down, across = tl.cdiv(sizes[0], form.rows), tl.cdiv(sizes[2], 2 * form.cols)
    batch = (tl.program_id(0) // across // down).to(tl.int64)
    row = (tl.program_id(0) // across % down).to(tl.int64) * form.rows
    col = (tl.program_id(0) % across).to(tl.int64) * form.cols
    source = tensors[0] + batch * sizes[3]
    wait_for_previous_kernel(form)
    if form.transposes:
        across_rows: tl.constexpr = (form.cols, form.rows, True)
        re, im = _parts(source, col, row, (sizes[2] // 2, sizes[1]), (sizes[5], sizes[4]), across_rows)
        re, im = re.T, im.T
    else:
        tile: tl.constexpr = (form.rows, form.cols, form.reads_rows)
        re, im = _parts(source, row, col, (sizes[0], sizes[2]), (sizes[4], sizes[5]), tile)

    rows, places = row + tl.arange(0, form.rows)[:, None], 2 * col + tl.arange(0, 2 * form.cols)[None, :]
    to = tensors[1] + batch * sizes[6] + rows * form.height * sizes[7]
    to += places if form.writes_rows else (places >> 1) * sizes[8] + (places & 1)
    inside = (rows < sizes[0]) & (places < sizes[2])
    tl.store(to, tl.interleave(_signed(re, form.signs[0]), _signed(im, form.signs[1])), inside)
    if form.height == 2:
        tl.store(to + sizes[7], tl.interleave(_signed(im, form.signs[2]), _signed(re, form.signs[3])), inside)
