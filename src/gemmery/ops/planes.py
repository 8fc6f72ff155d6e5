"""The two backward GEMMs of a float32 layer both read its gradient, and split it into planes once."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gemmery.ops.operation import Inputs
from gemmery.runtime import torch_private
from gemmery.runtime.replay import Call

# Of autograd's nodes, those that change no tensor between two GEMMs unless its version says so.
_NODES = {f"{name}Backward0" for name in ("Mm", "Addmm", "Bmm", "Baddbmm")}
_NODES |= {"_AddmmBackward", "gemmery::runBackward"}


class _Thread(threading.local):
    def __init__(self) -> None:
        # The planes that the last GEMM left, each with its operand, whose memory no other tensor may get.
        self.left: dict[Hashable, tuple[Tensor, Tensor]] = {}


_thread = _Thread()


def _has_two_gemms(node: Any) -> bool:
    return node.name() in _NODES and sum(x is not None for x, _ in node.next_functions) > 1


def sharing(
    alone: Callable[[], Call],
    planes: dict[int, tuple[Hashable, int]],
    on_planes: Callable[[frozenset[int]], Call],
) -> Call:
    """`planes` has each split input's layout and size in bytes, by its index.

    `on_planes(ready)` takes those inputs' planes before all inputs, and fills the ones that are not ready.
    """
    alone, on_planes = functools.cache(alone), functools.cache(on_planes)  # each takes a millisecond to build

    def call(inputs: Inputs, out: None, *scalars: float) -> Any:
        node = torch_private.backward_node()
        if node is None or not _has_two_gemms(node) or any(inputs[i].is_inference() for i in planes):
            return alone()(inputs, out, *scalars)
        where, left = (node, torch_private.raw_stream(inputs[0].device.index)), _thread.left
        keys = {
            i: (where, inputs[i].data_ptr(), torch_private.version(inputs[i]), layout)
            for i, (layout, _) in planes.items()
        }
        ready = {i: left[key][0] for i, key in keys.items() if key in left}
        left.clear()
        copies = {
            i: ready[i] if i in ready else inputs[i].new_empty(size_bytes, dtype=torch.uint8)
            for i, (_, size_bytes) in planes.items()
        }
        result = on_planes(frozenset(ready))((*copies.values(), *inputs), out, *scalars)
        if not ready:
            left.update({key: (copies[i], inputs[i]) for i, key in keys.items()})
            torch_private.after_backward_pass(left.clear)
        return result

    return call
