"""The kernels' argument structs, as ctypes structures that are read from their C++ declarations."""

import ctypes
import functools
import re
from typing import Any

from gemmery.families.cuda.source import cuda_files
from gemmery.values.launches import Parameter, Patch
from gemmery.values.space import round_up

Fields = dict[str, Any]  # the values of a nested struct
_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "float": ctypes.c_float,
    "TensorMap": ctypes.c_int64 * 16,
}


class Struct(ctypes.Structure):
    """Fields that are left out or None are zero. Unlike ctypes, it refuses a number that does not fit.

    A nested struct is given as a dict or a tuple. Any field may be given a patch, which a replay fills in.
    """

    size_bytes: int  # with the padding that a tensor map's alignment adds
    patches: tuple[tuple[int, Patch], ...] = ()

    def __init__(self, **values: Any) -> None:
        self.fill(**values)

    def fill(self, **values: Any) -> None:
        self._write(type(self), values, "", 0)

    def _write(self, kind: Any, value: Any, name: str, at: int) -> None:
        if isinstance(value, Patch):
            self.patches += ((at, value),)
        if value is None or (isinstance(value, Patch) and not isinstance(value, int)):
            return
        if issubclass(kind, ctypes.Array):
            offsets = range(at, at + ctypes.sizeof(kind), ctypes.sizeof(kind._type_))
            for i, x in enumerate(value):
                self._write(kind._type_, x, name, offsets[i])
        elif issubclass(kind, Struct):
            types = {field: of for field, of, *_ in kind._fields_}
            for field, x in value.items() if isinstance(value, dict) else zip(types, value, strict=True):
                self._write(types[field], x, field, at + getattr(kind, field).offset)
        elif kind(int(value)).value == int(value):
            kind.from_buffer(self, at).value = int(value)
        else:
            raise OverflowError(f"{name} = {value} does not fit the kernel's argument")

    def parameter(self) -> Parameter:
        return Parameter(bytes(self).ljust(self.size_bytes, b"\0"), self.patches)


@functools.cache
def struct(name: str, folder: str, **lengths: int) -> Any:
    """`lengths` are the constants in its arrays' sizes. Its fields end at the first blank line."""
    sources = "".join([*cuda_files(folder.rpartition("/")[0]).values(), *cuda_files(folder).values()])
    *_, body = re.findall(rf"\nstruct {name} {{\n(.*?)\n(?:\n|}};)", sources, re.DOTALL)
    fields = []
    for base, declarators in re.findall(r"(?:const )?(\w+)(.*);", re.sub("//.*", "", body)):
        item = ctypes.c_uint64 if "*" in declarators else _TYPES.get(base) or struct(base, folder, **lengths)
        for field, size in re.findall(r"(\w+)(?:\[(.+?)\])?", declarators):
            length = sum(int(lengths.get(term, term)) for term in re.findall(r"\w+", size))
            fields.append((field, item * length if size else item))
    kind: Any = type(name, (Struct,), {"_fields_": fields})
    kind.size_bytes = round_up(ctypes.sizeof(kind), 64 if "TensorMap" in body else 1)
    return kind


def divisor(value: int) -> Fields:
    """Granlund and Montgomery's: n // value == (((n * multiplier) >> 32) + n) >> shift."""
    value = int(value)
    shift = (value - 1).bit_length()
    return Fields(value=value, multiplier=(((1 << shift) - value) << 32) // value + 1, shift=shift)
