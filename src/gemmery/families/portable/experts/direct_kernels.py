"""Matrix-vector products through each pair's expert. Memory is the limit, so no matrix unit is used.

`tensors` is x, gate_up, out, down, experts, scale, any biases, and the pairs' hidden rows. `sizes` is the
tokens, an expert's width, the features, the experts, and each operand's strides.

Neighbouring programs take the same outputs of different tokens, which then share an expert's weights in L2.
"""

import triton
import triton.language as tl

from gemmery.families.launching import wait_for_previous_kernel
from gemmery.families.portable.experts.row_kernels import store_rounded, wide


@triton.jit
def _column(
    tensors: tl.tuple, sizes: tl.tuple, index: tl.constexpr, expert: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """Where an expert's weights for these outputs start, or its biases lie."""
    return (
        tensors[index] + expert.to(tl.int64) * sizes[4 + 3 * index] + cols.to(tl.int64) * sizes[6 + 3 * index]
    )


@triton.jit
def _stream(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def up(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    pairs, width = sizes[0] * form.top, sizes[1]
    pair = tl.program_id(0) % pairs
    cols = (tl.program_id(0) // pairs) * form.tile_n + tl.arange(0, form.tile_n)
    wait_for_previous_kernel(form)
    expert = tl.load(tensors[4] + pair)
    read = (cols < width) & (expert[None] >= 0) & (expert[None] < sizes[3])
    token = tensors[0] + (pair // form.top).to(tl.int64) * sizes[5]
    gates, ups = _column(tensors, sizes, 1, expert, cols), _column(tensors, sizes, 1, expert, cols + width)

    gate_acc = wide(tl.full((form.tile_n,), 0, token.dtype.element_ty))
    up_acc = gate_acc
    for first in range(0, sizes[2], form.tile_k):
        ks = (first + tl.arange(0, form.tile_k))[None, :]
        inside = read[:, None] & (ks < sizes[2])
        gate_weights, up_weights = _stream(gates[:, None] + ks, inside), _stream(ups[:, None] + ks, inside)
        x = wide(tl.load(token + ks.to(tl.int64) * sizes[6], ks < sizes[2], 0.0))
        gate_acc += tl.sum(x * wide(gate_weights), 1)
        up_acc += tl.sum(x * wide(up_weights), 1)
    gate_bias, up_bias = gate_acc, gate_acc  # unread if there is none
    if form.bias > 0:
        gate_bias = wide(tl.load(_column(tensors, sizes, form.bias, expert, cols), read, 0.0))
        up_bias = wide(tl.load(_column(tensors, sizes, form.bias, expert, cols + width), read, 0.0))
    hidden = tensors[len(tensors) - 1] + pair * width + cols
    store_rounded(hidden, form.gate.function(gate_acc, up_acc, gate_bias, up_bias), cols < width)


@triton.jit
def down(tensors: tl.tuple, scalars: tl.tuple, sizes: tl.tuple, form: tl.constexpr) -> None:
    """It starts once `up` has waited for all earlier kernels, so only the hidden rows must wait."""
    token, width, slots = tl.program_id(0) % sizes[0], sizes[1], tl.arange(0, form.slots)
    cols = (tl.program_id(0) // sizes[0]) * form.tile_n + tl.arange(0, form.tile_n)
    pairs = (token * form.top + slots)[:, None]
    experts = tl.load(tensors[4] + pairs, slots[:, None] < form.top, -1)
    known = (experts >= 0) & (experts < sizes[3])
    read = known & (cols < sizes[2])[None, :]
    columns = _column(tensors, sizes, 3, experts, cols[None, :])
    hidden = tensors[len(tensors) - 1] + pairs * width

    acc = wide(tl.full((form.slots, form.tile_n), 0, hidden.dtype.element_ty))
    for first in range(0, width, form.tile_k):
        ks = (first + tl.arange(0, form.tile_k))[None, None, :]
        weights = _stream(columns[:, :, None] + ks, read[:, :, None] & (ks < width))
        wait_for_previous_kernel(form)
        x = tl.load(hidden[:, :, None] + ks, known[:, :, None] & (ks < width), 0.0)
        acc += tl.sum(wide(x) * wide(weights), 2)
    if form.bias > 0:
        acc += wide(tl.load(_column(tensors, sizes, form.bias, experts, cols[None, :]), read, 0.0))
    total = tl.sum(acc * wide(tl.load(tensors[5] + pairs, known, 0.0)), 0)
    store_rounded(tensors[2] + token * sizes[2] + cols, total, cols < sizes[2])
