"""The Triton kernels of a loss whose softmax is in its products. All their tensors are contiguous.

`sort_tokens` runs once, and moves the tokens that count to the front.

    x, head     (tokens, k) and (classes, k)
    targets     as `Rows` describes them
    ranks       int32: how many tokens count, up to and with each
    losses      (tokens,), which it sets to zero
    rows        gets x in the new order, with zeros for the ignored tokens
    marks       (tokens, 4) int32, in that order: each target's logit, the target, and the token's old place
    places      int32: gets each token's new place, or `tokens` if it is ignored
    counts      (chunks, 4) int32: the first column gets each chunk's `count`

`normalize_rows` follows each `ExponentialGemm`. The logits' gradient is then scales * numerators.

    numerators  (chunk's tokens, pitch). It fills in each target's element.
    sums, marks the chunk's
    terms       of all tokens, as `Rows` describes them
    losses      of all tokens
    rows        the chunk's, which it may multiply by their scales
    scales      (chunk's tokens,)
"""

from dataclasses import dataclass

from gemmery.runtime import triton_kernel
from gemmery.runtime.triton_kernel import Call, Varying
from gemmery.values.counted import LEAST_COUNT, SUMMED_CLASSES
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div

_MODULE, _BLOCK, _WARPS = "gemmery.families.softmax.sorted_kernels", 2048, 4
_HALF, _FLOAT, _INT = (
    Operand("bfloat16", 0, 0, 1),
    Operand("float32", 0, 0, 1, 4),
    Operand("int32", 0, 0, 1, 4),
)


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    overlaps: bool
    most_tiles: int = 0
    scales_rows: bool = False
    clears: bool = False  # the numerators of ignored tokens, which the product may have skipped
    block: int = _BLOCK
    least_count: int = LEAST_COUNT
    summed_classes: int = SUMMED_CLASSES


def sort_tokens(gpu: Gpu, tokens: int, chunk_tokens: int, k: int) -> Call:
    tensors = _HALF, _HALF, _INT, _INT, _FLOAT, _HALF, _INT, _INT, _INT
    sizes, form = (Varying(tokens), Varying(chunk_tokens), k), Form(triton_kernel.overlaps(gpu))
    return Call(_MODULE, "sort_tokens", tensors, sizes, form, (tokens, 1, 1), _WARPS, stages=1)


def normalize_rows(
    gpu: Gpu, tokens: int, classes: int, pitch: int, k: int, scales_rows: bool, clears: bool
) -> Call:
    tensors = _HALF, _FLOAT, _INT, _FLOAT, _FLOAT, _HALF, _FLOAT
    most_tiles = 1 << (ceil_div(classes, SUMMED_CLASSES) - 1).bit_length()
    form = Form(triton_kernel.overlaps(gpu), most_tiles, scales_rows, clears)
    return Call(
        _MODULE, "normalize_rows", tensors, (classes, pitch, k), form, (tokens, 1, 1), _WARPS, stages=1
    )
