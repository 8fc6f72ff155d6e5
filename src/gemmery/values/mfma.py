"""AMD's matrix instructions, D = A @ B + C, and where a wave keeps each element of their operands."""

import functools
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gemmery.values import dtypes

LANES = 64
SIZES = (16, 32)
OPERANDS = ("A", "B", "C")  # D lies as C does


class Place(NamedTuple):
    lane: int
    register: int  # of 32 bits, counted from the operand's first
    bit: int = 0  # the lowest


@dataclass(frozen=True)
class Layout:
    """How a wave holds a matrix. Neighbouring lanes take neighbouring lines of it, and the 64 / `lines`
    groups of lanes that this makes take turns along the lines, `run` elements at a time."""

    lines: int
    length: int
    by_rows: bool  # a line is a row, and else a column
    run: int
    bits: int  # of an element

    def __post_init__(self) -> None:
        if LANES % self.lines or self.length % (self.run * self._groups):
            raise ValueError(f"{self} does not fill a wave evenly")

    @property
    def _groups(self) -> int:
        return LANES // self.lines

    @property
    def shape(self) -> tuple[int, int]:
        return (self.lines, self.length) if self.by_rows else (self.length, self.lines)

    @property
    def registers(self) -> int:
        return self.lines * self.length * self.bits // (32 * LANES)

    def places(self) -> Iterator[Place]:
        for lane in range(LANES):
            yield from (Place(lane, *divmod(bit, 32)) for bit in range(0, 32 * self.registers, self.bits))

    def element(self, place: Place) -> tuple[int, int]:
        """The row and column of what starts at `place`."""
        index, stray_bits = divmod(32 * place.register + place.bit, self.bits)
        if stray_bits or not (0 <= place.lane < LANES and 0 <= index < self.length // self._groups):
            raise IndexError(f"no element starts at {place}")
        (group, line), (own_turn, offset) = divmod(place.lane, self.lines), divmod(index, self.run)
        along = (own_turn * self._groups + group) * self.run + offset
        return (line, along) if self.by_rows else (along, line)


@dataclass(frozen=True)
class Mfma:
    name: str
    arch: str
    size: int  # M and N
    k: int
    a: tuple[str, ...]  # the dtypes that A may have, with "tf32" as one
    b: tuple[str, ...]
    cycles: int

    def __post_init__(self) -> None:
        if self.size not in SIZES or f"_{self.shape}" not in self.name:
            raise ValueError(f"{self.name} does not have the shape {self.shape}")

    @property
    def shape(self) -> str:
        return f"{self.size}x{self.size}x{self.k}"

    @property
    def c(self) -> str:
        return dtypes.accumulator(self.a[0])

    @property
    def flops_per_cycle(self) -> int:
        """Of a compute unit, which has four matrix cores."""
        return 4 * 2 * self.size**2 * self.k // self.cycles

    def layout(self, operand: str) -> Layout:
        """Of one of OPERANDS. A run is 16 bytes at most, and a float64 sum makes one by itself."""
        if operand == "C":
            bits = 8 * dtypes.BYTES[self.c]
            return Layout(self.size, self.size, by_rows=False, run=4 if bits == 32 else 1, bits=bits)
        bits = 32 if self.a == ("tf32",) else 8 * dtypes.BYTES[self.a[0]]
        run = min(self.k * self.size // LANES, 128 // bits)
        return Layout(self.size, self.k, by_rows=operand == "A", run=run, bits=bits)


@functools.cache
def instructions() -> tuple[Mfma, ...]:
    chips = tomllib.loads(Path(__file__).with_name("mfma.toml").read_text(encoding="utf-8"))
    return tuple(
        Mfma(name, arch, **row | {side: tuple(row.get(side, row["a"]).split()) for side in "ab"})
        for arch, rows in chips.items()
        for name, row in rows.items()
    )


@functools.cache
def find(arch: str, a: str, b: str) -> tuple[Mfma, ...]:
    """The chip's instructions that multiply these two dtypes as they are, the smaller first."""
    return tuple(x for x in instructions() if x.arch == arch and a in x.a and b in x.b)
