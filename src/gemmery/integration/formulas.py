"""The elementwise functions of a product that an FX graph computes."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from gemmery.integration import graphs
from gemmery.integration.graphs import value

_MOST_NODES = 48  # of a formula


def _fits(node: Node, like: Node) -> bool:
    x, y = value(node), value(like)
    return isinstance(x, Tensor) and graphs.same_sizes((x.numel(), *x.shape[-1:]), (y.numel(), y.shape[-1]))


def _is_elementwise(node: Node, like: Node) -> bool:
    return (node.target in graphs.RESHAPES or graphs.is_pointwise(node, value(like).dtype)) and _fits(
        node, like
    )


def _sources(node: Node) -> list[Node]:
    return node.all_input_nodes[:1] if node.target in graphs.RESHAPES else node.all_input_nodes


class Formula(NamedTuple):
    """Its leaves and its result all have the product's dtype and size."""

    leaves: list[Node]
    nodes: list[Node]  # in the graph's order

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    def evaluate(self, leaves: dict[Node, Tensor]) -> Tensor:
        return graphs.evaluate(self.nodes, leaves)

    def leaks(self, node: Node, *others: "Formula") -> bool:
        """Whether the node's value is used other than on the way to these formulas' results."""
        formulas = self, *others
        inner, waiting = {x for f in formulas for x in f.nodes[:-1]}, {node}
        results = {f.result for f in formulas}
        for x in sorted(inner | waiting):
            if x in waiting:
                waiting |= x.users.keys() - results
        return not waiting <= inner | {node}

    def sizes(self) -> Any:
        """What would reshape the product as the result is shaped, unless that is a matrix."""
        alike = (x for x in self.nodes if graphs.same_sizes(value(x).shape, value(self.result).shape))
        reshape = next((x for x in alike if x.target in graphs.RESHAPES), None)
        return reshape.args[1] if reshape and value(self.result).ndim != 2 else None


def _formula(result: Node, product: Node) -> Formula | None:
    nodes = [result]
    leaves: list[Node] = []
    for node in nodes:  # which grows
        for source in _sources(node):
            if source not in nodes and source not in leaves:
                (nodes if _is_elementwise(source, product) else leaves).append(source)
        if len(nodes) > _MOST_NODES:
            return None
    alike = all(_fits(x, product) and value(x).dtype == value(product).dtype for x in (*leaves, result))
    return Formula(leaves, sorted(nodes)) if alike and value(result).is_contiguous() else None


def after(product: Node) -> list[Formula]:
    """In the graph's order."""
    reached = [product]
    for node in reached:  # which grows
        new = (x for x in node.users if x not in reached and _is_elementwise(x, product))
        reached += new if len(reached) < _MOST_NODES else ()
    return [x for node in sorted(reached[1:]) if (x := _formula(node, product))]
