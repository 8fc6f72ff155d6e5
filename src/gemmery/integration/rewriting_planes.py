"""Of the Inductor pass: the two products that read a float32 gradient split it into planes once."""

import secrets
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch.fx import Graph, Node

from gemmery.integration import graphs
from gemmery.integration.graphs import aten, value
from gemmery.ops import compiled


def _untransposed(x: Node) -> tuple[Node, bool]:
    if x.target is aten.permute.default and tuple(x.args[1]) == (1, 0):  # type: ignore[arg-type]
        source, transposed = _untransposed(x.all_input_nodes[0])
        return source, not transposed
    return x, False


def rewrite(graph: Graph, calls: Sequence[Node]) -> None:
    if not graphs.is_backward(graph):
        return
    stretch, readers = graphs.stretches(graph), defaultdict[Hashable, list[tuple[Node, int, bool]]](list)
    for call in (x for x in calls if x.target is torch.ops.gemmery.run.default):
        for index, operand in enumerate(call.args[:2]):
            if isinstance(operand, Node) and value(operand).dtype == torch.float32:
                source, transposed = _untransposed(operand)
                readers[graphs.origin(source), stretch[call]].append((call, index, transposed))
    for found in readers.values():
        free = [x for x in found if compiled.PAIR not in x[0].meta]
        if len(free) == 2 and free[0][0] is not free[1][0]:
            name = secrets.token_hex(8)
            for call, index, transposed in free:
                call.meta[compiled.PAIR] = name, index, transposed
