"""How much of a product's weights to fetch into L2 while the short kernels before it leave DRAM idle."""

from typing import NamedTuple

from gemmery.families.hopper.factors import Factor, factors, packed_bytes
from gemmery.families.hopper.tiling import Tiling
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

PIECE_BYTES = 8192  # shorter requests cannot be issued fast enough
_SM_BYTES_PER_CYCLE = 128
_KERNEL_US = 1.4  # about the least that a kernel takes in a graph
# Asking for more slows the short kernels, and L2 drops what DRAM cannot keep up with.
_DRAM_SHARE, _L2_SHARE = 0.6, 0.5
# A branch of the graph costs about half a microsecond, which less than this would not win back.
_LEAST_BYTES = 8_000_000


class Warming(NamedTuple):
    """The blocks and the arguments of warm.cu, for each factor."""

    blocks: int
    period_bytes: int
    pieces: int


def _dense_bytes(x: Factor) -> int:
    """Its size, or 0 if it has gaps or repeats."""
    row_bytes = x.cols * x.source.element_bytes
    dense = x.pitch_bytes == row_bytes and x.batch_pitch_bytes == x.rows * row_bytes
    return dense * x.batches * x.batch_pitch_bytes


def _side_bytes(side: list[Factor]) -> int:
    return len(side) * min(map(_dense_bytes, side), default=0)


def streamed(problem: Problem, tiling: Tiling) -> list[Factor]:
    """The factors worth warming: large, and read once, so that DRAM sets the product's time."""
    a, *rights = factors(problem)
    sides = [side for side, readings in (([a], tiling.cols), (rights, tiling.rows)) if readings == 1]
    largest = max(sides, key=_side_bytes, default=[])
    return largest if _side_bytes(largest) >= _LEAST_BYTES and not packed_bytes(problem) else []


def warming(side: list[Factor], gpu: Gpu, short_kernels: int) -> Warming | None:
    """Pieces lie evenly over each factor, so that the product keeps both L2 and DRAM busy throughout."""
    bytes_per_us = _DRAM_SHARE * gpu.dram_bytes_per_us
    total_bytes = min(short_kernels * _KERNEL_US * bytes_per_us, _L2_SHARE * gpu.l2_bytes, _side_bytes(side))
    if total_bytes < _LEAST_BYTES:
        return None
    pieces = int(total_bytes / len(side) / PIECE_BYTES)
    blocks = round(bytes_per_us / (_SM_BYTES_PER_CYCLE * gpu.rated_mhz) / len(side))
    return Warming(max(1, blocks), _side_bytes(side) // len(side) // pieces // 128 * 128, pieces)
