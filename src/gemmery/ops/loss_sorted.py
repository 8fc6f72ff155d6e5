"""The fused loss with its softmax inside its products, which skip the ignored tokens.

The first product's epilogue writes the softmax's numerators. Dividing a token's by their sum commutes with
the other two products: it scales a row of the input's gradient, and a row of the input for the head's.
Tokens are sorted by target, which lets the head's product make up for that row's rounding where it matters.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gemmery import planner
from gemmery.families import hopper
from gemmery.families.softmax import sorting
from gemmery.ops import dispatch, operator
from gemmery.ops.loss_call import Call, Results
from gemmery.ops.loss_rows import launch_for
from gemmery.ops.operation import operand_of
from gemmery.ops.options import Options, current_options
from gemmery.planner import ahead, stored
from gemmery.runtime import device as devices
from gemmery.runtime import triton_kernel
from gemmery.runtime.replay import Launch
from gemmery.values.counted import SUMMED_CLASSES, CountedGemm, CountedKGemm, CountedRowsGemm, ExponentialGemm
from gemmery.values.gpu import Gpu
from gemmery.values.space import ceil_div

_OWN = Options("own")


def gpu_for(*tensors: Tensor) -> Gpu | None:
    """None unless its kernels can read these tensors, and nothing has asked to see or plan the products."""
    if current_options()._replace(precision=None) != _OWN or operator.is_tracing() or stored.locked():
        return None
    gpu = dispatch.gpu_for(tensors[0].device, _OWN.backend)
    runs = gpu and gpu.arch == "sm_90" and not hopper.missing(gpu) and triton_kernel.installed()
    readable = all(x.is_contiguous() and x.numel() and not (x.data_ptr() % 16 or x.is_neg()) for x in tensors)
    return gpu if runs and readable else None


def problem_of(kind: type[CountedGemm], tensors: dict[str, Tensor]) -> CountedGemm:
    """A vector runs along the rows."""
    operands = {role: operand_of(x, 0, *(*x.stride(), 0, 0)[:2]) for role, x in tensors.items()}
    return kind.of(1, *tensors["out"].shape, tensors["a"].shape[1], operands)  # type: ignore[call-arg]


def _build(problem: CountedGemm, gpu: Gpu) -> Launch:
    if (plan := planner.own_plan(problem, gpu)) is None:
        raise RuntimeError(f"gemmery.linear_cross_entropy: no kernel takes {problem}")
    ahead.notice(problem, gpu, _OWN.backend)
    return plan.build(problem, gpu)


def multiply(kind: type[CountedGemm], gpu: Gpu, alpha: float = 1, /, **tensors: Tensor) -> None:
    """The tensors come by role, in a launch's order."""
    key = dispatch.key_of((kind, *tensors), given := [*tensors.values()], None)
    launch = dispatch.calls.get(key) or dispatch.remember(key, _build(problem_of(kind, tensors), gpu))
    launch(given, alpha, 1)


class _Softmax:
    """Sorts a call's tokens, and then takes them a chunk at a time through one set of buffers."""

    def __init__(self, call: Call, gpu: Gpu, workspace: Tensor, found: Results) -> None:
        self.call, self.gpu, self.workspace, self.found = call, gpu, workspace, found
        (tokens, k), classes, most = call.x.shape, len(call.head), len(workspace)
        self.targets, self.order = torch.empty_like(found.places), torch.empty_like(found.places)
        self.rows = found.rows if call.keeps_logits else call.x.new_empty(1 + call.wants[1], most, k)
        self.marks, self.scales = found.places.new_empty(most, 2), found.losses.new_empty(most)
        self.sums = self.scales.new_empty(most, 2 * ceil_div(classes, SUMMED_CLASSES))
        self.weights = [
            t if t is None else t.float().contiguous() for t in (call.class_weights, call.upstream)
        ]
        sort = self._launch(sorting.sort_tokens, tokens, call.chunk_tokens, classes)
        sort((call.target.contiguous(), self.targets, self.order, found.factor), call.ignore_index, 1)
        call.require_targets(found.factor)  # which serves as the flag, so that the check is one launch

    def _launch(self, kernel: Callable[..., triton_kernel.Call], *settings: int) -> Launch:
        return launch_for(kernel, self.workspace.device, self.gpu, *settings)

    def chunk(self, first: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Its numerators, and for the head's gradient its scaled rows and their remainders."""
        call, found, marks, gain = self.call, self.found, self.marks, 1 / self.call.temperature
        (tokens, k), classes = call.x.shape, len(call.head)
        numerators, rows, remainders = (
            self.workspace[:size, :classes],
            self.rows[0, :size],
            self.rows[-1, :size],
        )

        gather = self._launch(sorting.gather_rows, size, first, tokens, classes, k)
        gather((call.x, call.head, self.targets, self.order, found.places, rows, marks, found.counts), 1, 1)
        operands = {"a": rows, "b": call.head.T, "out": numerators, "counts": found.counts}
        multiply(ExponentialGemm, self.gpu, gain * math.log2(math.e), **operands, marks=marks, sums=self.sums)

        flags = *(t is not None for t in self.weights), call.wants[1], call.keeps_logits
        normalize = self._launch(sorting.normalize_rows, size, classes, call.pitch, k, *flags)
        read = self.sums, marks, self.order[first:], *(self.scales if t is None else t for t in self.weights)
        normalize((numerators, *read, found.losses, rows, remainders, self.scales), gain, 1)
        return numerators, rows, remainders


def compute(call: Call, gpu: Gpu, workspace: Tensor, found: Results) -> None:
    tokens, step, counts, (wants_x, wants_head, _) = len(call.x), call.chunk_tokens, found.counts, call.wants
    found.factor.fill_(1 / call.temperature)
    with devices.selected(call.x.device):
        softmax = _Softmax(call, gpu, workspace, found)
        for first in range(0, tokens, step):
            numerators, rows, remainders = softmax.chunk(first, min(step, tokens - first))
            if wants_x:
                operands = {"a": numerators, "b": call.head, "out": found.x_grad[first : first + len(rows)]}
                multiply(CountedRowsGemm, gpu, **operands, counts=counts, scale_a=softmax.scales)
            if wants_head and not call.keeps_logits:
                operands = {
                    "a": numerators.T,
                    "b": rows,
                    "out": found.held,
                    "counts": counts,
                    "b2": remainders,
                }
                multiply(CountedKGemm, gpu, **operands, **{"c": found.held} if first else {})


def head_gradient(gpu: Gpu, logits: Tensor, rows: Tensor, counts: Tensor, factor: Tensor) -> Tensor:
    out = rows.new_empty(logits.shape[1], rows.shape[2])
    with devices.selected(rows.device):
        multiply(CountedKGemm, gpu, a=logits.T, b=rows[0], out=out, counts=counts, b2=rows[1], scale_a=factor)
    return out
