"""Several weights against one input as a plan of plans: one GEMM after another, on any GPU."""

from collections.abc import Sequence

from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps, rebound
from gemmery.values.problem import MultiGemm, Problem
from gemmery.values.space import Choices, Config, Space

NAME = "sequence"


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is MultiGemm


def missing(gpu: Gpu) -> str | None:
    return None


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    return list(problem.by_output.values())


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("products",), [(len(children(problem, gpu)),)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    return {SERIAL: {"estimate": 1e-3}}


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    steps = []
    for part, suffix, own in zip(children(problem, gpu), MultiGemm.SUFFIXES, inner, strict=False):
        steps += rebound(own, {role: role + suffix for role in part.operands if role != "a"})
    return steps
