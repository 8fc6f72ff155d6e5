"""Grouped GEMMs on Hopper, from gemm.cu. Start at the two grouped schedulers in `cuda/schedulers`."""

from typing import cast

import numpy as np

from gemmery.families.hopper import missing as missing
from gemmery.families.hopper.grouped.launch import MOST_GROUPS, Kernel, as_dense
from gemmery.families.hopper.grouped.model import work as work
from gemmery.families.hopper.operands import tma_operands
from gemmery.search.bound import Floors, arithmetic_floor
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import GroupedGemm, RoutedGemm
from gemmery.values.launches import Steps
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Space, ceil_div

NAME = "hopper-grouped"

_INDEX_LIMIT = 2**30  # the kernels count rows and tiles in 32 bits
_CHOICES = ("warpgroups", "width", "halved", "cluster_m", "cluster_n", "gathers")
_ROW_TILES = ((1, 32, 1, 1, 1, 0), (2, 128, 0, 1, 1, 0), (2, 256, 0, 1, 1, 0), (2, 256, 0, 2, 1, 0))
_ROUTED_TILES = ((1, 32, 1, 1, 1, 1), (2, 64, 0, 1, 1, 1), (3, 192, 0, 1, 1, 1), (2, 256, 0, 2, 1, 0))
_K_TILES = ((2, 128, 0, 1, 1, 0), (2, 256, 0, 1, 1, 0), (2, 256, 0, 1, 2, 0))


def accepts(problem: Problem, gpu: Gpu) -> bool:
    """TMA must be able to read both operands where they lie."""
    if gpu.arch != "sm_90" or type(problem) not in (GroupedGemm, RoutedGemm):
        return False
    p = cast(GroupedGemm, problem)
    if not (p.a.dtype == p.b.dtype in dtypes.HALVES and p.b.scales is None and p.jagged != "n" and p.k):
        return False
    dense = as_dense(p)
    a, b = tma_operands(dense)
    tiles = ceil_div(dense.m, 64) * ceil_div(dense.n, 16) * (p.batch if p.jagged == "k" else 1)
    if a.packed_bytes or b.packed_bytes or p.batch > MOST_GROUPS or p.out.col_stride != 1:
        return False
    if max(p.k, dense.n, p.batch * dense.m, tiles) >= _INDEX_LIMIT:
        return False
    if p.jagged == "k":
        return not (a.k_major or b.k_major)
    if not (b.k_major and a.batches == p.batch and p.out.dtype == p.a.dtype):
        return False
    if not isinstance(p, RoutedGemm):
        return True
    # The experts' rows must make one matrix, and whole vectors of 16 bytes are gathered and stored.
    rows_apart, rest = divmod(a.batch_pitch_bytes, a.pitch_bytes)
    stacked = a.k_major and not rest and dense.m <= rows_apart < _INDEX_LIMIT // p.batch
    return stacked and not (p.n % 8 or p.k % 8) and p.span_bytes("a") < 16 * 2**32


def unrivalled(problem: Problem) -> bool:
    return True


def space(problem: Problem, gpu: Gpu) -> Space:
    assert isinstance(problem, GroupedGemm)
    plain = _K_TILES if problem.jagged == "k" else _ROW_TILES
    found = Space.of(_CHOICES, _ROUTED_TILES if isinstance(problem, RoutedGemm) else plain)
    return found.where(np.take(gpu.clusters, found.columns["cluster_m"] * found.columns["cluster_n"] - 1) > 0)


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return arithmetic_floor(problem, gpu, problem.flops / gpu.sms)


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    return Kernel(problem, gpu, config).steps()
