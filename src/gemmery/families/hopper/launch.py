"""Turns a configuration into launches: pack the operands that need it, multiply, add up the partials.

If a list must also serve fewer rows, `axis` is the kernel's name for the caller's M: "m" or "n".
Otherwise it is empty. Fewer rows keep the grid, tiles and copies. Only the extents and the edge boxes shrink.
A weight's gradient has its rows along "k", and takes fewer stages for fewer.
"""

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any

from gemmery.families.cuda.structs import Fields, Struct
from gemmery.families.hopper import counters, packing, source
from gemmery.families.hopper.arguments import (
    arguments,
    claims_tiles,
    grid,
    least_claiming_stages,
    shared_bytes,
)
from gemmery.families.hopper.epilogue import reads_neighbours
from gemmery.families.hopper.graphs import GraphPlacement
from gemmery.families.hopper.operands import TmaOperand, element_bytes, tma_operands
from gemmery.families.hopper.prefetching import dense_bytes, streamed
from gemmery.families.hopper.slabs import slabs
from gemmery.families.hopper.tiling import ROW_BYTES, Tiling
from gemmery.families.hopper.variants import VARIANTS
from gemmery.values import launches
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Address, CudaStep, Parameter, Rows, Scalar, Steps, TensorMap, Workspace
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div, round_up

Copies = Mapping[str, Any]  # the buffer of each packed operand, by role

_TMA_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_REDUCE_THREADS = 128


def _roles_along(problem: Problem, axis: str) -> list[str]:
    """The roles of the operands whose lines run along `axis`."""
    return [x.role for x in tma_operands(problem) if axis in ("k", "m" if x.is_a else "n")]


def _may_shrink(problem: Problem, axis: str) -> bool:
    """An epilogue may read two neighbouring columns at once, if it was compiled for an even number."""
    operands = (problem.operands.get(role) for role in problem.formula.operands)
    pairs = axis == "n" and reads_neighbours(problem) and any(x and x.col_stride == 1 for x in operands)
    by_rows = all(x.k_major for x in tma_operands(problem) if x.role in _roles_along(problem, axis))
    return by_rows and problem.batch == 1 and not (pairs or problem.SYMMETRIC)


def _operand_maps(
    problem: Problem, t: Tiling, x: TmaOperand, buffer: Any, trims: bool, shrinks: bool
) -> tuple[TensorMap | None, TensorMap | None]:
    """The tensor maps for whole tiles and for the edge tile. None is one that loader.cuh will not use."""
    size, planes = element_bytes(problem), problem.mma.planes
    # This type has TMA round float32 to TF32, which the tensor cores would truncate.
    element = "TFLOAT32" if problem.precision == "tf32" else _TMA_ELEMENTS[size]
    shape = x.cols, Rows(x.rows) if shrinks else x.rows, x.batches * planes
    plane_bytes = Rows(x.rows, x.pitch_bytes.__mul__) if shrinks and x.packed_bytes else x.batch_pitch_bytes

    def with_box(rows: int) -> TensorMap:
        box = ROW_BYTES // size, rows, 1
        return TensorMap(Address(buffer), element, shape, (x.pitch_bytes, plane_bytes), box)

    if not x.k_major:
        return with_box(ROW_BYTES // size), None
    tile_rows = int(t.a_bytes // t.a_tiles if x.is_a else t.b_bytes // t.b_tiles) // ROW_BYTES
    whole = with_box(tile_rows) if not trims or x.rows >= tile_rows else None
    if shrinks and planes == 1:
        return whole, with_box(Rows(x.rows, lambda rows: rows % tile_rows))
    return whole, with_box(x.rows % tile_rows) if trims and x.rows % tile_rows else None


def _output_map(problem: Problem, role: str, transposed: bool, axis: str) -> TensorMap:
    out, size, (_, m, n) = problem.operands[role], problem.out.element_bytes, problem.shape(role)
    m, n = Rows(m) if axis == "m" else m, Rows(n) if axis == "n" else n
    out, rows, cols = (out.transposed(), n, m) if transposed else (out, m, n)
    pitch_bytes = out.row_stride * size or round_up(cols * size, 16)
    strides_bytes = pitch_bytes, out.batch_stride * size or rows * pitch_bytes
    shape, box = (cols, rows, problem.batch), (ROW_BYTES // size, 16, 1)
    return TensorMap(Address(role), _TMA_ELEMENTS[size], shape, strides_bytes, box)


def _arguments(problem: Problem, t: Tiling, gpu: Gpu, copies: Copies, axis: str) -> Struct:
    args, operands = arguments(problem, gpu, t), tma_operands(problem)
    trims, tokens = list(args.load.trims_edges), _roles_along(problem, axis)
    maps = [
        _operand_maps(problem, t, x, copies.get(x.role, x.role), trims[not x.is_a], x.role in tokens)
        for x in operands
    ]
    if axis in ("m", "n"):
        top, side = getattr(problem, axis), "mn".index(axis)
        args.fill(**{axis: Rows(top)})
        if problem.mma.planes == 1 and not trims[side]:  # with fewer rows it has an edge
            trims[side] = Rows(top, lambda rows: rows < top)
            args.fill(load=Fields(trims_edges=trims))
    stored_by_tma = problem.outputs if args.store.vectorized and t.splits == 1 else ()
    args.fill(
        a=maps[0][0],
        b=[whole for whole, _ in maps[1:]],
        out=[_output_map(problem, role, args.store.transposed, axis) for role in stored_by_tma],
        edges=[edge for _, edge in maps],
        scalars=map(Scalar, range(problem.scalars)),
        data=map(Address, problem.operands),
        workspace=Address(Workspace(int(t.partials_bytes))) if t.sliced else None,
        counter=counters.CLAIMED if claims_tiles(problem, args, t) else counters.NONE,
        planes=Fields(
            exponents=[Address(copies[x.role], x.packed_bytes) for x in packing.packed(problem)],
            pack_blocks=[packing.blocks_per_batch(problem, x) for x in operands[:2]],
        ),
    )
    if axis == "k":
        depth = ROW_BYTES // element_bytes(problem)
        args.fill(k=Rows(problem.k), k_blocks=Rows(problem.k, lambda k: ceil_div(k, depth)))
    return args


def multiply(
    problem: Problem, t: Tiling, gpu: Gpu, copies: Copies, axis: str = "", code: source.Source | None = None
) -> Steps:
    args, blocks, code = _arguments(problem, t, gpu, copies, axis), grid(t), code or source.gemm(problem, t)
    parameters = args.parameter(), VARIANTS[type(problem)].scheduler.params(problem, t).parameter()
    tokens = _roles_along(problem, axis)
    gemm = CudaStep(
        code,
        "gemm",
        blocks,
        source.threads(t),
        parameters,
        shared_bytes(args),
        t.cluster,
        placement=GraphPlacement(gpu, type(args), bool(math.prod(blocks) <= t.capacity * t.cluster_size)),
        streamed=tuple(
            (Address(x.role), Rows(x.rows, x.pitch_bytes.__mul__) if x.role in tokens else dense_bytes(x))
            for x in streamed(problem, t)
        ),
    )
    if not t.sliced:
        return [gemm]
    # A thread adds up four columns, and four rows of those if it also transposes them.
    elements = 16 if args.store.transposed or problem.SYMMETRIC else 4
    threads = min(t.tile_m, problem.m) * t.tile_n // elements
    adders = blocks[0] * blocks[1], ceil_div(threads, _REDUCE_THREADS), 1
    split = Parameter(struct.pack("3i", *t.cluster)), Parameter.of("i", t.slices)
    return [gemm, CudaStep(code, "reduce_partials", adders, _REDUCE_THREADS, (*parameters, *split))]


def with_fewer_terms(problem: Problem, t: Tiling, gpu: Gpu) -> Steps:
    """Each block needs a stage, and one that claims tiles needs them to outlast its pipeline."""
    args = arguments(problem, gpu, t)
    least_blocks = least_claiming_stages(args) if claims_tiles(problem, args, t) else int(t.splits)
    least_k = (least_blocks - 1) * ROW_BYTES // element_bytes(problem) + 1
    return launches.sparing(problem.k - least_k, multiply(problem, t, gpu, {}, "k"))


def slab_by_slab(problem: Problem, tiling: Tiling, gpu: Gpu, axis: str) -> Steps:
    code, pieces, shrinks = source.gemm(problem, tiling), slabs(problem, tiling), _may_shrink(problem, axis)

    @functools.cache
    def steps(piece: Problem, has_last_row: bool) -> Steps:
        t = tiling if piece == problem else Tiling(piece, gpu, tiling.choices)
        copies = {x.role: Workspace(packing.copy_bytes(piece, x)) for x in packing.packed(piece)}
        own = axis if shrinks and has_last_row else ""
        found = [
            *packing.steps(piece, copies, _roles_along(piece, own)),
            *multiply(piece, t, gpu, copies, own, code),
        ]
        return launches.sparing(getattr(pieces[-1].problem, axis) - 1, found) if shrinks else found

    cuts_rows = getattr(pieces[0].problem, axis) < getattr(problem, axis)
    each = (launches.rebound(steps(x.problem, x is pieces[-1] or not cuts_rows), x.places) for x in pieces)
    return [step for own in each for step in own]
