"""The fused loss with its softmax inside its products, which skip the ignored tokens.

The first product's epilogue writes the softmax's numerators. Dividing a token's by their sum commutes with
the other two products: it scales a row of the input's gradient, and a row of the input for the head's.
Tokens are sorted by target, which lets the head's product make up for that row's rounding where it matters.
"""

import math
from typing import Any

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
from gemmery.search.family import Launch
from gemmery.values.counted import SUMMED_CLASSES, CountedGemm, CountedKGemm, CountedRowsGemm, ExponentialGemm
from gemmery.values.gpu import Gpu
from gemmery.values.space import ceil_div

_OWN = Options("own")


def gpu_for(*tensors: Tensor) -> Gpu | None:
    """None unless its kernels can read these tensors, and nothing has asked to see or plan the products."""
    if current_options()._replace(precision=None) != _OWN or operator.watched() or stored.locked():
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
    launch = dispatch.thread.calls.get(key) or dispatch.remember(key, _build(problem_of(kind, tensors), gpu))
    launch(given, alpha, 1)


def compute(call: Call, gpu: Gpu, workspace: Tensor, found: Results) -> None:
    x, head, step, keeps, gain = call.x, call.head, call.chunk_tokens, call.keeps_logits, 1 / call.temperature
    (tokens, k), classes, most, (wants_x, wants_head, _) = x.shape, len(head), len(workspace), call.wants
    targets, order, counts = torch.empty_like(found.places), torch.empty_like(found.places), found.counts
    both_rows = found.rows if keeps else x.new_empty(1 + wants_head, most, k)
    marks, scales = order.new_empty(most, 2), found.losses.new_empty(most)
    sums = scales.new_empty(most, 2 * ceil_div(classes, SUMMED_CLASSES))
    factors = [scales if t is None else t.float().contiguous() for t in (call.class_weights, call.upstream)]
    flags = call.class_weights is not None, call.upstream is not None, wants_head, keeps
    found.factor.fill_(gain)

    def launch(kernel: Any, sizes: tuple[int, ...], *tensors: Tensor, alpha: float = 1) -> None:
        launch_for(kernel, x.device, gpu, *sizes)(tensors, alpha, 1)

    with devices.selected(x.device):
        given = call.target.contiguous()
        launch(sorting.sort_tokens, (tokens, step, classes), given, targets, order, alpha=call.ignore_index)
        for first in range(0, tokens, step):
            size = min(step, tokens - first)
            numerators, rows, remainders = (
                workspace[:size, :classes],
                both_rows[0, :size],
                both_rows[-1, :size],
            )
            sizes: tuple[int, ...] = size, first, tokens, classes, k
            launch(sorting.gather_rows, sizes, x, head, targets, order, found.places, rows, marks, counts)
            operands = {"a": rows, "b": head.T, "out": numerators, "counts": counts}
            multiply(ExponentialGemm, gpu, gain * math.log2(math.e), **operands, marks=marks, sums=sums)
            sizes, read = (
                (size, classes, call.pitch, k, *flags),
                (workspace, sums, marks, order[first:], *factors),
            )
            launch(sorting.normalize_rows, sizes, *read, found.losses, rows, remainders, scales, alpha=gain)
            if wants_x:
                out = found.x_grad[first : first + size]
                multiply(CountedRowsGemm, gpu, a=numerators, b=head, out=out, counts=counts, scale_a=scales)
            if wants_head and not keeps:
                addend = {"c": found.held} if first else {}
                multiply(
                    CountedKGemm,
                    gpu,
                    a=numerators.T,
                    b=rows,
                    out=found.held,
                    counts=counts,
                    b2=remainders,
                    **addend,
                )


def head_gradient(gpu: Gpu, logits: Tensor, rows: Tensor, counts: Tensor, factor: Tensor) -> Tensor:
    out = rows.new_empty(logits.shape[1], rows.shape[2])
    with devices.selected(rows.device):
        multiply(CountedKGemm, gpu, a=logits.T, b=rows[0], out=out, counts=counts, b2=rows[1], scale_a=factor)
    return out
