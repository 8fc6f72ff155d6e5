"""The free choices of the Hopper kernel, and all that follows from them."""

import functools
import itertools

import numpy as np

from gemmery.families.hopper.factors import element_bytes, factors, packed_bytes
from gemmery.values import formats
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Numbers, Space, ceil_div, round_up

ROW_BYTES = 128  # a stage is this deep
CHUNK_BYTES = 16 * ROW_BYTES  # what a warp stages of its output at a time
MAX_STAGES = 32
BARRIER_BYTES = 16 * MAX_STAGES + 16
RESERVED_BYTES = 1024  # the driver's own share of each block's shared memory
NARROW = 128  # up to this width, two blocks fit in an SM's registers
WORKSPACE_LIMIT_BYTES = 32 << 20


def promotes(problem: Problem) -> bool:
    """Whether sums leave the tensor cores after every stage, which takes a second set of registers."""
    return problem.planes > 1 or problem.a.dtype in formats.FLOAT8S


def heavy_sums(problem: Problem) -> bool:
    """Whether each element of a tile takes two registers."""
    return promotes(problem) or problem.a.dtype == "float64"


def kernel_widths(problem: Problem, warpgroups: int, split: bool) -> tuple[range, ...]:
    """The tile widths on offer, as one range for each kernel."""
    return _kernel_widths(problem.a.dtype, problem.planes, problem.sides, warpgroups, split)


# By warpgroups and whether K is split: the lowest and highest width of each kernel, and their step.
# A kernel holds the inner loop of each of its widths, and a wide one takes 0.15 s to compile. These
# ranges keep a kernel under two seconds, and the kernels of one layout under a dozen.
_KERNELS = {
    (1, False): ((8, 128, 8), (160, 256, 32)),
    (2, False): ((8, 128, 8), (136, 176, 8), (184, 216, 8), (224, 256, 8)),
    (3, False): ((136, 192, 8),),
    (1, True): ((8, 128, 8),),
    (2, True): ((8, 128, 8), (160, 256, 32)),
}
# The same where sums take twice the registers.
_FLOAT8_KERNELS = _KERNELS | {
    (1, False): ((8, 128, 8),),
    (2, False): ((8, 128, 8), (136, 192, 8)),
    (3, False): ((72, 128, 8),),
    (2, True): ((8, 128, 8),),
}
_PLANE_KERNELS = {(warpgroups, split): ((32, 128, 32),) for warpgroups in (1, 2) for split in (False, True)}
_FLOAT64_KERNELS = {(2, False): ((128, 128, 8),)}


@functools.cache
def _kernel_widths(dtype: str, planes: int, sides: int, warpgroups: int, split: bool) -> tuple[range, ...]:
    tables = {"float64": _FLOAT64_KERNELS} | dict.fromkeys(formats.FLOAT8S, _FLOAT8_KERNELS)
    table = _PLANE_KERNELS if planes > 1 else tables.get(dtype, _KERNELS)
    least_step = 32 if sides == 2 else 16 if dtype == "int8" else 8
    kernels = []
    for low, high, step in table.get((warpgroups, split), ()):
        step = max(step, least_step)
        widths = range(round_up(low, step), high + 1, step)
        # A gated product's second sums must start at a fixed register.
        kernels += [widths[i : i + 1] for i in range(len(widths))] if sides == 2 else [widths]
    return tuple(kernels)


class Tiling:
    """The geometry of one configuration, or of a whole space at once.

    warpgroups, width       the tile is 64 * warpgroups by width
    cluster_m, cluster_n    neighbouring tiles that share their loads
    cluster_k, slices       K is split across a cluster, or through the workspace
    halved                  a block takes half of an SM, so that two can overlap
    """

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        a, b, *_ = factors(problem)
        self.warpgroups, self.width, self.halved = choices["warpgroups"], choices["width"], choices["halved"]
        self.cluster = choices["cluster_m"], choices["cluster_n"], choices["cluster_k"]
        self.slices = choices["slices"]
        self.tile_m, self.tile_n = 64 * self.warpgroups, self.width // problem.sides
        # Whether two blocks fit in an SM's registers.
        self.light = (self.width <= NARROW) & (self.warpgroups < (2 if heavy_sums(problem) else 3))
        self.splits = self.cluster[2] * self.slices
        self.cluster_size = self.cluster[0] * self.cluster[1] * self.cluster[2]

        # From here on, tiles are counted in whole clusters.
        self.rows = ceil_div(problem.m, self.tile_m * self.cluster[0])
        self.cols = ceil_div(problem.n, self.tile_n * self.cluster[1])
        self.tiles = problem.batch * self.rows * self.cols
        self.capacity = np.take(gpu.clusters, self.cluster_size - 1, mode="clip")
        self.k_blocks = ceil_div(problem.k * element_bytes(problem), ROW_BYTES)
        self.steps = ceil_div(self.k_blocks, self.splits)

        # With few rows, only those are loaded. wgmma reads on into whatever follows them in shared
        # memory, which affects only rows of the output that do not exist.
        self.a_bytes = ROW_BYTES * np.minimum(self.tile_m, round_up(problem.m, 8 if a.k_major else 64))
        self.b_bytes = ROW_BYTES * (self.width if b.k_major else round_up(self.width, 64))
        self.stage_bytes = problem.planes * (self.a_bytes + self.b_bytes)
        self.owned_rows = ceil_div(np.minimum(self.tile_m, problem.m), self.cluster[2])
        slab_bytes = self.owned_rows * (self.width | 8) * 4
        self.part_bytes = self.cluster[2] * slab_bytes
        self.exchange_bytes = (self.cluster[2] > 1) * (2 * self.part_bytes - slab_bytes)

        budget_bytes = ((gpu.shared_bytes + RESERVED_BYTES) >> self.halved) - RESERVED_BYTES - BARRIER_BYTES
        self.free_bytes = budget_bytes
        buffer_bytes = 4 * self.warpgroups * CHUNK_BYTES
        self.tail_bytes = np.where(self.splits > 1, self.tile_m * ROW_BYTES - self.a_bytes, buffer_bytes)
        self.stages = np.minimum((budget_bytes - self.tail_bytes) // self.stage_bytes, MAX_STAGES)

    @property
    def parts_bytes(self) -> Numbers:
        """What the parts of a split through the workspace take up."""
        return (self.slices > 1) * self.tiles * self.cluster_size * self.slices * self.part_bytes


_SHARING = ((1, 1), (2, 1), (1, 2))
_TEAM = ("cluster_m", "cluster_n", "cluster_k", "slices", "halved")
_WHOLE_TEAMS = Space.of(_TEAM, ((m, n, 1, 0, halved) for m, n in _SHARING for halved in (0, 1)))
_SPLIT_TEAMS = Space.of(
    _TEAM,
    [
        (m, n, k, 0, halved)
        for m, n in _SHARING
        for k in (2, 3, 4, 6, 8)
        if m * n * k <= 8
        for halved in (0, 1)
    ]
    + [(m, n, 1, 1, 0) for m, n in _SHARING],
)


def _shapes(problem: Problem, gpu: Gpu, split: bool) -> Space:
    """Tile shapes, without those that a narrower one matches in its number of tiles."""
    shapes, n = [], problem.n * problem.sides
    for warpgroups in range(1, min(3, ceil_div(problem.m, 64)) + 1):
        rows, narrower_cols = problem.batch * ceil_div(problem.m, 64 * warpgroups), n + 1
        for width in itertools.chain(*kernel_widths(problem, warpgroups, split)):
            cols = ceil_div(n, width)
            tightest = cols < narrower_cols or (width % 64 == 0 and width <= n)
            # Splitting is for too few tiles. With far too many, a narrow one has no point either.
            needed = rows * cols <= gpu.sms if split else width >= min(n, 96) or rows * cols <= 3 * gpu.sms
            if tightest and needed:
                shapes.append((warpgroups, width))
            narrower_cols = cols
    return Space.of(("warpgroups", "width"), shapes)


def space(problem: Problem, gpu: Gpu) -> Space:
    if problem.a.dtype == "float64":
        return Space.of(("warpgroups", "width", *_TEAM), [(2, 128, 1, 1, 1, 1, 0)])
    candidates = _shapes(problem, gpu, split=False) * _WHOLE_TEAMS
    if not problem.batch_invariant:
        candidates += _shapes(problem, gpu, split=True) * _SPLIT_TEAMS
    choices = candidates.columns
    sliced = choices["slices"] == 1
    choices["slices"][:] = 1
    whole = Tiling(problem, gpu, choices)
    # A split through the workspace is always the one that just fills the GPU.
    choices["slices"][sliced] = np.clip(whole.capacity // whole.tiles, 1, max(1, whole.k_blocks // 4))[sliced]

    t = Tiling(problem, gpu, choices)
    room = (t.stages >= 2 + (problem.planes == 1)) & (t.exchange_bytes <= t.free_bytes)
    pairable = (t.halved == 0) | t.light
    shared = (problem.m > t.tile_m * (t.cluster[0] - 1)) & (problem.n > t.tile_n * (t.cluster[1] - 1))
    worth_splitting = (t.splits == 1) | (
        (t.tiles * t.slices <= t.capacity << t.halved) & (2 * t.splits <= t.k_blocks)
    )
    # The workspace holds packed factors or parts, never both.
    parts_limit_bytes = 0 if packed_bytes(problem) and problem.planes == 1 else WORKSPACE_LIMIT_BYTES
    sliceable = ~sliced | ((t.slices > 2) & (t.parts_bytes <= parts_limit_bytes))
    return candidates.where(room & pairable & shared & worth_splitting & sliceable)
