"""A small layer in eager training as one autograd node, with a launch for each of its three GEMMs.

Such a step waits for the host. PyTorch takes four nodes, and cuBLAS about a millisecond for each GEMM at a
length that it has not seen. So the tensors are passed as they are, with no view of any.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.families import hopper
from gemmery.ops import dispatch, operator
from gemmery.ops.operation import Description, Inputs, Operation, Settings
from gemmery.ops.options import Options, Using
from gemmery.planner import Plan, ahead, policy, ranges, stored
from gemmery.runtime import background, torch_private
from gemmery.runtime import device as devices
from gemmery.runtime.replay import Program
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import round_up

_OWN = Options("own")
_LINEAR, _GEMM = Settings("linear"), Settings("gemm")  # the first takes the transpose of its weight
_MOST_EXPECTED_ROWS = 16384
_NO_EXTRAS = (None,) * 4  # between a call's weight and its bias

_unfinished: list[Callable[[], object]] = []  # what is left to do once the kernels are there


def _finish_first_step() -> None:
    """Its backward pass waits for what its forward pass has started, so that no later step waits."""
    if _unfinished and torch_private.backward_node() is not None:
        background.wait_for_urgent_jobs()
        while _unfinished:
            _unfinished.pop()()


def _by_rows(settings: Settings, inputs: Inputs, _: object) -> dispatch.Call:
    _finish_first_step()
    with Using(_OWN):
        return dispatch.prepare(settings, inputs, declines=True)


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@functools.cache
def _weight_problem(m: int, n: int, dtype: torch.dtype) -> Problem:
    return Operation.of(_GEMM, (_blank(dtype, 2, m).t(), _blank(dtype, 2, n))).describe(_OWN).problem


@functools.lru_cache(1024)
def _weight_program(
    layer: Problem, planned_k: int, most_k: int, gpu: Gpu, device: torch.device, generation: int
) -> tuple[Plan, Program | None, int]:
    """With the least K that it serves."""
    plan = ranges.choose(ranges.with_rows(layer, planned_k), gpu, "own")
    if plan.family != hopper.NAME:
        return plan, None, 0
    steps = hopper.build_for_any_k(ranges.with_rows(layer, most_k), gpu, plan.config)
    return plan, Program(steps, ["out"], ["a", "b"], gpu, device), most_k - steps[0].spare_rows


def _most_k(planned_k: int) -> int:
    return round_up(planned_k * 3 // 2, 64)


def _by_columns(inputs: Inputs, _: object) -> dispatch.Call:
    """The offer of a.T @ b, for contiguous tensors whose leading dimensions are the tokens."""
    _finish_first_step()
    a, b = inputs
    shape, k = (a.shape[-1], b.shape[-1]), a.shape[:-1].numel()
    if (a.data_ptr() | b.data_ptr()) % 16 or not (gpu := dispatch.gpu_for(a.device, "own")):
        return dispatch.declined
    layer, planned_k = _weight_problem(*shape, a.dtype), ranges.planned_k(k)
    for most_k in (_most_k(planned_k), round_up(k, 64)):
        plan, program, least_k = _weight_program(layer, planned_k, most_k, gpu, a.device, stored.generation)
        if program and least_k <= k <= most_k:
            call = program.call([devices.allocator(shape, a.dtype, a.device)], missing_rows=most_k - k)
            if dispatch.observer:
                return dispatch.observer.planned(
                    Description(ranges.with_rows(layer, k)), a.device, plan, call
                )
            return call
    return dispatch.declined


_OFFERS = {
    transposed: functools.partial(_by_rows, _LINEAR if transposed else _GEMM) for transposed in (False, True)
}


def product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """x @ weight + bias, or the same with the weight's transpose."""
    inputs = x, weight, None, None, None, None, bias
    if (y := dispatch.attempt(_OFFERS[transposed], inputs, None, 1, 1)) is not None:
        return y
    with torch_private.no_autocast():
        y = F.linear(x, weight if transposed else weight.t(), bias if bias is None else bias.to(x.dtype))
    return y if torch.is_grad_enabled() else y.detach()  # a view could not be changed in place


def is_plain_gradient(grad: Tensor) -> bool:
    """Otherwise PyTorch's own operators are to see the backward pass."""
    return not (torch.is_grad_enabled() or operator.is_tracing() or torch_private.is_batched(grad))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = True) -> Tensor:
        wants, ctx.transposed = ctx.needs_input_grad, transposed
        ctx.save_for_backward(x if wants[1] else None, weight if wants[0] else None)
        return product(x, weight, bias, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), transposed, x_grad, weight_grad = ctx.saved_tensors, ctx.transposed, None, None
        if plain := is_plain_gradient(grad):
            grad = grad.contiguous()
        if weight is not None and plain:
            x_grad = product(grad, weight, None, not transposed)
        elif weight is not None:
            with torch_private.no_autocast():
                x_grad = grad @ (weight if transposed else weight.t())
        if x is not None:
            a, b = (grad, x.contiguous()) if transposed else (x.contiguous(), grad)
            if not plain or (weight_grad := dispatch.attempt(_by_columns, (a, b), None, 1, 1)) is None:
                with torch_private.no_autocast():
                    weight_grad = a.reshape(-1, a.shape[-1]).t() @ b.reshape(-1, b.shape[-1])
        return x_grad, weight_grad, grad if ctx.needs_input_grad[2] else None, None


_Linear.__name__ = "gemmery::linear"  # what a profiler's trace calls it
linear = torch_private.untransformed_apply(_Linear)


def addmm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, for a weight with a column for each output."""
    return linear(x, weight, bias, False)


class Layer(NamedTuple):
    """What decides its kernels."""

    shape: tuple[int, ...]  # of the weight
    dtype: torch.dtype  # of the GEMMs
    device: torch.device
    transposed: bool
    bias: torch.dtype | None
    learns: bool


@functools.cache
def _rows_taken(*facts: Any) -> range:
    layer = Layer(*facts)
    halves = layer.dtype in (torch.float16, torch.bfloat16) and len(layer.shape) == 2
    gpu = dispatch.gpu_for(layer.device, "auto") if halves else None
    return policy.rows_as_one_node(layer.shape, gpu) if gpu and not hopper.missing(gpu) else range(0)


@functools.cache
def _expect_every_length(*facts: Any) -> None:
    shape, dtype, device, transposed, bias, learns = Layer(*facts)
    (outputs, inputs), weight = shape[:: 1 if transposed else -1], _blank(dtype, *shape)
    forward, backward = (_LINEAR, _GEMM) if transposed else (_GEMM, _LINEAR)
    gpu: Any = dispatch.gpu_for(device, "own")
    if not ahead.speculates(gpu, "own"):
        return
    taken, gradient = _rows_taken(*facts), _weight_problem(*shape, dtype)
    rows = range(taken.start, ranges.range_of(taken[-1]).stop)
    for operation in (
        Operation.of(
            forward, (_blank(dtype, 2, inputs), weight, *_NO_EXTRAS, bias and _blank(bias, outputs))
        ),
        Operation.of(backward, (_blank(dtype, 2, outputs), weight)),
    ):
        operation.device = device
        ahead.expect([operation.describe(_OWN).problem], gpu, "own", operation.pytorch(_OWN).direct, rows)
    ahead.expect([gradient] * learns, gpu, "own", rows=rows)
    ks = [k for k in ranges.PLANNED_KS if learns and k in taken and k <= _MOST_EXPECTED_ROWS]
    _unfinished.append(
        lambda: [_weight_program(gradient, k, _most_k(k), gpu, device, stored.generation) for k in ks]
    )


def takes(rows: int, *facts: Any) -> bool:
    """Whether `auto` runs the `Layer` with these fields as this node.

    The first batch that comes near starts on the plans and kernels of every length.
    """
    taken = _rows_taken(*facts)
    near = taken.start <= rows * ahead.GROWTH and rows < taken.stop * ahead.GROWTH
    if not near or torch_private.is_traced():
        return False
    _expect_every_length(*facts)
    return rows in taken
