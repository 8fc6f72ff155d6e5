"""Casts to float8.

The first tensors of `scan` and `write` are the formula's operands. Their `sizes` are m and n, the same with
padding, and then two strides for each operand.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.rounding import e4m3_bits, widen


@triton.jit
def _values(
    tensors: tl.tuple, sizes: tl.tuple, rows: tl.tensor, cols: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """A tile of each output, with zeros beyond the edges."""
    inside = (rows < sizes[0])[:, None] & (cols < sizes[1])[None, :]
    blocks: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(form.operands)):
        offsets = (
            rows.to(tl.int64)[:, None] * sizes[4 + 2 * i] + cols.to(tl.int64)[None, :] * sizes[5 + 2 * i]
        )
        blocks += (widen(tl.load(tensors[i] + offsets, inside, 0.0), tl.float32),)
    outputs = form.formula.function(blocks[0], blocks)
    values: tl.tuple = ()
    for i in tl.static_range(len(outputs)):
        values += (outputs[i] if form.keeps_zeros else tl.where(inside, outputs[i], 0.0),)
    return values


@triton.jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    """As integers, which keep their order. NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _exponent(magnitude: tl.tensor) -> tl.tensor:
    """Of the scale, from the bits of the largest magnitude. e4m3's largest is 1.75 * 2^8."""
    return tl.where(magnitude < 0x7F800000, tl.maximum(((magnitude + 0x1FFFFF) >> 23) - 8, 1), 255)


@triton.jit
def _scale(exponent: tl.tensor) -> tl.tensor:
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _reciprocal(scale: tl.tensor) -> tl.tensor:
    """Of a power of two. Where that is infinite, the codes do not matter."""
    return tl.maximum((254 << 23) - scale.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)


@triton.jit
def to_nibble_order(x: tl.tensor) -> tl.tensor:
    """Column 32j + 8i + 2t + h moves to 32j + 16h + 4t + i, where a tensor core's thread t has its code."""
    return x.reshape(x.shape[0], x.shape[1] // 32, 4, 4, 2).permute(0, 1, 4, 3, 2).reshape(x.shape)


@triton.jit
def _rounded_rows(x: tl.tensor, largest: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Their codes and scales."""
    if form.rounding is None:
        scales = _scale(_exponent(largest))
        bits = e4m3_bits(x * _reciprocal(scales)[:, None], form.converts)
    else:
        scales = largest.to(tl.float32, bitcast=True) * (1 / form.rounding.largest_code)
        scales = tl.where(scales < form.rounding.least_scale, form.rounding.least_scale, scales)
        x *= tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)[:, None]
        if form.rounding.scheme == "int8":  # the last bits of a sum whose last place is 1
            bits = (x + 1.5 * 2.0**23).to(tl.int32, bitcast=True).to(tl.uint8)
        else:
            bits = e4m3_bits(x, form.converts)
        bits = to_nibble_order(bits) if form.rounding.in_nibble_order else bits
    return bits, scales


@triton.jit
def _store_codes(
    codes: tl.tensor, lines: tl.tensor, ks: tl.tensor, count: tl.tensor, pitch: tl.tensor, bits: tl.tensor
) -> None:
    """Into a matrix of `count` lines along K."""
    lines, ks = lines[:, None], ks[None, :]
    tl.store(codes + lines.to(tl.int64) * pitch + ks, bits, (lines < count) & (ks < pitch))


@triton.jit
def scan(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """A program goes down a strip of columns. The programs of one strip are its bands, and take turns."""
    strips = tl.cdiv(sizes[3], form.cols)
    strip, band, bands = tl.program_id(0) % strips, tl.program_id(0) // strips, tl.num_programs(0) // strips
    cols = strip * form.cols + tl.arange(0, form.cols)
    maxima: tl.tuple = ()
    for _ in tl.static_range(len(form.outputs)):
        maxima += (tl.zeros_like(cols),)
    wait_for_previous_kernel(form)
    for first in tl.range(band * form.rows, sizes[0], bands * form.rows, num_stages=form.stages):
        rows = first + tl.arange(0, form.rows)
        values = _values(tensors, sizes, rows, cols, form)
        larger: tl.tuple = ()
        for i in tl.static_range(len(values)):
            magnitudes = _magnitudes(values[i])
            larger += (tl.maximum(maxima[i], tl.max(magnitudes, 0)),)
            largest = tl.max(magnitudes, 1)
            if form.outputs[i].row_exponents:
                own = tensors[form.outputs[i].row_exponents] + strip.to(tl.int64) * sizes[2]
                tl.store(own + rows, _exponent(largest), rows < sizes[0])
            if form.outputs[i].row_codes:
                for other in tl.static_range(1, tl.constexpr(form.joined_strips)):  # mostly from L2
                    others = ((strip + other) % strips) * form.cols + tl.arange(0, form.cols)
                    beside = _values(tensors, sizes, rows, others, form)[i]
                    largest = tl.maximum(largest, tl.max(_magnitudes(beside), 1))
                bits, scales = _rounded_rows(values[i], largest, form)
                own = tensors[form.outputs[i].row_scales] + (strip // form.joined_strips) * sizes[2]
                tl.store(own + rows, scales, rows < sizes[0])
                _store_codes(tensors[form.outputs[i].row_codes], rows, cols, sizes[0], sizes[3], bits)
        maxima = larger
    for i in tl.static_range(len(form.outputs)):
        if form.outputs[i].column_exponents:
            own = tensors[form.outputs[i].column_exponents] + band.to(tl.int64) * sizes[3]
            tl.store(own + cols, _exponent(maxima[i]), cols < sizes[3])


@triton.jit
def merge(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """From the exponents of each strip or band to the scales. `sizes` are their count, length and pitch."""
    lines = tl.program_id(0) * form.cols + tl.arange(0, form.cols)
    largest = tl.zeros((tl.constexpr(form.rows), tl.constexpr(form.cols)), tl.int32)
    wait_for_previous_kernel(form)
    for first in range(0, sizes[0], form.rows):
        parts = (first + tl.arange(0, form.rows))[:, None]
        exponents = tl.load(tensors[0] + parts.to(tl.int64) * sizes[2] + lines[None, :], parts < sizes[0], 0)
        largest = tl.maximum(largest, exponents)
    tl.store(tensors[1] + lines, _scale(tl.max(largest, 0)), lines < sizes[1])


@triton.jit
def write(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """It starts with the last rows, which `scan` has left in L2."""
    tile, across = tl.num_programs(0) - 1 - tl.program_id(0), sizes[3] // form.cols
    first, index = (tile // across) * form.rows, tl.arange(0, form.rows)
    cols = (tile % across) * form.cols + tl.arange(0, form.cols)
    # In this order a thread holds neighbouring rows, and so transposes whole words and not single bytes.
    fold: tl.constexpr = form.fold
    part: tl.constexpr = form.rows // fold
    rows = first + (index % part) * fold + index // part
    wait_for_previous_kernel(form)
    values = _values(tensors, sizes, rows, cols, form)
    for i in tl.static_range(len(values)):
        if form.outputs[i].row_codes:
            scales = tl.load(tensors[form.outputs[i].row_scales] + rows, rows < sizes[0], 1.0)
            bits = e4m3_bits(values[i] * _reciprocal(scales)[:, None], form.converts)
            _store_codes(tensors[form.outputs[i].row_codes], rows, cols, sizes[0], sizes[3], bits)
        if form.outputs[i].column_codes:
            scales = tl.load(tensors[form.outputs[i].column_scales] + cols, cols < sizes[1], 1.0)
            bits = e4m3_bits(values[i] * _reciprocal(scales)[None, :], form.converts)
            bits = bits.reshape(fold, part, form.cols).permute(2, 1, 0).reshape(form.cols, form.rows)
            _store_codes(tensors[form.outputs[i].column_codes], cols, first + index, sizes[1], sizes[2], bits)
