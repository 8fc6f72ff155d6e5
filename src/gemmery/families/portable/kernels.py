"""The portable GEMM, for any strides. `tensors` starts with a, b, out and, if there is one, b2.

With split-K, each program leaves its partial in the last tensor and `add_parts` adds them in order.

A size has 32 bits only if it is under 2^30, so padding one, or adding two, cannot overflow. A product of
sizes is either widened to 64 bits or bounded by the number of programs, which is under 2^31.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.portable.arithmetic import is_finite, multiply_add, multiply_add_signs, to_accumulator
from gemmery.families.portable.epilogue import address

RASTER_GROUP_ROWS = tl.constexpr(8)
SIGNS_TILE_K = tl.constexpr(16)  # the least, since two tiles of accumulators leave few registers


@triton.jit
def tile_coordinate(index: tl.tensor, sizes: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """A tile's batch, first row and first column. The tiles of a raster group share operands in L2."""
    tile_rows, tile_cols = (sizes[0] - 1) // form.tile_m + 1, (sizes[1] - 1) // form.tile_n + 1
    batch, index = index // (tile_rows * tile_cols), index % (tile_rows * tile_cols)
    group_tiles = tl.minimum(RASTER_GROUP_ROWS, tile_rows) * tile_cols
    first_row, index = index // group_tiles * RASTER_GROUP_ROWS, index % group_tiles
    group_rows = tl.minimum(RASTER_GROUP_ROWS, tile_rows - first_row)
    return batch, (first_row + index % group_rows) * form.tile_m, index // group_rows * form.tile_n


@triton.jit
def _begin(sizes: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """This program's tile: its batch, rows and columns, and which of its elements exist."""
    batch, row, col = tile_coordinate(tl.program_id(0), sizes, form)
    rows, cols = row + tl.arange(0, form.tile_m), col + tl.arange(0, form.tile_n)
    wait_for_previous_kernel(form)
    return batch, rows, cols, (rows < sizes[0])[:, None] & (cols < sizes[1])[None, :]


@triton.jit
def _zeros(tensors: tl.tuple, rows: tl.constexpr, cols: tl.constexpr) -> tl.tensor:
    dtype: tl.constexpr = tensors[0].dtype.element_ty
    return tl.zeros(
        (rows, cols), tl.int32 if dtype == tl.int8 else tl.float64 if dtype == tl.float64 else tl.float32
    )


@triton.jit
def _load(pointers: tl.tensor, rows_inside: tl.tensor, cols_inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, rows_inside[:, None] & cols_inside[None, :], 0.0)


@triton.jit
def _main_loop(
    tensors: tl.tuple, sizes: tl.tuple, tile: tl.tuple, k_range: tl.tuple, form: tl.constexpr
) -> tl.tuple:
    """a @ b and a @ b2. `k_range` is a first term and a number of terms."""
    batch, rows, cols, _ = tile
    start, terms = k_range
    rows_inside, cols_inside, ks = rows < sizes[0], cols < sizes[1], tl.arange(0, form.tile_k)
    a = address(tensors, sizes, 0, batch, rows, start + ks)
    b = address(tensors, sizes, 1, batch, start + ks, cols)
    b2 = address(tensors, sizes, form.b2, batch, start + ks, cols)
    step = tl.full((), form.tile_k, tl.int64)
    acc = _zeros(tensors, form.tile_m, form.tile_n)
    acc2 = acc
    # At least one step: a path around the loop can make ptxas run Hopper's wgmmas one at a time.
    for done in range(0, tl.maximum(terms, 1), form.tile_k):
        ks_inside = ks < terms - done
        left = _load(a, rows_inside, ks_inside)
        acc = multiply_add(left, _load(b, ks_inside, cols_inside), acc, form)
        if form.b2 != 1:
            acc2 = multiply_add(left, _load(b2, ks_inside, cols_inside), acc2, form)
        a += step * sizes[6]
        b += step * sizes[8]
        b2 += step * sizes[5 + 3 * form.b2]
    return acc, acc2


@triton.jit
def _row_loop(
    tensors: tl.tuple, sizes: tl.tuple, tile: tl.tuple, k_range: tl.tuple, form: tl.constexpr
) -> tl.tuple:
    """The same for a single row, element by element: memory is the limit, and b is read once."""
    batch, row, cols, _ = tile
    start, terms = k_range
    a = tensors[0] + batch.to(tl.int64) * sizes[4] + row.to(tl.int64)[:, None] * sizes[5]
    acc = _zeros(tensors, form.tile_k, form.tile_n)
    acc2 = acc
    for done in range(0, terms, form.tile_k):
        ks = start + done + tl.arange(0, form.tile_k)
        ks_inside = (ks < start + terms)[:, None]
        inside = ks_inside & (cols < sizes[1])[None, :]
        left = to_accumulator(tl.load(a + ks.to(tl.int64)[:, None] * sizes[6], ks_inside, 0.0), acc.dtype)
        b = tl.load(address(tensors, sizes, 1, batch, ks, cols), inside, 0.0, eviction_policy="evict_first")
        acc += left * to_accumulator(b, acc.dtype)
        if form.b2 != 1:
            b2 = tl.load(
                address(tensors, sizes, form.b2, batch, ks, cols), inside, 0.0, eviction_policy="evict_first"
            )
            acc2 += left * to_accumulator(b2, acc.dtype)
    return tl.sum(acc, 0, keep_dims=True), tl.sum(acc2, 0, keep_dims=True)


@triton.jit
def _any(x: tl.tensor) -> tl.tensor:
    return tl.max(x.to(tl.int32)) > 0


@triton.jit
def _sum_by_fma(
    tensors: tl.tuple, sizes: tl.tuple, right: tl.constexpr, tile: tl.tuple, k_range: tl.tuple, acc: tl.tensor
) -> tl.tensor:
    batch, rows, cols, _ = tile
    for k in range(k_range[0], k_range[0] + k_range[1]):
        ks = k + tl.arange(0, 1)
        a = _load(address(tensors, sizes, 0, batch, rows, ks), rows < sizes[0], ks >= 0)
        acc += a * _load(address(tensors, sizes, right, batch, ks, cols), ks >= 0, cols < sizes[1])
    return acc


@triton.jit
def _restore(
    tensors: tl.tuple,
    sizes: tl.tuple,
    right: tl.constexpr,
    tile: tl.tuple,
    k_range: tl.tuple,
    acc: tl.tensor,
) -> tl.tensor:
    """Gives IEEE's values to the elements that a split precision left infinite or NaN.

    Where an operand is not finite, one more pass of the tensor cores tells NaN from each infinity. That
    leaves the elements in which finite planes overflowed, and those are summed again term by term.
    """
    batch, rows, cols, inside = tile
    if _any(inside & ~is_finite(acc)):
        signs = tl.zeros_like(acc)
        for done in tl.range(0, tl.maximum(k_range[1], 1), SIGNS_TILE_K, num_stages=2):
            ks = k_range[0] + done + tl.arange(0, SIGNS_TILE_K)
            ks_inside = ks < k_range[0] + k_range[1]
            a = _load(address(tensors, sizes, 0, batch, rows, ks), rows < sizes[0], ks_inside)
            b = _load(address(tensors, sizes, right, batch, ks, cols), ks_inside, cols < sizes[1])
            signs = multiply_add_signs(a, b, signs)
        overflowed = inside & is_finite(signs) & ~is_finite(acc)
        acc = tl.where(is_finite(signs), acc, signs)
        if _any(overflowed):
            acc = tl.where(
                overflowed, _sum_by_fma(tensors, sizes, right, tile, k_range, tl.zeros_like(acc)), acc
            )
    return acc


@triton.jit
def _splits(sizes: tl.tuple) -> tl.tensor:
    return (sizes[2] - 1) // sizes[3] + 1


@triton.jit
def _partial(
    tensors: tl.tuple, sizes: tl.tuple, tile: tl.tuple, index: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """Pointers to a tile of the workspace, which is (batch, partials, m, n) and small enough for 32 bits."""
    batch, rows, cols, _ = tile
    partials = _splits(sizes) * (1 if form.b2 == 1 else 2)
    return tensors[len(tensors) - 1] + (
        ((batch * partials + index) * sizes[0] + rows)[:, None] * sizes[1] + cols[None, :]
    )


@triton.jit
def product(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    tile = _begin(sizes, form)
    split = tl.program_id(1)
    start = split * sizes[3]  # K is split only if it is under 2^31
    k_range = start, tl.minimum(sizes[3], sizes[2] - start)
    if form.tile_m == 1:
        acc, acc2 = _row_loop(tensors, sizes, tile, k_range, form)
    else:
        acc, acc2 = _main_loop(tensors, sizes, tile, k_range, form)
    if form.has_planes:
        acc = _restore(tensors, sizes, 1, tile, k_range, acc)
        if form.b2 != 1:
            acc2 = _restore(tensors, sizes, form.b2, tile, k_range, acc2)

    if not form.splits_k:
        form.epilogue.function(acc, acc2, tensors, scalars, sizes, tile)
    elif form.b2 == 1:
        tl.store(_partial(tensors, sizes, tile, split, form), acc, tile[3])
    else:
        tl.store(_partial(tensors, sizes, tile, 2 * split, form), acc, tile[3])
        tl.store(_partial(tensors, sizes, tile, 2 * split + 1, form), acc2, tile[3])


@triton.jit
def add_parts(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    tile = _begin(sizes, form)
    acc = _zeros(tensors, form.tile_m, form.tile_n)
    acc2 = acc
    for split in tl.range(_splits(sizes), loop_unroll_factor=8):
        if form.b2 == 1:
            acc += tl.load(_partial(tensors, sizes, tile, split, form), tile[3])
        else:
            acc += tl.load(_partial(tensors, sizes, tile, 2 * split, form), tile[3])
            acc2 += tl.load(_partial(tensors, sizes, tile, 2 * split + 1, form), tile[3])
    form.epilogue.function(acc, acc2, tensors, scalars, sizes, tile)
