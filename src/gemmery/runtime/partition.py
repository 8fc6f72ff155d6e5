"""Asks the CUDA driver how much of an NVIDIA GPU a launch on the current stream may use."""

import functools

from cuda.bindings import driver as cuda

from gemmery.runtime import torch_private
from gemmery.runtime.cuda_errors import checked

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


@functools.cache
def _has_green_contexts() -> bool:
    return checked(cuda.cuDriverGetVersion()) >= 12040


def _context(ordinal: int) -> cuda.CUcontext | None:
    """The current stream's. A default stream stands for this thread's context, if that is on the device."""
    stream = torch_private.raw_stream(ordinal)
    if not stream and ordinal != torch_private.current_cuda_device():
        return None
    error, context = cuda.cuStreamGetCtx(stream)
    return None if error else context


def sms(ordinal: int) -> int | None:
    """Fewer than the device has in a green context, and None where the driver cannot say."""
    if not _has_green_contexts() or (context := _context(ordinal)) is None:
        return None
    error, resource = cuda.cuCtxGetDevResource(context, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return None if error else resource.sm.smCount


def clusters(ordinal: int, shared_bytes: int, sms: int) -> tuple[int, ...]:
    """How many clusters of 1, 2, ... 8 blocks run at once, if each block fills an SM."""
    checked(cuda.cuCtxPushCurrent(_context(ordinal)))
    try:
        module = checked(cuda.cuModuleLoadData(_EMPTY_KERNEL))
        function = checked(cuda.cuModuleGetFunction(module, b"empty"))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
        return tuple(
            min(_active_clusters(function, size, shared_bytes, ordinal), sms // size) for size in range(1, 9)
        )
    finally:
        cuda.cuCtxPopCurrent()


def _active_clusters(function: cuda.CUfunction, size: int, shared_bytes: int, ordinal: int) -> int:
    shape, config = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
    shape.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = size, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [shape], 1
    config.hStream = cuda.CUstream(torch_private.raw_stream(ordinal))
    error, count = cuda.cuOccupancyMaxActiveClusters(function, config)
    return 0 if error else count  # a small partition has no room for a large cluster
