"""Formulas and activations in PyTorch, which is both the kernels' reference and their fallback."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.runtime import torch_private
from gemmery.values.activations import ACTIVATIONS, activated
from gemmery.values.expression import PRIMITIVES, Expr
from gemmery.values.formula import ACC, ACC2, Formula


class _Activations(dict[str | None, Callable[[Tensor], Tensor]]):
    def __missing__(self, name: str) -> Callable[[Tensor], Tensor]:
        """PyTorch has no single function for it."""
        formula = Formula.of(ACTIVATIONS[name].expression(ACC))
        return lambda x: evaluate(formula, {ACC.op: x})[0]


ACTIVATE = _Activations({None: lambda x: x})
for _name, (_, _function, _keywords) in ACTIVATIONS.items():
    if _function:
        ACTIVATE[_name] = functools.partial(getattr(F, _function), **_keywords)
_FUNCTIONS = {name: operator.attrgetter(x.pytorch)(torch) for name, x in PRIMITIVES.items()}


def evaluate(formula: Formula, inputs: Mapping[str, Any]) -> list[Tensor]:
    """The first input is a tensor. Each operation promotes and rounds as PyTorch's does."""
    like, values = next(iter(inputs.values())), dict[Expr, Any]()
    for x in formula.nodes:
        if x.op == "mul" and not isinstance(number := values[x.args[1]], Tensor):
            factor = values[x.args[0]]  # `c` may be narrower than the sum that it joins
            values[x] = factor.to(torch.promote_types(factor.dtype, like.dtype)) * number
        elif x.args:
            values[x] = (_FUNCTIONS.get(x.op) or ACTIVATE[x.op])(*map(values.__getitem__, x.args))
        elif x.number is None:
            values[x] = inputs[x.op]
        else:
            values[x] = constant(like, x.number)
    return [values[x] for x in formula.outputs]


def constant(like: Tensor, number: float) -> Tensor:
    """Few of PyTorch's functions take a number. A tensor without dimensions does not change their dtype."""
    return like.new_full((), number, dtype=torch.promote_types(like.dtype, torch.float32))


def backpropagate(
    formula: Formula, inputs: Mapping[str, Tensor], grads: Sequence[Tensor], wanted: Sequence[str]
) -> list[Tensor]:
    """The gradients of the wanted inputs, by autograd, whose kernel for an activation is one pass."""

    def outputs(*leaves: Tensor) -> list[Tensor]:
        found = evaluate(formula, {**inputs, **dict(zip(wanted, leaves, strict=True))})
        return [y.expand_as(grad).to(grad.dtype) for y, grad in zip(found, grads, strict=True)]

    leaves, differentiable = [inputs[name] for name in wanted], torch.is_grad_enabled()
    if torch_private.transforming():  # `vmap` over a backward pass refuses `requires_grad_`
        return list(torch.func.vjp(outputs, *leaves)[1](list(grads)))
    with torch.enable_grad():
        # A view keeps apart two roles of one tensor.
        leaves = [
            x.view_as(x) if differentiable and x.requires_grad else x.detach().requires_grad_()
            for x in leaves
        ]
        live = [(y, grad) for y, grad in zip(outputs(*leaves), grads, strict=True) if y.requires_grad]
        if not live:
            return list(map(torch.zeros_like, leaves))
        ys, upstream = zip(*live, strict=True)
        found = torch.autograd.grad(ys, leaves, upstream, create_graph=differentiable, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, found, strict=True)]


@functools.cache
def _layer(activation: str | None, gated: bool) -> Formula:
    return Formula.of(activated(activation, ACC, ACC2 if gated else None))


def pre_gradients(activation: str | None, grad: Tensor, *pres: Tensor) -> list[Tensor]:
    """The gradients of an activation's input, or of a gate's two."""
    inputs = dict(zip((ACC.op, ACC2.op), pres, strict=False))
    return backpropagate(_layer(activation, len(pres) == 2), inputs, [grad], [*inputs])
