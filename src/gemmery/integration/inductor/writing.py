"""Has Inductor write to memory what it would compute again for each reader, where that takes longer."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from gemmery.integration.inductor import graphs
from gemmery.integration.inductor.graphs import aten, value
from gemmery.runtime.inductor_private import size_hint, stride_forcer

_VIEWS = (*graphs.RESHAPES, aten.unsqueeze.default, aten.expand.default)
_LEAST_REPEATS = 2**21  # of a cosine, which take about as long as a launch


def _write(node: Node) -> None:
    x, users, place = value(node), [*node.users], node.next
    if x.ndim and _elements(node) and x.is_contiguous():
        width = x.shape[-1] if isinstance(x.shape[-1], int) else 1
        rows = graphs.add_before(place, aten.reshape.default, node, [-1, width])
        written = graphs.add_before(place, stride_forcer(), rows, [width, 1])
        shaped = graphs.add_before(place, aten.reshape.default, written, graphs.sizes(node, place))
        node.replace_all_uses_with(shaped, users.__contains__)


def write_residual(result: Node) -> None:
    """The sum that a GEMM's result goes into. Each norm would twice add up several layers' results."""
    total = graphs.only_user(graphs.past_reshapes(result)[-1])
    if total and total.target is aten.add.Tensor and len(total.users) > 1:
        _write(total)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.target in _VIEWS:
            yield from _readers(user)
        elif graphs.is_pointwise(user):
            yield user


def _elements(node: Node) -> int:
    return size_hint(value(node).numel()) or 0


def write_tables(graph: Graph) -> None:
    """Of sines and cosines. A rotary embedding's would be computed for every head of every Q and K."""
    for table in [node for node in graph.nodes if node.target in (aten.cos.default, aten.sin.default)]:
        while (
            (user := graphs.only_user(table)) and graphs.is_pointwise(user) and graphs.same_shape(user, table)
        ):
            table = user
        if sum(_elements(x) - _elements(table) for x in _readers(table)) >= _LEAST_REPEATS:
            _write(table)
