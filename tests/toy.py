"""An operation and a family that gemmery does not have: (a @ b)², element by element. Importing adds them."""

import sys
from dataclasses import dataclass

from gemmery.families import FAMILIES, sequence
from gemmery.ops import operator
from gemmery.ops.dense import Dense
from gemmery.ops.operation import Settings, Signature
from gemmery.values.formula import ACC, Formula
from gemmery.values.launches import rebound
from gemmery.values.problem import GatedGemm, Problem
from gemmery.values.space import Space

NAME = "toy"
missing, work = sequence.missing, sequence.work


@dataclass(frozen=True)
class Squared(Problem):
    op = "squared"


def accepts(problem, gpu):
    return type(problem) is Squared


def children(problem, gpu):
    sizes = problem.batch, problem.m, problem.n, problem.k
    return [GatedGemm.of(*sizes, problem.operands | {"b2": problem.b}, precision=problem.precision)]


def space(problem, gpu):
    return Space.of(("power",), [(2,)])


def build(problem, gpu, config, product):
    return rebound(product, {"b2": "b"})


@operator.register
class SquaredOperation(Dense):
    PROBLEM = Squared
    FUNCTIONS = {"square": Signature()}  # noqa: RUF012
    BENCHMARKS = {"square": lambda p: p._replace(kind=Squared.op)}  # noqa: RUF012

    formula = Formula.of(ACC * ACC)


def square(a, b):
    return operator.run(Settings("square"), (a, b))


FAMILIES[NAME] = sys.modules[__name__]
