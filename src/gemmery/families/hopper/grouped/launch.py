"""Launches a grouped product, after a copy of any routed rows that its loads do not gather."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch

from gemmery.families.hopper import counters, source
from gemmery.families.hopper.arguments import shared_bytes
from gemmery.families.hopper.grouped.setup import (
    BOX_ROWS,
    GATHER_THREADS,
    GroupedRowParams,
    Kernel,
    gather_source,
)
from gemmery.families.hopper.operands import tma_operands
from gemmery.families.hopper.tiling import ROW_BYTES
from gemmery.runtime import device, driver, torch_private
from gemmery.search.family import Launch
from gemmery.values.grouped import RoutedGemm
from gemmery.values.space import ceil_div, round_up

PointAt = Callable[[int], None]

_LINE = ROW_BYTES // 2  # elements


def _tensor_maps(kernel: Kernel, parameters: driver.Parameters) -> list[tuple[PointAt, int]]:
    """Of the kernel's A, B and output, each with its place among those."""
    p, (a, b), found = kernel.problem, tma_operands(kernel.dense), []

    def add(
        index: int, shape: driver.Dim3, strides: tuple[int, int], box: tuple[int, ...], bits: int = 16
    ) -> None:
        found.append((driver.tensor_map(parameters, index, f"UINT{bits}", shape, strides, box), index))

    if p.jagged == "k":  # see grouped_k.cuh
        for index, x in enumerate((a, b)):
            add(index, (x.cols, p.k, p.k + 1), (x.pitch_bytes, x.pitch_bytes), (_LINE, _LINE))
    elif kernel.routed:  # see GateUpLoader
        rows = (p.batch - 1) * kernel.group_step + p.n
        add(0, (p.k, rows, 2), (a.pitch_bytes, p.n * a.pitch_bytes), (_LINE, 8, 2))
    else:
        box = _LINE, kernel.tiling.tile_m if a.k_major else _LINE
        add(0, (a.cols, a.rows, p.batch), (a.pitch_bytes, a.batch_pitch_bytes), box)
    if p.jagged == "m" and not kernel.gathers:
        add(1, (p.k, p.m, 1), (b.pitch_bytes, b.batch_pitch_bytes), (_LINE, BOX_ROWS))
    if p.out.rows_aligned_to(16) and not kernel.routed:
        # Where the groups share one matrix, its stride between them is 0.
        size = p.out.element_bytes
        strides = p.out.row_stride * size or round_up(p.n * size, 16), p.out.batch_stride * size
        add(2, (p.n, p.m, p.batch + (p.jagged == "m")), strides, (ROW_BYTES // size, 16), 8 * size)
    return found


def _copier(p: RoutedGemm) -> Callable[[int, int], torch.Tensor]:
    """From the addresses of the tokens and of the order, to the sorted rows."""
    sizes = (struct.pack("i", size) for size in (p.m, p.k // 8, p.top))
    parameters = driver.Parameters.holding(*[bytes(8)] * 3, struct.pack("q", p.a.row_stride // 8), *sizes)
    grid = ceil_div(p.m, GATHER_THREADS // 32), 1, 1
    start = driver.launcher(driver.load(gather_source().cubin(), "gather"), parameters, grid, GATHER_THREADS)
    allocate = device.allocator((p.m, p.k), getattr(torch, p.a.dtype), device.default())

    def copy(tokens: int, order: int) -> torch.Tensor:
        rows = allocate()
        struct.pack_into("3P", parameters.memory, 0, tokens, rows.data_ptr(), order)
        start()
        return rows

    return copy


def build(kernel: Kernel) -> Launch:
    p, t, args = kernel.problem, kernel.tiling, kernel.arguments()
    parameters = driver.Parameters.holding(bytes(args), bytes(kernel.params()))
    maps, roles = _tensor_maps(kernel, parameters), list(p.operands)
    grid = kernel.clusters * t.cluster[0], t.cluster[1], 1
    gemm = driver.load(kernel.source.cubin(), "gemm")
    multiply = driver.launcher(gemm, parameters, grid, source.threads(t), shared_bytes(args), t.cluster)

    # The kernel's tensors among the problem's. From `data` to `counter`, its arguments change with each call.
    swapped = {"a": "b", "b": "a"} if p.jagged == "m" else {}
    places = [roles.index(swapped.get(role, role)) for role in kernel.dense.operands]
    write = functools.partial(
        struct.Struct(f"{len(places) + 1}Pi").pack_into, parameters.memory, type(args).data.offset
    )
    write_address = functools.partial(struct.Struct("P").pack_into, parameters.memory)
    offs_at = args.size_bytes()
    order_at = offs_at + GroupedRowParams.order.offset
    copy, claiming = _copier(p) if kernel.copies and isinstance(p, RoutedGemm) else None, kernel.claims_tiles
    current_stream, gathers = (
        functools.partial(torch_private.raw_stream, torch.cuda.current_device()),
        kernel.gathers,
    )

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]  # of a, b, out, offs, and then any order
        if copy:
            rows = copy(addresses[0], addresses[4])
            addresses[0] = rows.data_ptr()
        elif gathers:
            write_address(order_at, addresses[4])
        data = [addresses[i] for i in places]
        for point_at, index in maps:
            point_at(data[index])
        write(*data, 0, counters.for_stream(current_stream()) if claiming else counters.NONE)
        write_address(offs_at, addresses[3])
        multiply()

    return launch
