"""A sum of two or three products of matrices, in one set of accumulators."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from gemmery.ops import dispatch, operator
from gemmery.ops.operation import Description, Fallback, Operation, Settings, Shape, matrix_of
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.values import dtypes
from gemmery.values.concat import ConcatGemm
from gemmery.values.problem import Problem

CONCAT = Settings(ConcatGemm.op)


def sum_of_products(pairs: Sequence[tuple[Tensor, Tensor]], precision: str | None = None) -> Tensor:
    """One call if a kernel of gemmery's takes that. Otherwise each GEMM adds to the one before."""
    inputs = [x for pair in pairs for x in pair]
    plain = len(pairs) > 1 and not (precision or torch.is_grad_enabled() or operator.is_tracing_apart())
    if plain and dispatch.runs_own(CONCAT, inputs):
        return operator.run(CONCAT, inputs)
    total = operator.run(Settings("matmul", precision=precision), pairs[0])
    for pair in pairs[1:]:
        total = operator.run(Settings("gemm", precision=precision), (*pair, None, None, None, total))
    return total


def _added(*inputs: Tensor) -> Tensor:
    pairs = zip(inputs[2::2], inputs[3::2], strict=True)
    return functools.reduce(lambda total, pair: total.addmm(*pair), pairs, inputs[0] @ inputs[1])


@operator.register
class ConcatOperation(Operation):
    PROBLEM, OPERATOR, DTYPES = ConcatGemm, "concat", dtypes.HALVES
    INPUTS = tuple(role + suffix for suffix in ConcatGemm.SUFFIXES for role in "ab")
    FUNCTIONS: ClassVar = {}

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        return (first,)

    def check(self) -> None:
        if tuple(self.inputs) not in (self.INPUTS[:4], self.INPUTS):
            raise self.error("it takes two or three pairs of matrices")
        for left, right in zip(self.INPUTS[: len(self.inputs) : 2], self.INPUTS[1::2], strict=False):
            a, b = self.inputs[left].shape, self.inputs[right].shape
            if not (len(a) == len(b) == 2 and a[1] == b[0] and (a[0], b[1]) == self.shapes[0]):
                raise self.error(
                    f"{self.show(left, right)} must be matrices whose product is like the others"
                )

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((self.inputs["a"].shape[0], self.inputs["b"].shape[1]),)

    def describe(self, options: Options) -> Description:
        operands = {role: matrix_of(x) for role, x in (self.inputs | {"out": self.out_or_stand_in()}).items()}
        depths = {f"k{role[1:]}": len(x) for role, x in self.inputs.items() if self.multiplies(role)}
        (m, n), k = self.shapes[0], sum(depths.values())
        del depths["k"]
        invariant = options.batch_invariant
        return Description(ConcatGemm.of(1, m, n, k, operands, **depths, batch_invariant=invariant))

    def reference(self, alpha: float, beta: float) -> Tensor:
        return _added(*(x.double() for x in self.inputs.values()))

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        return Fallback(lambda inputs, *_: _added(*(x for x in inputs if x is not None)))

    @classmethod
    def example(cls, product: Product) -> Self:
        halves = (product._replace(k=k, strides=None) for k in (product.k // 2, product.k - product.k // 2))
        return cls(CONCAT, cls.by_role([x for half in halves for x in half.blank_operands()]))

    @classmethod
    def products(cls, problem: Problem) -> list[Product]:
        return [Product.of(part) for part in problem.by_depth.values()]

    @classmethod
    def multiplies(cls, role: str) -> bool:
        return role.startswith("b")
