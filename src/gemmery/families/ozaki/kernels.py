"""The two ends of the Ozaki scheme: float64 into int8 residues, and the residues' products back.

A line is a row of A or a column of B. Each is scaled by a power of two, whose exponent is kept.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.values.dtypes import OZAKI_MODULI

# The exponents of lines that hold an infinity or a NaN. They stand out in any sum of two.
_INFINITE, _NAN = tl.constexpr(1 << 16), tl.constexpr(1 << 20)
# Adding this rounds a number under 2^51 to a whole one, which is then in the low bits of the sum.
_ROUNDER = tl.constexpr(1.5 * 2.0**52)
_MODULI = tl.constexpr(len(OZAKI_MODULI))
_VECTOR = tl.constexpr(16)  # residues in one store


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _times_power_of_two(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """In two steps, since one factor cannot carry the whole exponent."""
    exponent = tl.minimum(tl.maximum(exponent, -2040), 2040)
    return x * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


@triton.jit
def _load(
    lines: tl.tensor, exist: tl.tensor, first: tl.tensor, sizes: tl.tuple, form: tl.constexpr
) -> tl.tensor:
    """A tile of (lines, k) from the lines' addresses, with zeros past the operand's ends."""
    if form.k_major:
        k = first + tl.arange(0, form.tile_k)
        tile = tl.load(lines[:, None] + k.to(tl.int64) * sizes[5], exist[:, None] & (k < sizes[1]), 0.0)
    else:  # in this shape, a thread gets neighbours along K, and the transpose moves whole vectors
        k = _VECTOR * tl.arange(0, form.tile_k // _VECTOR)[:, None, None] + tl.arange(0, _VECTOR)[:, None]
        tile = tl.load(lines + (first + k).to(tl.int64) * sizes[5], exist & (first + k < sizes[1]), 0.0)
        tile = tile.permute(2, 0, 1).reshape(form.lines, form.tile_k)
    return tile


@triton.jit
def _exponents(lines: tl.tensor, exist: tl.tensor, sizes: tl.tuple, form: tl.constexpr) -> tl.tensor:
    """For each line, the largest power of two that keeps its norm within what the moduli can hold.

    Squares are summed at three scales, of which one neither overflows nor underflows.
    """
    step: tl.constexpr = form.tile_k // form.loads
    count: tl.constexpr = form.lines
    loads: tl.constexpr = form.loads
    small = tl.zeros((count, step), tl.float64)
    middling, large = small, small
    for first in range(0, sizes[1], form.tile_k):
        for i in tl.static_range(loads):
            k = first + i * step + tl.arange(0, step)
            x = tl.load(lines[:, None] + k.to(tl.int64) * sizes[5], exist[:, None] & (k < sizes[1]), 0.0)
            small += (x * 2.0**600) * (x * 2.0**600)
            middling += x * x
            large += (x * 2.0**-600) * (x * 2.0**-600)
    small, middling, large = tl.sum(small, 1), tl.sum(middling, 1), tl.sum(large, 1)
    is_small, is_large = middling < 2.0**-900, middling > 2.0**900
    squares = tl.where(is_small, small, tl.where(is_large, large, middling)) * form.basis.headroom
    excess = (squares.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023 - form.basis.bits
    exponents = tl.where(is_small, 600, tl.where(is_large, -600, 0)) - ((excess + 2) >> 1)
    return tl.where(large != large, _NAN, tl.where(large == float("inf"), _INFINITE, exponents))


@triton.jit
def _nearest_whole(x: tl.tensor) -> tl.tensor:
    rounder = tl.where(x < 0, -(2.0**52), 2.0**52).to(tl.float64)
    return tl.where(tl.abs(x) < 2.0**52, (x + rounder) - rounder, x)


@triton.jit
def _residue(x: tl.tensor, low_bits: tl.tensor, modulus: tl.constexpr) -> tl.tensor:
    """Of a whole `x` under 2^55. The remainder is small, so its low 32 bits are all of it."""
    quotient = (x * (1 / modulus) + _ROUNDER).to(tl.int64, bitcast=True).to(tl.int32)
    rest = low_bits - quotient * modulus
    if modulus > 243 and modulus < 256:  # the quotient's rounding can put it 6 beyond half of the modulus
        rest = tl.where(rest > 127, rest - modulus, tl.where(rest < -128, rest + modulus, rest))
    return rest.to(tl.int8)


@triton.jit
def split(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """`tensors` is an operand, its residues as (batch, moduli, lines, padded k), and its exponents.

    `sizes` is lines, k, padded k and the operand's strides between batches, between lines and along K.
    """
    count, padded_k = sizes[0], sizes[2]
    groups = tl.cdiv(count, form.lines)
    batch = (tl.program_id(0) // groups).to(tl.int64)
    line = tl.program_id(0) % groups * form.lines + tl.arange(0, form.lines)
    exist, line = line < count, line.to(tl.int64)
    lines = tensors[0] + batch * sizes[3] + line * sizes[4]
    wait_for_previous_kernel(form)
    exponents = _exponents(lines, exist, sizes, form)
    tl.store(tensors[2] + batch * count + line, exponents, exist)

    for step in range(tl.cdiv(padded_k, form.tile_k), 0, -1):  # backwards, while the end is still in L2
        first = (step - 1) * form.tile_k
        x = _nearest_whole(_times_power_of_two(_load(lines, exist, first, sizes, form), exponents[:, None]))
        low_bits, k = x.to(tl.int64).to(tl.int32), first + tl.arange(0, form.tile_k)
        to = tensors[1] + (batch * _MODULI * count + line[:, None]) * padded_k + k
        for i in tl.static_range(_MODULI):
            plane = (i * tl.cast(count, tl.int64)) * padded_k
            tl.store(to + plane, _residue(x, low_bits, form.basis.moduli[i]), exist[:, None] & (k < padded_k))


@triton.jit
def _address(tensors: tl.tuple, sizes: tl.tuple, index: tl.constexpr, at: tl.tuple) -> tl.tensor:
    batch, row, col = at
    return (
        tensors[index]
        + batch * sizes[4 + 3 * index]
        + row * sizes[5 + 3 * index]
        + col * sizes[6 + 3 * index]
    )


@triton.jit
def _reconstruct(residues: tl.tensor, plane: tl.tensor, inside: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """The number nearest zero that has these residues, rounded once. The high parts' sums are exact."""
    basis: tl.constexpr = form.basis
    high = tl.zeros(residues.shape, tl.float64)
    low = high
    for i in tl.static_range(_MODULI):
        residue = tl.load(residues + i * plane, inside, 0).to(tl.float64)
        if residues.dtype.element_ty == tl.int32:  # a whole sum
            residue -= ((residue * (1 / basis.moduli[i]) + _ROUNDER) - _ROUNDER) * basis.moduli[i]
        high += residue * basis.high_weights[i]
        low += residue * basis.low_weights[i]
    wraps = (high * (1 / basis.high_product) + _ROUNDER) - _ROUNDER
    return (high - wraps * basis.high_product) + (low - wraps * basis.low_product)


@triton.jit
def combine(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """`tensors` is the problem's, then the products as (batch, moduli, m, padded n), then all exponents.

    `sizes` is m, n, k, padded n, and the strides of each of the problem's tensors.
    """
    m, n, padded_n = sizes[0], sizes[1], sizes[3]
    across, down = tl.cdiv(n, form.cols), tl.cdiv(m, form.rows)
    batch = (tl.program_id(0) // across // down).to(tl.int64)
    row = (tl.program_id(0) // across % down * form.rows + tl.arange(0, form.rows)).to(tl.int64)[:, None]
    col = (tl.program_id(0) % across * form.cols + tl.arange(0, form.cols)).to(tl.int64)[None, :]
    at, inside = (batch, row, col), (row < m) & (col < n)
    wait_for_previous_kernel(form)
    row_exponents = tl.load(tensors[form.products + 1] + batch * m + row, row < m, 0)
    col_exponents = tl.load(tensors[form.products + 2] + batch * n + col, col < n, 0)
    exponents = row_exponents + col_exponents
    residues = tensors[form.products] + (batch * _MODULI * m + row) * padded_n + col
    whole = _reconstruct(residues, tl.cast(m, tl.int64) * padded_n, (row < m) & (col < padded_n), form)
    result = tl.where(exponents > _NAN // 2, float("nan"), _times_power_of_two(whole, -exponents))

    # A line with an infinity makes no finite sum. Only its terms can say which one IEEE arithmetic gives.
    infinite = (exponents > _INFINITE // 2) & (exponents < _NAN // 2)
    if tl.max(infinite.to(tl.int32)):
        sums = tl.zeros_like(result)
        a, b = _address(tensors, sizes, 0, (batch, row, 0)), _address(tensors, sizes, 1, (batch, 0, col))
        for _ in tl.range(sizes[2], loop_unroll_factor=1):
            sums += tl.load(a, row < m, 0.0) * tl.load(b, col < n, 0.0)
            a, b = a + sizes[6], b + sizes[8]
        result = tl.where(infinite, sums, result)

    if form.has_alpha:
        result *= tl.full((), scalars[0], tl.float64)
    end: tl.constexpr = form.products
    for index in tl.static_range(3, end):
        addend = tl.load(_address(tensors, sizes, index, at), inside)
        result += addend * tl.full((), scalars[1], tl.float64) if index == form.c else addend
    tl.store(_address(tensors, sizes, 2, at), result, inside)
