"""What a search's worker does: load a plan, check it on private operands, and time it.

Everything here runs in a sandbox, where a worker serves one problem at a time.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.bench.cases import ALPHA, BETA, as_one
from gemmery.ops import tolerance
from gemmery.ops.operation import Operation
from gemmery.ops.options import Options
from gemmery.ops.product import OPERATIONS
from gemmery.planner import VENDOR, Plan
from gemmery.runtime.timer import Stopwatch
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

_POISON = 0xFF  # NaN in every floating-point dtype
_GUARD_BYTES = 4096
_MOST_SPARE_BYTES = 1 << 30


def _poisoned(problem: Problem, role: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """An operand with the problem's strides and alignment, and the bytes that it lies in."""
    operand = problem.operands[role]
    size_bytes = problem.span_bytes(role) + 2 * _GUARD_BYTES
    memory = torch.full((size_bytes,), _POISON, dtype=torch.uint8, device=device)
    dims = zip(problem.shape(role), operand.strides, strict=True)
    shape = [count if stride else min(count, 1) for count, stride in dims]
    start = (_GUARD_BYTES + operand.alignment_bytes % 16) // operand.element_bytes
    x = memory.view(getattr(torch, operand.dtype)).as_strided(shape, operand.strides, start)
    return x.conj() if operand.conjugate else x, memory


class Harness:
    def __init__(self, problem: Problem, device: torch.device, gpu: Gpu) -> None:
        self.problem, self.gpu, self._kind = problem, gpu, OPERATIONS[problem.op]
        placed = {role: _poisoned(problem, role, device) for role in problem.operands}
        self.inputs = {role: x for role, (x, _) in placed.items() if role not in problem.outputs}
        self._outputs = [placed[role] for role in problem.outputs]
        self.out = self._outputs[0][0]
        for role, x in self.inputs.items():
            self._kind.randomize(problem, role, x)
        self._limits = tolerance.limits(problem, self.exact())
        self._calls: dict[Hashable, Callable[..., Any]] = {}
        self.stopwatch = Stopwatch(
            list(self.inputs.values()), device, "warm" if device.type == "cpu" else "cold"
        )

    def _as_given(self, *inputs: Tensor) -> Operation:
        return self._kind.of_problem(self.problem, dict(zip(self.inputs, inputs, strict=True)))

    def exact(self) -> Tensor:
        return as_one(self._as_given(*self.inputs.values()).reference(ALPHA, BETA))

    def check(self, call: Callable[..., Any]) -> None:
        for _, memory in self._outputs:
            memory.fill_(_POISON)
        call(*self.inputs.values())
        result = as_one([out for out, _ in self._outputs])
        if wrong := tolerance.count_wrong(result, *self._limits):
            raise ArithmeticError(f"{wrong} of {result.numel()} elements are wrong")
        for out, memory in self._outputs:
            (out.conj() if out.is_conj() else out)[..., None].view(torch.uint8).fill_(_POISON)
            if memory.min() != _POISON:
                raise ArithmeticError("it wrote outside its output")

    def call(self, plan: Plan) -> Callable[..., Any]:
        """A function of the inputs that follows the plan."""
        if plan.family == VENDOR:
            compute = self._as_given(*self.inputs.values()).pytorch(Options(VENDOR)).rival
            return lambda *inputs: compute(self._kind.in_order(self._as_given(*inputs).inputs), ALPHA, BETA)
        if plan.choice not in self._calls:
            launch, (out, *more_outputs) = plan.build(self.problem, self.gpu), [x for x, _ in self._outputs]

            def call(a: Tensor, b: Tensor, *rest: Tensor) -> None:
                launch((a, b, out, *rest, *more_outputs), ALPHA, BETA)

            self._calls[plan.choice] = call
        return self._calls[plan.choice]


_harness: Harness


def _release_memory(spare_bytes: int = 0) -> None:
    """Returns cached memory to the driver for the user's process. Graphs' workspaces would stay reserved."""
    cuda = torch.cuda
    if cuda.is_initialized() and cuda.memory_reserved() - cuda.memory_allocated() > spare_bytes:
        cuda.empty_cache()


def set_up(problem: Problem, device: torch.device, gpu: Gpu, tf32: bool) -> None:
    global _harness
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    torch.manual_seed(0)
    _harness = Harness(problem, device, gpu)
    # PyTorch loads its kernels on first use. Here that overlaps compiling, and is not mistaken for a hang.
    with contextlib.suppress(RuntimeError, ArithmeticError):
        _harness.check(lambda *inputs: _harness.out.copy_(as_one(_harness.call(Plan(VENDOR, ""))(*inputs))))
    _release_memory()


def tear_down() -> None:
    globals().pop("_harness", None)
    _release_memory()


def load(plan: Plan) -> None:
    """This is separate from `trial` because it may have to compile, and so has a longer time limit."""
    _harness.call(plan)


def trial(plan: Plan) -> float:
    """A quick time, in microseconds, for a plan that gives the right result."""
    _harness.check(_harness.call(plan))
    expected_us = plan.estimate_us if _harness.gpu.known else None
    (time,) = measure([plan], {"warmup": 0, "samples": 3, "sample_us": 400, "expected_us": expected_us})
    return time.median_us


def measure(plans: Sequence[Plan], how: dict[str, Any]) -> list[Measurement]:
    times = _harness.stopwatch.measure(dict(enumerate(map(_harness.call, plans))), **how)
    _release_memory(_MOST_SPARE_BYTES)
    return list(times.values())
