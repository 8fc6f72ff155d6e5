"""The host's side of the kernels' C structs. The compiler checks each layout against the kernel's own."""

import ctypes
import operator
from collections.abc import Iterator
from typing import Any

from gemmery.values.launches import Parameter, Patch
from gemmery.values.space import round_up

I32, U32, I64, F32, POINTER = ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64, ctypes.c_float, ctypes.c_uint64


class Struct(ctypes.Structure):
    """Fields that are left out or None are zero. Unlike ctypes, it refuses a number that does not fit.

    In place of a value any field may be given a patch, which a replay fills in.
    """

    alignment_bytes = 1  # where the kernel asks for more than the fields need
    patches: tuple[tuple[int, Patch], ...] = ()

    def __init__(self, **values: Any) -> None:
        self.fill(**values)

    def fill(self, **values: Any) -> None:
        types = {name: kind for name, kind, *_ in self._fields_}
        for name, value in values.items():
            setattr(self, name, self._stored(types[name], value, name, getattr(type(self), name).offset))

    def _stored(self, kind: Any, value: Any, name: str, at: int) -> Any:
        if isinstance(value, Patch):
            self.patches += ((at, value),)
        if value is None or (isinstance(value, Patch) and not isinstance(value, int)):
            return kind()
        if issubclass(kind, ctypes.Array):
            item, size = kind._type_, ctypes.sizeof(kind._type_)
            return kind(*(self._stored(item, x, name, at + i * size) for i, x in enumerate(value)))
        if issubclass(kind, Struct):
            self.patches += tuple((at + offset, patch) for offset, patch in value.patches)
            return value
        number = int(value)
        if kind(number).value != number:
            raise OverflowError(f"{name} = {number} does not fit the kernel's argument")
        return number

    @classmethod
    def like(cls, other: "Struct", **changes: Any) -> "Struct":
        """A copy of one that has no patches."""
        (copy := cls.from_buffer_copy(other)).fill(**changes)
        return copy

    @classmethod
    def size_bytes(cls) -> int:
        return round_up(ctypes.sizeof(cls), cls.alignment_bytes)

    def __bytes__(self) -> bytes:
        return bytes(memoryview(self)).ljust(self.size_bytes(), b"\0")

    def parameter(self) -> Parameter:
        return Parameter(bytes(self), self.patches)


def struct(name: str, alignment_bytes: int = 1, /, **fields: Any) -> Any:
    """The type that mirrors the kernel's struct of this name."""
    return type(name, (Struct,), {"_fields_": list(fields.items()), "alignment_bytes": alignment_bytes})


def layout_checks(kind: Any) -> Iterator[str]:
    """A `static_assert` for the struct's size and each field's place and size, in nested structs too."""
    name = kind.__name__
    yield f'static_assert(sizeof({name}) == {kind.size_bytes()}, "the host has another {name}");'
    for field, field_type in kind._fields_:
        offset, size = operator.attrgetter("offset", "size")(getattr(kind, field))
        yield (
            f"static_assert(OFFSET_OF({name}, {field}) == {offset} && sizeof({name}::{field}) == {size},"
            f' "the host has another {name}::{field}");'
        )
        while issubclass(field_type, ctypes.Array):
            field_type = field_type._type_
        if issubclass(field_type, Struct):
            yield from layout_checks(field_type)


TENSOR_MAP = I64 * 16
Strides = struct("Strides", batch=I64, row=I64, col=I64)
Divisor = struct("Divisor", value=U32, multiplier=U32, shift=U32)


def strides(values: tuple[int, int, int]) -> Struct:
    batch, row, col = values
    return Strides(batch=batch, row=row, col=col)


def divisor(value: int) -> Struct:
    """Granlund and Montgomery's: n // value == (((n * multiplier) >> 32) + n) >> shift."""
    value = int(value)
    shift = (value - 1).bit_length()
    return Divisor(value=value, multiplier=(((1 << shift) - value) << 32) // value + 1, shift=shift)
