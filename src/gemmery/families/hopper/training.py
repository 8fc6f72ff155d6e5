"""Which layers the epilogues of training take, and where their one tile is worth it."""

from gemmery.families.hopper.kernels import Kind
from gemmery.families.hopper.operands import b_tiles, packed_bytes
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.space import ceil_div, round_up
from gemmery.values.training import TrainingGemm

_LEAST_DEPTH = 512  # a shallower tile has too few stages to hide its epilogue's steps behind
_SAVED_SHARE = 0.5  # of a separate pass's time. The rest is the traffic that the epilogue has too.
_REACHED_SHARE = 0.7  # of the tensor cores' peak


def _large_roles(problem: TrainingGemm) -> list[str]:
    return [role for role in problem.operands if role.startswith(("out", "pre"))]


def suits(problem: TrainingGemm) -> bool:
    """Tiles must be of full height, which leaves shared memory for two staging buffers."""
    large = map(problem.operands.__getitem__, _large_roles(problem))
    whole_vectors = problem.n % 8 == 0 and all(x.col_stride == 1 and x.rows_aligned_to(16) for x in large)
    plain = problem.a.dtype in dtypes.HALVES and not packed_bytes(problem)
    return plain and whole_vectors and problem.m >= 128 and not problem.batch_invariant


def pays(problem: TrainingGemm, gpu: Gpu) -> bool:
    """Whether the pass that it saves outweighs the padding of its tiles and of its last wave."""
    tile = Kind.of(problem).sole_tile
    assert tile
    warpgroups, width = tile
    tiles = ceil_div(problem.m, 64 * warpgroups) * ceil_div(problem.n * b_tiles(problem), width)
    padded_flops = round_up(tiles, gpu.sms) * 2 * 64 * warpgroups * width * problem.k
    lost_us = (padded_flops - problem.flops) / (_REACHED_SHARE * gpu.flops_per_us("float16"))
    pass_us = sum(map(problem.size_bytes, _large_roles(problem))) / gpu.dram_bytes_per_us
    return problem.k >= _LEAST_DEPTH and lost_us < _SAVED_SHARE * pass_us
