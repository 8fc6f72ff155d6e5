"""Quantized weights on Hopper. `cuda/quantized.cu` is the place to start reading."""

import functools
import itertools

from gemmery.families.cuda import printing
from gemmery.families.hopper import missing as missing
from gemmery.families.hopper.quantized.model import estimate_us
from gemmery.families.hopper.quantized.tiling import KERNEL_WIDTHS, Tiling
from gemmery.search.bound import Floors, arithmetic_floor
from gemmery.search.cost import SERIAL, Work
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.problem import Problem
from gemmery.values.quantized import QuantizedGemm
from gemmery.values.space import Choices, Config, Space, round_up

NAME = "hopper-quantized"
_WIDTHS = (8, *range(16, 257, 16))
_MOST_EXPERTS = 1024  # their table is in shared memory
_MOST_CHOSEN_ROWS = 16
_INDEX_LIMIT = 2**28  # the kernel counts rows and tiles in 32 bits


def _readable(problem: QuantizedGemm, suffix: str) -> bool:
    """Whether TMA can copy this weight."""
    codes = problem.operands[f"b{suffix}"]
    if not (codes.col_stride == 1 and codes.rows_aligned_to(16)):
        return False
    if problem.bits == 8:
        stacked = problem.batch == 1 or codes.batch_stride > 0
        return stacked and (codes.row_stride >= problem.k or problem.widths[suffix] == 1)
    return problem.is_packed(suffix)


def accepts(problem: Problem, gpu: Gpu) -> bool:
    if gpu.arch != "sm_90" or not isinstance(problem, QuantizedGemm):
        return False
    if problem.a.dtype not in dtypes.HALVES and not problem.a.scales:
        return False
    bias_dtypes = {x.dtype for role, x in problem.operands.items() if role.startswith("bias")}
    x, tiles = problem.a, round_up(problem.m + 8 * problem.batch, 8) * round_up(problem.n, 64) // 512
    return (
        not problem.activations
        and problem.k > 0
        and problem.k % 64 == 0
        and problem.batch <= _MOST_EXPERTS
        and len(bias_dtypes) <= 1
        and printing.printable(problem.formula)
        and x.col_stride == 1
        and x.rows_aligned_to(16)
        and (x.row_stride >= problem.k or problem.m == 1)
        and max(problem.m, problem.n, problem.k, tiles) < _INDEX_LIMIT
        and all(_readable(problem, suffix) for suffix in problem.widths)
    )


def unrivalled(problem: Problem) -> bool:
    return True


@functools.cache
def _every_choice() -> Space:
    warpgroups = [(slabs, lanes) for slabs in (1, 2, 3, 4) for lanes in (1, 2, 4) if slabs * lanes <= 4]
    rest = itertools.product(_WIDTHS, (1, 2, 3, 4, 6, 8), (1, 2), (0, 1))
    others = Space.of(("width", "splits", "resident", "paired"), rest)
    return Space.of(("slabs", "lanes"), warpgroups) * others


@functools.cache
def _choices_for_experts() -> Space:
    """They are few, so that prompts of any length need few kernels."""
    tiles = (1, 8, 2), (2, 8, 2), (2, 16, 2), (2, 32, 2), (2, 128, 1), (4, 128, 1), (3, 192, 1)
    rows = [(slabs, 1, width, 1, resident, 0) for slabs, width, resident in tiles]
    return Space.of(_every_choice().names, rows)


def space(problem: Problem, gpu: Gpu) -> Space:
    assert isinstance(problem, QuantizedGemm)
    choices = _choices_for_experts() if problem.stacked else _every_choice()
    t = Tiling(problem, gpu, choices.columns)
    if problem.stacked:
        one_tile = (t.width >= problem.m) & (t.width <= _MOST_CHOSEN_ROWS)
        return choices.where(t.fits & (one_tile | bool(problem.offs)))
    widest = next((width for width in KERNEL_WIDTHS if width >= problem.m), KERNEL_WIDTHS[-1])
    sensible = (t.width <= widest) & (t.width >= max(widest // 4, min(widest, 16)))
    sensible &= t.paired <= ((t.width >= 64) & ~t.scales_sums)
    sensible &= (t.lanes <= 2) | (t.by_warps & (t.width <= 16))
    # These release a stage late, so a lane with only two would wait for each load.
    sensible &= (t.stages > 2 * t.lanes) | t.by_warps | t.scales_sums | (t.width > 64)
    if t.float8:
        sensible &= (t.width == t.kernel_width) & (t.width >= min(widest, 64)) & (t.warpgroups > 1)
    return choices.where(t.fits & sensible & ~(t.split_k & problem.batch_invariant))


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    return {SERIAL: {"estimate": estimate_us(Tiling(problem, gpu, choices))}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return arithmetic_floor(problem, gpu, problem.flops / gpu.sms)


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    from gemmery.families.hopper.quantized import launch  # imports the driver, which only a CUDA machine has

    return launch.build(Tiling(problem, gpu, config))
