"""The run-time values of a launch: `Schedule` in arguments.cuh, the grid, shared memory and workspace."""

import itertools
import struct
from typing import NamedTuple

from gemmery.families.hopper.factors import factors, packed_bytes
from gemmery.families.hopper.tiling import BARRIER_BYTES, Tiling, can_turn
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div, round_up

# The next kernel takes about as long to start as this many stages take to arrive from DRAM.
_LEAD_BLOCKS = 8
# From this much reading on, a kernel loses nothing by having the next one beside it from the start.
_LONG_READ_US = 10


class Divisor(NamedTuple):
    """Granlund and Montgomery's: n // value == ((n * multiplier >> 32) + n) >> shift."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, ((1 << shift) - value << 32) // value + 1, shift)


class Schedule(NamedTuple):
    m: int
    n: int
    k: int
    k_blocks: int
    width: int
    a_bytes: int
    b_bytes: int
    stage_bytes: int
    stages: int
    staging_buffers: int
    barriers_at: int
    a_batch_step: int
    b_batch_step: int
    tiles: int
    cols: int
    last_band: int
    batch_tiles: Divisor
    band_tiles: Divisor
    band_rows: Divisor
    last_band_rows: Divisor
    row_quads: Divisor
    owned_rows: int
    prefetch_blocks: int
    prefetch_gaps: bool
    prefetchers: tuple[int, ...]
    lead_blocks: int
    stream_a: bool
    stream_b: bool
    stream_out: bool
    turned: bool
    vector_stores: bool
    exponents_at: tuple[int, ...]
    partials_at: int

    def pack(self) -> bytes:
        words = [word for field in self for word in (field if isinstance(field, tuple) else (field,))]
        return struct.pack(f"{len(words)}I", *(int(word) % 2**32 for word in words))


def workspace_offsets(problem: Problem, tiling: Tiling) -> dict[str, int]:
    """Where each piece of the workspace starts, in bytes, and under "end" its size."""
    sizes = {factor.role: factor.packed_bytes for factor in factors(problem)}
    for factor in factors(problem):
        count = factor.batches * factor.lines if problem.precision == "fp16x3" else 0
        sizes[f"{factor.role} exponents"] = round_up(4 * count, 128)
    sizes |= {"parts": int(tiling.parts_bytes), "end": 0}
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))


def grid(tiling: Tiling) -> tuple[int, int, int]:
    """Without a split, no more clusters than run at once: each goes on to further tiles."""
    clusters = tiling.tiles if tiling.splits > 1 else min(tiling.tiles, tiling.capacity << tiling.halved)
    return int(clusters * tiling.cluster[0]), tiling.cluster[1], int(tiling.splits)


def shared_bytes(plan: Schedule) -> int:
    return plan.barriers_at + BARRIER_BYTES


def _lead_blocks(problem: Problem, gpu: Gpu, t: Tiling, stages: int) -> int:
    """How many stages before its last load a block admits the next kernel."""
    usual = max(_LEAD_BLOCKS, stages)
    if 2 * grid(t)[0] // t.cluster[0] * t.slices > t.capacity << t.halved:
        return usual
    # The next kernel fits beside this one, and must be placed before any block here has left. Else it
    # crowds the GPCs that finished first, which then finish last, and so on with a growing swing.
    if problem.total_bytes >= _LONG_READ_US * gpu.dram_bytes_per_us:
        return int(t.steps)
    return max(usual, int(t.steps) // 2 - stages)


def schedule(problem: Problem, gpu: Gpu, tiling: Tiling, offsets: dict[str, int]) -> Schedule:
    t, (a, b, *_) = tiling, factors(problem)
    tiles_each = ceil_div(t.tiles * t.cluster[0], grid(t)[0])
    stages = int(min(t.stages, t.steps * tiles_each))
    ring_bytes = stages * int(t.stage_bytes)
    buffers = 2 if t.splits == 1 and ring_bytes + 2 * t.tail_bytes <= t.free_bytes else 1
    barriers_at = max(ring_bytes + buffers * t.tail_bytes, t.exchange_bytes)

    # A band is as tall as makes the tiles in flight a square.
    square_rows = (t.capacity * t.tile_n * t.cluster[1] / (t.tile_m * t.cluster[0])) ** 0.5
    band_rows = ceil_div(t.rows, max(1, round(t.rows / square_rows)))
    last_band = (t.rows - 1) // band_rows
    # How many blocks in flight read the same lines of A, and of B.
    band_cols = min(t.cols, ceil_div(t.capacity << t.halved, band_rows))
    readers = int(band_cols * t.cluster[1]), int(band_rows * t.cluster[0])
    # A block that starts beside its predecessor has time to fetch a ring's worth for the others too.
    prefetch_blocks = 0 if packed_bytes(problem) else stages * (min(readers) if t.halved else 1)
    out = problem.out
    turned = t.splits == 1 and can_turn(problem) and out.row_stride == 1 and out.col_stride != 1
    lines = out.transposed() if turned else out
    return Schedule(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        k_blocks=t.k_blocks,
        width=t.width,
        a_bytes=int(t.a_bytes),
        b_bytes=int(t.b_bytes),
        stage_bytes=int(t.stage_bytes),
        stages=stages,
        staging_buffers=buffers,
        barriers_at=int(barriers_at),
        a_batch_step=int(a.batches > 1),
        b_batch_step=int(b.batches > 1),
        tiles=t.tiles,
        cols=t.cols,
        last_band=last_band,
        batch_tiles=Divisor.of(t.rows * t.cols),
        band_tiles=Divisor.of(band_rows * t.cols),
        band_rows=Divisor.of(band_rows),
        last_band_rows=Divisor.of(t.rows - last_band * band_rows),
        row_quads=Divisor.of(t.tile_n // 4),
        owned_rows=int(t.owned_rows),
        prefetch_blocks=prefetch_blocks,
        prefetch_gaps=bool(t.steps >= 2 * prefetch_blocks),
        prefetchers=tuple(1 << count.bit_length() - 1 for count in readers),
        lead_blocks=_lead_blocks(problem, gpu, t, stages),
        stream_a=t.cols == 1,
        stream_b=t.rows == 1,
        stream_out=problem.size_bytes("out") > gpu.l2_bytes,
        turned=turned,
        vector_stores=lines.col_stride == 1 and lines.rows_aligned_to(16),
        exponents_at=tuple(offsets.get(f"{role} exponents", 0) // 128 for role in ("a", "b", "b2")),
        partials_at=offsets["parts"] // 128,
    )
