"""The Triton kernels between a fused loss's GEMMs. They have no choices, and so no plan."""

from dataclasses import dataclass

from gemmery.runtime.triton_kernel import Call, overlaps
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand

_MODULE = "gemmery.families.softmax.kernels"
_THREAD_BYTES, _LEAST_THREADS, _MOST_THREADS = 32, 256, 1024


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    block: int
    overlaps: bool
    capped: bool
    smoothed: bool
    weighted: bool
    gradient: bool


def kernel(gpu: Gpu, dtype: str, tokens: int, classes: int, pitch: int, *flags: bool) -> Call:
    """The flags are those of `Form`, from `capped` to `gradient`. It takes these contiguous tensors:

    logits         (tokens, pitch), of which the first `classes` columns count. Their gradient replaces them.
    targets        int32, each below `classes`. A negative one gets no loss and no gradient.
    terms          (tokens, 4): the weight of the target, that of each class by smoothing, the sum of
                   all those, and a multiplier of the gradient
    class weights  (classes,), read only if `weighted` and `smoothed`
    losses         (tokens,)
    """
    # Long rows get the largest blocks, so that few are in flight, and their second reading is from L2.
    logits = Operand(dtype, 0, pitch, 1)
    wide = Operand("float64" if dtype == "float64" else "float32", 0, 0, 1, 4)
    each = max(8, _THREAD_BYTES // logits.element_bytes)
    threads = min(max(1 << (classes // (8 * each)).bit_length(), _LEAST_THREADS), _MOST_THREADS)
    tensors = logits, wide._replace(dtype="int32"), wide, wide, wide
    form, warps = Form(threads * each, overlaps(gpu), *flags), threads // gpu.lanes
    return Call(_MODULE, "cross_entropy", tensors, (classes, pitch), form, (tokens, 1, 1), warps, 1)
