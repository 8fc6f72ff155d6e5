"""From rows of logits to their losses and, in place, their gradients: by gemmery's kernel or by PyTorch."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gemmery.families import softmax
from gemmery.ops import dispatch
from gemmery.ops.operation import dtype_name
from gemmery.ops.options import current_options
from gemmery.planner import VENDOR
from gemmery.runtime import device as devices
from gemmery.runtime import triton_kernel
from gemmery.runtime.replay import Launch, bind_triton
from gemmery.values.gpu import Gpu

_STRIP_ELEMENTS = 1 << 24  # that PyTorch widens at a time


class Criterion(NamedTuple):
    label_smoothing: float
    softcap: float  # 0 for none
    temperature: float

    def squashed(self, logits: Tensor) -> Tensor:
        z = logits if self.temperature == 1 else logits / self.temperature
        return self.softcap * torch.tanh(z / self.softcap) if self.softcap else z


class Labels(NamedTuple):
    """As `softmax.Rows` describes them."""

    targets: Tensor
    terms: Tensor
    class_weights: Tensor | None

    def of(self, rows: slice) -> "Labels":
        return self._replace(targets=self.targets[rows], terms=self.terms[rows])


def _by_pytorch(logits: Tensor, labels: Labels, criterion: Criterion, gradient: bool) -> Tensor:
    own, spread, whole, gain = labels.terms[:, :, None].unbind(1)
    targets, ignored = labels.targets.clamp(min=0).long()[:, None], labels.targets[:, None] < 0
    class_weights = 1 if labels.class_weights is None else labels.class_weights
    z = criterion.squashed(logits.to(own.dtype))
    logs = z.log_softmax(1)
    losses = -own * logs.gather(1, targets)
    if criterion.label_smoothing:
        losses -= spread * (logs * class_weights).sum(1, keepdim=True)
    if gradient:
        grad = logs.exp_().mul_(whole)
        grad.scatter_(1, targets, grad.gather(1, targets) - own)
        if criterion.label_smoothing:
            grad -= spread * class_weights
        if criterion.softcap:
            grad *= 1 - (z / criterion.softcap).square()
        logits.copy_(grad.mul_(gain).masked_fill_(ignored, 0))
    return losses.masked_fill(ignored, 0)[:, 0]


def launch_for(
    describe: Callable[..., triton_kernel.Call], device: torch.device, gpu: Gpu, *settings: Hashable
) -> Launch:
    """For the kernel `describe(gpu, *settings)`."""
    key = describe, device, *settings
    return dispatch.calls.get(key) or dispatch.remember(
        key, bind_triton(describe(gpu, *settings), gpu, device)
    )


def cross_entropy_(
    padded: Tensor, classes: int, labels: Labels, criterion: Criterion, gradient: bool, losses: Tensor
) -> None:
    """The gradient is with respect to the logits over the temperature."""
    backend, (tokens, pitch) = current_options().backend, padded.shape
    gpu = None if backend == VENDOR else dispatch.gpu_for(padded.device, backend)
    if gpu is None or not (
        triton_kernel.installed() and dispatch.may_run_own(padded.device, current_options())
    ):
        step = max(1, _STRIP_ELEMENTS // classes)
        for strip in (slice(first, first + step) for first in range(0, tokens, step)):
            losses[strip] = _by_pytorch(padded[strip, :classes], labels.of(strip), criterion, gradient)
        return
    smoothed = criterion.label_smoothing > 0
    weighted = smoothed and labels.class_weights is not None
    rows = softmax.Rows(
        dtype_name(padded.dtype), tokens, classes, pitch, criterion.softcap > 0, smoothed, weighted, gradient
    )
    with devices.selected(padded.device):
        launch = launch_for(softmax.kernel, padded.device, gpu, rows)
        tensors = padded, labels.targets, labels.terms, labels.class_weights if weighted else losses, losses
        launch(tensors, 1 / criterion.temperature, criterion.softcap)
