"""Finds what a layer that trains can move into an epilogue. It is known by its values, however decomposed.

A forward graph has an activation or a gate, and saves its pre-activations. A backward one has its derivative.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from gemmery.integration import formulas, graphs
from gemmery.integration.formulas import Formula
from gemmery.integration.graphs import value
from gemmery.integration.matching import Match, product_at
from gemmery.ops.activations import ACTIVATE, agree, samples, values_of
from gemmery.ops.operation import Settings
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.training import BackpropagatingGemm, KeepingGatedGemm, KeepingGemm

Activate = Callable[[Tensor], Tensor]
_TOLERANCE = 1e-8  # a derivative by differences is no nearer


class Fusion(NamedTuple):
    settings: Settings
    inputs: dict[str, Node]  # by role
    formulas: list[Formula]  # that the call's first results stand for
    products: list[Node]  # that its further results stand for


def _activated(activate: Activate, pre: Tensor, pre2: Tensor | float = 1) -> Tensor:
    return activate(pre) * pre2


def _pre_gradient(activate: Activate, grad: Tensor, pre: Tensor, pre2: Tensor | float = 1) -> Tensor:
    """By differences, since autograd may be off or hooked while a graph is compiled."""
    step = 1e-5 * pre.abs().clamp(min=1)
    return grad * pre2 * (activate(pre + step) - activate(pre - step)) / (2 * step)


def _pre2_gradient(activate: Activate, grad: Tensor, pre: Tensor, _: Tensor) -> Tensor:
    return grad * activate(pre)


def _activation(formula: Formula, leaves: Sequence[Node], expected: Callable[..., Tensor]) -> str | None:
    """With which activation `expected` of the leaves is the formula."""
    x = [samples().roll(337 * i) for i in range(len(leaves))]
    scale = math.prod(values.abs().clamp(min=1) for values in x)
    found = values_of(lambda: formula.evaluate(dict(zip(leaves, x, strict=True))) / scale)
    fitting = (name for name in ACTIVATIONS if agree(found, expected(ACTIVATE[name], *x) / scale, _TOLERANCE))
    return next(fitting, None)


def _other_half(match: Match, node: Node) -> Match | None:
    """The product at the node, if it could make a gate with this one."""
    up = product_at(node)
    if not (up and up.is_layer and up.inputs.keys() == match.inputs.keys() == {"a", "b"}):
        return None
    return up if graphs.origin(up.inputs["a"]) == graphs.origin(match.inputs["a"]) else None


def _keeping(match: Match, formula: Formula) -> Iterator[Fusion]:
    others = [leaf for leaf in formula.leaves if leaf is not match.result]
    up = _other_half(match, others[0]) if len(others) == 1 else None
    products = [match.result, *others]
    # Where a generated kernel reads the result, that can compute it for nothing.
    if (others and not up) or graphs.feeds_generated_kernel(formula.result):
        return
    if any(map(formula.leaks, products)) and (name := _activation(formula, products, _activated)):
        problem, inputs = (KeepingGatedGemm, {"b2": up.inputs["b"]}) if up else (KeepingGemm, {})
        yield Fusion(Settings(problem.op, activation=name), match.inputs | inputs, [formula], products)


def _backpropagating(match: Match, formula: Formula, candidates: list[Formula]) -> Iterator[Fusion]:
    saved = [leaf for leaf in formula.leaves if leaf is not match.result]
    if "bias" in match.inputs or len(saved) not in (1, 2) or not all(value(x).is_contiguous() for x in saved):
        return
    for pres in (saved, saved[::-1])[: len(saved)]:
        leaves, found = [match.result, *pres], [formula]
        if not (name := _activation(formula, leaves, _pre_gradient)):
            continue
        if len(pres) == 2:
            found += [x for x in candidates if _activation(x, leaves, _pre2_gradient) == name][:1]
        if len(found) == len(pres) and not formula.leaks(match.result, *found):
            inputs = match.inputs | dict(zip(("pre", "pre2"), pres, strict=False))
            yield Fusion(Settings(BackpropagatingGemm.op, activation=name), inputs, found, [])


def fusions_at(match: Match) -> Iterator[Fusion]:
    if match.is_layer and value(match.result).dtype in (torch.float16, torch.bfloat16):
        candidates = formulas.after(match.result)
        for formula in candidates:
            yield from _keeping(match, formula)
            yield from _backpropagating(match, formula, candidates)
