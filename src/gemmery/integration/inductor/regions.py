"""Lowers the pointwise operations after a GEMM to a formula, one by one, so that it is exact."""

import heapq
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from gemmery.integration.inductor import graphs
from gemmery.integration.inductor.graphs import value
from gemmery.integration.inductor.products import Product
from gemmery.ops.fused.lowering import Unsupported, lower
from gemmery.ops.fused.tracing import MOST_NODES
from gemmery.ops.operation import dtype_name
from gemmery.values import dtypes, identities
from gemmery.values.expression import Expr, as_condition, as_number
from gemmery.values.formula import ACC, ACC2, Formula

_MOST_VISITED = 4 * MOST_NODES  # views and casts add no operation


class Operand(NamedTuple):
    node: Node
    view: Node | None  # as in `Region.views`, of the node that reads it


class Region(NamedTuple):
    formula: Formula  # with an output for each of `results`
    operands: dict[str, Operand]  # by their names in the formula
    results: list[Node]  # the nodes that are used outside the region, before any reshapes
    # For each node that follows from the GEMMs, the reshape that gave it its shape, if any.
    views: dict[Node, Node | None]
    nodes: set[Node]  # those, and the nodes that compute operands


class _Lowering:
    def __init__(self, products: list[Product], mutations: dict[Node, int]) -> None:
        self.first, self.mutations = products[0].result, mutations
        self.values: dict[Node, Expr] = {x.result: acc for x, acc in zip(products, (ACC, ACC2), strict=False)}
        self.views: dict[Node, Node | None] = dict.fromkeys(self.values)
        self.operands: dict[Any, Operand] = {}
        self.absorbed: set[Node] = set()
        # Inductor too computes in float32, and skips the casts between these.
        self.floats = dtypes.outputs(dtype_name(value(products[0].inputs["a"]).dtype))

    def grow(self) -> None:
        waiting = sorted({user for node in self.values for user in node.users})
        while waiting and len(self.values) < _MOST_VISITED:
            if (node := heapq.heappop(waiting)) not in self.values and self._take(node):
                for user in node.users:
                    heapq.heappush(waiting, user)

    def _take(self, node: Node) -> bool:
        source = next(x for x in node.all_input_nodes if x in self.values)
        if node.target in graphs.RESHAPES:
            shape = value(node).shape
            rows_kept = len(shape) > 1 and graphs.same_sizes(shape[-1:], value(source).shape[-1:])
            if not (rows_kept and value(self.first).ndim == 2 and self._in_reach(node)):
                return False
            self.values[node], self.views[node] = self.values[source], node
            return True
        inner = [x for x in node.all_input_nodes if x in self.values]
        if not (self._is_pointwise(node) and all(graphs.same_shape(x, node) for x in inner)):
            return False
        try:
            self.values[node], self.views[node] = self._lowered(node, self.views[source]), self.views[source]
        except Unsupported:
            return False
        return True

    def _in_reach(self, node: Node) -> bool:
        return self.mutations.get(node) == self.mutations[self.first]

    def _readable(self, node: Node) -> bool:
        x = value(node)
        return isinstance(x, Tensor) and x.device == value(self.first).device and x.layout == torch.strided

    def _is_pointwise(self, node: Node) -> bool:
        if not (graphs.is_pointwise(node) and self._readable(node) and self._in_reach(node)):
            return False
        return dtype_name(value(node).dtype) in (*self.floats, "bool")

    def _lowered(self, node: Node, view: Node | None) -> Expr:
        if node.target is graphs.CONVERT:
            x = self._value(node.all_input_nodes[0], view)
            return as_condition(x) if value(node).dtype == torch.bool else as_number(x)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: self._value(x, view))
        return lower(node.target.overloadpacket.__name__, *args, **kwargs)  # type: ignore[union-attr]

    def _value(self, node: Node, view: Node | None) -> Any:
        if node in self.values:
            return self.values[node]
        number = node.args[graphs.CONSTANTS[node.target]] if node.target in graphs.CONSTANTS else None
        if isinstance(number, (int, float)):
            return as_condition(number) if value(node).dtype == torch.bool else as_number(number)
        # Computing it here spares a kernel, or costs no more reads.
        if self._is_pointwise(node) and (len(node.users) == 1 or len(graphs.pointwise_sources(node)) == 1):
            if len(self.absorbed) > _MOST_VISITED:
                raise Unsupported("it is too long")
            try:
                self.absorbed.add(node)
                return self._lowered(node, view)
            except Unsupported:
                pass
        if not self._readable(node) or dtype_name(value(node).dtype) not in (*dtypes.FLOATS, "bool"):
            raise Unsupported("it reads what is no operand")
        self.operands.setdefault(key := graphs.origin(node), Operand(node, view))
        operand = Expr(f"operand{list(self.operands).index(key)}")
        return as_condition(operand) if value(node).dtype == torch.bool else operand

    def used_outside(self) -> list[Node]:
        return [node for node in self.values if any(user not in self.values for user in node.users)]

    def drop_last_casts(self) -> None:
        """Results share a dtype. A widening cast is left to what reads it, such as a bias's gradient."""
        for node in sorted(self.values, reverse=True):
            mixed = len({value(x).dtype for x in self.used_outside()}) > 1
            last = not any(user in self.values for user in node.users)
            widens = graphs.before_reshapes(node).target is graphs.CONVERT and value(node).itemsize == 4
            if mixed and last and widens:
                del self.values[node]


def region_after(products: list[Product], mutations: dict[Node, int]) -> Region | None:
    """All that follows one GEMM, or a pair, if computing it in the epilogue saves a pass over memory."""
    lowering = _Lowering(products, mutations)
    lowering.grow()
    lowering.drop_last_casts()
    values, used = lowering.values, lowering.used_outside()
    # Where Inductor writes a kernel that reads a result, that kernel can compute it for nothing.
    gemms = {x.result for x in products}
    outside = (user for node in used if graphs.before_reshapes(node) not in gemms for user in node.users)
    if any(graphs.is_generated(user) for user in outside if user not in values):
        return None
    # The GEMMs come last, since a kernel can let its last results wait.
    results = sorted({*map(graphs.before_reshapes, used)}, key=lambda x: (values[x] in (ACC, ACC2), x))
    if not results or {*results} <= gemms:
        return None
    formula = identities.simplified(Formula.of(*map(values.__getitem__, results)))
    alike = len({value(x).dtype for x in results}) == 1 and all(value(x).is_contiguous() for x in results)
    if not alike or len({*formula.outputs}) < len(results) or len(formula.nodes) > MOST_NODES:
        return None
    operands = {f"operand{i}": x for i, x in enumerate(lowering.operands.values())}
    read = {name: x for name, x in operands.items() if name in formula.inputs}
    return Region(formula, read, results, lowering.views, {*values, *lowering.absorbed})
