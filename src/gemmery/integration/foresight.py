"""The GEMMs that a large layer runs in eager training, so that its first step can compile for every length.

That step may be short enough to run other kernels, and a longer one may come at any time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gemmery.ops import dispatch, training
from gemmery.ops.concat import CONCAT
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import current_options
from gemmery.ops.training import Call
from gemmery.planner import ahead
from gemmery.runtime import background

_MATMUL, _GEMM = Settings("matmul"), Settings("gemm")


class Layer(NamedTuple):
    """x @ b + bias, on meta tensors."""

    x: Tensor
    b: Tensor
    bias: Tensor | None
    learns: bool

    @property
    def output(self) -> Tensor:
        return self.x.new_empty(len(self.x), self.b.shape[1])

    def forward(self) -> Call:
        return _GEMM, (self.x, self.b, None, None, None, None, self.bias)

    def input_gradient(self) -> Call:
        return _MATMUL, (self.output, self.b.t())

    def weight_gradients(self) -> list[Call]:
        pair = (self.x.t(), self.output) if self.b.stride(1) == 1 else (self.output.t(), self.x)
        return [(_MATMUL, pair)] * self.learns


def alone(layer: Layer) -> list[Call]:
    return [layer.forward(), layer.input_gradient(), *layer.weight_gradients()]


def fused(activation: str, first: Layer, gated: bool, down: Layer | None) -> Iterator[Call]:
    yield training.forward_call(activation, first.x, first.b, first.b if gated else first.bias, gated)
    yield (CONCAT, (first.output, first.b.t()) * 2) if gated else first.input_gradient()
    yield from first.weight_gradients()
    if down:
        yield down.forward()
        yield training.backward_call(activation, down.output, down.b.t(), [first.output] * (1 + gated))
        yield from down.weight_gradients()


def compile_for(calls: list[Call], device: torch.device, waits: bool) -> None:
    options, problems = current_options(), []
    if not (dispatch.may_run_own(device, options) and (gpu := dispatch.gpu_for(device, options.backend))):
        return
    for call in calls:
        operation = Operation.of(*call)
        operation.device = device
        problems.append(operation.describe(options).problem)
    ahead.expect_more_rows(problems, gpu, options.backend, waits)
    if waits:
        background.wait_for_urgent_jobs()
