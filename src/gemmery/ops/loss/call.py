"""What the fused loss's operator takes and gives."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import Options, current_options
from gemmery.planner import policy
from gemmery.runtime import torch_private
from gemmery.values.loss import SEGMENT_CLASSES
from gemmery.values.space import ceil_div, round_up

CHUNK_TOKENS = 4096  # with fewer, adding to the weight's gradient takes much of its GEMM's time
# Sorting takes a few passes over the input, and saves one over the logits.
_LEAST_SORTED_CLASSES, _LEAST_CLASSES_PER_K = 4096, 7


def options_for(x: Tensor) -> Options:
    """The options under which a loss's GEMMs run."""
    options = current_options()
    takes_all = options.backend == "auto" and policy.takes_whole_loss(gpu_for(x.device, "auto"), x.itemsize)
    return options._replace(backend="own") if takes_all else options


def logits_pitch(classes: int) -> int:
    """Rows of logits are padded to whole L2 lines, unless they are aligned to 16 bytes already."""
    return round_up(classes, 64) if classes % 8 else classes


class Criterion(NamedTuple):
    label_smoothing: float
    softcap: float  # 0 for none
    temperature: float

    def squashed(self, logits: Tensor) -> Tensor:
        z = logits if self.temperature == 1 else logits / self.temperature
        return self.softcap * torch.tanh(z / self.softcap) if self.softcap else z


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
    averaged: bool = False
    padding: int = 0  # ignored tokens that follow x's

    @property
    def tokens(self) -> int:
        return self.x.shape[0] + self.padding

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.label_smoothing, self.softcap, self.temperature)

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    @property
    def pitch(self) -> int:
        return logits_pitch(self.head.shape[0])

    @property
    def keeps_logits(self) -> bool:
        """Whether all logits take less memory than a chunk of them and the head's float32 gradient."""
        x = self.x
        return self.wants[1] and self.tokens <= CHUNK_TOKENS + x.shape[1] * max(4 // x.itemsize, 1)

    @property
    def chunk_tokens(self) -> int:
        chunks = 1 if self.keeps_logits else max(1, ceil_div(self.tokens, CHUNK_TOKENS))
        return round_up(ceil_div(self.tokens, chunks), 256) or 1

    @property
    def sortable(self) -> bool:
        """Whether `fused_softmax` suits it. The results' shapes follow, so it ignores the GPU and options."""
        classes, k = self.head.shape
        plain = self.bias is None and not (self.label_smoothing or self.softcap)
        large = classes >= _LEAST_SORTED_CLASSES and classes >= _LEAST_CLASSES_PER_K * k
        return plain and self.x.dtype == torch.bfloat16 and large and k % 8 == 0

    def counted_weight(self) -> Tensor:
        """What a mean is divided by. As in PyTorch, with zero the mean is NaN and its gradients are zero."""
        counted, weights = self.target != self.ignore_index, self.class_weights
        if weights is None:
            return counted.sum()
        return (weights.to(self.wide)[self.target.clamp(0, weights.shape[0] - 1)] * counted).sum()

    def require_targets(self, in_range: Tensor) -> None:
        """Fails as `cross_entropy` does, unless this one number is nonzero."""
        classes = self.head.shape[0]
        hint = f"is out of bounds. gemmery.linear_cross_entropy has {classes} classes"
        if not in_range.is_cpu:
            torch_private.assert_on_device(in_range, f"A target {hint}")
        elif not in_range:
            counted = self.target[self.target != self.ignore_index]
            raise IndexError(f"Target {counted[(counted < 0) | (counted >= classes)][0]} {hint}")


class Results(NamedTuple):
    """The results that a call does not need are empty. The last three are for sortable calls."""

    loss: Tensor  # one, or that of each token
    factor: Tensor  # by which every gradient is still to be multiplied
    x_grad: Tensor
    held: Tensor  # the head's gradient, or the logits' if the call keeps them
    bias_grad: Tensor
    places: Tensor  # each token's row of `x_grad`, or -1 if it is ignored
    rows: Tensor  # what kept logits are to be multiplied by in place of x, and its remainders
    counts: Tensor  # as `values/loss.py` describes them. The rows that they leave out are zeros.

    @classmethod
    def blank(cls, call: Call) -> "Results":
        x, wide, sortable, (wants_x, wants_head, wants_bias) = call.x, call.wide, call.sortable, call.wants
        tokens, (classes, k), keeps = call.tokens, call.head.shape, call.keeps_logits

        def new(wanted: bool, dtype: torch.dtype, *shape: int) -> Tensor:
            return x.new_empty(shape if wanted else 0, dtype=dtype)

        return cls(
            x.new_empty(() if call.summed else x.shape[0], dtype=wide),
            new(True, wide),
            new(wants_x, wide, tokens, k),
            x.new_empty(tokens, call.pitch) if keeps else new(wants_head, wide, classes, k),
            new(wants_bias, wide, classes),
            new(sortable, torch.int32, tokens),
            new(sortable and keeps, x.dtype, 2, tokens, k),
            new(sortable, torch.int32, 1 + ceil_div(classes, SEGMENT_CLASSES)),
        )
