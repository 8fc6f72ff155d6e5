"""The Triton kernels of a loss whose softmax is in its products. All their tensors are contiguous.

Each runs on a chunk of the tokens, once those are sorted. `gather_rows` comes before an `ExponentialGemm`.

    x, head     (all tokens, k) and (classes, k)
    targets     of all tokens in their new order, as `Rows` describes them
    order       int64: the token at each new place
    places      int32: gets each token's new place, or the number of all tokens if it is ignored
    rows        (tokens, k): gets x in the new order, with zeros for the ignored tokens
    marks       (tokens, 2) and
    counts      as that product takes them

`normalize_rows` comes after it. The logits' gradient is then scales * numerators.

    numerators  (tokens, pitch). It fills in each target's element.
    sums, marks that product's
    order       the chunk's
    terms       of all tokens in their old order, as `Rows` describes them
    losses      likewise
    rows        which it may multiply by their scales
    remainders  which then get what rounding takes from them
    scales      (tokens,)
"""

from dataclasses import dataclass

from gemmery.runtime import triton_kernel
from gemmery.runtime.triton_kernel import Call, Varying
from gemmery.values.counted import COUNTED_CLASSES, LEAST_COUNT, SUMMED_CLASSES
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div

_MODULE, _BLOCK, _WARPS = "gemmery.families.softmax.sorted_kernels", 2048, 4
_HALF = Operand("bfloat16", 0, 0, 1)
_FLOAT, _INT, _LONG = (Operand(dtype, 0, 0, 1, 8) for dtype in ("float32", "int32", "int64"))


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    overlaps: bool
    most_tiles: int = 0
    scales_rows: bool = False
    clears: bool = False  # the numerators of ignored tokens, which the product may have skipped
    block: int = _BLOCK
    least_count: int = LEAST_COUNT
    counted_classes: int = COUNTED_CLASSES
    summed_classes: int = SUMMED_CLASSES


def gather_rows(gpu: Gpu, tokens: int, first: int, all_tokens: int, classes: int, k: int) -> Call:
    tensors = _HALF, _HALF, _INT, _LONG, _INT, _HALF, _INT, _INT
    sizes = *map(Varying, (tokens, first, all_tokens, classes)), k
    return Call(
        _MODULE, "gather_rows", tensors, sizes, Form(triton_kernel.overlaps(gpu)), (tokens, 1, 1), _WARPS, 1
    )


def normalize_rows(
    gpu: Gpu, tokens: int, classes: int, pitch: int, k: int, scales_rows: bool, clears: bool
) -> Call:
    tensors = _HALF, _FLOAT, _INT, _LONG, _FLOAT, _FLOAT, _HALF, _HALF, _FLOAT
    most_tiles = 1 << (ceil_div(classes, SUMMED_CLASSES) - 1).bit_length()
    form = Form(triton_kernel.overlaps(gpu), most_tiles, scales_rows, clears)
    return Call(_MODULE, "normalize_rows", tensors, (classes, pitch, k), form, (tokens, 1, 1), _WARPS, 1)
