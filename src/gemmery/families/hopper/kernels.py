"""The Hopper kernels that exist. Each serves a range of tile widths."""

import functools
from typing import NamedTuple

from gemmery.families.hopper.operands import packed_bytes
from gemmery.values import dtypes
from gemmery.values.expression import Expr
from gemmery.values.formula import ACC
from gemmery.values.problem import Problem

Widths = tuple[int, ...]
_Table = dict[tuple[int, bool], list[Widths]]


def _widths(low: int, high: int, step: int = 8) -> Widths:
    return tuple(range(low, high + 1, step))


# By warpgroups and whether K is split: the widths of each kernel. A kernel holds the inner loop of each
# of its widths, and a wide one takes 0.15 s to compile. These keep a kernel under two seconds, and
# the kernels of one layout under a dozen.
_NARROW, _WIDE = _widths(8, 128), (136, 144, 152, 160, 192, 224, 256)
_KERNELS: _Table = {
    (1, False): [_NARROW, _WIDE],
    (2, False): [_NARROW, _widths(136, 176), _widths(184, 216), _widths(224, 256)],
    (3, False): [_widths(136, 192)],
    (1, True): [_NARROW],
    (2, True): [_NARROW, _WIDE],
}
HALVED_WIDTH = 256  # float8 is promoted in two halves of this
# The same where promotion takes twice the registers.
_FLOAT8_KERNELS = _KERNELS | {
    (1, False): [_NARROW],
    (2, False): [_NARROW, _widths(136, 192), (HALVED_WIDTH,)],
    (3, False): [_widths(72, 128)],
    (2, True): [_NARROW],
}
_PLANE_KERNELS: _Table = {
    (count, split): [_widths(32, 128, 32)] for count in (1, 2) for split in (False, True)
}
# A triangle's tiles seldom come to a whole wave, so it gets one more tile size to fill the last with.
_TRIANGLE_KERNELS: _Table = _KERNELS | {(3, True): [(192,)]}
_SWAPPED_GATE_KERNELS: _Table = {(2, False): [_widths(72, 128), _widths(136, 160)]}
_OVERLAPPED = ("several_outputs", "staged_operands")
_FIXED_WIDTHS = {"float64": 128, **dict.fromkeys(_OVERLAPPED, 256)}  # by epilogue


def in_whole_vectors(problem: Problem, role: str, dtype: str) -> bool:
    """Whether a tensor with the output's columns has this dtype, and moves in 16-byte vectors."""
    x = problem.operands[role]
    return x.dtype == dtype and problem.n % 8 == 0 and x.col_stride == 1 and x.rows_aligned_to(16)


def mostly_formula(problem: Problem) -> bool:
    """Whether a tile has so little K that its epilogue is most of the work."""
    return problem.k <= 128 and not problem.formula.linear


def _can_overlap(problem: Problem, tiles: tuple[str, ...]) -> bool:
    """Tiles must be of full height, which leaves shared memory for two staging buffers."""
    whole_vectors = all(in_whole_vectors(problem, role, problem.a.dtype) for role in tiles)
    plain = problem.a.dtype in dtypes.HALVES and problem.batch == 1 and not problem.batch_invariant
    return plain and whole_vectors and problem.m >= 128 and not packed_bytes(problem)


def _epilogue(problem: Problem) -> str:
    """The name of the file that runs the problem's formula."""
    formula = problem.formula
    if Expr("rounded", ACC) in formula.nodes:
        readers = {x.op for x in formula.nodes if ACC in x.args}
        fits = len(formula.operands) in (1, 2) and len(formula.outputs) <= 2 and formula.accumulators == 1
        only_rounded = readers == {"rounded"} and ACC not in formula.outputs
        if fits and only_rounded and _can_overlap(problem, formula.operands + problem.outputs):
            return "staged_operands"
    if len(formula.outputs) > 1 and _can_overlap(problem, problem.outputs):
        return "several_outputs"
    usual = "float64" if problem.a.dtype == "float64" else "elementwise"
    return problem.HAND_WRITTEN_EPILOGUE or usual


class Kind(NamedTuple):
    """What decides which kernels a problem has, beside its layout and epilogue."""

    dtype: str
    planes: int
    b_tiles: int
    finish: str = "elementwise"  # the name of its epilogue
    a_tiles: int = 1
    block_scaled: bool = False
    mirrored: bool = False
    fixed_width: int = 0  # if its epilogue leaves no choice

    @classmethod
    def of(cls, problem: Problem) -> "Kind":
        finish = _epilogue(problem)
        shared = problem.a.dtype, problem.mma.planes, problem.b_tiles, finish, len(problem.A_ROLES)
        fixed_width = _FIXED_WIDTHS.get(finish, problem.TILE_COLUMNS)
        return cls(*shared, problem.block_scaled, problem.SYMMETRIC, fixed_width)

    @property
    def overlaps(self) -> bool:
        """Whether its epilogue works in steps, during the next tile's main loop."""
        return self.finish in _OVERLAPPED

    @property
    def promotes(self) -> bool:
        """Whether accumulators leave the tensor cores after every stage, into a second set of registers."""
        return self.planes > 1 or self.dtype in dtypes.FLOAT8S

    @property
    def sole_tile(self) -> tuple[int, int] | None:
        """The warpgroups and width, if there is no choice of them."""
        return (2, self.fixed_width) if self.fixed_width else None


@functools.cache
def kernel_widths(kind: Kind, warpgroups: int, split: bool) -> tuple[Widths, ...]:
    """The tile widths on offer, by kernel."""
    if kind.fixed_width:
        return ((kind.fixed_width,),)
    if kind.finish == "residues" and split:
        return ()
    table = _PLANE_KERNELS if kind.planes > 1 else _FLOAT8_KERNELS if kind.promotes else _KERNELS
    table = _SWAPPED_GATE_KERNELS if kind.a_tiles == 2 else _TRIANGLE_KERNELS if kind.mirrored else table
    least_step = 32 if kind.b_tiles == 2 else 16 if kind.dtype == "int8" or kind.block_scaled else 8
    kernels: list[Widths] = []
    for offered in table.get((warpgroups, split), ()):
        widths = tuple(width for width in offered if width % least_step == 0)
        # A gated GEMM's second accumulators must start at a fixed register.
        kernels += [(width,) for width in widths] if kind.b_tiles == 2 else [widths]
    return tuple(kernels)
