"""The kernels around a product whose epilogue exponentiates. `sorting.py` describes their tensors."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from gemmery.families.rounding import narrow, widen


@triton.jit
def sort_tokens(
    tensors: tl.tuple, alpha: tl.float64, beta: tl.float64, sizes: tl.tuple, form: tl.constexpr
) -> None:
    x, head, targets, ranks, losses, rows, marks, places, counts = tensors
    tokens, chunk_tokens, k = sizes
    token = tl.program_id(0).to(tl.int64)
    if form.overlaps:
        gdc_wait()
    target, rank, counted = tl.load(targets + token), tl.load(ranks + token), tl.load(ranks + tokens - 1)
    place = tl.where(target >= 0, rank - 1, counted + token - rank)

    block = tl.arange(0, form.block)
    terms = tl.zeros(block.shape, tl.float32)
    for first in range(0, k, form.block):
        cols = first + block
        wanted = (cols < k) & (target >= 0)
        row = tl.load(x + token * k + cols, wanted, 0)
        weights = tl.load(head + target.to(tl.int64) * k + cols, wanted, 0)
        terms += widen(row, tl.float32) * widen(weights, tl.float32)
        tl.store(rows + place * k + cols, row, cols < k)
    offset = tl.where(target >= 0, tl.sum(terms), float("inf"))  # all of whose numerators are zero

    tl.store(marks + 4 * place, offset.to(tl.int32, bitcast=True))
    tl.store(marks + 4 * place + 1, target)
    tl.store(marks + 4 * place + 2, token)
    tl.store(places + token, tl.where(target >= 0, place, tokens))
    tl.store(losses + token, 0)
    if token % chunk_tokens == 0:
        count = tl.where((counted > token) | (token == 0), tl.maximum(counted - token, form.least_count), 0)
        tl.store(counts + 4 * (token // chunk_tokens), count)


@triton.jit
def _rescale(
    row: tl.tensor, sums: tl.tensor, peak: tl.tensor, gain: tl.tensor, sizes: tl.tuple, form: tl.constexpr
) -> None:
    """Gives all of a row's numerators the offset `peak`."""
    classes, pitch, _ = sizes
    for first in range(0, classes, form.block):
        cols = first + tl.arange(0, form.block)
        offsets = tl.load(sums + 2 * (cols // form.summed_classes) + 1, cols < classes, peak)
        values = widen(tl.load(row + cols, cols < pitch, 0), tl.float32) * tl.exp((offsets - peak) * gain)
        tl.store(row + cols, narrow(values, tl.bfloat16), cols < pitch)
    tl.debug_barrier()  # one thread will write the target's element again


@triton.jit
def normalize_rows(
    tensors: tl.tuple, alpha: tl.float64, beta: tl.float64, sizes: tl.tuple, form: tl.constexpr
) -> None:
    """`alpha` multiplies the logits."""
    numerators, all_sums, marks, terms, losses, rows, scales = tensors
    classes, pitch, k = sizes
    place, gain = tl.program_id(0).to(tl.int64), tl.full((), alpha, tl.float32)
    tiles, tile = tl.cdiv(classes, form.summed_classes), tl.arange(0, form.most_tiles)
    row, sums = numerators + place * pitch, all_sums + place * 2 * tiles
    if form.overlaps:
        gdc_wait()
    target, token = tl.load(marks + 4 * place + 1), tl.load(marks + 4 * place + 2).to(tl.int64)
    if target < 0:
        tl.store(scales + place, 0)
        if form.clears:
            for first in range(0, classes, form.block):
                cols = first + tl.arange(0, form.block)
                tl.store(row + cols, narrow(tl.zeros(cols.shape, tl.float32), tl.bfloat16), cols < pitch)
    else:
        picked = tl.load(marks + 4 * place).to(tl.float32, bitcast=True)
        own, upstream = tl.load(terms + 4 * token), tl.load(terms + 4 * token + 3)
        offsets = tl.load(sums + 2 * tile + 1, tile < tiles, picked)
        peak = tl.max(offsets)
        others = tl.sum(tl.load(sums + 2 * tile, tile < tiles, 0) * tl.exp((offsets - peak) * gain))
        total = others + tl.exp((picked - peak) * gain)
        tl.store(losses + token, own * ((peak - picked) * gain + tl.log(total)))

        if peak > picked:
            _rescale(row, sums, peak, gain, sizes, form)
        # The target's term is the largest, so the row's scale makes up for its rounding.
        rounded = narrow(-others, tl.bfloat16)
        tl.store(row + target, rounded)
        scale = own * upstream / total * tl.where(others > 0, -others / widen(rounded, tl.float32), 1)
        tl.store(scales + place, scale)
        if form.scales_rows:
            for first in range(0, k, form.block):
                at = first + tl.arange(0, form.block)
                scaled = widen(tl.load(rows + place * k + at, at < k, 0), tl.float32) * scale
                tl.store(rows + place * k + at, narrow(scaled, tl.bfloat16), at < k)
