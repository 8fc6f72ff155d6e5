"""Triton kernels for any GPU, dtype and strides. Start at `kernels.py`; `persistent.py` is a special case."""

from gemmery.families.portable.bound import floors
from gemmery.families.portable.calls import calls
from gemmery.families.portable.model import work
from gemmery.families.portable.tiling import Tiling, accepts, space
from gemmery.runtime import triton_kernel
from gemmery.values.gpu import Gpu
from gemmery.values.launches import (
    Steps,
    Workspace,
)
from gemmery.values.problem import Problem
from gemmery.values.space import Config

__all__ = [
    "NAME",
    "accepts",
    "build",
    "floors",
    "missing",
    "space",
    "unrivalled",
    "work",
]

NAME = "portable"


def unrivalled(problem: Problem) -> bool:
    return False


def missing(gpu: Gpu) -> str | None:
    return None if triton_kernel.installed() else "Triton"


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    tiling = Tiling(problem, gpu, config)
    partials = [Workspace(int(tiling.partials_bytes))] if tiling.splits > 1 else []
    return [call.on(*problem.operands, *partials) for call in calls(problem, gpu, tiling)]
