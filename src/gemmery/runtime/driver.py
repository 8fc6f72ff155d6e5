"""Loads and launches kernels through the CUDA driver, with all that can be prepared done once."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver as cuda

from gemmery.runtime import capture, torch_private
from gemmery.runtime.cuda_errors import checked
from gemmery.values.space import round_up

TENSOR_MAP_BYTES = 128
Dim3 = tuple[int, int, int]


@functools.cache
def _primary_context(device: int) -> Any:
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(device))))


@functools.cache
def _library(cubin: bytes) -> Any:
    """Unlike a module, a library belongs to no context. This cache also keeps its code alive."""
    return checked(cuda.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))


@functools.cache
def _kernel(cubin: bytes, name: str, ordinal: int) -> Any:
    kernel = checked(cuda.cuLibraryGetKernel(_library(cubin), name.encode()))
    device, attribute = checked(cuda.cuDeviceGet(ordinal)), cuda.CUfunction_attribute
    most = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    free_bytes = checked(cuda.cuDeviceGetAttribute(most, device)) - checked(
        cuda.cuKernelGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device)
    )
    dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cuda.cuKernelSetAttribute(dynamic, free_bytes, kernel, device))
    return kernel


def load(cubin: bytes, name: str) -> Any:
    """A kernel for the current device, which runs in the context of the stream that it is launched on.

    The caller's context stays current. Only a thread that has none on this device gets the primary one.
    """
    ordinal = torch.cuda.current_device()
    failed, device = cuda.cuCtxGetDevice()
    if failed or int(device) != ordinal:
        checked(cuda.cuCtxSetCurrent(_primary_context(ordinal)))
    return _kernel(cubin, name, ordinal)


class Parameters:
    """A kernel's parameters, laid out in `memory` as the fields of a C struct of these sizes would be.

    A launch copies them, so they can be rewritten at once for the next.
    """

    def __init__(self, sizes_bytes: Sequence[int]) -> None:
        offsets, end = [], 0
        for size in sizes_bytes:
            offsets.append(round_up(end, min(8, size & -size)))
            end = offsets[-1] + size
        storage = ctypes.create_string_buffer(end + 64)
        skip = -ctypes.addressof(storage) % 64  # tensor maps must be aligned
        self.memory = memoryview(storage).cast("B")[skip : skip + end]
        self.address = ctypes.addressof(storage) + skip
        self.table = (ctypes.c_void_p * len(offsets))(*(self.address + offset for offset in offsets))

    @classmethod
    def holding(cls, *values: bytes) -> "Parameters":
        parameters = cls([len(value) for value in values])
        for address, value in zip(parameters.table, values, strict=True):
            ctypes.memmove(address, value, len(value))
        return parameters


def launcher(
    kernel: Any,
    parameters: Parameters,
    grid: Dim3,
    threads: int,
    shared_bytes: int = 0,
    cluster: Dim3 = (1, 1, 1),
    overlap: bool = True,
) -> Callable[[], None]:
    """Launches `kernel` on the current stream. It must wait for no kernel but the previous one.

    `overlap` asks for a programmatic dependent launch: the kernel may start before the previous one
    has ended, and must wait for that itself.
    """
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    attributes = []
    if cluster != (1, 1, 1):
        attributes.append(shape := cuda.CUlaunchAttribute())
        shape.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster
    if overlap:  # last, so that a launch can leave it out
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)

    device, current_stream = torch.cuda.current_device(), torch_private.raw_stream
    function, launch_kernel, addressof = cuda.CUfunction(int(kernel)), cuda.cuLaunchKernelEx, ctypes.addressof
    capturing = torch.cuda.is_current_stream_capturing
    last_stream = None

    def launch_in_graph() -> None:
        if overlap and not capture.may_overlap():
            config.numAttrs = len(attributes) - 1
        result = launch_kernel(config, function, addressof(parameters.table), 0)
        config.numAttrs = len(attributes)
        checked(result)
        capture.note_own_launch()

    def launch() -> None:
        nonlocal last_stream
        if (stream := current_stream(device)) != last_stream:
            config.hStream, last_stream = cuda.CUstream(stream), stream
        if stream and capturing() and capture.supported():  # the default stream cannot be captured
            launch_in_graph()
        elif (result := launch_kernel(config, function, addressof(parameters.table), 0))[0]:
            checked(result)

    return launch


@dataclass(slots=True)
class _TensorMap:
    """Not a closure, whose cells would be most of what prepared calls give the garbage collector to do."""

    parameters: Parameters  # whose memory `descriptor` is
    descriptor: Any
    layout: tuple[str, Dim3, tuple[int, int], tuple[int, ...]]
    pointer: int | None = None

    def _encode(self, pointer: int) -> None:
        (element, shape, strides_bytes, box), u32, u64 = self.layout, cuda.cuuint32_t, cuda.cuuint64_t
        encoded = cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            3,
            pointer,
            [u64(size) for size in shape],
            [u64(stride) for stride in strides_bytes],
            [u32(size) for size in (*box, 1)[:3]],
            [u32(1)] * 3,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.descriptor.getPtr(), checked(encoded).getPtr(), TENSOR_MAP_BYTES)

    def point_at(self, pointer: int) -> None:
        if self.pointer is None:
            self._encode(pointer)
        elif (
            pointer != self.pointer
            and (result := cuda.cuTensorMapReplaceAddress(self.descriptor, pointer))[0]
        ):
            checked(result)
        self.pointer = pointer


def tensor_map(
    parameters: Parameters,
    index: int,
    element: str,
    shape: Dim3,
    strides_bytes: tuple[int, int],
    box: tuple[int, ...],
) -> Callable[[int], None]:
    """Makes the `index`th 128 bytes of `parameters` a TMA descriptor, innermost dimension first.

    Returns a function that points it at an address. Boxes are swizzled over 128 bytes, and whatever
    lies outside `shape` reads as zero and is never written.
    """
    descriptor = cuda.CUtensorMap(_ptr=parameters.address + index * TENSOR_MAP_BYTES)
    return _TensorMap(parameters, descriptor, (element, shape, strides_bytes, box)).point_at
