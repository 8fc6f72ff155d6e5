"""Places a product in a CUDA graph so that it starts reading before the kernels ahead of it have ended.

A stream runs forwards only, but a graph that is being captured can still be given work for earlier on.
"""

import struct
from collections.abc import Callable

from gemmery.families.hopper import source
from gemmery.families.hopper.tiling import Tiling
from gemmery.families.hopper.warming import streamed, warming
from gemmery.runtime import capture, driver
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

Start = Callable[[], None]

_SM_THREADS = 2048
_WARM_ARGUMENTS = struct.Struct("2Pqi4x")  # warm.cu's
_LONGEST_RUN = 10  # of short kernels: by then L2 is full, and an earlier start would gain nothing


def _is_short(kernel: capture.Kernel | None, gpu: Gpu) -> bool:
    """One wave of threads that stage no tiles moves little data. Attention and products do not pass."""
    if kernel is None or kernel.overlaps:
        return False
    return kernel.threads <= gpu.sms * _SM_THREADS and kernel.shared_bytes <= 8192


def _before_short_run(node: capture.Node, gpu: Gpu) -> tuple[capture.Node, int]:
    """The node before the run of short kernels that ends with `node`, and the run's length."""
    for count in range(_LONGEST_RUN):
        parent = capture.only_parent(node)
        if parent is None or not _is_short(capture.kernel(node), gpu):
            return node, count
        node = parent
    return node, _LONGEST_RUN


def _warm_beside(
    last: capture.Node, problem: Problem, tiling: Tiling, gpu: Gpu, pointers: list[int]
) -> list[capture.Node]:
    """Adds a branch beside the short kernels up to `last`, if that pays, and returns its end."""
    side, (fork, short_kernels) = streamed(problem, tiling), _before_short_run(last, gpu)
    if (plan := warming(side, gpu, short_kernels)) is None:
        return []
    first, second = (pointers[list(problem.operands).index(x.role)] for x in (side[0], side[-1]))
    parameters = driver.Parameters([_WARM_ARGUMENTS.size])
    _WARM_ARGUMENTS.pack_into(parameters.memory, 0, first, second, plan.period_bytes, plan.pieces)
    warm = driver.load(source.warm().cubin(), "warm")
    capture.follow([fork])
    driver.launcher(warm, parameters, (plan.blocks, len(side), 1), 1, overlap=False)()
    return capture.ends()


def launch(
    problem: Problem, tiling: Tiling, gpu: Gpu, pointers: list[int], usual: Start, alone: Start | None
) -> None:
    """`usual` starts the product. So does `alone`, with an SM for each block, if the GPU has that many."""
    ends = capture.ends() if capture.supported() else []
    last = capture.kernel(ends[0]) if len(ends) == 1 else None
    if last is None or last.overlaps:
        usual()
        return
    branch = _warm_beside(ends[0], problem, tiling, gpu, pointers)
    # While the last kernel still holds some SMs, blocks that may share one would crowd onto the others.
    capture.follow(ends, early=alone is not None)
    (alone or usual)()
    # The branch changes no memory, so the product need not wait for it.
    capture.follow(capture.ends() + branch)
