"""Several weights against one input as a plan of plans: one product after another, on any GPU."""

from collections.abc import Hashable, Sequence
from typing import Any

from gemmery.search.bound import Floors
from gemmery.search.cost import SERIAL, Work
from gemmery.search.family import Launch
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu
from gemmery.values.problem import MultiGemm, Problem
from gemmery.values.space import Choices, Config, Space

NAME = "sequence"


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is MultiGemm


def missing(gpu: Gpu) -> str | None:
    return None


def unrivalled(problem: Problem) -> bool:
    return False


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    assert isinstance(problem, MultiGemm)
    return problem.parts


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("products",), [(len(children(problem, gpu)),)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    return {SERIAL: {"estimate": 1e-3}}


def floors(problem: Problem, gpu: Gpu, choices: Choices) -> Floors:
    return {}


def kernel(problem: Problem, gpu: Gpu, config: Config) -> Hashable:
    return problem


def compile(problem: Problem, gpu: Gpu, config: Config) -> list[Binary]:
    return []


def build(problem: Problem, gpu: Gpu, config: Config, *launches: Launch) -> Launch:
    roles, steps = list(problem.operands), []
    for part, suffix, start in zip(children(problem, gpu), MultiGemm.SUFFIXES, launches, strict=False):
        steps.append((start, [roles.index(role if role == "a" else role + suffix) for role in part.operands]))

    def launch(tensors: Sequence[Any], *scalars: float) -> None:
        for start, places in steps:
            start([tensors[i] for i in places], *scalars)

    return launch
