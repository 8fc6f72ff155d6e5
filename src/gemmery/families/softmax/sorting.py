"""The Triton kernels of a loss whose softmax is in its GEMMs. All their tensors are contiguous.

`sort_tokens` runs once, and sorts each window of tokens by falling target. Its scalar is the ignored target.

    given       int64: each token's target
    targets     int32: gets them in their new order, with -1 if ignored
    order       int32: gets the token at each new place
    flag        one float32, which it sets to zero if a target is out of range

`gather_rows` comes before each chunk's `ExponentialGemm`.

    x, head     (all tokens, k) and (classes, k)
    targets     from `sort_tokens`
    order       from `sort_tokens`
    places      int32: gets each token's new place, or the number of all tokens if it is ignored
    rows        (tokens, k): gets x in the new order, with zeros for the ignored tokens
    row_targets (tokens, 2): gets each token's target logit and target
    counts      gets the GEMMs' number of tokens and segment offsets

`normalize_rows` comes after it. The logits' gradient is then scales * numerators.

    numerators  (tokens, pitch). It fills in each target's element.
    sums        from that GEMM
    row_targets from `gather_rows`
    order       the chunk's
    weights     (classes,), read only if `weighted`
    upstream    the gradient of each token's loss, read only if `has_upstream`
    losses      of all tokens. Like `upstream`, it has their old order.
    rows        multiplied by their scales, if `scales_rows`
    remainders  then gets the rounding errors of `rows`
    scales      (tokens,)
"""

from dataclasses import dataclass

from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.gpu import Gpu
from gemmery.values.loss import LEAST_COUNT, SEGMENT_CLASSES, SUMMED_CLASSES
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div

_MODULE, _WARPS = "gemmery.families.softmax.sorted_kernels", 4
_SORTED_TOKENS = 16  # by one block
_WINDOW_CHUNKS = 4  # sorting takes the square of a window's tokens
_HALF = Operand("bfloat16", 0, 0, 1)
_FLOAT, _INT, _LONG = (Operand(dtype, 0, 0, 1, 4) for dtype in ("float32", "int32", "int64"))


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    overlaps: bool
    most_tiles: int = 0
    weighted: bool = False
    has_upstream: bool = False
    scales_rows: bool = False
    clears: bool = False  # the numerators of ignored tokens, which the GEMM may have skipped
    block: int = 2048
    least_count: int = LEAST_COUNT
    segment_classes: int = SEGMENT_CLASSES
    summed_classes: int = SUMMED_CLASSES


def sort_tokens(gpu: Gpu, all_tokens: int, chunk_tokens: int, classes: int) -> Call:
    window = min(_WINDOW_CHUNKS * chunk_tokens, all_tokens)
    sizes = tuple(map(Varying, (all_tokens, window, classes)))
    form = Form(overlaps(gpu), block=_SORTED_TOKENS)
    grid = ceil_div(window, _SORTED_TOKENS), ceil_div(all_tokens, window), 1
    return Call(_MODULE, "sort_tokens", (_LONG, _INT, _INT, _FLOAT), sizes, form, grid, _WARPS, 1)


def gather_rows(gpu: Gpu, tokens: int, first: int, all_tokens: int, classes: int, k: int) -> Call:
    tensors = _HALF, _HALF, _INT, _INT, _INT, _HALF, _INT, _INT
    sizes = *map(Varying, (tokens, first, all_tokens, classes)), k
    return Call(_MODULE, "gather_rows", tensors, sizes, Form(overlaps(gpu)), (tokens, 1, 1), _WARPS, 1)


def normalize_rows(gpu: Gpu, tokens: int, classes: int, pitch: int, k: int, *flags: bool) -> Call:
    """The flags are those of `Form`, from `weighted` to `clears`."""
    tensors = _HALF, _FLOAT, _INT, _INT, _FLOAT, _FLOAT, _FLOAT, _HALF, _HALF, _FLOAT
    most_tiles = 1 << (ceil_div(classes, SUMMED_CLASSES) - 1).bit_length()
    form = Form(overlaps(gpu), most_tiles, *flags)
    return Call(_MODULE, "normalize_rows", tensors, (classes, pitch, k), form, (tokens, 1, 1), _WARPS, 1)
