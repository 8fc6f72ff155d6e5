"""The Triton kernels of a loss whose softmax is in its GEMMs. All their tensors are contiguous.

`sort_tokens` runs once, and sorts each window of tokens by falling target. Its scalars are the ignored target
and the number of tokens that are given. Those that follow are padding, and count as ignored.

    given       int64: each token's target
    targets     int32: gets them in their new order, with -1 if ignored
    order       int32: gets the token at each new place

`gather_rows` comes before each chunk's `ExponentialGemm`.

    x, head     (all tokens, k) and (classes, k)
    targets     from `sort_tokens`
    order       from `sort_tokens`
    places      int32: gets each token's new place, or -1 if it is ignored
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

`sum_losses` ends the forward pass. It has the scalars of `sort_tokens`, a gain, and whether to average.

    given, weights, losses  as above
    loss        gets their sum or their mean
    factor      gets the gain, divided as the loss is, or zero if a target is out of range

`unsort_rows` is for the backward pass. Its scalar is the number of tokens that are given.

    rows        (all tokens, k), in float32
    places      from `gather_rows`
    factor      one float32
    out         gets the rows in their old order and times the factor, with zeros for the ignored tokens
"""

from dataclasses import dataclass

from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.gpu import Gpu
from gemmery.values.loss import LEAST_COUNT, SEGMENT_CLASSES, SUMMED_CLASSES
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div, next_power_of_two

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


def _by_token(
    name: str, tensors: tuple[Operand, ...], sizes: tuple[int, ...], form: Form, tokens: int, scalars: int
) -> Call:
    return Call(_MODULE, name, tensors, sizes, form, (tokens, 1, 1), _WARPS, 1, scalars=scalars)


def sort_tokens(gpu: Gpu, all_tokens: int, chunk_tokens: int, classes: int) -> Call:
    window = min(_WINDOW_CHUNKS * chunk_tokens, all_tokens)
    sizes = tuple(map(Varying, (all_tokens, window, classes)))
    form = Form(overlaps(gpu), block=_SORTED_TOKENS)
    grid = ceil_div(window, _SORTED_TOKENS), ceil_div(all_tokens, window), 1
    return Call(_MODULE, "sort_tokens", (_LONG, _INT, _INT), sizes, form, grid, _WARPS, 1)


def gather_rows(gpu: Gpu, tokens: int, first: int, classes: int, k: int) -> Call:
    tensors = _HALF, _HALF, _INT, _INT, _INT, _HALF, _INT, _INT
    sizes = *map(Varying, (tokens, first, classes)), k
    return _by_token("gather_rows", tensors, sizes, Form(overlaps(gpu)), tokens, scalars=0)


def normalize_rows(gpu: Gpu, tokens: int, classes: int, pitch: int, k: int, *flags: bool) -> Call:
    """The flags are those of `Form`, from `weighted` to `clears`."""
    tensors = _HALF, _FLOAT, _INT, _INT, _FLOAT, _FLOAT, _FLOAT, _HALF, _HALF, _FLOAT
    most_tiles = next_power_of_two(ceil_div(classes, SUMMED_CLASSES))
    form = Form(overlaps(gpu), most_tiles, *flags)
    return _by_token("normalize_rows", tensors, (classes, pitch, k), form, tokens, scalars=1)


def sum_losses(gpu: Gpu, classes: int, weighted: bool) -> Call:
    tensors, form = (_LONG, *[_FLOAT] * 4), Form(overlaps(gpu), weighted=weighted)
    return Call(_MODULE, "sum_losses", tensors, (Varying(classes),), form, (1, 1, 1), _WARPS, 1, scalars=4)


def unsort_rows(gpu: Gpu, all_tokens: int, k: int) -> Call:
    tensors = _FLOAT._replace(alignment_bytes=16), _INT, _FLOAT, _HALF
    return _by_token("unsort_rows", tensors, (k,), Form(overlaps(gpu)), all_tokens, scalars=1)
