"""A straight line of calls. A view is no call: each argument says where it lies in its buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from gemmery.runtime.device import contiguous_strides


class Obstacle(Exception):
    """The message says what a CUDA graph cannot do."""


@dataclass(eq=False)
class Buffer:
    """One allocation. A call makes it, unless `given` is a tensor that lies in it."""

    device: torch.device
    given: Tensor | None = None


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along a dimension of size 1
    offset: int

    @classmethod
    def of(cls, x: Tensor, buffer: Buffer) -> "View":
        strides = tuple(stride if size != 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
        return cls(buffer, x.dtype, tuple(x.shape), strides, int(x.storage_offset()))

    def within(self, x: Tensor) -> Tensor:
        """As a tensor, in the memory that `x` lies in."""
        usual = contiguous_strides(self.shape)
        strides = [x if size != 1 else y for size, x, y in zip(self.shape, self.strides, usual, strict=True)]
        return x.new_empty(0, dtype=self.dtype).set_(x.untyped_storage(), self.offset, self.shape, strides)

    def allocate(self) -> Tensor:
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )
        return self.within(torch.empty(max(0, last + 1), dtype=self.dtype, device=self.buffer.device))


def leaves(nested: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return [x for x in found if isinstance(x, kind)]


class Node(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[View | None]  # None for a tensor that lies in an earlier buffer
    changed: Sequence[Buffer] = ()
    autocast: torch.dtype | None = None  # an operator is recorded below autocast, but a layer above it

    @property
    def buffers(self) -> set[Buffer]:
        """Those of its arguments."""
        return {x.buffer for x in leaves((self.args, self.kwargs), View)}


def autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    """Without its cache, whose copies of weights would not follow them."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def last_uses(nodes: Sequence[Node]) -> dict[Buffer, int]:
    return {buffer: i for i, node in enumerate(nodes) for buffer in node.buffers}


def without_dead_code(nodes: Sequence[Node]) -> list[Node]:
    """A program's results are what it changes in place."""
    live, needed = [], set[Buffer]()
    for node in reversed(nodes):
        if node.changed or any(x and x.buffer in needed for x in node.results):
            live.append(node)
            needed |= node.buffers
    return live[::-1]


def run(nodes: Sequence[Node], device: torch.device) -> None:
    last, made = last_uses(nodes), dict[Buffer, Tensor]()

    def tensor(x: Any) -> Any:
        if not isinstance(x, View):
            return x
        return x.within(made[x.buffer] if x.buffer.given is None else x.buffer.given)

    for i, node in enumerate(nodes):
        args, kwargs = map_aggregate((node.args, node.kwargs), tensor)
        with autocast(device, node.autocast):
            results = leaves(node.function(*args, **kwargs), Tensor)
        for view, x in zip(node.results, results, strict=True):
            if view and view.buffer in last:
                # Later views count on the recorded layout, which a merged call need not have.
                made[view.buffer] = x if View.of(x, view.buffer) == view else view.allocate().copy_(x)
        for buffer in node.buffers:
            if last[buffer] == i:
                made.pop(buffer, None)
