"""Experts as a plan of plans: sort the pairs, run two grouped GEMMs, and add up each token's rows."""

import itertools
from collections.abc import Sequence

from gemmery.families.portable import missing as missing
from gemmery.families.portable.experts import rows
from gemmery.search.bound import Floors, arithmetic_floor
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import ExpertLayer
from gemmery.values.launches import Steps, Workspace, rebound
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Space

NAME = "experts-sorting"
_LAUNCHES_US = 5
_MOST_GEMM_PLANS = 4  # that a family has for a grouped GEMM


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is ExpertLayer and 0 < problem.pairs < rows.PAIR_LIMIT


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
    return {SERIAL: {"estimate": _LAUNCHES_US + moved_bytes / (0.8 * gpu.dram_bytes_per_us)}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return arithmetic_floor(problem, gpu, problem.flops / gpu.sms)


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    assert isinstance(problem, ExpertLayer)
    p, (up, down) = problem, inner
    ends, order, places = (Workspace(4 * count) for count in (p.batch, p.pairs, p.pairs))
    hidden, results = (Workspace(p.pairs * width * p.a.element_bytes) for width in (p.n, p.k))
    sort, collect = (rows.build(x, gpu, rows.space(x, gpu)[0]) for x in p.routing)
    return [
        *rebound(sort, {"a": "experts", "out": ends, "out2": order, "out3": places}),
        *rebound(up, {"out": hidden, "offs": ends, "order": order}),
        *rebound(down, {"a": hidden, "b": "b2", "out": results, "offs": ends, "bias": "bias2"}),
        *rebound(collect, {"a": results, "places": places}),
    ]
