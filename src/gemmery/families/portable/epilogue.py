"""From finished accumulators to the output: scales, addends, activation and gate, rounded once."""

import triton
import triton.language as tl

from gemmery.families.rounding import narrow, widen


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(x: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """Each passes NaN on. `tl.full` keeps a constant from being rounded to float32."""
    if form.activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif form.activation == "sigmoid":
        x = _sigmoid(x)
    elif form.activation == "silu":
        x = x * _sigmoid(x)
    elif form.activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * tl.full((), 0.7071067811865476, x.dtype)))
    elif form.activation == "gelu_tanh":
        cubic = x + tl.full((), 0.044715, x.dtype) * x * x * x
        x = x * _sigmoid(tl.full((), 1.5957691216057308, x.dtype) * cubic)
    return x


@triton.jit
def address(
    tensors: tl.tuple,
    sizes: tl.tuple,
    index: tl.constexpr,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """Pointers to a tile of operand `index`. `sizes` is m, n, k, a split's K, then each operand's strides."""
    first = tensors[index] + batch.to(tl.int64) * sizes[4 + 3 * index]
    return (
        first
        + rows.to(tl.int64)[:, None] * sizes[5 + 3 * index]
        + cols.to(tl.int64)[None, :] * sizes[6 + 3 * index]
    )


@triton.jit
def _read(
    tensors: tl.tuple, sizes: tl.tuple, index: tl.constexpr, tile: tl.tuple, like: tl.tensor
) -> tl.tensor:
    batch, rows, cols, inside = tile
    return widen(tl.load(address(tensors, sizes, index, batch, rows, cols), inside), like.dtype)


@triton.jit
def finish(
    tensors: tl.tuple,
    scalars: tl.tuple,
    sizes: tl.tuple,
    tile: tl.tuple,
    x: tl.tensor,
    second: tl.tensor,
    form: tl.constexpr,
) -> None:
    """`tile` is a batch, rows, columns and which of them exist. `second` is a @ b2, if there is one."""
    if form.op == "sum":
        x = tl.full((), scalars[0], x.dtype) * x + tl.full((), scalars[1], x.dtype) * second
    if form.scale_a > 0:
        x *= _read(tensors, sizes, form.scale_a, tile, x)
    if form.scale_b > 0:
        x *= _read(tensors, sizes, form.scale_b, tile, x)
    if form.has_alpha:
        x *= tl.full((), scalars[0], x.dtype)
    if form.c > 0:
        x += tl.full((), scalars[1], x.dtype) * _read(tensors, sizes, form.c, tile, x)
    if form.bias > 0:
        x += _read(tensors, sizes, form.bias, tile, x)
    x = activate(x, form)
    if form.op == "gated":
        x *= second
    if form.residual > 0:
        x += _read(tensors, sizes, form.residual, tile, x)
    batch, rows, cols, inside = tile
    tl.store(address(tensors, sizes, 2, batch, rows, cols), narrow(x, tensors[2].dtype.element_ty), inside)
