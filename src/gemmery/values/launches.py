"""Launch lists: what a plan runs, as data that needs no GPU and belongs to no thread.

A list is a sequence of steps, each one launch of a kernel. Whatever differs from call to call is a patch: a
place among the kernel's parameters that `runtime/replay.py` fills in. Plans made of plans concatenate their
children's lists, once `rebound` has put them in terms of their own operands.
"""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from gemmery.values.space import round_up

Dim3 = tuple[int, int, int]
TENSOR_MAP_BYTES = 128
ONE = -1  # the index of a scalar that is always 1
_WORKSPACE_ALIGNMENT_BYTES = 512  # as PyTorch's allocator has


@dataclass(frozen=True, eq=False)
class Workspace:
    """Memory that lasts from the first step that names it to the last. Later ones may then reuse it."""

    size_bytes: int


class Address(NamedTuple):
    buffer: Any  # the role of one of the problem's operands, or a `Workspace`
    offset_bytes: int = 0

    @classmethod
    def of(cls, place: "Place") -> "Address":
        return place if isinstance(place, Address) else cls(place)


Place = Address | Workspace | str


class Rows(int):
    """A number that follows from M. As an int it has its value at the M that its list was built for."""

    count: int
    derive: Callable[[int], int]

    def __new__(cls, count: int, derive: Callable[[int], int] = int) -> "Rows":
        self = super().__new__(cls, derive(count))
        self.count, self.derive = count, derive
        return self

    def without(self, missing_rows: int) -> int:
        return self.derive(self.count - missing_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (int(self),)  # a compiler's process needs no `derive`, which pickle might refuse


def without(missing_rows: int, numbers: Iterable[int]) -> tuple[Any, ...]:
    """These numbers, for a replay with that many rows fewer than its list was built for."""
    return tuple(x.without(missing_rows) if isinstance(x, Rows) else x for x in numbers)


class TensorMap(NamedTuple):
    """A TMA descriptor, innermost dimension first.

    Boxes are swizzled over 128 bytes, and whatever lies outside `shape` reads as zero and is never written.
    One whose box has no rows is left out.
    """

    address: Address
    element: str  # a CUtensorMapDataType, without its prefix
    shape: Dim3
    strides_bytes: tuple[int, int]
    box: Dim3
    clears_bit_85: bool = False  # see runtime/triton_driver.py


class Scalar(NamedTuple):
    """One of the numbers that a call passes."""

    position: int
    code: str = "f"  # as in the module `struct`


class Counter(NamedTuple):
    """The index of a tile counter, as an int32."""

    for_stream: Callable[[int], int]


Patch = Address | TensorMap | Scalar | Counter | Rows  # the last as an int32


class Parameter(NamedTuple):
    data: bytes
    patches: tuple[tuple[int, Patch], ...] = ()  # each with its offset in `data`

    @classmethod
    def of(cls, code: str, value: Any) -> "Parameter":
        """A number or a patch, of the type that has this code in the module `struct`."""
        if isinstance(value, Patch) and (code == "i" or not isinstance(value, Rows)):
            return cls(bytes(struct.calcsize(code)), ((0, value),))
        return cls(struct.pack(code, value))


def laid_out(values: Iterable[bytes]) -> tuple[bytes, list[int]]:
    """A kernel's parameters one after another, and the offset of each. Tensor maps are aligned to 64."""
    data, offsets = b"", []
    for value in values:
        offsets.append(round_up(len(data), min(64, len(value) & -len(value))))
        data = data.ljust(offsets[-1], b"\0") + value
    return data, offsets


class Source(Hashable, Protocol):
    def cubin(self) -> bytes: ...


class GraphPlacement(Protocol):
    """Chooses where a step goes in a CUDA graph that is being captured."""

    @property
    def prefetcher(self) -> "CudaStep":
        """The kernel that it may add to the graph, for a step that streams anything."""

    def place(self, kernel: Any, streamed: list[tuple[int, int]]) -> None: ...


Rebind = Callable[[Any], Any]  # from a patch to the one that takes its place


@dataclass(frozen=True)
class CudaStep:
    source: Source
    name: str
    grid: Dim3
    threads: int
    parameters: tuple[Parameter, ...]
    shared_bytes: int = 0
    cluster: Dim3 = (1, 1, 1)
    # Programmatic dependent launch: it may start before the previous kernel ends, and waits for that itself.
    overlaps: bool = True
    placement: GraphPlacement | None = None
    streamed: tuple[tuple[Address, int], ...] = ()  # weights worth prefetching, with their sizes in bytes
    spare_rows: int = 0  # how many of M may be missing, once every `Rows` among its numbers has followed

    @property
    def kernel(self) -> Hashable:
        """Equal for steps that need the same compilation."""
        return self.source

    @cached_property
    def patches(self) -> list[tuple[int, Patch]]:
        """In order, with their offsets once the parameters are laid out."""
        placed = zip(laid_out(x.data for x in self.parameters)[1], self.parameters, strict=True)
        return sorted((first + at, patch) for first, x in placed for at, patch in x.patches)

    @property
    def addresses(self) -> Iterator[Address]:
        patches = (patch for x in self.parameters for _, patch in x.patches)
        return (x for patch in patches if isinstance(x := getattr(patch, "address", patch), Address))

    def rebound(self, new: Rebind) -> "CudaStep":
        parameters = (Parameter(data, tuple((at, new(x)) for at, x in own)) for data, own in self.parameters)
        streamed = tuple((new(address), size_bytes) for address, size_bytes in self.streamed)
        return replace(self, parameters=tuple(parameters), streamed=streamed)


@dataclass(frozen=True)
class TritonStep:
    call: Any  # a `runtime.triton_kernel.Call`, whose method `on` makes this
    addresses: tuple[Address, ...]
    scalars: tuple[Scalar, ...]
    spare_rows: int = 0

    @property
    def kernel(self) -> Hashable:
        return self.call.kernel

    def rebound(self, new: Rebind) -> "TritonStep":
        return replace(self, addresses=tuple(map(new, self.addresses)), scalars=tuple(map(new, self.scalars)))


Step = CudaStep | TritonStep
Steps = Sequence[Step]


def rebound(steps: Steps, places: Mapping[Any, Any], scalars: Mapping[int, int] | None = None) -> list[Step]:
    """The same launches with these places for those buffers, and these new positions for those scalars."""

    def new(patch: Patch) -> Patch:
        if isinstance(patch, Address) and patch.buffer in places:
            buffer, offset_bytes = Address.of(places[patch.buffer])
            return Address(buffer, offset_bytes + patch.offset_bytes)
        if isinstance(patch, TensorMap):
            return patch._replace(address=new(patch.address))  # type: ignore[arg-type]
        if scalars and isinstance(patch, Scalar):
            return patch._replace(position=scalars.get(patch.position, patch.position))
        return patch

    return [step.rebound(new) for step in steps]


def sparing(rows: int, steps: Steps) -> list[Step]:
    return [replace(step, spare_rows=rows) for step in steps]


def lay_out(steps: Steps) -> tuple[dict[Workspace, int], int]:
    """Each workspace's offset in one allocation, and its size. The largest go first, into the lowest gap."""
    lives: dict[Workspace, range] = {}
    for i, step in enumerate(steps):
        for buffer in (x.buffer for x in step.addresses if isinstance(x.buffer, Workspace)):
            lives[buffer] = range(lives[buffer].start if buffer in lives else i, i + 1)
    taken: dict[Workspace, tuple[int, int]] = {}
    for buffer in sorted(lives, key=lambda x: -x.size_bytes):
        life, start = lives[buffer], 0
        size_bytes = round_up(max(buffer.size_bytes, 1), _WORKSPACE_ALIGNMENT_BYTES)
        for low, high in sorted(taken[x] for x in taken if lives[x].start in life or life.start in lives[x]):
            if low < start + size_bytes:
                start = max(start, high)
        taken[buffer] = start, start + size_bytes
    return {x: start for x, (start, _) in taken.items()}, max((end for _, end in taken.values()), default=0)
