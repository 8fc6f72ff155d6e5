"""Grouped GEMMs in Triton, for any GPU, strides and group sizes. A program computes one tile."""

from dataclasses import dataclass

import numpy as np

from gemmery.families.portable import missing as missing
from gemmery.families.portable import printing
from gemmery.families.portable.tiling import Menu, widens
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.search.bound import Floors, arithmetic_floor
from gemmery.search.cost import SERIAL, Work
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import GroupedGemm, RoutedGemm
from gemmery.values.launches import Steps, rebound
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Numbers, Space, ceil_div
from gemmery.values.target import units

NAME = "portable-grouped"

_MOST_GROUPS = 8191  # a program holds every offset in its registers
_INDEX_LIMIT = 2**30
_LAUNCH_US = 3
# tile_m, tile_n, the bytes of K in a step, warps and the most stages. A gated tile is half as wide.
_MATRIX_UNITS = ((16, 64, 256, 4, 4), (64, 128, 128, 4, 4), (128, 128, 128, 8, 3), (128, 256, 128, 8, 3))
_PLAIN_FMA = ((16, 32, 128, 4, 3), (64, 64, 64, 4, 3))


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    tile_m: int
    tile_n: int
    tile_k: int
    jagged: str
    group_slots: int  # a power of two above the number of groups
    precision: str
    widens: bool
    epilogue: printing.Printed
    overlaps: bool
    # Places among the tensors, or 0 for an absent operand.
    order: int
    bias: int


def _by_rows(problem: Problem) -> GroupedGemm:
    assert isinstance(problem, GroupedGemm)
    return problem.by_rows


def _sides(problem: Problem) -> int:
    return 2 if isinstance(problem, RoutedGemm) else 1


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return (
        type(problem) in (GroupedGemm, RoutedGemm)
        and problem.a.dtype == problem.b.dtype in dtypes.FLOATS
        and problem.b.scales is None
        and problem.mma.planes == 1
        and problem.batch <= _MOST_GROUPS
        and max(problem.m, problem.n, problem.k) < _INDEX_LIMIT
    )


def _row_tiles(p: GroupedGemm, tile_m: Numbers) -> Numbers:
    """The most row tiles that any offsets can give. The rows past the last one count as one more group."""
    return p.batch * ceil_div(p.m, tile_m) if p.jagged == "k" else p.m // tile_m + min(p.batch + 1, p.m)


def space(problem: Problem, gpu: Gpu) -> Space:
    p, sides, rows = _by_rows(problem), _sides(problem), []
    menu: Menu = _PLAIN_FMA if p.mma.unit in ("float32", "float64") else _MATRIX_UNITS
    if p.batch_invariant:  # tiles of different sizes may use different instructions
        menu = menu[1:2]
    for m, n, k_bytes, warps, most_stages in menu:
        k = max(k_bytes // p.a.element_bytes, 16)  # the least that tl.dot takes
        stage_bytes = (m + n) * k * p.a.element_bytes
        # Triton may take a stage more to convert or transpose a tile of wider elements.
        stages = min(most_stages, gpu.shared_bytes // stage_bytes - (p.a.element_bytes != 2))
        fits = stages > 0 and m * n * 4 <= gpu.shared_bytes
        if fits and _row_tiles(p, m) * ceil_div(p.n, n // sides) < _INDEX_LIMIT:
            rows.append((m, n // sides, k, warps, stages))
    return Space.of(("tile_m", "tile_n", "tile_k", "warps", "stages"), rows)


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    """A group is expected to fill half of its last tile or step."""
    p, m, n, k = _by_rows(problem), choices["tile_m"], choices["tile_n"], choices["tile_k"]
    if p.jagged == "k":
        steps = ceil_div(p.m, m) * (p.k / k + p.batch / 2)
    else:
        steps = np.maximum(p.busy_groups, p.m / m + p.busy_groups / 2) * ceil_div(p.k, k)
    steps, n = steps * ceil_div(p.n, n), n * _sides(p)
    # The share of the peak rate grows with how often a tile uses each element that it loads.
    intensity = m * n / (m + n)
    multiplying_us = 2 * steps * m * n * k / units(p, gpu).flops_per_us * (1.2 + 64 / intensity)
    moving_us = p.expected_bytes / (0.8 * gpu.dram_bytes_per_us)
    return {SERIAL: {"estimate": _LAUNCH_US + np.hypot(multiplying_us, moving_us)}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return arithmetic_floor(problem, gpu, problem.flops / gpu.sms)


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    p, tile = _by_rows(problem), (config["tile_m"], config["tile_n"], config["tile_k"])
    places = {role: i for i, role in enumerate(p.operands)}
    form = Form(
        *tile,
        p.jagged,
        1 << p.batch.bit_length(),
        p.precision or "",
        widens(p, gpu),
        printing.function(p.formula, "acc", "acc2", "bias", "bias2"),
        overlaps(gpu),
        places.get("order", 0),
        places.get("bias", 0),
    )
    row_tiles, top = _row_tiles(p, form.tile_m), p.top if isinstance(p, RoutedGemm) else 1
    extents = (Varying(p.total) if axis == p.jagged else getattr(p, axis) for axis in "mnk")
    strides = (stride for x in p.operands.values() for stride in x.strides)
    sizes = *extents, Varying(p.batch), *strides, Varying(row_tiles), Varying(top)
    launch = (row_tiles * ceil_div(p.n, form.tile_n), 1, 1), config["warps"], config["stages"]
    call = Call(f"{__name__}.kernels", "grouped_product", tuple(p.operands.values()), sizes, form, *launch)
    steps = [call.on(*p.operands)]
    return steps if p is problem else rebound(steps, {"a": "b", "b": "a"})
