"""Experts as a plan of plans: sort the pairs, run two grouped GEMMs, and add up each token's rows."""

import itertools
from collections.abc import Sequence

from gemmery.families.portable import missing as missing
from gemmery.families.portable.experts import rows
from gemmery.search.bound import Floors, arithmetic_floor
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import ExpertLayer, QuantizedExpertLayer
from gemmery.values.launches import Address, Steps, Workspace, rebound, sparing
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Space

NAME = "experts-sorting"
_LAUNCHES_US = 5
_MOST_GEMM_PLANS = 4  # that a family has for a grouped GEMM
DOWN_PLACES = {name: f"{name}2" for name in ("b", "scales", "scales_n", "bias")}


def up_places(problem: QuantizedExpertLayer) -> dict[str, Address]:
    return {
        f"{name}2": Address(name, offset_bytes) for name, offset_bytes in problem.up_offsets_bytes.items()
    }


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return isinstance(problem, ExpertLayer) and 0 < problem.pairs < rows.PAIR_LIMIT


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    assert isinstance(problem, ExpertLayer)
    return problem.products


def space(problem: Problem, gpu: Gpu) -> Space:
    assert isinstance(problem, ExpertLayer)
    children = itertools.product(range(_MOST_GEMM_PLANS + 1), repeat=2)  # see `Composite`
    sort = Space.of(("sort_block",), [(rows.sort_block(problem.pairs),)])
    return sort * Space.of(("child_1", "child_2"), children)


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    moved_bytes = children(problem, gpu)[1].size_bytes("out") + problem.size_bytes("out")
    time_us = _LAUNCHES_US + moved_bytes / (0.8 * gpu.dram_bytes_per_us)
    # Spreading the tokens takes nearly as long again.
    return {SERIAL: {"estimate": time_us * (1.7 if isinstance(problem, QuantizedExpertLayer) else 1)}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return arithmetic_floor(problem, gpu, problem.flops / gpu.sms)


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    assert isinstance(problem, ExpertLayer)
    p, (up, down) = problem, inner
    ends, order, places = (Workspace(4 * count) for count in (p.batch, p.pairs, p.pairs))
    hidden, results = (Workspace(p.pairs * width * p.a.element_bytes) for width in (p.n, p.k))
    sort, collect = (rows.launch(x, gpu) for x in p.routing)
    if isinstance(p, QuantizedExpertLayer):  # its GEMM does not gather the tokens
        tokens, spread = Workspace(p.pairs * p.k * p.a.element_bytes), rows.launch(p.spreading, gpu)
        # With fewer tokens, the rows that the GEMMs have too many belong to no expert.
        up, down = (sparing(p.m - 1, x) for x in (up, down))
        up = [
            *rebound(spread, {"out": tokens, "places": places}),
            *rebound(up, {"a": tokens, **up_places(p)}),
        ]
    return [
        *rebound(sort, {"a": "experts", "out": ends, "out2": order, "out3": places}),
        *rebound(up, {"out": hidden, "offs": ends, "order": order}),
        *rebound(down, {"a": hidden, "out": results, "offs": ends, **DOWN_PLACES}),
        *rebound(collect, {"a": results, "places": places}),
    ]
