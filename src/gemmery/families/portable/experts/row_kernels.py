"""The kernels around a layer's GEMMs. A pair is a token and one of its experts."""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.rounding import narrow, widen


@triton.jit
def wide(x: tl.tensor) -> tl.tensor:
    return widen(x, tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def store_rounded(pointers: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), inside)


@triton.jit
def _buckets(experts: tl.tensor, at: tl.tensor, pairs: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Each pair's expert. Unknown experts share the next number, and absent pairs the one after."""
    numbers = tl.load(experts + at, at < pairs, 0)
    known = tl.where((numbers >= 0) & (numbers < count), numbers, count).to(tl.int32)
    return tl.where(at < pairs, known, count + 1)


@triton.jit
def sort(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """A stable counting sort. Each program finds one expert's pairs, and so none waits for another.

    Sorted row i belongs to pair order[i], and pair j has row places[j]. That is ~row for an unknown expert.
    """
    experts, ends, order, places = tensors
    bucket, block = tl.program_id(0), tl.arange(0, form.block)
    pairs = sizes[0] * form.top  # a constant factor lets several be loaded at a time
    wait_for_previous_kernel(form)
    earlier = tl.zeros_like(block)
    for first in range(0, pairs, form.block):
        earlier += (_buckets(experts, first + block, pairs, sizes[1]) < bucket).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, pairs, form.block):
        mine = _buckets(experts, first + block, pairs, sizes[1]) == bucket
        rows = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + rows, first + block, mine)
        tl.store(places + first + block, tl.where(bucket < sizes[1], rows, -1 - rows), mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(ends + bucket, end, bucket < sizes[1])


@triton.jit
def _part_of_token(width: tl.tensor, form: tl.constexpr) -> tl.tuple:
    parts = (width + form.block - 1) // form.block
    cols = (tl.program_id(0) % parts) * form.block + tl.arange(0, form.block)
    return (tl.program_id(0) // parts).to(tl.int64), cols.to(tl.int64), cols < width


@triton.jit
def spread(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """Copies each token to the rows of its pairs."""
    x, places, rows = tensors
    token, cols, inside = _part_of_token(sizes[0], form)
    wait_for_previous_kernel(form)
    values = tl.load(x + token * sizes[1] + cols * sizes[2], inside)
    top: tl.constexpr = form.top
    for slot in tl.static_range(top):
        place = tl.load(places + token * top + slot)
        row = tl.where(place < 0, -1 - place, place).to(tl.int64)
        tl.store(rows + row * sizes[0] + cols, values, inside)


@triton.jit
def collect(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """Adds up the rows of each token's pairs in their order, times any scales in a fourth tensor."""
    rows, places, out = tensors[0], tensors[1], tensors[2]
    token, cols, inside = _part_of_token(sizes[0], form)
    wait_for_previous_kernel(form)
    total = wide(tl.full((form.block,), 0, rows.dtype.element_ty))
    top: tl.constexpr = form.top
    for slot in tl.static_range(top):
        place = tl.load(places + token * top + slot)
        if form.unsorted:  # that is the pair's expert, of `sizes[3]` that each have `sizes[4]` rows
            place = tl.where((place >= 0) & (place < sizes[3]), place * sizes[4] + token, -1)
        read = inside & (place[None] >= 0)
        row = wide(tl.load(rows + place.to(tl.int64) * sizes[1] + cols * sizes[2], read, 0.0))
        if len(tensors) > 3:
            row *= wide(tl.load(tensors[3] + token * top + slot, place >= 0, 0.0))
        total += row
    store_rounded(out + token * sizes[0] + cols, total, inside)


@triton.jit
def gate(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """The gate's formula for one sorted row, whose halves are the gate and up."""
    both, scales, order, out = tensors
    row, width = tl.program_id(0).to(tl.int64), sizes[0]
    wait_for_previous_kernel(form)
    scale = wide(tl.load(scales + tl.load(order + row)))
    for first in range(0, width, form.block):
        cols = first + tl.arange(0, form.block)
        gates = both + 2 * row * width + cols
        x, up = wide(tl.load(gates, cols < width, 0.0)), wide(tl.load(gates + width, cols < width, 0.0))
        store_rounded(out + row * width + cols, form.formula.function(x, up, scale), cols < width)


@triton.jit
def gate_gradients(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    both, scales, order, grads, both_grads, scale_grads = tensors
    row, width = tl.program_id(0).to(tl.int64), sizes[0]
    wait_for_previous_kernel(form)
    pair = tl.load(order + row)
    scale = wide(tl.load(scales + pair))
    total = wide(tl.full((form.block,), 0, both.dtype.element_ty))
    for first in range(0, width, form.block):
        cols = first + tl.arange(0, form.block)
        at, inside = 2 * row * width + cols, cols < width
        x, up = wide(tl.load(both + at, inside, 0.0)), wide(tl.load(both + at + width, inside, 0.0))
        grad = wide(tl.load(grads + row * width + cols, inside, 0.0))
        x_grad, up_grad, scale_terms = form.formula.function(x, up, scale, grad)
        total += tl.where(inside, scale_terms, 0)
        store_rounded(both_grads + at, x_grad, inside)
        store_rounded(both_grads + at + width, up_grad, inside)
    tl.store(scale_grads + pair, narrow(tl.sum(total), scale_grads.dtype.element_ty))
