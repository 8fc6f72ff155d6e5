"""The host's side of `cuda/schedulers`: each one's parameters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmery.families.hopper.structs import I32, Divisor, Struct, divisor, struct
from gemmery.families.hopper.tiling import Tiling
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

Raster = struct(
    "Raster",
    tiles=I32,
    cols=I32,
    last_group=I32,
    batch_tiles=Divisor,
    group_tiles=Divisor,
    group_rows=Divisor,
    last_group_rows=Divisor,
)
Triangle = struct(
    "Triangle",
    tiles=I32,
    rows=I32,
    cols=I32,
    group_rows=I32,
    cluster_cols=I32,
    cluster_rows=Divisor,
    batch_tiles=Divisor,
)
ConcatParams = struct("ConcatParams", raster=Raster, segments=I32 * 2)
Weight = struct("Weight", first_col=I32, n=I32, out=I32, bias=I32)


class Scheduler(NamedTuple):
    header: str
    params_type: Callable[[Problem], Any]
    params: Callable[[Problem, Tiling], Struct]
    config: str = ""  # constants that only its header needs


def raster_group_rows(t: Tiling) -> int:
    """A raster group is as tall as makes the tiles in flight a square."""
    square_rows = (t.capacity * t.tile_n * t.cluster[1] / (t.a_tiles * t.tile_m * t.cluster[0])) ** 0.5
    return ceil_div(t.rows, max(1, round(t.rows / square_rows)))


def raster(t: Tiling) -> Struct:
    group_rows = raster_group_rows(t)
    last_group = (t.rows - 1) // group_rows
    return Raster(
        tiles=t.tiles,
        cols=t.cols,
        last_group=last_group,
        batch_tiles=divisor(t.rows * t.cols),
        group_tiles=divisor(group_rows * t.cols),
        group_rows=divisor(group_rows),
        last_group_rows=divisor(t.rows - last_group * group_rows),
    )


def triangle(t: Tiling) -> Struct:
    return Triangle(
        tiles=t.tiles,
        rows=t.rows,
        cols=t.cols,
        group_rows=raster_group_rows(t),
        cluster_cols=t.tile_n * t.cluster[1],
        cluster_rows=divisor(t.tile_m * t.cluster[0]),
        batch_tiles=divisor(t.batch_tiles),
    )


@functools.cache
def _multi_params_type(weights: int) -> Any:
    return struct("MultiParams", raster=Raster, weights=Weight * weights)


def _multi_params(problem: Problem, t: Tiling) -> Struct:
    parts, tensors = problem.by_output, {role: i for i, role in enumerate(problem.operands)}
    first_cols = itertools.accumulate((ceil_div(part.n, t.tile_n) for part in parts.values()), initial=0)
    weights = [
        Weight(
            first_col=first_col, n=part.n, out=tensors[f"out{suffix}"], bias=tensors.get(f"bias{suffix}", -1)
        )
        for (suffix, part), first_col in zip(parts.items(), first_cols, strict=False)
    ]
    return _multi_params_type(len(weights))(raster=raster(t), weights=weights)


def _concat_params(problem: Problem, t: Tiling) -> Struct:
    first, second, *_ = (part.k for part in problem.by_depth.values())
    return ConcatParams(raster=raster(t), segments=(first, first + second))


DENSE = Scheduler("schedulers/dense.cuh", lambda _: Raster, lambda _, t: raster(t))
CONCAT = Scheduler("schedulers/concat.cuh", lambda _: ConcatParams, _concat_params)
TRIANGLE = Scheduler("schedulers/triangle.cuh", lambda _: Triangle, lambda _, t: triangle(t))
MULTI = Scheduler("schedulers/multi.cuh", lambda x: _multi_params_type(len(x.outputs)), _multi_params)
