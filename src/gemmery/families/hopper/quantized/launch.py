"""Turns a configuration into a launch."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch

from gemmery.families.hopper import head_start
from gemmery.families.hopper.quantized import source
from gemmery.families.hopper.quantized.arguments import POINTER_ROLES, Arguments, arguments
from gemmery.families.hopper.quantized.tiling import Tiling
from gemmery.runtime import device, driver, torch_private
from gemmery.search.family import Launch
from gemmery.values.quantized import BLOCK

_POINTERS = struct.Struct(f"{len(POINTER_ROLES)}P")


def _tensor_maps(t: Tiling, parameters: driver.Parameters) -> dict[str, Callable[[int], None]]:
    """By role. x is seen as matrices of 64 columns, so that one copy can bring two."""
    problem = t.problem
    pitch_bytes = 2 * (problem.a.row_stride or problem.k)
    shape, box = (64, problem.m, problem.k // 64), (64, t.width, 1 if t.paired else 2)
    maps = {"a": driver.tensor_map(parameters, 0, "UINT16", shape, (pitch_bytes, 128), box)}
    for index, (suffix, n) in enumerate(problem.widths.items() if problem.bits == 8 else (), 1):
        codes = problem.operands[f"b{suffix}"]
        pitch_bytes = codes.row_stride or problem.k
        shape, strides = (problem.k, n, problem.batch), (pitch_bytes, codes.batch_stride or n * pitch_bytes)
        maps[f"b{suffix}"] = driver.tensor_map(parameters, index, "UINT8", shape, strides, (BLOCK, t.columns))
    return maps


def build(t: Tiling) -> Launch:
    problem, roles, (blocks, splits) = t.problem, list(t.problem.operands), map(int, t.grid)
    parameters = driver.Parameters.holding(bytes(arguments(t)))
    maps = [(point_at, roles.index(role)) for role, point_at in _tensor_maps(t, parameters).items()]
    places = [roles.index(role) if role in roles else -1 for role in POINTER_ROLES]
    write = functools.partial(_POINTERS.pack_into, parameters.memory, Arguments.weights.offset)
    kernel = driver.load(source.cubin(source.config(t)), "quantized")
    launcher = functools.partial(driver.launcher, kernel, parameters, (blocks, splits, 1), int(t.threads))
    usual = launcher(int(t.shared_bytes), cluster := (1 + t.paired, splits, 1))
    current_stream = functools.partial(torch_private.raw_stream, torch.cuda.current_device())

    def start_in_graph(pointers: list[int]) -> None:
        sole = functools.partial(launcher, head_start.sole_bytes(int(t.shared_bytes), t.gpu), cluster)
        alone = sole if blocks <= t.gpu.clusters[splits - 1] else None
        regions = [(pointers[roles.index(role)], problem.size_bytes(role)) for role in t.streamed]
        head_start.place(regions, t.gpu, Arguments.from_buffer_copy(parameters.memory), usual, alone)

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        pointers = [*[x.data_ptr() for x in tensors], 0]
        for point_at, index in maps:
            point_at(pointers[index])
        write(*[pointers[i] for i in places])
        # The default stream cannot be captured, and asking for the stream is the quicker question.
        if current_stream() and device.capturing() and device.head_starts.get():
            start_in_graph(pointers)
        else:
            usual()

    return launch
