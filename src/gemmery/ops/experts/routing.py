"""The steps around a layer's grouped GEMMs: sorting, spreading tokens to rows, gating, and collecting.

A pair is a token and one of its experts. Sorted row i belongs to pair `order[i]`. `places` has each pair's
row, or ~row if its expert is unknown, and those rows come after the last group.

Spreading and collecting are each other's gradient, so no backward pass needs an atomic sum.
"""

import functools
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor

from gemmery.ops.operation import (
    Backward,
    Description,
    Fallback,
    Operation,
    Settings,
    Shape,
    dtype_name,
    matrix_of,
)
from gemmery.ops.operator import register, run
from gemmery.ops.options import Options
from gemmery.ops.pointwise import evaluate
from gemmery.ops.product import Product
from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.grouped import RoutingStep, weighted_gate, weighted_gate_gradients
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem

_DTYPES = (*dtypes.FLOATS, "int32", "int64")


def sort_pairs(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each expert's rows end, `order` and `places`. An empty operand carries the number of experts."""
    return run(Settings("sort"), (experts, experts.new_empty(count, 0)))


def spread_rows(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """Each token, in the rows of its pairs."""
    return run(Settings("spread"), (x, order, places))[0]


def collect_rows(rows: Tensor, order: Tensor, places: Tensor, scales: Tensor | None = None) -> Tensor:
    """The sum of each token's rows. Scales may be given only where no gradient is needed."""
    return run(Settings("collect"), (rows, order, places, scales))[0]


def gate_rows(both: Tensor, scales: Tensor, order: Tensor, activation: str | None) -> Tensor:
    """activation(gate) * up * scale, for rows whose halves are the gate and up."""
    return run(Settings("gate", activation=activation), (both, order, None, scales))[0]


def gate_rows_backward(
    both: Tensor, scales: Tensor, order: Tensor, grad: Tensor, activation: str | None
) -> tuple[Tensor, Tensor]:
    """The kernel has no gradient of its own, so a second derivative goes through PyTorch."""
    if torch.is_grad_enabled():
        return _gate_gradients(both, order, scales, grad, activation=activation)
    return run(Settings("gate_gradients", activation=activation), (both, order, None, scales, grad))


def sorted_scales(scales: Tensor, order: Tensor) -> Tensor:
    """As a column. Each is taken once, so that no two gradients are added."""
    return scales.flatten().gather(0, order.long())[:, None]


def _sort(experts: Tensor, empty: Tensor) -> tuple[Tensor, ...]:
    count, arange = empty.shape[0], functools.partial(torch.arange, device=experts.device)
    known = (experts >= 0) & (experts < count)
    numbers, order = experts.where(known, count).flatten().sort(stable=True)
    ends = torch.searchsorted(numbers, arange(count, dtype=numbers.dtype), right=True, out_int32=True)
    rows = arange(order.shape[0], dtype=torch.int32)
    places = rows.scatter(0, order, rows).view(experts.shape)
    return ends, order.int(), places.where(known, ~places)


def _spread(x: Tensor, order: Tensor, places: Tensor) -> tuple[Tensor]:
    return (x[order // max(places.shape[1], 1)],)


def _collect(rows: Tensor, order: Tensor, places: Tensor, scales: Tensor | None = None) -> tuple[Tensor]:
    """The rows of unknown experts are zero, since grouped GEMMs have made them."""
    terms = rows[places.where(places >= 0, ~places)]
    if scales is not None:
        terms = terms * scales.where(places >= 0, 0)[..., None]
    return (terms.sum(1).to(rows.dtype),)


def _gate_inputs(both: Tensor, order: Tensor, scales: Tensor) -> dict[str, Tensor]:
    gate, up = both.tensor_split(2, 1)
    return {"gate": gate, "up": up, "scale": sorted_scales(scales, order)}


def _gate(both: Tensor, order: Tensor, scales: Tensor, activation: str | None = None) -> tuple[Tensor]:
    return (evaluate(weighted_gate(activation), _gate_inputs(both, order, scales))[0].to(both.dtype),)


def _gate_gradients(
    both: Tensor, order: Tensor, scales: Tensor, grad: Tensor, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    """By the derivative's formula, since autograd is switched off inside an operator."""
    inputs = _gate_inputs(both.to(torch.promote_types(both.dtype, torch.float32)), order, scales)
    *halves, terms = evaluate(weighted_gate_gradients(activation), inputs | {"grad": grad})
    sums = terms.sum(1).to(scales.dtype)
    return torch.cat(halves, 1).to(both.dtype), sums.scatter(0, order.long(), sums).view(scales.shape)


# Each step in PyTorch, as a function of the inputs that it is given.
_STEPS: dict[str, Any] = {
    "sort": _sort,
    "spread": _spread,
    "collect": _collect,
    "gate": _gate,
    "gate_gradients": _gate_gradients,
}


@register
class RoutingOperation(Operation):
    """One of the steps. Only gemmery calls them, with arguments that `moe` has checked."""

    PROBLEM = RoutingStep
    INPUTS, OPERATOR, SEVERAL = ("a", "b", "places", "scale", "grad"), "routing", True  # `b` is the order
    ALIASES, DTYPES, EPILOGUE = tuple(_STEPS), _DTYPES, tuple(ACTIVATIONS)

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        return _DTYPES

    @classmethod
    def follows_autocast(cls, role: str) -> bool:
        return False

    def check(self) -> None:
        self.step, x = self.settings.function, self.inputs
        self.tokens, self.top = x.get("places", x.get("scale", x["a"])).shape
        self.width = x["a"].shape[1] // (2 if self.step.startswith("gate") else 1)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        pairs, by_token = self.tokens * self.top, (self.tokens, self.top)
        if self.step == "sort":
            return (self.inputs["b"].shape[0],), (pairs,), by_token
        if self.step == "gate_gradients":
            return (pairs, 2 * self.width), by_token
        return ((self.tokens if self.step == "collect" else pairs, self.width),)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        if self.step == "sort":
            return (torch.int32,) * 3
        return (self.dtype, self.inputs["scale"].dtype) if self.step == "gate_gradients" else (self.dtype,)

    def describe(self, options: Options) -> Description:
        operands = {role: matrix_of(x) for role, x in self.inputs.items()}
        for role, dtype in zip(("out", "out2", "out3"), self.result_dtypes, strict=False):
            operands[role] = Operand(dtype_name(dtype), 0, 0, 1)
        experts = self.inputs["b"].shape[0] if self.step == "sort" else 1
        fields: dict[str, Any] = {"step": self.step, "top": self.top, "activation": self.settings.activation}
        fields["batch_invariant"] = options.batch_invariant
        problem = RoutingStep.of(experts, self.tokens, self.width, 1, operands, **fields)
        strided = {role for role, x in self.inputs.items() if not x.is_contiguous()}
        any_strides = {"a"} if self.step in ("spread", "collect") else set()
        return Description(problem, scattered=frozenset(strided - any_strides))

    def gathered(self, role: str, x: Tensor) -> Tensor:
        return x.contiguous()

    def reference(self, alpha: float, beta: float) -> Any:
        wide = [x.double() if x.is_floating_point() else x for x in self.inputs.values()]
        return self.pytorch(Options("vendor")).compute(wide)

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        step = _STEPS[self.step]
        if self.settings.activation:
            step = functools.partial(step, activation=self.settings.activation)
        return Fallback(lambda inputs, *_: step(*[x for x in inputs if x is not None]))

    @classmethod
    def saved(cls, settings: Settings, roles: Collection[str], wanted: Collection[str]) -> list[str]:
        return list(roles) if settings.function == "gate" else ["b", "places"]

    @classmethod
    def gradients(cls, backward: Backward) -> dict[str, Tensor]:
        settings, inputs, _, grad, wanted = backward
        if settings.function == "gate":
            both, scales, order = inputs["a"], inputs["scale"], inputs["b"]
            both_grad, scales_grad = gate_rows_backward(both, scales, order, grad[0], settings.activation)
            return {"a": both_grad, "scale": scales_grad}
        if settings.function == "gate_gradients" or "scale" in wanted:
            raise NotImplementedError(f"gemmery: this call of {settings.function} has no gradient")
        adjoint = collect_rows if settings.function == "spread" else spread_rows
        return {"a": adjoint(grad[0], inputs["b"], inputs["places"])}

    @classmethod
    def products(cls, problem: Problem) -> list[Product]:
        """A workload's row without FLOPs, by which `precompile` finds the kernel. `k` is a row's width."""
        assert isinstance(problem, RoutingStep)
        details = f"step={problem.step} top={problem.top}"
        details += f" scale={problem.scale.dtype}" if problem.scale else ""
        strides = (*problem.a.strides, 0, 0, 0) if problem.step == "spread" else None
        found = Product.of(problem)._replace(n=1, k=problem.n, b_dtype=None, out_dtype=None)
        return [found._replace(strides=strides, details=details)]

    @classmethod
    def example(cls, product: Product) -> Self:
        p, details = product, product.named_details
        step, top, a = details["step"], int(details["top"]), p.blank_operands()[0]
        pairs, order = p.m * top, a.new_empty(p.m * top, dtype=torch.int32)
        scale = {}
        if "scale" in details:
            scale["scale"] = a.new_empty(p.m, top, dtype=getattr(torch, details["scale"]))
        by_token = {"b": order, "places": order.view(p.m, top)}
        by_row = {"a": a.new_empty(pairs, 2 * p.k), "b": order, **scale}
        inputs = {
            "sort": {"a": a.new_empty(p.m, top), "b": a.new_empty(p.batch, 0)},
            "spread": {"a": a, **by_token},
            "collect": {"a": a.new_empty(pairs, p.k), **by_token, **scale},
            "gate": by_row,
            "gate_gradients": by_row | {"grad": a.new_empty(pairs, p.k)},
        }
        return cls(Settings(step, activation=p.activation), inputs[step])

    @classmethod
    def flops(cls, product: Product) -> int:
        return 0
