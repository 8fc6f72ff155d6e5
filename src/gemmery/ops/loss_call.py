"""What the fused loss's operator takes and gives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.dispatch import gpu_for
from gemmery.ops.loss_rows import Criterion, Labels
from gemmery.ops.options import Options, current_options
from gemmery.planner import races
from gemmery.runtime import torch_private
from gemmery.values.counted import COUNTED_CLASSES
from gemmery.values.space import ceil_div, round_up

CHUNK_TOKENS = 4096  # with fewer, adding to the weight's gradient takes much of its product's time
_FLOAT16_GAIN = 2.0**14  # lifts a probability of 1e-8 among float16's normal numbers
# Sorting takes a few passes over the input, and saves one over the logits.
_LEAST_SORTED_CLASSES, _LEAST_CLASSES_PER_K = 4096, 7


def options_for(x: Tensor) -> Options:
    """Where gemmery's kernels have been measured, they get all of a 16-bit loss's products.

    PyTorch's would need a copy to fill padded rows, and two more passes to add to float32 accumulators.
    """
    options = current_options()
    gpu = gpu_for(x.device, options.backend) if options.backend == "auto" and x.itemsize == 2 else None
    return options._replace(backend="own") if gpu and races.vouch_for(gpu) else options


class Call(NamedTuple):
    x: Tensor
    head: Tensor
    bias: Tensor | None
    target: Tensor
    class_weights: Tensor | None
    upstream: Tensor | None  # of each token's loss
    ignore_index: int
    label_smoothing: float
    softcap: float
    temperature: float
    summed: bool
    wants: list[bool]  # gradients, of the first three

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.label_smoothing, self.softcap, self.temperature)

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    @property
    def pitch(self) -> int:
        """Of the logits, whose rows start on a line of L2 unless they are aligned as they come."""
        classes = self.head.shape[0]
        return round_up(classes, 64) if classes % 8 else classes

    @property
    def keeps_logits(self) -> bool:
        """Whether all of their gradient takes less memory than a chunk of it and the head's accumulators."""
        tokens, k = self.x.shape
        return self.wants[1] and tokens <= CHUNK_TOKENS + k * (self.wide.itemsize // self.x.itemsize)

    @property
    def chunk_tokens(self) -> int:
        chunks = 1 if self.keeps_logits else max(1, ceil_div(len(self.x), CHUNK_TOKENS))
        return round_up(ceil_div(len(self.x), chunks), 256) or 1

    @property
    def sortable(self) -> bool:
        """Whether `loss_sorted` may compute it. That shapes the results, so no GPU or option has a say."""
        classes, k = self.head.shape
        plain = self.bias is None and not (self.label_smoothing or self.softcap)
        large = classes >= _LEAST_SORTED_CLASSES and classes >= _LEAST_CLASSES_PER_K * k
        return plain and self.x.dtype == torch.bfloat16 and large and k % 8 == 0

    def require_targets(self, in_range: Tensor) -> None:
        """Fails as `cross_entropy` does, unless this one number is nonzero."""
        classes = len(self.head)
        hint = f"is out of bounds. gemmery.linear_cross_entropy has {classes} classes"
        if in_range.is_cuda or in_range.is_xpu:
            torch_private.assert_on_device(in_range, f"A target {hint}")
        elif not in_range:
            counted = self.target[self.target != self.ignore_index]
            raise IndexError(f"Target {counted[(counted < 0) | (counted >= classes)][0]} {hint}")

    def labels(self, factor: Tensor) -> Labels:
        """Sets the factor that the gradients then lack."""
        classes, smoothing, wide = len(self.head), self.label_smoothing, self.wide
        inside, ignored = self.target.clamp(0, classes - 1), self.target == self.ignore_index
        self.require_targets((inside == self.target).logical_or_(ignored).all())
        class_weights = None if self.class_weights is None else self.class_weights.to(wide).contiguous()
        own = torch.ones_like(inside, dtype=wide) if class_weights is None else class_weights[inside]
        own = own * (1 - smoothing) if smoothing else own
        whole = own + smoothing * (1 if class_weights is None else class_weights.mean()) if smoothing else own
        targets = inside.int().masked_fill_(ignored, -1)

        factor.fill_(1 / self.temperature)
        gains = torch.ones_like(own) if self.upstream is None else self.upstream.to(wide)
        if self.x.dtype == torch.float16 and len(own):
            largest = (gains * whole).masked_fill(targets < 0, 0).abs().amax().clamp(
                min=1e-30
            ) / _FLOAT16_GAIN
            gains = gains / largest
            factor.mul_(largest)
        terms = torch.stack((own, own.new_full((), smoothing / classes).expand_as(own), whole, gains), 1)
        return Labels(targets, terms, class_weights)


class Results(NamedTuple):
    """Those that a call does not need are empty. The last three are for sortable calls."""

    losses: Tensor  # of each token
    factor: Tensor  # that all gradients lack
    x_grad: Tensor
    held: Tensor  # the head's gradient, or the logits' if the call keeps them
    bias_grad: Tensor
    places: Tensor  # each token's row of `x_grad`, whose extra row is zeros
    rows: Tensor  # what kept logits are to be multiplied by in place of x, and its remainders
    counts: Tensor  # as a `CountedGemm` takes them. The rows that they leave out are zeros.

    @classmethod
    def blank(cls, *args: Any) -> "Results":
        call = Call(*args)
        x, wide, sortable, (wants_x, wants_head, wants_bias) = call.x, call.wide, call.sortable, call.wants
        (tokens, k), classes = x.shape, call.head.shape[0]

        def new(wanted: bool, dtype: torch.dtype, *shape: int) -> Tensor:
            return x.new_empty(shape if wanted else 0, dtype=dtype)

        return cls(
            new(True, wide, tokens),
            new(True, wide),
            new(wants_x, wide, tokens + 1 if sortable else tokens, k),
            x.new_empty(tokens, call.pitch) if call.keeps_logits else new(wants_head, wide, classes, k),
            new(wants_bias, wide, classes),
            new(sortable, torch.int32, tokens),
            new(sortable and call.keeps_logits, x.dtype, 2, tokens, k),
            new(sortable, torch.int32, 1 + ceil_div(classes, COUNTED_CLASSES)),
        )
