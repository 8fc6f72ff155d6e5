"""float64 on int8 tensor cores, by the Ozaki scheme II (Ozaki, Uchino and Imamura, 2025), as a plan of plans.

A's rows and B's columns are scaled and rounded to whole numbers. Their product is computed exactly, modulo
each of 14 coprime numbers, and the Chinese remainder theorem puts it together again.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gemmery.families.ozaki.blocks import Block, cut
from gemmery.families.ozaki.calls import calls, residue_product, workspace
from gemmery.runtime import triton_compiler, triton_kernel, triton_launcher
from gemmery.search.bound import Floors
from gemmery.search.cost import SERIAL, Work
from gemmery.search.family import Launch
from gemmery.values import dtypes
from gemmery.values.binary import Binary
from gemmery.values.children import ResidueGemm
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Gemm, Problem
from gemmery.values.space import Choices, Config, Space, ceil_div

NAME = "ozaki"
MOST_WORKSPACE_BYTES = 3 << 30
_LEAST_REUSE = 900  # with less, making and combining the residues costs more than int8 saves


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is Gemm and (problem.a.dtype, problem.precision) == ("float64", "ozaki")


def missing(gpu: Gpu) -> str | None:
    return None if triton_kernel.installed() else "Triton"


def unrivalled(problem: Problem) -> bool:
    return True


def wins(problem: Problem, gpu: Gpu) -> bool:
    return problem.reuse >= _LEAST_REUSE


def workspace_bytes(problem: Problem, gpu: Gpu) -> int:
    return sum(count * dtypes.BYTES[dtype] for count, dtype in workspace(problem, gpu))


def _blocks(problem: Problem, gpu: Gpu) -> list[Block]:
    """Empty if it can be done whole. Only K decides how K is cut, which keeps a row's bits its own."""
    if problem.k > ResidueGemm.MOST_K:
        return cut(problem, "k", ceil_div(problem.k, ResidueGemm.MOST_K))
    count = ceil_div(workspace_bytes(problem, gpu), MOST_WORKSPACE_BYTES)
    if count == 1:
        return []
    if problem.batch > 1:
        return cut(problem, "batch", count)
    return cut(problem, "m" if problem.m >= problem.n else "n", 2)


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    return [block.problem for block in _blocks(problem, gpu)] or [residue_product(problem, gpu)]


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("moduli",), [(len(dtypes.OZAKI_MODULI),)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    traffic_bytes = workspace_bytes(problem, gpu) + problem.total_bytes
    time_us = 1e-3 if _blocks(problem, gpu) else 10 + traffic_bytes / (0.75 * gpu.dram_bytes_per_us)
    return {SERIAL: {"estimate": time_us}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return {}


def kernel(problem: Problem, gpu: Gpu, config: Config) -> Hashable:
    return problem


def compile(problem: Problem, gpu: Gpu, config: Config) -> list[Binary]:
    return [] if _blocks(problem, gpu) else [triton_compiler.binary(x, gpu) for x in calls(problem, gpu)]


def _block_by_block(blocks: list[Block], launches: Sequence[Launch]) -> Launch:
    def launch(tensors: Sequence[Any], *scalars: float) -> None:
        for block, start in zip(blocks, launches, strict=True):
            corners = [
                tensors[i].as_strided((), (), tensors[i].storage_offset() + offset)
                for i, offset in block.places
            ]
            start(corners, *((scalars[0], 1) if block.accumulates else scalars))

    return launch


def build(problem: Problem, gpu: Gpu, config: Config, *launches: Launch) -> Launch:
    if blocks := _blocks(problem, gpu):
        return _block_by_block(blocks, launches)
    (multiply,) = launches
    split_a, split_b, combine = (triton_launcher.bind(call, gpu) for call in calls(problem, gpu))
    pieces = [(count, getattr(torch, dtype)) for count, dtype in workspace(problem, gpu)]

    def launch(tensors: Sequence[Any], *scalars: float) -> None:
        a, b, products, a_exponents, b_exponents = (
            tensors[0].new_empty(n, dtype=dtype) for n, dtype in pieces
        )
        split_a((tensors[0], a, a_exponents), 1, 1)
        split_b((tensors[1], b, b_exponents), 1, 1)
        multiply((a, b, products), 1, 1)
        combine((*tensors, products, a_exponents, b_exponents), *scalars)

    return launch
