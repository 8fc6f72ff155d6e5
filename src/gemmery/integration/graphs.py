"""Reads an FX graph of ATen operators: what follows a product, and which products share an input."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmery.ops.activations import identify

aten, prims = torch.ops.aten, torch.ops.prims
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_CONVERT = prims.convert_element_type.default
_LAYOUTS = (*RESHAPES, aten.permute.default, aten.t.default, aten.slice.Tensor, _CONVERT)
_REARRANGEMENTS = (*RESHAPES, aten.permute.default, aten.expand.default, aten.clone.default)
DISPOSABLE = (*_LAYOUTS, *_REARRANGEMENTS, aten.constant_pad_nd.default, aten.mm.default, aten.addmm.default)
_GENERATED = {torch.Tag.pointwise, torch.Tag.reduction}
_LONGEST_ACTIVATION = 24  # in nodes


def value(node: Node) -> Any:
    """Its fake tensor."""
    return node.meta.get("val")


def add_call(like: Node, target: Any, args: tuple[Any, ...], fake: Any) -> Node:
    """A new node with this fake value, and with the provenance of `like`."""
    node = like.graph.call_function(target, args)
    node.meta = {key: x for key, x in like.meta.items() if key not in ("tensor_meta", "eager_input_vals")}
    node.meta["val"] = fake
    return node


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Without a guard on any symbol."""
    return len(left) == len(right) and all(
        statically_known_true(x == y) for x, y in zip(left, right, strict=True)
    )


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
    if (
        padded.target is not aten.constant_pad_nd.default
        or not trimmed
        or trimmed.target is not aten.slice.Tensor
    ):
        return None
    a, (*others, rows) = padded.args[:2]
    undone = others == [0, 0, 0] and rows > 0 and trimmed.args[1:] == (0, 0, -rows) and not trimmed.kwargs
    by_rows = value(a).stride(1) == 1  # else the padding is what aligns it
    return (a, trimmed) if undone and by_rows else None


def other_operand(node: Node, operator: Any) -> tuple[Node, Node] | None:
    """The node's only use and `other`, if that is `operator(node, other)` or the reverse, in one dtype."""
    user = only_user(node)
    if user is None or user.target is not operator or user.kwargs or len(user.args) != 2:
        return None
    other = user.args[user.args[0] is node]
    if other is node or not (isinstance(other, Node) and isinstance(value(other), Tensor)):
        return None
    alike = (value(other).dtype, value(other).device) == (value(node).dtype, value(node).device)
    return (user, other) if alike and same_sizes(value(user).shape, value(node).shape) else None


def is_pointwise(node: Node, dtype: torch.dtype) -> bool:
    if node.target is _CONVERT:
        return node.args[1] in (dtype, torch.float32)
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def feeds_generated_kernel(node: Node) -> bool:
    """Whether Inductor writes a kernel that reads the node, and so could compute it there for nothing."""
    return any(
        feeds_generated_kernel(user)
        if user.target in RESHAPES
        else user.target is _CONVERT or not _GENERATED.isdisjoint(getattr(user.target, "tags", ()))
        for user in node.users
    )


def _identify(start: Node, nodes: list[Node]) -> str | None:
    return identify(lambda x: evaluate(nodes, {start: x}))


def activation_after(start: Node) -> tuple[str, list[Node]] | None:
    """An activation of the node, and its nodes. It is known by its values, however PyTorch decomposed it."""
    dtype, inside = value(start).dtype, [start]
    for node in inside:  # which grows, and stays in topological order
        for user in node.users:
            ready = user not in inside and all(x in inside for x in user.all_input_nodes)
            if ready and len(inside) <= _LONGEST_ACTIVATION and is_pointwise(user, dtype):
                inside.append(user)
    for count in range(len(inside), 1, -1):
        *inner, last = nodes = inside[:count]
        closed = all(user in nodes for node in inner for user in node.users)
        if closed and value(last).dtype == dtype and (name := _identify(start, nodes[1:])):
            return name, nodes[1:]
    return None


def evaluate(nodes: list[Node], leaves: dict[Node, Tensor]) -> Tensor:
    """The last of some elementwise nodes, without their casts and reshapes."""
    values: dict[Any, Any] = dict(leaves)
    for node in nodes:
        if node.target is _CONVERT or node.target in RESHAPES:
            values[node] = values[node.args[0]]
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[nodes[-1]]


class Widened(NamedTuple):
    """A float32 value that is a 16-bit one, rearranged and multiplied by a number."""

    source: Node
    rearrangements: list[Node]
    scale: float


def widened(node: Node) -> Widened | None:
    if node.target is _CONVERT:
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
    """Whether a product may not be moved past it."""
    schema = getattr(node.target, "_schema", None)
    return schema.is_mutable if schema else node.op == "call_function" and "functional" in str(node.target)


def stretches(graph: Graph) -> dict[Node, int]:
    """Nodes of one stretch have no write to memory between them."""
    return dict(zip(graph.nodes, itertools.accumulate(map(_writes, graph.nodes)), strict=True))
