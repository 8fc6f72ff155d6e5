"""The run-time values of a launch: `Arguments` in arguments.cuh, the grid and shared memory."""

from typing import Any

from gemmery.families.cuda.structs import Fields, Struct, divisor, struct
from gemmery.families.hopper.epilogue import vectors_bytes
from gemmery.families.hopper.kernels import HALVED_WIDTH, Kind, mostly_formula
from gemmery.families.hopper.operands import element_bytes, packed_bytes, tma_operands
from gemmery.families.hopper.schedulers import raster_group_rows
from gemmery.families.hopper.tiling import BARRIER_BYTES, ROW_BYTES, Tiling, can_transpose
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

# The next kernel takes about as long to start as this many stages take to arrive from DRAM.
_LEAD_STAGES = 8
# From this much reading on, the next kernel starts at once. That costs up to 15%, and a late start a third.
_LONG_READ_US = 8
# Split-K partials of up to this many rows go from registers straight to the block that adds them.
_MOST_INBOX_ROWS = 32
_CHUNK_COLS = ROW_BYTES // 2  # of a 16-bit output
# The widest block-scaled tile cannot defer its stores. If B comes mostly from L2 and tiles end often,
# room for all of a tile's output is worth more than a fourth stage.
_LEAST_WHOLE_TILE_ROWS, _MOST_WHOLE_TILE_K = 1024, 3072


def array_lengths(problem: Problem) -> dict[str, int]:
    b_maps, out_maps = len(tma_operands(problem)) - 1, len(problem.outputs)
    return Fields(B_MAPS=b_maps, OUT_MAPS=out_maps, TENSORS=len(problem.operands), SCALARS=problem.scalars)


def arguments_type(problem: Problem) -> Any:
    return struct("Arguments", "hopper", **array_lengths(problem))


def shape_arguments(problem: Problem, t: Tiling) -> Struct:
    """`Arguments` with only the sizes and strides filled in."""
    args = arguments_type(problem)(m=problem.m, n=problem.n, k=problem.k, k_blocks=t.k_blocks, width=t.width)
    args.fill(strides=[x.strides for x in problem.operands.values()])
    return args


def _clusters(t: Tiling) -> int:
    """Without split K the kernel is persistent, so it has no more clusters than can run at once."""
    return int(t.tiles if t.splits > 1 else min(t.tiles, t.capacity << t.halved))


def grid(t: Tiling) -> tuple[int, int, int]:
    return _clusters(t) * t.cluster[0], t.cluster[1], int(t.splits)


def shared_bytes(args: Struct) -> int:
    return args.pipeline.barriers_at + BARRIER_BYTES


def least_claiming_stages(args: Struct) -> int:
    return args.load.lead_stages + 2 * args.pipeline.stages


def claims_tiles(problem: Problem, args: Struct, t: Tiling) -> bool:
    """Whether clusters should claim their tiles from a counter.

    A tile must outlast the pipeline, as scheduler.cuh explains, and the claim's round trip to L2.
    """
    if 0 < problem.LEAST_DEVICE_K * element_bytes(problem) <= args.pipeline.stages * ROW_BYTES:
        return False
    return t.tiles > _clusters(t) and args.k_blocks >= least_claiming_stages(args)


def _lead_stages(problem: Problem, gpu: Gpu, t: Tiling, stages: int) -> int:
    """How many stages before its last load a block lets the next kernel start."""
    usual = max(_LEAD_STAGES, stages)
    if 2 * _clusters(t) * t.slices > (t.capacity << t.halved):
        return usual
    # The next kernel fits beside this one, and must be placed before any block here has left. Else it
    # crowds the GPCs that finished first, and a chain of such kernels gets more uneven with each.
    if problem.total_bytes >= _LONG_READ_US * gpu.dram_bytes_per_us:
        return int(t.steps)
    return max(usual, int(t.steps) // 2 - stages)


def _has_edge(problem: Problem, t: Tiling, is_a: bool) -> bool:
    """Whether some tile of A, or of B, reaches beyond it. Planes are never trimmed."""
    lines = t.tile_m * t.cluster[0] if is_a else t.tile_n * t.cluster[1]
    return problem.mma.planes == 1 and any(x.lines % lines for x in tma_operands(problem) if x.is_a == is_a)


def _load_params(problem: Problem, gpu: Gpu, t: Tiling, stages: int) -> Fields:
    a, b, *_ = tma_operands(problem)
    # How many blocks in flight read the same lines of A, and of B.
    group_rows = raster_group_rows(t)
    group_cols = min(t.cols, ceil_div(t.capacity << t.halved, group_rows))
    readers = int(group_cols * t.cluster[1]), int(group_rows * t.cluster[0])
    # A block that starts beside its predecessor has time to prefetch a pipeline's worth for the others too.
    prefetch_stages = 0 if packed_bytes(problem) else stages * (min(readers) if t.halved else 1)
    return Fields(
        batch_steps=(a.batches > 1, b.batches > 1),
        trims_edges=[_has_edge(problem, t, is_a) for is_a in (True, False)],
        evict_first=(t.cols == 1, t.rows == 1),
        prefetch_stages=prefetch_stages,
        prefetch_gaps=t.steps >= 2 * prefetch_stages,
        prefetchers=[1 << (count.bit_length() - 1) for count in readers],
        lead_stages=_lead_stages(problem, gpu, t, stages),
    )


def _store_params(problem: Problem, gpu: Gpu, t: Tiling) -> Fields:
    out = problem.out
    suits = t.cluster[2] == 1 or t.owned_rows % 4 == 0  # split K transposes four rows at a time
    transposed = suits and can_transpose(problem) and out.row_stride == 1 and out.col_stride != 1
    outs = [out.transposed()] if transposed else [part.out for part in problem.by_output.values()]
    return Fields(
        evict_first=sum(map(problem.size_bytes, problem.outputs)) > gpu.l2_bytes,
        transposed=transposed,
        vectorized=all(x.col_stride == 1 and x.rows_aligned_to(16) for x in outs),
    )


def _chunks_to_stage(problem: Problem, t: Tiling) -> int:
    """All of a tile's if they should leave together, as in store.cuh's `store_whole`, and else 0."""
    if problem.out.element_bytes != 2 or t.tile_n % _CHUNK_COLS or t.splits > 1 or t.light:
        return 0
    if Kind.of(problem).promotes:
        often = problem.m >= _LEAST_WHOLE_TILE_ROWS and problem.k <= _MOST_WHOLE_TILE_K
        pays = problem.block_scaled and t.tile_n == HALVED_WIDTH and often
    else:
        pays = mostly_formula(problem) and Kind.of(problem).finish == "elementwise"
    return int(t.tile_n // _CHUNK_COLS) if pays else 0


def arguments(problem: Problem, gpu: Gpu, t: Tiling) -> Struct:
    """All but what changes with each call: tensor maps, scalars, addresses and the counter."""
    most_steps = t.steps * (2 if problem.LEAST_DEVICE_K else 1)  # a tile may load a stage twice
    stages = int(min(t.stages, most_steps * ceil_div(t.tiles, _clusters(t))))
    has_inbox = t.cluster[2] > 1 and t.live_rows <= _MOST_INBOX_ROWS
    if has_inbox:
        stages = int(min(stages, (t.free_bytes - t.partial_bytes) // t.stage_bytes))
    stage_bytes, short = int(t.stage_bytes + t.scale_bytes), t.splits == 1 and mostly_formula(problem)
    vector_bytes = 4 * t.warpgroups * vectors_bytes(problem) if short and not t.light else 0
    free_bytes, chunks = t.free_bytes - vector_bytes, _chunks_to_stage(problem, t)
    if chunks or short:  # staging buffers are then worth more than a stage
        stages = int(min(stages, max(2, (free_bytes - (chunks or 2) * t.tail_bytes) // stage_bytes)))
    pipeline_bytes = stages * stage_bytes
    buffers = chunks or (2 if t.splits == 1 and pipeline_bytes + 2 * t.tail_bytes <= free_bytes else 1)
    reduction_bytes = pipeline_bytes + t.partial_bytes if has_inbox else t.exchange_bytes
    barriers_at = max(pipeline_bytes + buffers * t.tail_bytes + vector_bytes, reduction_bytes)
    inbox_at = pipeline_bytes if has_inbox else 0
    stage = Fields(a_bytes=t.a_bytes, b_bytes=t.b_bytes, stage_bytes=t.stage_bytes)
    args = shape_arguments(problem, t)
    args.fill(
        pipeline=stage | Fields(stages=stages, barriers_at=barriers_at),
        load=_load_params(problem, gpu, t, stages),
        store=_store_params(problem, gpu, t) | Fields(staging_buffers=buffers, whole_tiles=chunks > 0),
        split=Fields(row_quads=divisor(t.tile_n // 4), owned_rows=divisor(t.owned_rows), inbox_at=inbox_at),
    )
    return args
