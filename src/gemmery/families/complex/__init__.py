"""Complex products on any GPU, as a plan of plans: see `embedding.py`."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gemmery.families.complex.embedding import embedding
from gemmery.runtime import triton_compiler, triton_kernel, triton_launcher
from gemmery.search.bound import Floors
from gemmery.search.cost import SERIAL, Work
from gemmery.search.family import Launch, with_operands_swapped
from gemmery.values import dtypes
from gemmery.values.binary import Binary
from gemmery.values.children import EmbeddedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Gemm, Problem
from gemmery.values.space import Choices, Config, Space

NAME = "complex"
# From where on it beats cuBLAS on an H100. Each packed element must serve enough outputs, and the product
# must outlast the host's time for it.
_LEAST_BREADTHS = {None: 192, "bf16x6": 192, "fp16x3": 512}  # m * n / (m + n), by precision
_LEAST_K, _LEAST_FLOPS = 64, 2e9
_LEAST_OZAKI_REUSE = 650


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is EmbeddedGemm or (type(problem) is Gemm and problem.a.dtype in dtypes.PARTS)


def missing(gpu: Gpu) -> str | None:
    return None if triton_kernel.installed() else "Triton"


def unrivalled(problem: Problem) -> bool:
    return False


def wins(problem: Problem, gpu: Gpu) -> bool:
    if problem.a.dtype == "complex128":
        return problem.precision == "ozaki" and problem.reuse >= _LEAST_OZAKI_REUSE
    return (
        problem.precision in _LEAST_BREADTHS
        and problem.m * problem.n >= _LEAST_BREADTHS[problem.precision] * (problem.m + problem.n)
        and problem.k >= _LEAST_K
        and problem.flops >= _LEAST_FLOPS
    )


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    return [embedding(problem).product]


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("copies",), [(len(embedding(problem).copies),)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    time_us = 2 * choices["copies"] + embedding(problem).traffic_bytes / gpu.dram_bytes_per_us
    return {SERIAL: {"estimate": time_us}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return {}


def kernel(problem: Problem, gpu: Gpu, config: Config) -> Hashable:
    return problem


def compile(problem: Problem, gpu: Gpu, config: Config) -> list[Binary]:
    return [triton_compiler.binary(copy.call(gpu), gpu) for _, copy in embedding(problem).copies.values()]


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x


def build(problem: Problem, gpu: Gpu, config: Config, *launches: Launch) -> Launch:
    (multiply,), (transposed, product, copies) = launches, embedding(problem)
    roles = list(product.operands)
    steps = {
        roles.index(role): (length, triton_launcher.bind(copy.call(gpu), gpu) if copy.written else None)
        for role, (length, copy) in copies.items()
    }
    out = roles.index("out")

    def launch(tensors: Sequence[Tensor], *scalars: float) -> None:
        given = [_as_real(x) for x in tensors]
        used = list(given)
        for index, (length, copy) in steps.items():
            used[index] = given[index].new_empty(length)
            if copy and index != out:
                copy((given[index], used[index]), 1, 1)
        multiply(used, *scalars)
        if out in steps and (copy := steps[out][1]):
            copy((used[out], given[out]), 1, 1)

    return with_operands_swapped(problem, launch) if transposed and isinstance(problem, Gemm) else launch
