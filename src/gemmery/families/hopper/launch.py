"""Turns a configuration into launches: pack the operands that need it, multiply, add up the partials."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence

import torch

from gemmery.families.hopper import counters, head_start, packing, source
from gemmery.families.hopper.arguments import arguments, claims_tiles, grid, shared_bytes
from gemmery.families.hopper.operands import TmaOperand, element_bytes, packed_bytes, tma_operands
from gemmery.families.hopper.packer import Packer
from gemmery.families.hopper.schedulers import SCHEDULERS
from gemmery.families.hopper.slabs import slabs
from gemmery.families.hopper.structs import Struct
from gemmery.families.hopper.tiling import ROW_BYTES, Tiling
from gemmery.runtime import device, driver, planes, torch_private
from gemmery.search.family import Launch
from gemmery.values.gpu import Gpu
from gemmery.values.gram import Gram
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div, round_up

PointAt = Callable[[int], None]
Multiply = Callable[..., None]  # takes the tensors' addresses, the scalars, and any packed operands' copies

_TMA_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_REDUCE_THREADS = 128


def _boxes(problem: Problem, t: Tiling, args: Struct) -> Iterator[tuple[TmaOperand, int, int]]:
    """For each tensor map that loader.cuh uses: its operand, its index in `args`, and the rows of its box."""
    first_edge = type(args).edges.offset // driver.TENSOR_MAP_BYTES
    for index, x in enumerate(tma_operands(problem)):
        tile_rows = int(t.a_bytes // t.a_tiles if x.is_a else t.b_bytes // t.b_tiles) // ROW_BYTES
        trims = args.load.trims_edges[0 if x.is_a else 1]
        if not x.k_major:
            yield x, index, ROW_BYTES // element_bytes(problem)
            continue
        if not trims or x.rows >= tile_rows:
            yield x, index, tile_rows
        if trims and x.rows % tile_rows:
            yield x, first_edge + index, x.rows % tile_rows


def _operand_map(
    problem: Problem, x: TmaOperand, box_rows: int, parameters: driver.Parameters, index: int
) -> PointAt:
    size = element_bytes(problem)
    # This type has TMA round float32 to TF32, which the tensor cores would truncate.
    element = "TFLOAT32" if problem.precision == "tf32" else _TMA_ELEMENTS[size]
    shape = x.cols, x.rows, x.batches * problem.mma.planes
    box = ROW_BYTES // size, box_rows
    return driver.tensor_map(parameters, index, element, shape, (x.pitch_bytes, x.batch_pitch_bytes), box)


def _output_map(
    problem: Problem, role: str, transposed: bool, parameters: driver.Parameters, index: int
) -> PointAt:
    out, size, (_, m, n) = problem.operands[role], problem.out.element_bytes, problem.shape(role)
    out, rows, cols = (out.transposed(), n, m) if transposed else (out, m, n)
    pitch_bytes = out.row_stride * size or round_up(cols * size, 16)
    strides_bytes = pitch_bytes, out.batch_stride * size or rows * pitch_bytes
    shape, box = (cols, rows, problem.batch), (ROW_BYTES // size, 16)
    return driver.tensor_map(parameters, index, _TMA_ELEMENTS[size], shape, strides_bytes, box)


def _launcher(cubin: bytes, problem: Problem, tiling: Tiling, gpu: Gpu) -> Multiply:
    roles, packed = list(problem.operands), packing.packed(problem)
    args = arguments(problem, gpu, tiling)
    # `gemm` takes the first two of these, and `reduce_partials` all four.
    parameters = driver.Parameters.holding(
        bytes(args),
        bytes(SCHEDULERS[type(problem)].params(problem, tiling)),
        struct.pack("3i", *tiling.cluster),
        struct.pack("i", tiling.slices),
    )
    # From `scalars` to `counter`, the arguments change with each call.
    write = functools.partial(
        struct.Struct(f"{problem.scalars}f{len(roles) + 1}Pi").pack_into,
        parameters.memory,
        type(args).scalars.offset,
    )

    gemm = driver.load(cubin, "gemm")
    maps, packed_maps = [], []
    for x, index, rows in _boxes(problem, tiling, args):
        point_at = _operand_map(problem, x, rows, parameters, index)
        if x.packed_bytes:
            packed_maps.append((point_at, packed.index(x)))
        else:
            maps.append((point_at, roles.index(x.role)))
    if args.store.vectorized and tiling.splits == 1:
        for i, role in enumerate(problem.outputs, len(tma_operands(problem))):
            maps.append((_output_map(problem, role, args.store.transposed, parameters, i), roles.index(role)))
    write_exponents = functools.partial(
        struct.Struct(f"{len(packed)}P").pack_into, parameters.memory, type(args).planes.offset
    )

    blocks, threads = grid(tiling), source.threads(tiling)
    multiply = driver.launcher(gemm, parameters, blocks, threads, shared_bytes(args), tiling.cluster)

    def multiply_in_graph(pointers: list[int]) -> None:
        sole_bytes = head_start.sole_bytes(shared_bytes(args), gpu)
        alone = functools.partial(
            driver.launcher, gemm, parameters, blocks, threads, sole_bytes, tiling.cluster
        )
        has_room = math.prod(blocks) <= tiling.capacity * tiling.cluster_size
        current = type(args).from_buffer_copy(parameters.memory)
        head_start.launch(problem, tiling, gpu, pointers, current, multiply, alone if has_room else None)

    reduce = None
    if tiling.sliced:
        quads = min(tiling.tile_m, problem.m) * tiling.tile_n // 4
        quads //= (
            4 if args.store.transposed or isinstance(problem, Gram) else 1
        )  # a thread then takes four rows
        adders = blocks[0] * blocks[1], ceil_div(quads, _REDUCE_THREADS), 1
        reduce = driver.launcher(driver.load(cubin, "reduce_partials"), parameters, adders, _REDUCE_THREADS)
    workspace_bytes, claiming = int(tiling.partials_bytes), claims_tiles(problem, args, tiling)
    allocate = device.allocator((workspace_bytes,), torch.uint8, device.default())
    current_stream = functools.partial(torch_private.raw_stream, torch.cuda.current_device())

    def launch(pointers: list[int], *scalars: float, copies: Sequence[torch.Tensor] = ()) -> None:
        base, stream = 0, current_stream()
        if workspace_bytes:
            # PyTorch's allocator reuses it only for later work on this stream, and knows about graphs.
            workspace = allocate()
            base = workspace.data_ptr()
        if copies:
            addresses = [copy.data_ptr() for copy in copies]
            write_exponents(*[address + x.packed_bytes for address, x in zip(addresses, packed, strict=True)])
            for point_at, index in packed_maps:
                point_at(addresses[index])
        for point_at, index in maps:
            point_at(pointers[index])
        write(*scalars, *pointers, base, counters.for_stream(stream) if claiming else counters.NONE)
        # The default stream cannot be captured, and asking for the stream is the quicker question.
        if stream and device.capturing() and device.head_starts.get():
            multiply_in_graph(pointers)
        else:
            multiply()
        if reduce:
            reduce()

    return launch


def _packing_first(problem: Problem, multiply: Multiply) -> Multiply:
    if not packed_bytes(problem):
        return multiply
    packer = Packer(problem)
    return lambda pointers, *scalars: multiply(pointers, *scalars, copies=packer.afresh(pointers))


def _slab_by_slab(cubin: bytes, problem: Problem, tiling: Tiling, gpu: Gpu) -> Launch:
    pieces = slabs(problem, tiling)
    starts = {
        piece: _packing_first(piece, _launcher(cubin, piece, Tiling(piece, gpu, tiling.choices), gpu))
        for piece in {slab.problem for slab in pieces}
    }
    if len(pieces) == 1:
        (whole,) = starts.values()
        return lambda tensors, *scalars: whole([tensor.data_ptr() for tensor in tensors], *scalars)
    steps = [(starts[slab.problem], slab.offsets_bytes) for slab in pieces]

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        for start, offsets_bytes in steps:
            start([x.data_ptr() + offset for x, offset in zip(tensors, offsets_bytes, strict=True)], *scalars)

    return launch


def build(problem: Problem, tiling: Tiling, gpu: Gpu) -> Launch:
    cubin = source.gemm(problem, tiling).cubin()
    alone = _slab_by_slab(cubin, problem, tiling, gpu)
    if not packing.shares_planes(problem):
        return alone
    whole = functools.cache(lambda: (Packer(problem), _launcher(cubin, problem, tiling, gpu)))

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        if (shared := planes.thread.shared) is None:
            return alone(tensors, *scalars)
        packer, multiply = whole()
        return multiply([x.data_ptr() for x in tensors], *scalars, copies=packer.sharing(tensors, shared))

    return launch
