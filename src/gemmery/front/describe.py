"""From a request's tensors to a problem: one batch dimension, and strides for every operand."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gemmery.front.options import Options
from gemmery.front.request import FACTORS, Request, format_of
from gemmery.values.problem import Matrix, Problem


class Axis(NamedTuple):
    size: int
    strides: dict[str, int]  # by role

    def continues(self, inner: "Axis", role: str) -> bool:
        return self.strides[role] == inner.strides[role] * inner.size


class Description(NamedTuple):
    problem: Problem
    transposed: bool  # the problem is outᵀ = bᵀ @ aᵀ
    scattered: frozenset[str]  # operands to copy first, since no single stride steps through their batches


def tf32_allowed() -> bool:
    """Either of PyTorch's two switches sets this."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _axis(views: dict[str, Tensor], dim: int) -> Axis:
    size = views["out"].shape[dim]
    return Axis(size, {role: view.stride(dim) if size > 1 else 0 for role, view in views.items()})


def _merged(axes: list[Axis]) -> list[Axis]:
    """The same elements in as few axes as every operand allows."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.size > 1):
        if merged and all(merged[-1].continues(axis, role) for role in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _scattered(axes: list[Axis]) -> frozenset[str]:
    pairs = itertools.pairwise(axes)
    return frozenset(
        role for outer, inner in pairs for role in inner.strides if not outer.continues(inner, role)
    )


def _matrix(tensor: Tensor, *strides: int) -> Matrix:
    batch_stride, row_stride, col_stride = strides
    return Matrix(format_of(tensor), batch_stride, row_stride, col_stride, math.gcd(tensor.data_ptr(), 16))


def _elementwise(request: Request, out: Tensor) -> Description:
    views = {role: x.expand(request.shape) for role, x in (request.inputs | {"out": out}).items()}
    axes = _merged([_axis(views, dim) for dim in range(out.ndim)])
    batch, rows, cols = ([Axis(1, dict.fromkeys(views, 0))] * 3 + axes)[-3:]
    matrices = {
        role: _matrix(x, *(axis.strides[role] for axis in (batch, rows, cols))) for role, x in views.items()
    }
    problem = Problem(batch.size, rows.size, cols.size, 1, op="axpy", **matrices)  # type: ignore[arg-type]
    return Description(problem, False, _scattered(axes) if len(axes) > 3 else frozenset())


def describe(request: Request, out: Tensor, options: Options) -> Description:
    """`out` may be on the meta device. Nothing is read from any tensor."""
    if request.signature.op == "axpy":
        return _elementwise(request, out)
    views = {role: request.as_matrices(role, x) for role, x in (request.oriented | {"out": out}).items()}
    k = views["a"].shape[-1]
    axes = _merged([_axis(views, dim) for dim in range(views["out"].ndim - 2)])

    # Batches that share b are simply more rows, if they follow each other in every other operand.
    rights = views.keys() & FACTORS[1:]
    rows = _axis({role: view for role, view in views.items() if role not in rights}, -2)
    if axes and not any(axes[-1].strides[role] for role in rights):
        folded = _merged([Axis(axes[-1].size, {role: axes[-1].strides[role] for role in rows.strides}), rows])
        if len(folded) == 1 and rows.size:
            rows, axes = folded[0], axes[:-1]

    def matrix(role: str, view: Tensor) -> Matrix:
        row_stride, col_stride = (view.stride(dim) if view.shape[dim] > 1 else 0 for dim in (-2, -1))
        return _matrix(
            view, axes[-1].strides[role] if axes else 0, rows.strides.get(role, row_stride), col_stride
        )

    precision = None
    if views["a"].dtype == torch.float32:
        allowed = "tf32" if views["a"].is_cuda and tf32_allowed() else None
        precision = request.settings.precision or options.precision or allowed
    problem = Problem(
        math.prod(axis.size for axis in axes),
        rows.size,
        views["out"].shape[-1],
        k,
        **{role: matrix(role, view) for role, view in views.items()},
        op=request.signature.op,
        has_alpha=request.settings.has_alpha,
        activation=request.settings.activation,
        precision=precision,
        batch_invariant=options.batch_invariant,
    )
    # Kernels write along rows, and have a path for a single one.
    by_columns = problem.m > 1 and (
        problem.n == 1 or (problem.out.row_stride == 1 and problem.out.col_stride != 1)
    )
    transposed = by_columns and problem.sides == 1 and not problem.batch_invariant
    return Description(problem.transposed() if transposed else problem, transposed, _scattered(axes))
