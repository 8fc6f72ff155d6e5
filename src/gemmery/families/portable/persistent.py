"""The persistent TMA kernel, for plain GEMMs of aligned 16-bit operands.

Each program goes from tile to tile, and loads the next one's operands while this one's output leaves.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.portable.arithmetic import multiply_add
from gemmery.families.portable.kernels import tile_coordinate
from gemmery.families.rounding import narrow


@triton.jit
def _load(
    operand: tl.tensor_descriptor, batch: tl.tensor, row: tl.tensor, col: tl.tensor, transposed: tl.constexpr
) -> tl.tensor:
    """Whatever lies outside the operand reads as zero."""
    box = operand.load([batch, col, row] if transposed else [batch, row, col])
    box = box.reshape(box.shape[1], box.shape[2])
    return box.T if transposed else box


@triton.jit
def product(
    tensors: tl.tuple,
    scalars: tl.tuple,
    sizes: tl.tuple,
    form: tl.constexpr,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
) -> None:
    """`sizes` is m, n, k, the number of tiles, and for each operand 1 or, if all batches share it, 0."""
    height: tl.constexpr = form.tile_m
    half: tl.constexpr = form.tile_n // 2
    wait_for_previous_kernel(form)
    for index in tl.range(tl.program_id(0), sizes[3], tl.num_programs(0), flatten=True):
        batch, row, col = tile_coordinate(index, sizes, form)
        acc = tl.zeros((height, 2 * half), tl.float32)
        steps = tl.cdiv(sizes[2], form.tile_k)
        tl.assume(steps > 0)
        for step in range(steps):
            left = _load(a, batch * sizes[4], row, step * form.tile_k, form.a_transposed)
            right = _load(b, batch * sizes[5], step * form.tile_k, col, form.b_transposed)
            acc = multiply_add(left, right, acc, form)
        # Half of the tile at a time leaves shared memory for one more stage.
        halves = acc.reshape(height, 2, half).permute(0, 2, 1).split()
        for i in tl.static_range(2):
            out.store([batch, row, col + i * half], narrow(halves[i], out.dtype).reshape(1, height, half))
