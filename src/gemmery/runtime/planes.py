"""Lets the products that read one float32 operand share its planes, so that it is split only once."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.runtime import device as devices
from gemmery.runtime import torch_private


class _Thread(threading.local):
    shared: "SharedPlanes | None" = None
    backward_pass = -1
    waiting: dict[Hashable, Any]


thread = _Thread()


class _Split(NamedTuple):
    operand: Tensor  # held, so that its memory goes to no other tensor
    version: int
    planes: Tensor


class SharedPlanes:
    """In its `with` blocks a product leaves its operands' planes here, and uses those that it finds.

    Its owner must know that no operand changes behind autograd's back from one product to the next.
    """

    def __init__(self) -> None:
        self._splits: dict[tuple[int, Hashable], _Split] = {}

    def __enter__(self) -> "SharedPlanes":
        self._before, thread.shared = thread.shared, self
        return self

    def __exit__(self, *_: object) -> None:
        thread.shared = self._before

    def get(self, operand: Tensor, layout: Hashable) -> Tensor | None:
        address = operand.data_ptr()
        if (found := self._splits.get((address, layout))) is None:
            return None
        # Sharding frees a tensor's memory while the tensor lives.
        unchanged = (
            found.operand.data_ptr() == address and torch_private.version(found.operand) == found.version
        )
        return found.planes if unchanged else None

    def put(self, operand: Tensor, layout: Hashable, planes: Tensor) -> None:
        if not operand.is_inference():  # it has no version
            self._splits[operand.data_ptr(), layout] = _Split(operand, torch_private.version(operand), planes)

    def keep(self, *operands: Tensor) -> None:
        """Drops the planes of all others."""
        addresses = {x.data_ptr() for x in operands}
        self._splits = {key: found for key, found in self._splits.items() if key[0] in addresses}

    def leave_in(self, ctx: Any, saved: Iterable[Tensor | None]) -> None:
        """Keeps the planes of saved activations for the backward pass, unless memory is precious.

        A parameter's are not kept, since a program may change it through `.data` between the two passes.
        """
        if not self._splits or torch_private.saved_tensors_are_hooked() or devices.capturing():
            return
        activations = [x for x in saved if x is not None and not _is_parameter(x)]
        self.keep(*activations)
        if self._splits and _half_is_free(activations[0].device):
            ctx.planes = self


def taken_from(ctx: Any) -> SharedPlanes:
    """For the products of a backward pass. A graph's replays must not rely on planes made outside it."""
    left = vars(ctx).pop("planes", None)
    return SharedPlanes() if left is None or devices.capturing() else left


def _is_parameter(x: Tensor) -> bool:
    return isinstance(x if x._base is None else x._base, torch.nn.Parameter)


def _half_is_free(device: torch.device) -> bool:
    """PyTorch's own allocator holds on to its peak, so this speaks for all of a step that has run before."""
    if torch.cuda.get_allocator_backend() != "native":
        return False
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return 2 * (total_bytes - free_bytes) <= total_bytes * torch.cuda.get_per_process_memory_fraction(device)


def waiting() -> dict[Hashable, Any]:
    """Where the first of two products leaves planes for the second. It lasts for this backward pass."""
    if (now := torch_private.backward_pass()) < 0:
        return {}
    if now != thread.backward_pass:
        thread.backward_pass, thread.waiting = now, {}
        torch_private.after_backward_pass(thread.waiting.clear)
    return thread.waiting
