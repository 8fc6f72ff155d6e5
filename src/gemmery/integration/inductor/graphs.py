"""Reads an FX graph of ATen operators: what follows a GEMM, and which GEMMs share an input."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmery.runtime.inductor_private import detect_fake_mode

aten, prims = torch.ops.aten, torch.ops.prims
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
CONVERT = prims.convert_element_type.default
CONSTANTS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # with the place of the number
_LAYOUTS = (*RESHAPES, aten.permute.default, aten.t.default, aten.slice.Tensor, CONVERT)
_REARRANGEMENTS = (*RESHAPES, aten.permute.default, aten.expand.default, aten.clone.default)
_DISPOSABLE = (
    *_LAYOUTS,
    *_REARRANGEMENTS,
    aten.constant_pad_nd.default,
    aten.mm.default,
    aten.addmm.default,
    *CONSTANTS,
)
_OF_VALUE = ("tensor_meta", "eager_input_vals", "unbacked_bindings")  # among the keys of `meta`
_MOST_SEARCHED = 64  # nodes around a GEMM


def value(node: Node) -> Any:
    """Its fake tensor."""
    return node.meta.get("val")


def add_call(like: Node, target: Any, args: tuple[Any, ...], fake: Any) -> Node:
    """A new node with this fake value, and with the provenance of `like`."""
    node = like.graph.call_function(target, args)
    node.meta = {key: x for key, x in like.meta.items() if key not in _OF_VALUE}
    node.meta["val"] = fake
    return node


def add_before(place: Node, target: Any, *args: Any) -> Node:
    """A new node, whose fake value comes from running the call."""
    values = torch.fx.map_arg(args, value)
    with place.graph.inserting_before(place), detect_fake_mode(values):
        return add_call(place, target, args, target(*values))


def sizes(node: Node, place: Node) -> list[Any]:
    """Its shape, as the argument of a reshape at that place."""
    shape = [x if isinstance(x, int) else -1 for x in value(node).shape]
    if shape.count(-1) <= 1:
        return shape
    return [x if x >= 0 else add_before(place, aten.sym_size.int, node, i) for i, x in enumerate(shape)]


def erase(nodes: Iterable[Node]) -> None:
    """Those that are no longer used, and what only they used, such as views, casts and padding."""
    for node in sorted(nodes, reverse=True):
        if not (node.users or node._erased):
            sources = node.all_input_nodes
            node.graph.erase_node(node)
            erase(x for x in sources if x.target in _DISPOSABLE)


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Without a guard on any symbol."""
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(statically_known_true(x == y) for x, y in pairs)


def same_shape(x: Node, y: Node) -> bool:
    return same_sizes(value(x).shape, value(y).shape)


def alike(x: Node, y: Node) -> bool:
    return value(x).dtype == value(y).dtype and same_shape(x, y)


def row_span(operand: Node, like: Node) -> str | None:
    """Whether an operand that broadcasts to `like` has "one" row or "all" of them. None if it has some."""
    rows = value(operand).shape[:-1]
    if same_sizes(rows, [1] * len(rows)):
        return "one"
    return "all" if same_sizes(rows, value(like).shape[:-1]) else None


def is_element(node: Node) -> bool:
    return node.target is operator.getitem


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def past_reshapes(node: Node) -> list[Node]:
    """The node, and the reshapes of it that keep its rows and that nothing else sees."""
    chain = [node]
    while (user := only_user(chain[-1])) and user.target in RESHAPES:
        if not same_sizes(value(user).shape[-1:], value(node).shape[-1:]):
            break
        chain.append(user)
    return chain


def before_reshapes(node: Node) -> Node:
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def unpadded_rows(product: Node) -> tuple[Node, Node] | None:
    """If Inductor has padded A's rows for cuBLAS: that A, and the slice that drops them again."""
    if product.target not in (aten.mm.default, aten.addmm.default):
        return None
    padded: Any = product.args[-2]
    trimmed = only_user(product)
    if not (
        padded.target is aten.constant_pad_nd.default and trimmed and trimmed.target is aten.slice.Tensor
    ):
        return None
    a, (*others, rows) = padded.args[:2]
    undone = others == [0, 0, 0] and rows > 0 and trimmed.args[1:] == (0, 0, -rows) and not trimmed.kwargs
    by_rows = value(a).stride(1) == 1  # else the padding is what aligns it
    return (a, trimmed) if undone and by_rows else None


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and not _writes(node)
    return pure or node.target is CONVERT


def _passes_on(node: Node) -> bool:
    return is_pointwise(node) or node.target in RESHAPES


def pointwise_sources(*nodes: Node) -> set[Node]:
    """The tensors that the pointwise operations and reshapes up to these nodes start from."""
    reached, sources = [*nodes], set()
    for x in reached:  # which grows
        if _passes_on(x) and len(reached) < len(nodes) + _MOST_SEARCHED:
            reached += [y for y in x.all_input_nodes if y not in reached and isinstance(value(y), Tensor)]
        elif x.target not in CONSTANTS:
            sources.add(x)
    return sources


def read_beside(node: Node) -> list[Node]:
    """The later tensors that the pointwise operations after this one start from too."""
    reached = [node]
    for x in reached:  # which grows
        if len(reached) < _MOST_SEARCHED:
            reached += [y for y in x.users if y not in reached and _passes_on(y)]
    return sorted(x for x in pointwise_sources(*reached) if x > node)


def _sums_rows(node: Node) -> bool:
    """Whether it only leads to sums over rows, such as a bias's gradient. Those get kernels of their own."""
    if node.target is aten.sum.dim_IntList:
        dims: Any = node.args[1]
        return bool(dims) and {-1, value(node.all_input_nodes[0]).ndim - 1}.isdisjoint(dims)
    return node.target in (*RESHAPES, CONVERT) and all(map(_sums_rows, node.users))


def is_generated(node: Node) -> bool:
    """Whether it is in a kernel that Inductor writes, and that could compute the node's inputs too."""
    if node.target in RESHAPES:
        return any(map(is_generated, node.users))
    tags = getattr(node.target, "tags", ())
    return (is_pointwise(node) or torch.Tag.reduction in tags) and not _sums_rows(node)


class Widened(NamedTuple):
    """A float32 value that is a 16-bit one, rearranged and multiplied by a number."""

    source: Node
    rearrangements: list[Node]
    scale: float


def widened(node: Node) -> Widened | None:
    if node.target is CONVERT:
        source = node.all_input_nodes[0]
        exact = value(source).dtype in (torch.float16, torch.bfloat16) and node.args[1] == torch.float32
        return Widened(source, [], 1.0) if exact else None
    scaled = node.target in (aten.mul.Tensor, aten.mul.Scalar) and isinstance(node.args[1], (int, float))
    if not (scaled or node.target in _REARRANGEMENTS) or (found := widened(node.all_input_nodes[0])) is None:
        return None
    if scaled:
        return found._replace(scale=found.scale * cast(float, node.args[1]))
    return found._replace(rearrangements=[*found.rearrangements, node])


def origin(node: Node) -> Hashable:
    """Equal for nodes that are the same views and casts of one tensor. Inference graphs repeat those."""
    if node.target not in _LAYOUTS:
        return node
    return node.target, origin(node.all_input_nodes[0]), str(node.args[1:])


def share_memory(a: Node, b: Node) -> bool:
    """Whether one is a view of the other, or both of a third, as in `x @ x.mT`."""
    return value(a).untyped_storage() is value(b).untyped_storage()


def path_from_input(node: Node) -> list[Node] | None:
    """The views and casts that lead to the node from an input of the graph, such as a weight."""
    if node.op in ("placeholder", "get_attr"):
        return []
    if node.target not in _LAYOUTS or len(node.all_input_nodes) > 1:
        return None
    path = path_from_input(node.all_input_nodes[0])
    return None if path is None else [*path, node]


def _writes(node: Node) -> bool:
    """Whether a GEMM may not be moved past it."""
    schema = getattr(node.target, "_schema", None)
    return schema.is_mutable if schema else node.op == "call_function" and "functional" in str(node.target)


def mutation_counts(graph: Graph) -> dict[Node, int]:
    """How many nodes up to each one write to memory."""
    return dict(zip(graph.nodes, itertools.accumulate(map(_writes, graph.nodes)), strict=True))
