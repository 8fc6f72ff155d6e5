"""Reads the CUDA graph that the current stream is capturing, and chooses where its next kernel goes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from gemmery.runtime import driver
from gemmery.runtime.driver import checked

Node = Any


class Kernel(NamedTuple):
    threads: int  # of the whole grid
    shared_bytes: int  # of a block, beyond its static arrays
    overlaps: bool  # whether it is one of gemmery's that admit the next kernel themselves


@functools.cache
def supported() -> bool:
    """Before CUDA 13, these functions of the driver took other arguments."""
    return min(cuda.CUDA_VERSION, checked(cuda.cuDriverGetVersion())) >= 13000


def _stream() -> Any:
    return cuda.CUstream(torch.cuda.current_stream().cuda_stream)


def ends() -> list[Node]:
    """The nodes that the next one will follow."""
    *_, nodes, _, _ = result = cuda.cuStreamGetCaptureInfo(_stream())
    return nodes[: checked(result)]


def follow(nodes: Sequence[Node], early: bool = False) -> None:
    """Makes the next node follow these.

    An `early` one starts as soon as all of their blocks have. It must be a kernel that waits for their end.
    """
    edge = cuda.CUgraphEdgeData()
    if early:
        edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER
    replace = cuda.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    checked(
        cuda.cuStreamUpdateCaptureDependencies(_stream(), nodes, [edge] * len(nodes), len(nodes), replace)
    )


def only_parent(node: Node) -> Node | None:
    _, parents, _, _ = result = cuda.cuGraphNodeGetDependencies(node, 2)
    return parents[0] if checked(result) == 1 else None


def kernel(node: Node) -> Kernel | None:
    """None for a copy, a kernel on another device, and whatever else a graph may hold."""
    if checked(cuda.cuGraphNodeGetType(node)) != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return None
    failed, x = cuda.cuGraphKernelNodeGetParams(node)
    if failed or int(x.ctx) != int(checked(cuda.cuCtxGetCurrent())):
        return None
    threads = x.gridDimX * x.gridDimY * x.gridDimZ * x.blockDimX * x.blockDimY * x.blockDimZ
    return Kernel(threads, x.sharedMemBytes, int(x.func) in driver.overlapping)
