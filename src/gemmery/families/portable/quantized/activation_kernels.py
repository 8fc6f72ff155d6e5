"""What an int4 weight needs before a GEMM in float8."""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.portable.epilogue import address
from gemmery.families.portable.float8.kernels import scan, to_nibble_order
from gemmery.families.portable.quantized import activations
from gemmery.families.portable.quantized.kernels import BLOCK, weight_block
from gemmery.families.rounding import e4m3_bits

WEIGHT_ROWS = tl.constexpr(activations.WEIGHT_ROWS)


@triton.jit
def _find_row_scales(
    scales: tl.tensor, found: tl.tensor, n: tl.tensor, blocks: tl.tensor, pitch: tl.tensor, form: tl.constexpr
) -> None:
    """From int4's scales, as a matrix with a row for each block, to a power of two for each weight row."""
    rows = tl.program_id(0) * WEIGHT_ROWS + tl.arange(0, WEIGHT_ROWS)
    cols = tl.program_id(0) * WEIGHT_ROWS * form.groups + tl.arange(0, WEIGHT_ROWS * form.groups)
    largest = tl.zeros((32, cols.shape[0]), tl.int32)
    wait_for_previous_kernel(form)
    for first in range(0, blocks, 32):
        some = (first + tl.arange(0, 32))[:, None]
        inside = (some < blocks) & (cols < n * form.groups)[None, :]
        words = tl.load(scales + some.to(tl.int64) * pitch + cols[None, :], inside, 0)
        largest = tl.maximum(largest, words & 0x7F800000)
    powers = tl.max(tl.max(largest, 0).reshape(WEIGHT_ROWS, form.groups), 1).to(tl.float32, bitcast=True)
    tl.store(found + rows, tl.maximum(powers * 0.125, form.rounding.least_scale), rows < n)


@triton.jit
def scan_beside_int4(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """It saves a launch. After `scan`'s arguments come the weight's scales, those found, N and a stride."""
    if tl.program_id(1) == 1:
        scan(tensors, scalars, sizes, form)
    elif tl.program_id(0) * WEIGHT_ROWS < sizes[6]:
        _find_row_scales(tensors[3], tensors[4], sizes[6], sizes[3] // BLOCK, sizes[7], form)


@triton.jit
def widen_to_float8(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """Writes an int4 weight, divided by its `scales_n`, to the third tensor. See `portable.kernels`."""
    blocks, batch = sizes[2] // BLOCK, tl.zeros_like(tl.program_id(0))
    rows = (tl.program_id(0) // blocks) * form.rows + tl.arange(0, form.rows)
    block, inside = tl.program_id(0) % blocks, rows < sizes[1]
    weight: tl.constexpr = form.weight
    wait_for_previous_kernel(form)
    powers = tl.load(tensors[weight.scales_n] + rows, inside, 1.0).to(tl.int32, bitcast=True)
    reciprocals = ((254 << 23) - powers).to(tl.float32, bitcast=True)
    values = weight_block(tensors, sizes, weight, (batch, rows, rows, rows), block, form)
    codes = to_nibble_order(e4m3_bits(values * reciprocals[:, None], form.converts))
    tl.store(
        address(tensors, sizes, 2, batch, rows, block * BLOCK + tl.arange(0, BLOCK)), codes, inside[:, None]
    )
