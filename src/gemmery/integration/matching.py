"""Finds the products in an FX graph, and what could join their epilogues."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from gemmery.integration import graphs
from gemmery.integration.aten import TRANSLATORS
from gemmery.integration.graphs import aten, value
from gemmery.ops.operation import BY_FUNCTION, Settings
from gemmery.values.concat import ConcatGemm
from gemmery.values.problem import GatedGemm

_TRANSLATORS = {getattr(aten, name).default: translate for name, translate in TRANSLATORS.items()}


@dataclass(frozen=True)
class Match:
    """A product with as much of its epilogue as has been found."""

    settings: Settings
    inputs: dict[str, Node]  # by role
    alpha: float
    beta: float
    nodes: tuple[Node, ...]  # that it stands for: the product first, and the result last

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def is_layer(self) -> bool:
        """Whether it is so far a plain product of matrices, with at most a bias."""
        plain = self.settings.function in ("matmul", "gemm") and self.settings == Settings(
            self.settings.function
        )
        matrices = all(value(self.inputs[role]).ndim == 2 for role in "ab")
        return (
            plain
            and matrices
            and self.inputs.keys() <= {"a", "b", "bias"}
            and value(self.result).is_floating_point()
        )

    def extended(self, nodes: list[Node], inputs: dict[str, Node], **settings: Any) -> "Match":
        return replace(
            self,
            settings=self.settings._replace(**settings),
            inputs=self.inputs | inputs,
            nodes=(*self.nodes, *nodes),
        )


def product_at(node: Node) -> Match | None:
    """gemmery's kernels need no padded rows, so a padded product is found at the slice that follows it."""
    if node.target is not aten.slice.Tensor:
        return None if graphs.unpadded_rows(node) else _as_written(node)
    found = graphs.unpadded_rows(product := node.all_input_nodes[0])
    if not (found and (match := _as_written(product))) or "c" in match.inputs:
        return None
    return replace(match, inputs=match.inputs | {"a": found[0]}, nodes=(node,))


def _as_written(node: Node) -> Match | None:
    translate = _TRANSLATORS.get(node.target) if node.op == "call_function" else None
    if translate is None or not all(isinstance(value(x), Tensor) for x in node.all_input_nodes):
        return None
    # Aliases tell apart nodes that share a fake tensor.
    with value(node).fake_mode:
        fakes = {x: value(x).detach() for x in node.all_input_nodes}
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fakes.__getitem__)
    if (found := translate(*args, **kwargs)) is None:
        return None
    nodes = {id(fake): x for x, fake in fakes.items()}
    inputs = {
        role: nodes[id(x)] for role, x in BY_FUNCTION[found.settings.function].by_role(found.inputs).items()
    }
    return Match(found.settings, inputs, found.alpha, found.beta, (node,))


def _with_bias(match: Match) -> Match | None:
    _, *views = chain = graphs.past_reshapes(match.result)
    if (
        match.is_layer
        and "bias" not in match.inputs
        and (found := graphs.other_operand(chain[-1], aten.add.Tensor))
    ):
        add, bias = found
        if graphs.same_sizes(value(bias).shape, value(add).shape[-1:]):
            return match.extended([*views, add], {"bias": bias}, function="gemm")
    return None


def _with_activation(match: Match) -> Match | None:
    _, *views = chain = graphs.past_reshapes(match.result)
    if match.is_layer and (found := graphs.activation_after(chain[-1])):
        return match.extended([*views, *found[1]], {}, function="gemm", activation=found[0])
    return None


def _with_gate(match: Match) -> Match | None:
    found = graphs.other_operand(match.result, aten.mul.Tensor)
    if found is None or not match.settings.activation or match.inputs.keys() != {"a", "b"}:
        return None
    mul, factor = found
    up = product_at(graphs.before_reshapes(factor))
    if not (up and up.is_layer and "bias" not in up.inputs and graphs.only_user(factor) is mul):
        return None
    chain = graphs.past_reshapes(up.result)
    twins = graphs.same_sizes(value(factor).shape, value(mul).shape) and chain[-1] is factor
    if twins and graphs.origin(up.inputs["a"]) == graphs.origin(match.inputs["a"]):
        return match.extended([*chain, mul], {"b2": up.inputs["b"]}, function=GatedGemm.op)
    return None


def _with_residual(match: Match) -> Match | None:
    _, *views = chain = graphs.past_reshapes(match.result)
    takes_one = match.settings.function in ("matmul", "gemm") and value(match.nodes[0]).ndim == 2
    if (
        takes_one
        and value(match.result).is_floating_point()
        and (found := graphs.other_operand(chain[-1], aten.add.Tensor))
    ):
        add, residual = found
        if graphs.feeds_generated_kernel(
            add
        ):  # such as a norm. The epilogue would be slower, and save nothing.
            return None
        if graphs.same_sizes(value(residual).shape, value(add).shape) and value(residual).is_contiguous():
            return match.extended([*views, add], {"residual": residual}, function="gemm")
    return None


def _with_product(match: Match) -> Match | None:
    _, *views = chain = graphs.past_reshapes(match.result)
    plain = match.settings.function == ConcatGemm.op or (match.is_layer and "bias" not in match.inputs)
    if not plain or (found := graphs.other_operand(chain[-1], aten.add.Tensor)) is None:
        return None
    add, term = found
    other = product_at(graphs.before_reshapes(term))
    if not (other and other.is_layer and "bias" not in other.inputs and graphs.only_user(term) is add):
        return None
    if (more := graphs.past_reshapes(other.result))[-1] is not term:
        return None
    suffix = ConcatGemm.SUFFIXES[len(match.inputs) // 2]
    inputs = {role + suffix: other.inputs[role] for role in "ab"}
    return match.extended([*views, *more, add], inputs, function=ConcatGemm.op)


Step = Callable[[Match], Match | None]
EPILOGUE_STEPS: list[Step] = [_with_bias, _with_activation, _with_gate, _with_residual]
SUM_STEPS: list[Step] = [_with_product for _ in ConcatGemm.SUFFIXES[1:]]
