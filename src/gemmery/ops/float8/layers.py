"""Linear layers and MLPs in float8, with their gradients.

Each of a layer's three GEMMs sums over another dimension, so every operand is cast by rows and by columns.
Of the input only the codes by columns are saved. A weight is saved as it is, with its column scales, since
its codes would outlive the shard that FSDP frees. An MLP's activation and its derivative join the casts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import operator
from gemmery.ops.float8 import casts
from gemmery.ops.float8.casts import Codes, Float8
from gemmery.ops.operation import Settings
from gemmery.ops.options import Using, current_options
from gemmery.ops.pointwise import evaluate
from gemmery.planner import Plan, ranges, stored
from gemmery.runtime import inductor_private, torch_private
from gemmery.values.activations import activated
from gemmery.values.expression import Expr
from gemmery.values.float8 import Wanted
from gemmery.values.formula import Formula, gradients
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import next_power_of_two

Gradients = list[Tensor | None]
_MOST_PLANNED_TOKENS = 2048


def _wanted(rows: bool, columns: bool) -> int:
    return Wanted.ROWS * rows | Wanted.COLUMNS * columns


def _multiply(a: Codes, b: Codes, dtype: torch.dtype, c: Tensor | None = None, bias: Any = None) -> Tensor:
    """a @ b.T + c + bias"""
    return operator.run(Settings("gemm", dtype), (a.codes, b.codes.T, None, a.scales, b.scales.T, c, bias))


def _forward(
    x: Codes, weight: Tensor, bias: Any, dtype: torch.dtype, passes_back: bool
) -> tuple[Tensor, Any]:
    """The result, and the weight's column scales if the input needs a gradient."""
    cast = casts.cast(weight, Wanted.ROWS | Wanted.COLUMN_SCALES * passes_back)
    return _multiply(x, cast.rows, dtype, bias=bias), cast.columns.scales


def _plan_for_any_tokens(problem: Problem, gpu: Gpu | None) -> Plan:
    """A weight's gradient has its tokens along K. They hardly change the best tile, so plans are shared."""
    if not (gpu and stored.has(problem, gpu)):
        k = min(next_power_of_two(problem.k + 1) // 2, _MOST_PLANNED_TOKENS)
        problem = replace(
            problem, k=k, a=problem.a._replace(row_stride=k), b=problem.b._replace(col_stride=k)
        )
    plan = ranges.choose(problem, gpu, current_options().backend, rival=False)
    return replace(plan, ms=range(0), steps=None)


def _weight_gradient(grad: Codes, x: Codes, weight: Tensor) -> Tensor:
    """Laid out as the weight is, which spares autograd a transposing copy."""
    with Using(current_options()._replace(planner=_plan_for_any_tokens)):
        return (
            _multiply(grad, x, weight.dtype) if weight.stride(1) == 1 else _multiply(x, grad, weight.dtype).T
        )


def _backward(
    ctx: Any, grads: Sequence[Float8], x: Codes, weights: Sequence[Tensor], scales: Sequence[Any]
) -> Gradients:
    """The gradients of an input, and then of the weights that share it."""
    x_grad, found = None, list[Tensor | None]()
    for grad, weight, own_scales in zip(grads, weights, scales, strict=True):
        if grad.rows.codes is not None:
            x_grad = _multiply(grad.rows, casts.columns(weight, own_scales), ctx.x_dtype, x_grad)
        found.append(None if grad.columns.codes is None else _weight_gradient(grad.columns, x, weight))
    return [x_grad, *found]


def _remember(ctx: Any, x: Tensor, *saved: Any) -> None:
    ctx.x_dtype, ctx.options = x.dtype, current_options()
    ctx.save_for_backward(*saved)


def _differentiate(ctx: Any, backward: Callable[[Tensor], Gradients], grad: Tensor) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("gemmery: a layer with precision='float8' has no second derivative")
    with Using(ctx.options), torch_private.no_autocast():
        found = torch_private.for_each_gradient(backward, grad)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, cast: Float8, dtype: torch.dtype) -> Tensor:
        y, scales = _forward(cast.rows, weight, bias, dtype, ctx.needs_input_grad[0])
        _remember(ctx, x, weight, scales, *(cast.columns if ctx.needs_input_grad[1] else (None, None)))
        return torch_private.as_base(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        weight, scales, *x = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, *_ = ctx.needs_input_grad

        def backward(grad: Tensor) -> Gradients:
            cast = casts.cast(grad, _wanted(wants_x, wants_weight))
            return [
                *_backward(ctx, [cast], Codes(*x), [weight], [scales]),
                grad.sum(0) if wants_bias else None,
            ]

        return _differentiate(ctx, backward, grad)


@functools.cache
def _hidden(activation: str | None, gated: bool) -> tuple[Formula, Formula]:
    """An MLP's hidden values. Then the gradients of its pre-activations, from an operand after those."""
    *pres, grad = (Expr(f"x{i}") for i in range(2 + gated))
    hidden = activated(activation, *pres)
    return Formula.of(hidden), Formula.of(*gradients(hidden, grad, *pres), hidden)


class _Mlp(torch.autograd.Function):
    """activation(x @ first.T) * (x @ up.T) @ down.T. Either of `up` and `down` may be None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor,
        up: Any,
        down: Any,
        cast: Float8,
        dtype: torch.dtype,
        activation: Any,
    ) -> Tensor:
        weights, wants = [first] if up is None else [first, up], ctx.needs_input_grad
        pres, scales = zip(*(_forward(cast.rows, w, None, dtype, wants[0]) for w in weights), strict=True)
        formula, ctx.derivatives = _hidden(activation, up is not None)
        if down is None:
            (y,), down_scales = evaluate(formula, dict(zip(("x0", "x1"), pres, strict=False))), None
        else:
            (hidden,) = casts.cast_outputs(formula, pres, [Wanted.ROWS])
            y, down_scales = _forward(hidden.rows, down, None, dtype, any(wants))
        _remember(ctx, x, down, down_scales, *cast.columns, *weights, *scales, *pres)
        return torch_private.as_base(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        down, down_scales, x_codes, x_scales, *rest = ctx.saved_tensors
        count, (wants_x, *wants_weights, wants_down) = len(rest) // 3, ctx.needs_input_grad[:4]
        weights, scales, pres = rest[:count], rest[count : 2 * count], rest[2 * count :]
        wanted = [*(_wanted(wants_x, x) for x in wants_weights[:count]), _wanted(False, wants_down)]

        def backward(grad: Tensor) -> Gradients:
            if down is not None:
                cast = casts.cast(grad, _wanted(True, wants_down))
                grad = _multiply(cast.rows, casts.columns(down, down_scales), grad.dtype)
            *grads, hidden = casts.cast_outputs(ctx.derivatives, [*pres, grad], wanted)
            del grad
            down_grad = _weight_gradient(cast.columns, hidden.columns, down) if wants_down else None
            del hidden
            found = _backward(ctx, grads, Codes(x_codes, x_scales), weights, scales)
            return [*found, *[None] * (2 - count), down_grad]

        return _differentiate(ctx, backward, grad)


def cast_input(x: Tensor, weights: Sequence[Tensor | None]) -> Float8:
    """As the layers that have these weights need it."""
    learning = torch.is_grad_enabled() and any(w is not None and w.requires_grad for w in weights)
    return casts.cast(x.reshape(-1, x.shape[-1]), _wanted(True, learning))


def _linears(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    dtype: torch.dtype,
    cast: Float8 | None = None,
) -> list[Tensor]:
    rows, cast = x.reshape(-1, x.shape[-1]), cast or cast_input(x, weights)
    with torch_private.no_autocast():
        ys = [_Linear.apply(rows, *layer, cast, dtype) for layer in zip(weights, biases, strict=True)]
    return [y.view(*x.shape[:-1], y.shape[1]) for y in ys]


def _mlp(x: Tensor, first: Tensor, up: Any, down: Any, dtype: torch.dtype, activation: str | None) -> Tensor:
    rows, cast = x.reshape(-1, x.shape[-1]), cast_input(x, (first, up))
    with torch_private.no_autocast():
        y = _Mlp.apply(rows, first, up, down, cast, dtype, activation)
    return y.view(*x.shape[:-1], y.shape[1])


# Dynamo sees only these operators. The compiler's later stages trace the functions, with their gradients.
_linears_operator = operator.composite(
    "float8_linears", "(Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype) -> Tensor[]", _linears
)
_mlp_operator = operator.composite(
    "float8_mlp",
    "(Tensor x, Tensor first, Tensor? up, Tensor? down, ScalarType dtype, str? activation) -> Tensor",
    _mlp,
)


@inductor_private.at_trace_time  # PyTorch 2.11's Dynamo would say that it is always exporting
def _under_foreign_tool() -> bool:
    tracing = torch.compiler.is_exporting() or torch_private.jit_tracing()
    return bool(tracing or torch_private.transforming() or torch_private.in_forward_mode())


def applies(x: Tensor, *weights: Tensor) -> bool:
    """False where there is nothing to round, and under tools for which the casts have no rule."""
    return all(t.numel() > 0 for t in (x, *weights)) and not _under_foreign_tool()


def linears(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    dtype: torch.dtype,
    cast: Float8 | None = None,
) -> list[Tensor]:
    """x @ weight.T + bias for each weight, in `dtype`. `cast` is `cast_input`'s, if the caller has that."""
    if torch.compiler.is_dynamo_compiling():
        return _linears_operator(x, list(weights), list(biases), dtype)
    return _linears(x, weights, biases, dtype, cast)


def mlp(x: Tensor, first: Tensor, up: Any, down: Any, dtype: torch.dtype, activation: str | None) -> Tensor:
    run = _mlp_operator if torch.compiler.is_dynamo_compiling() else _mlp
    return run(x, first, up, down, dtype, activation)
