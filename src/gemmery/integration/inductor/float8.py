"""float8 activations are rounded in the graph, by whatever writes them.

Layers with one input then round it once. Inductor fuses that into a norm, and a gate has it in its epilogue.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from gemmery.integration.inductor import calls, graphs, writing
from gemmery.integration.inductor.graphs import aten, value
from gemmery.integration.inductor.products import product_at
from gemmery.integration.inductor.regions import region_after
from gemmery.ops import block_scaled, compiled, dispatch
from gemmery.ops.operation import BY_FUNCTION, Settings, unpack
from gemmery.ops.options import current_options
from gemmery.ops.quantized.operation import ROUNDING, QuantizedOperation
from gemmery.planner import policy
from gemmery.runtime.inductor_private import size_hint
from gemmery.values.activations import activated
from gemmery.values.float8 import Float8Gate
from gemmery.values.formula import ACC
from gemmery.values.quantized import BLOCK, E4M3_MAX, LEAST_SCALE

_OPERATORS = torch.ops.gemmery
_SIDE_ROLES = {"a", "b", "scale_a", "scale_b"}


def _span(call: Node) -> int:
    """How many elements of the call's input share a scale, or 0 if the call is to round them itself."""
    settings, inputs, *_ = unpack(call.args)
    named: dict = QuantizedOperation.by_role(inputs)
    if settings.function != ROUNDING["float8"] or "residual" in named or len(call.users) != 1:
        return 0
    x, codes = value(named["a"]), value(named["b"])
    k = codes.shape[1]
    whole_blocks = codes.is_floating_point() and isinstance(k, int) and k % BLOCK == 0
    gpu = dispatch.gpu_for(x.device, backend := current_options().backend)
    if not (whole_blocks and x.itemsize == 2 and gpu and policy.multiplies_float8(gpu, backend)):
        return 0
    return BLOCK if "scales" in named else k


def _gate_pays(x: Node) -> bool:
    options = current_options()
    always = options.backend == "own" or options.batch_invariant
    elements = math.inf if always else size_hint(value(x).numel()) or 0
    return policy.rounds_in_gate(elements, dispatch.gpu_for(value(x).device, options.backend))


class _Rewriter:
    _place: Node  # before which new nodes go

    def __init__(self, graph: Graph) -> None:
        self._graph, self._mutations = graph, graphs.mutation_counts(graph)

    def _add(self, target: Any, *args: Any) -> Node:
        node = graphs.add_before(self._place, target, *args)
        self._mutations[node] = self._mutations[self._place]
        return node

    def _call(self, settings: Settings, inputs: dict[str, Any]) -> Node:
        kind = BY_FUNCTION[settings.function]
        compiled.lower_directly(kind.OPERATOR)
        target = getattr(_OPERATORS, kind.OPERATOR).default
        return self._add(target, *kind.in_order(inputs), 1.0, 1.0, *settings)

    def _rounded(self, x: Node, k: int, span: int) -> list[Node]:
        """Codes, and a scale for each `span` of them, as `ops.quantized.activations` makes them."""
        add = self._add
        x = add(graphs.CONVERT, add(aten.reshape.default, x, [-1, k // span, span]), torch.float32)
        largest = add(aten.amax.default, add(aten.abs.default, x), [2], True)
        scales = add(aten.clamp_min.default, add(aten.mul.Tensor, largest, 1 / E4M3_MAX), LEAST_SCALE)
        codes = add(
            graphs.CONVERT, add(aten.mul.Tensor, x, add(aten.reciprocal.default, scales)), torch.float8_e4m3fn
        )
        return [add(aten.reshape.default, codes, [-1, k]), add(aten.reshape.default, scales, [-1, k // span])]

    def _gate(self, x: Node) -> tuple[list[Node], set[Node]] | None:
        """The same from the epilogue of the gate that gives `x`, and the nodes that it stands for."""
        found = [product_at(source) for source in graphs.pointwise_sources(x)]
        sides = [y for y in found if y and y.settings.function == block_scaled.FUNCTION]
        if not (len(found) == len(sides) == 2 and all(y.inputs.keys() == _SIDE_ROLES for y in sides)):
            return None
        if len(x.users) > 1 or any(self._mutations[y.result] != self._mutations[self._place] for y in sides):
            return None
        for gate, up in itertools.permutations(sides):
            alike = gate.inputs["a"] is up.inputs["a"] and graphs.alike(gate.result, up.result)
            region = alike and not up.settings.activation and region_after([gate, up], self._mutations)
            if not region or len(region.results) > 1 or graphs.past_reshapes(*region.results)[-1] is not x:
                continue
            formula = region.formula.replaced({ACC: activated(gate.settings.activation, ACC)})
            if activation := calls.gate_activation(formula):
                inputs = gate.inputs | {"b2": up.inputs["b"], "scale_b2": up.inputs["scale_b"]}
                both = self._call(Settings(Float8Gate.op, activation=activation), inputs)
                return [self._add(operator.getitem, both, i) for i in range(2)], region.nodes
        return None

    def _multiply(self, call: Node, codes: Node, scales: Node) -> Node:
        """Returns what has taken the place of the call's result."""
        settings, inputs, *_ = unpack(call.args)
        named: dict = QuantizedOperation.by_role(inputs)
        self._place, (result,), add = call, call.users, self._add
        n = int(value(result).shape[-1])
        if "scales" in named:
            function, scale_b = block_scaled.FUNCTION, add(aten.permute.default, named["scales"], [1, 0])
        else:
            function, scale_b = "gemm", add(aten.expand.default, named["scales_n"], [1, n])
        operands = {"a": codes, "b": add(aten.permute.default, named["b"], [1, 0]), "bias": named.get("bias")}
        operands |= {"scale_a": scales, "scale_b": scale_b}
        y = self._call(Settings(function, value(result).dtype, activation=settings.activation), operands)
        if value(result).ndim != 2:
            y = add(aten.reshape.default, y, [*graphs.sizes(named["a"], call)[:-1], n])
        result.replace_all_uses_with(y)
        graphs.erase([call, result])
        return y

    def share_casts(self) -> None:
        """Those of `precision="float8"`. The compiler merges equal calls only in graphs with gradients."""
        first: dict[Hashable, Node] = {}
        for call in self._graph.find_nodes(op="call_function", target=_OPERATORS.float8_cast.default):
            key = *map(graphs.origin, call.all_input_nodes), str(call.args[2:]), self._mutations[call]
            if (earlier := first.setdefault(key, call)) is not call:
                call.replace_all_uses_with(earlier)
                self._graph.erase_node(call)

    def round_activations(self) -> None:
        siblings = defaultdict[Hashable, list[Node]](list)
        for call in self._graph.find_nodes(op="call_function", target=_OPERATORS.quantized.default):
            if span := _span(call):
                siblings[graphs.origin(call.all_input_nodes[0]), self._mutations[call], span].append(call)
        results = []
        for readers in siblings.values():
            self._place, (x, weight, *_), span = readers[0], readers[0].all_input_nodes, _span(readers[0])
            gate = span == BLOCK and _gate_pays(x) and self._gate(x)
            rounded, replaced = gate or (self._rounded(x, value(weight).shape[1], span), ())
            results += [self._multiply(call, *rounded) for call in readers]
            graphs.erase(replaced)
        for result in results:
            writing.write_residual(result)


def rewrite(graph: Graph) -> None:
    rewriter = _Rewriter(graph)
    rewriter.share_casts()
    rewriter.round_activations()
