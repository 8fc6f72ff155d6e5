"""Sizes that are much slower than a neighbour. They are found by measuring, not by rule."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from gemmery.values.measurement import Measurement

_DROP = 1.2  # the least loss that is a cliff
_LEFT = 0.25  # a size avoids a cliff if at most this share of the drop remains, on a log scale


class Timed(NamedTuple):
    flops: int
    time: Measurement


class Cliff(NamedTuple):
    dim: int
    to: int  # the nearest size that avoids it
    gain: float  # in throughput


def _clearly_over(one: Measurement, other: Measurement, factor: float) -> bool:
    """A busy host only ever adds time, so the best samples must show it too."""
    ratio = one.over(other)
    return ratio.log - ratio.half > math.log(factor) and min(one.samples_us) > factor * min(other.samples_us)


def find(dims: Container[int], timed: Mapping[int, Timed]) -> list[Cliff]:
    """Among `dims`; `timed` may hold more sizes than those.

    A size is a cliff if a larger one takes less time, so that padding pays, as with misaligned rows.
    Failing that, it is one if throughput has dropped since the size before, as when a wave of tiles
    is just begun.
    """
    cliffs = []
    before: int | None = None
    for dim in sorted(timed):
        here, to = timed[dim], None
        larger = {size: other.time for size, other in timed.items() if size > dim}
        best = min(larger.values(), key=lambda time: time.mean_us, default=None)
        if best and _clearly_over(here.time, best, _DROP):
            enough_us = best.mean_us * (here.time.mean_us / best.mean_us) ** _LEFT
            to = min(size for size, time in larger.items() if time.mean_us <= enough_us)
        else:
            last = timed[before] if before else None
            if last and _clearly_over(here.time, last.time, _DROP * here.flops / last.flops):
                to = before
            before = dim
        if to and dim in dims:
            gain = timed[to].flops / here.flops * here.time.mean_us / timed[to].time.mean_us
            cliffs.append(Cliff(dim, to, gain))
    return cliffs
