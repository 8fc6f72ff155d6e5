"""The time that a grouped GEMM is expected to take. The groups' true sizes are not known on the host."""

import numpy as np

from gemmery.families.hopper.grouped.launch import WIDTH_STEP, as_dense
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import GroupedGemm, RoutedGemm
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Numbers, ceil_div, round_up

# Set from timings on an H100: the shares of the peaks that are reached, and what one SM can load.
_TENSOR_SHARE, _DRAM_SHARE, _LOAD_BYTES_PER_CYCLE, _LAUNCH_US = 0.82, 0.9, 37, 3
_LEAST_BUSY_WIDTH = 48  # a narrower wgmma waits for its weights
_WIDEST_DRAM_LOSS = 0.02  # a wider tile has fewer stages to hide DRAM's latency
_REREADING_LOSS = 0.03  # where groups outgrow the tile, and their later pieces may miss L2
_UNEVEN = np.array([0.6, 0.85, 1.15, 1.4])[:, None]  # groups' sizes, in proportion to their mean
_BLOCK_K = 64


def _overlapped(first_us: Numbers, second_us: Numbers) -> Numbers:
    return (first_us**4 + second_us**4) ** 0.25


def _tiles(p: GroupedGemm, choices: Choices) -> tuple[Numbers, Numbers, Numbers]:
    """The number of tiles, and their mean width and K. Padding adds half a step to each group."""
    width, groups = choices["width"], p.busy_groups
    rows = round_up(ceil_div(as_dense(p).m, 64 * choices["warpgroups"]), choices["cluster_m"])
    if p.jagged == "k":
        cols = round_up(ceil_div(p.n, width), choices["cluster_n"])
        return p.batch * rows * cols, width, p.k / p.batch + _BLOCK_K / 2
    pieces = groups * np.ceil(_UNEVEN * (p.m / groups) / width).mean(0)
    return pieces * rows, p.m / pieces + WIDTH_STEP / 2, round_up(p.k, _BLOCK_K)


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    assert isinstance(problem, GroupedGemm)
    (tiles, width, k), tile_m = _tiles(problem, choices), 64 * choices["warpgroups"]
    flops = 2 * k * tile_m * np.maximum(width, _LEAST_BUSY_WIDTH)
    loaded_bytes = 2 * k * (tile_m / choices["cluster_n"] + width / choices["cluster_m"])
    tile_us = _overlapped(
        flops * gpu.sms / (_TENSOR_SHARE * gpu.flops_per_us("float16")),
        loaded_bytes / (_LOAD_BYTES_PER_CYCLE * gpu.rated_mhz),
    )
    dram_bytes_per_us = _DRAM_SHARE * gpu.dram_bytes_per_us
    dram_us = problem.expected_bytes / dram_bytes_per_us
    # On average the last tile ends half a tile's time after the others.
    time_us = _LAUNCH_US + _overlapped(np.maximum(tiles / gpu.sms, 0.5) * tile_us, dram_us) + tile_us / 2
    outgrown = np.minimum(2 * problem.total / (problem.busy_groups * choices["width"]), 1) ** 4
    time_us += (_WIDEST_DRAM_LOSS * choices["width"] / 256 + _REREADING_LOSS * outgrown) * dram_us
    if isinstance(problem, RoutedGemm):
        copied_bytes = problem.m * problem.k * problem.a.element_bytes
        time_us += (1 - choices["gathers"]) * (_LAUNCH_US + 2 * copied_bytes / dram_bytes_per_us)
    return {SERIAL: {"estimate": time_us}}
