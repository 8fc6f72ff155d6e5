"""What gemmery would do with a GEMM, and why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmery import planner
from gemmery.ops import dispatch
from gemmery.ops.experts import quantized_layer
from gemmery.ops.fused import function as fused
from gemmery.ops.fused.lowering import Unsupported
from gemmery.ops.fused.spelling import spelled
from gemmery.ops.fused.tracing import Traced
from gemmery.ops.loss import checked_call
from gemmery.ops.loss.call import Call, options_for
from gemmery.ops.loss.passes import dry_run
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import Using, current_options
from gemmery.ops.quantized import linear as quantized
from gemmery.ops.quantized.tensor import OTHER, Quantized, operand
from gemmery.planner import policy, stored
from gemmery.search.bound import Bound, lower_bound
from gemmery.values import dtypes
from gemmery.values.fused import FusedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem


def _kernel(plan: planner.Plan) -> str:
    return f"{plan.family} ({', '.join(f'{name}={value}' for name, value in plan.config.items())})"


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: Problem
    device: str
    plan: planner.Plan
    bound: Bound | None  # None where the device's peak rates are unknown
    provisos: tuple[str, ...] = ()  # when PyTorch runs it all the same
    unfused: str | None = None  # why an epilogue runs as PyTorch's calls
    others: tuple["Explanation", ...] = ()  # the GEMMs that follow it in a loss
    epilogue: str | None = None  # as PyTorch code, if it is a formula

    def __repr__(self) -> str:
        plan = self.plan
        rows = {
            "problem": str(self.problem),
            "device": self.device,
            "kernel": "vendor (PyTorch's own)" if plan.family == planner.VENDOR else _kernel(plan),
            **{f"step {i}": _kernel(child) for i, child in enumerate(plan.children, 1)},
            "precision": plan.precision,
            "because": plan.reason,
            "epilogue": f"PyTorch's calls, because {self.unfused}" if self.unfused else self.epilogue,
            "PyTorch runs": self.provisos and f"it {'; and '.join(self.provisos)}",
            "estimate": plan.estimate_us and self.bound and f"{plan.estimate_us:.1f} µs",
            "lower bound": f"{self.bound.time_us:.3g} µs, set by {self.bound.bottleneck}"
            if self.bound
            else "unknown",
        }
        text = "\n".join(f"{name:13}{value}" for name, value in rows.items() if value)
        return "\n\n".join((text, *map(repr, self.others)))


def _provisos(problem: Problem, gpu: Gpu) -> tuple[str, ...]:
    options, found, weight, rows = current_options(), [], (problem.n, problem.k), problem.m * problem.batch
    on_tensor_cores = problem.precisions == (problem.precision,)
    as_node = problem.a.dtype in dtypes.HALVES and rows in policy.rows_as_one_node(weight, gpu)
    if options.by_default and not (as_node or stored.locked()):
        if rows < policy.least_trained_rows(weight, on_tensor_cores, False):
            found.append("in an accelerated layer that trains, outside a graph: it is too short")
        elif rows < policy.least_trained_rows(weight, on_tensor_cores, True):
            found.append("in an accelerated layer that trains eagerly, unless its activation is fused")
    if policy.may_retreat(options.backend, options.batch_invariant):
        found.append("if it needs a workspace that does not fit in memory")
    return tuple(found)


def _explained(operation: Operation) -> Explanation:
    choice = dispatch.choose(operation)
    problem, gpu, plan = choice.description.problem, choice.gpu, choice.plan
    own = plan.family != planner.VENDOR
    solved = [plan.applied_to(problem)] if own else planner.variants(problem)
    bound = min(lower_bound(variant, gpu) for variant in solved) if gpu and gpu.known else None
    provisos = _provisos(problem, gpu) if own and gpu else ()
    return Explanation(problem, gpu.name if gpu else str(operation.device), plan, bound, provisos)


def _spelled(traced: Traced, operands: Sequence[Any]) -> str:
    """A tensor that the function did not get as an argument keeps its role as its name."""
    places = {id(x): f"operands[{i}]" for i, x in enumerate(operands)}
    roles = zip(FusedGemm.OPERANDS, traced.operands, strict=False)
    return spelled(traced.with_constants, {role: places.get(id(x), role) for role, x in roles})


def _explained_loss(call: Call) -> Explanation:
    with Using(options_for(call.x)):
        found = [*{x.problem: x for x in map(_explained, dry_run(call, backward=True))}.values()]
    if not found:
        raise ValueError("gemmery.explain: a loss without tokens has no GEMM")
    return replace(found[0], others=tuple(found[1:]))


def explain(
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    offs: Tensor | None = None,
    down: Tensor | None = None,
    experts: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    target: Tensor | None = None,
    loss_arguments: Mapping[str, Any] | None = None,
) -> Explanation:
    """The plan for `matmul(a, b)` under the current options, and why. Nothing is compiled or run.

    The result prints as a table, and has `problem`, `device`, `plan`, `provisos` and `bound`.

    Args:
        a, b: the operands. A quantized `b` stands for `linear(a, b)`, or with `offs` for a GEMM of `moe`.
        out_dtype, precision: as in `matmul`.
        offs: explains `grouped_mm(a, b, offs=offs)`.
        down, experts: explain `moe(a, b, down, experts, ...)`.
        epilogue, operands: explain `fused_mm(a, b, epilogue, *operands)`.
        target, loss_arguments: explain each GEMM of `linear_cross_entropy(a, b, target, **loss_arguments)`.

    Example:
        >>> gemmery.explain(torch.randn(64, 32), torch.randn(32, 16)).plan.reason  # on a CPU
        'the operands are not on a GPU'
    """
    if target is not None:
        return _explained_loss(checked_call(a, b, target, **loss_arguments or {}))
    unfused = code = None
    packed = b.packed if isinstance(b, Quantized) and b.orientation != OTHER else None
    if epilogue is not None:
        fused.check(a, b, epilogue, operands, out_dtype)
        try:
            traced, settings, tensors = fused.lowered(a, b, epilogue, operands, out_dtype)
            operation, code = Operation.of(settings, tensors), _spelled(traced, operands)
        except (Unsupported, TypeError, ValueError) as reason:
            operation = Operation.of(*fused.unrounded_call(a, b))
            unfused = str(reason).removeprefix("gemmery.fused_mm: ")
    elif packed and down is None and experts is None:
        operation = Operation.of(
            *quantized.call(a, packed, Settings("linear", out_dtype, precision), offs=offs)
        )
    elif down is None and experts is None:
        settings = Settings("matmul" if offs is None else "grouped_mm", out_dtype, precision)
        operation = Operation.of(settings, (a, b, offs))
    elif offs is None and out_dtype is None:
        weights = torch.empty_like(experts, dtype=torch.float32) if isinstance(experts, Tensor) else None
        inputs = a, operand(b), operand(down), experts, weights, None, None
        plain = Settings("moe", None, precision, "silu"), (a, b, down, experts, weights)
        operation = Operation.of(*quantized_layer.call(inputs, "silu") or plain)
    else:
        raise ValueError("gemmery.explain: down and experts stand for moe, which takes no offs or out_dtype")
    return replace(_explained(operation), unfused=unfused, epilogue=code)
