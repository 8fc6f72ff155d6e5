"""Of the Inductor pass: quantized layers take in their activation or gate, and siblings merge."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from gemmery.integration import graphs
from gemmery.integration.graphs import aten, value
from gemmery.ops.operation import Settings, unpack
from gemmery.ops.quantized.operation import GATED, LINEAR, MULTI, QuantizedOperation
from gemmery.values.quantized import QuantizedGemm

_OPERATOR = torch.ops.gemmery.quantized.default


class _Layer(NamedTuple):
    """A call of `linear` with at most a bias, whose weights are inputs of the graph."""

    call: Node
    result: Node
    inputs: dict[str, Node]

    @property
    def kind(self) -> Hashable:
        """Equal for layers that one launch can take."""
        parts = {role: value(x) for role, x in self.inputs.items() if role not in ("a", "bias")}
        groups = parts["scales"].shape[-1] if parts["b"].ndim == 3 else None
        return graphs.origin(self.inputs["a"]), str(groups), *((role, x.dtype) for role, x in parts.items())


def _layer(call: Node) -> _Layer | None:
    if call.target is not _OPERATOR or call.kwargs or (result := graphs.only_user(call)) is None:
        return None
    settings, inputs, *_ = unpack(call.args)
    named: dict = QuantizedOperation.by_role(inputs)
    constant = all(x.op == "placeholder" for role, x in named.items() if role != "a")
    return (
        _Layer(call, result, named)
        if settings == Settings(LINEAR) and constant and "residual" not in named
        else None
    )


def _replace(
    graph: Graph, layers: Sequence[_Layer], settings: Settings, results: list[Node], between: list[Node]
) -> None:
    """One call gives `results`, in place of the layers and the nodes `between` them and those."""
    first = min(layers, key=lambda x: x.call)
    inputs: dict = {
        role + suffix: x
        for layer, suffix in zip(layers, QuantizedGemm.SUFFIXES, strict=False)
        for role, x in layer.inputs.items()
    } | {"a": first.inputs["a"]}
    with graph.inserting_before(first.call):
        args = *QuantizedOperation.in_order(inputs), 1.0, 1.0, *settings
        fakes = [value(x.result) for x in layers[: len(results)]]
        call = graphs.add_call(first.call, _OPERATOR, args, fakes)
        for i, old in enumerate(results):
            old.replace_all_uses_with(graphs.add_call(call, operator.getitem, (call, i), fakes[i]))
    for node in sorted({*results, *between, *(x for layer in layers for x in layer[:2])}, reverse=True):
        graph.erase_node(node)


def _fuse(graph: Graph, layer: _Layer, stretch: dict[Node, int]) -> None:
    if (found := graphs.activation_after(layer.result)) is None or not value(found[1][-1]).is_contiguous():
        return
    activation, nodes = found
    mul, factor = graphs.other_operand(nodes[-1], aten.mul.Tensor) or (None, None)
    up = _layer(factor.all_input_nodes[0]) if factor and factor.target is operator.getitem else None
    paired = up and up.kind == layer.kind and "bias" not in up.inputs | layer.inputs
    if (
        mul
        and up
        and paired
        and graphs.only_user(up.result) is mul
        and stretch.get(up.call) == stretch[layer.call]
    ):
        if graphs.same_sizes(value(up.result).shape, value(mul).shape):
            _replace(graph, (layer, up), Settings(GATED, activation=activation), [mul], nodes)
    else:
        _replace(graph, (layer,), Settings(LINEAR, activation=activation), nodes[-1:], nodes)


def rewrite(graph: Graph) -> None:
    stretch = graphs.stretches(graph)
    calls = graph.find_nodes(op="call_function", target=_OPERATOR)
    for call in calls:
        if not call._erased and (layer := _layer(call)):
            _fuse(graph, layer, stretch)
    siblings = defaultdict(list)
    for call in calls:
        if not call._erased and (layer := _layer(call)):
            siblings[layer.kind, stretch[call]].append(call)
    size = len(QuantizedGemm.SUFFIXES)
    for group in siblings.values():
        for start in range(0, len(group) - 1, size):
            layers = list(filter(None, map(_layer, group[start : start + size])))
            _replace(graph, layers, Settings(MULTI), [x.result for x in layers], [])
