"""Launches a Triton kernel.

On NVIDIA GPUs that goes through the driver, which takes a third of the host time of Triton's launcher and
needs no C compiler. Elsewhere Triton launches it, or interprets it.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gemmery.runtime import device as devices
from gemmery.runtime import interpreter
from gemmery.runtime.triton_compiler import compiled, cubin
from gemmery.runtime.triton_kernel import Call, Descriptor, function_of, overlaps, size_types
from gemmery.search.family import Launch
from gemmery.values.gpu import Gpu

_SWIZZLE_128_BYTES = 3  # of CUtensorMapSwizzle
_STRUCT_CODES = {"i32": "i", "i64": "q", "constexpr": ""}
_SMALL_TENSOR_BYTES = 128 << 10


def _needs_bit_85_cleared(x: Descriptor, element_bytes: int, gpu: Gpu) -> bool:
    """Whether the driver may encode this tensor map so that Blackwell faults now and then.

    The remedy is NVIDIA's, from the known issues of driver 595.71.05. It does not ask for the driver's
    version, since forward-compatibility drivers report newer ones and still have the fault.
    """
    last_byte = element_bytes * sum(
        (size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)
    )
    return 100 <= gpu.generation < 130 and last_byte + 1 < _SMALL_TENSOR_BYTES


def _tensor_map(
    x: Descriptor, layout: dict[str, Any], maps: Any, index: int, gpu: Gpu
) -> Callable[[int], None]:
    """As `driver.tensor_map`, with boxes as the compiler has laid them out."""
    from gemmery.runtime import driver

    size, (_, rows, cols) = layout["elem_size"], layout["block_size"]
    if layout["swizzle"] != _SWIZZLE_128_BYTES:
        raise RuntimeError(f"Triton has laid out a box in an unknown way: {layout}")
    strides_bytes = x.strides[1] * size, x.strides[0] * size
    point_at = driver.tensor_map(maps, index, f"UINT{8 * size}", x.shape[::-1], strides_bytes, (cols, rows))
    if not _needs_bit_85_cleared(x, size, gpu):
        return point_at
    byte, bit = divmod(8 * index * driver.TENSOR_MAP_BYTES + 85, 8)

    def point_and_mend(pointer: int) -> None:
        point_at(pointer)
        maps.memory[byte] &= ~(1 << bit)

    return point_and_mend


def _through_driver(call: Call, gpu: Gpu) -> Launch:
    from gemmery.runtime import driver

    facts, code = cubin(call, gpu)
    types = [name for name, _ in size_types(call)]
    sizes = [size for size, name in zip(call.sizes, types, strict=True) if name != "constexpr"]
    changing = "P" * len(call.tensors) + "d" * call.scalars
    codes = changing + "".join(_STRUCT_CODES[name] for name in types)
    # A descriptor is a tensor map, which is pointed to below, with its shape and strides.
    places = range(len(codes), len(codes) + 7 * len(call.descriptors), 7)
    codes += "Piiiqqq" * len(call.descriptors)
    sizes += [number for x in call.descriptors for number in (0, *x.shape, *x.strides)]
    # Triton appends pointers to scratch memory, which these kernels do not use.
    parameters = driver.Parameters([struct.calcsize(code) for code in codes.ljust(facts["parameters"], "P")])
    struct.pack_into(codes, parameters.memory, 0, *[0] * len(changing), *sizes)
    maps, pointers = driver.Parameters([driver.TENSOR_MAP_BYTES] * len(places)), []
    for i, (x, layout) in enumerate(zip(call.descriptors, facts["descriptors"], strict=True)):
        pointers.append((_tensor_map(x, layout, maps, i, gpu), x.tensor))
        parameters.table[places[i]] = maps.table[i]
    function, write = driver.load(code, call.name), struct.Struct(changing).pack_into
    start = driver.launcher(
        function, parameters, call.grid, gpu.lanes * call.warps, facts["shared_bytes"], overlap=overlaps(gpu)
    )

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        for point_at, index in pointers:
            point_at(tensors[index].data_ptr())
        write(parameters.memory, 0, *[tensor.data_ptr() for tensor in tensors], *scalars[: call.scalars])
        start()

    return launch


def _through_triton(call: Call, kernel: Any) -> Launch:
    from triton.tools.tensor_descriptor import TensorDescriptor

    start, sizes = kernel[call.grid], tuple(map(int, call.sizes))

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        described = (TensorDescriptor(tensors[i], *map(list, layout)) for i, *layout in call.descriptors)
        start(tuple(tensors), tuple(map(float, scalars[: call.scalars])), sizes, call.form, *described)

    return launch


def _interpreted(call: Call) -> Launch:
    start = _through_triton(call, function_of(call))

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        with interpreter.lock, np.errstate(all="ignore"):  # its NumPy would warn of each NaN
            start(tensors, *scalars)

    return launch


def bind(call: Call, gpu: Gpu) -> Launch:
    """A function of the call's tensors and scalars that launches it."""
    if interpreter.active():
        return _interpreted(call)
    if gpu.generation and devices.has_cuda_bindings():
        return _through_driver(call, gpu)
    return _through_triton(call, compiled(call, gpu))
