"""Cross-entropy of each row of logits, whose gradient then takes the row's place.

`tensors` is the logits, targets, terms, class weights and losses, as `kernel` describes them. `sizes` is the
number of classes and the logits' pitch. The scalars are the logits' factor and their cap.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from gemmery.families.rounding import narrow, widen


@triton.jit
def _squashed(raw: tl.tensor, scalars: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """The softmax's inputs, and their derivatives with respect to `alpha * raw`."""
    alpha, cap = scalars
    z = widen(raw, alpha.dtype) * alpha
    if form.capped:
        tanh = 1 - 2 / (1 + tl.exp(z * (2 / cap)))
        return cap * tanh, 1 - tanh * tanh
    else:
        return z, tl.full(z.shape, 1, z.dtype)


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, sizes: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """Rows are padded, so that whole vectors can be read and written whatever the number of classes."""
    cols = first + tl.arange(0, form.block)
    return cols, tl.load(row + cols, cols < sizes[1], 0)


@triton.jit
def _class_weights(tensors: tl.tuple, cols: tl.tensor, sizes: tl.tuple, form: tl.constexpr) -> tl.tensor:
    if form.weighted:
        return tl.load(tensors[3] + cols, cols < sizes[0], 0)
    else:
        return tl.where(cols < sizes[0], 1.0, 0.0)


@triton.jit
def _statistics(
    tensors: tl.tuple, row: tl.tensor, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr
) -> tl.tuple:
    """The row's maximum, its sum of exp(z - maximum), and its weighted sum if labels are smoothed."""
    # Each group of eight columns, which one thread holds, has statistics of its own until the end.
    groups: tl.constexpr = form.block // 8
    peaks = tl.full((groups,), -3e38, scalars[0].dtype)
    totals, sums = tl.zeros_like(peaks), tl.zeros_like(peaks)
    cols, raw = _block(row, 0, sizes, form)
    for first in range(form.block, sizes[0] + form.block, form.block):
        next_cols, next_raw = _block(row, first, sizes, form)
        z = _squashed(raw, scalars, form)[0]
        if form.smoothed:
            terms = tl.where(cols < sizes[0], z * _class_weights(tensors, cols, sizes, form), 0)
            sums += tl.sum(tl.reshape(terms, (groups, 8)), 1)
        z = tl.reshape(tl.where(cols < sizes[0], z, float("-inf")), (groups, 8))
        higher = tl.maximum(peaks, tl.max(z, 1))
        totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        peaks, cols, raw = higher, next_cols, next_raw
    peak = tl.max(peaks)
    return peak, tl.sum(totals * tl.exp(peaks - peak)), tl.sum(sums)


@triton.jit
def cross_entropy(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, terms = tensors[0] + token * sizes[1], tensors[2] + 4 * token
    dtype: tl.constexpr = row.dtype.element_ty
    wide: tl.constexpr = terms.dtype.element_ty
    scalars = tl.full((), scalars[0], wide), tl.full((), scalars[1], wide)
    if form.overlaps:
        gdc_wait()
    target = tl.load(tensors[1] + token)
    if target < 0:
        tl.store(tensors[4] + token, 0)
        if form.gradient:
            for first in range(0, sizes[0], form.block):
                cols = first + tl.arange(0, form.block)
                tl.store(row + cols, narrow(tl.zeros(cols.shape, wide), dtype), cols < sizes[1])
    else:
        own, spread, whole, gain = tl.load(terms), tl.load(terms + 1), tl.load(terms + 2), tl.load(terms + 3)
        picked = _squashed(tl.load(row + target), scalars, form)[0]
        peak, total, weighted_sum = _statistics(tensors, row, scalars, sizes, form)
        loss = own * ((peak - picked) + tl.log(total))
        if form.smoothed:
            loss += (whole - own) * (peak + tl.log(total)) - spread * weighted_sum
        tl.store(tensors[4] + token, loss)

        if form.gradient:
            tl.debug_barrier()  # every thread has read the target's logit
            # Backwards, since the row's end is the likeliest to be in L2 still.
            last = ((sizes[0] - 1) // form.block) * form.block
            share = whole / total
            raw = _block(row, last, sizes, form)[1]
            for done in range(form.block, last + 2 * form.block, form.block):
                next_cols = (last - done) + tl.arange(0, form.block)
                remains = tl.full((1,), done, tl.int32) <= last
                next_raw = tl.load(row + next_cols, remains, 0, eviction_policy="evict_first")
                z, slope = _squashed(raw, scalars, form)
                here = (last - done + form.block) + tl.arange(0, form.block)
                grad = share * tl.exp(z - peak) - tl.where(here == target, own, 0)
                if form.smoothed:
                    grad -= spread * _class_weights(tensors, here, sizes, form)
                grad = narrow(grad * slope * gain, dtype)
                tl.store(row + here, grad, here < sizes[1], eviction_policy="evict_first")
                raw = next_raw
