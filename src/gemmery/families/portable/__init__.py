"""Triton kernels for any GPU, dtype and strides. Start at `kernels.py`; `persistent.py` is a special case."""

from collections.abc import Hashable, Sequence

import torch

from gemmery.families.portable.bound import floors
from gemmery.families.portable.calls import calls
from gemmery.families.portable.model import work
from gemmery.families.portable.tiling import Tiling, accepts, space
from gemmery.runtime import triton_compiler, triton_kernel, triton_launcher
from gemmery.search.family import Launch
from gemmery.values import dtypes
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Config

__all__ = [
    "NAME",
    "accepts",
    "build",
    "compile",
    "floors",
    "kernel",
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


def kernel(problem: Problem, gpu: Gpu, config: Config) -> Hashable:
    product = calls(problem, gpu, Tiling(problem, gpu, config))[0]
    return product.module, product.form, *product.options.items()


def compile(problem: Problem, gpu: Gpu, config: Config) -> list[Binary]:
    return [triton_compiler.binary(call, gpu) for call in calls(problem, gpu, Tiling(problem, gpu, config))]


def build(problem: Problem, gpu: Gpu, config: Config) -> Launch:
    tiling = Tiling(problem, gpu, config)
    steps = [triton_launcher.bind(call, gpu) for call in calls(problem, gpu, tiling)]
    if len(steps) == 1:
        return steps[0]
    count, dtype = (
        tiling.partials_bytes // tiling.accumulator_bytes,
        getattr(torch, dtypes.accumulator(problem.a.dtype)),
    )

    def launch(tensors: Sequence[torch.Tensor], *scalars: float) -> None:
        with_workspace = (*tensors, tensors[0].new_empty(count, dtype=dtype))
        for step in steps:
            step(with_workspace, *scalars)

    return launch
