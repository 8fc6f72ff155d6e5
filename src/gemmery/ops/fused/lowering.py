"""PyTorch's pointwise functions as expressions, for `fused_mm` and for the Inductor pass.

Each takes PyTorch's arguments, with expressions for tensors. A function, a method and an ATen operator of one
name share an entry. Each is exactly its function, at kinks too, where autograd must take the same side.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from gemmery.values.expression import Expr, Value, apply, as_number, exp, sigmoid, where

_MOST_MULTIPLIED_POWER = 16


class Unsupported(Exception):
    """The message says what cannot be part of an epilogue."""


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _add(x: Value, y: Value, *, alpha: float = 1) -> Expr:
    if all(isinstance(term, bool) or getattr(term, "is_condition", False) for term in (x, y)):
        return apply("or", x, y)
    return apply("add", x, _scaled(y, alpha))


def _sub(x: Value, y: Value, *, alpha: float = 1) -> Expr:
    return apply("sub", x, _scaled(y, alpha))


def _mul(x: Value, y: Value) -> Expr:
    return apply("and" if all(getattr(factor, "is_condition", False) for factor in (x, y)) else "mul", x, y)


def _div(x: Value, y: Value, *, rounding_mode: str | None = None) -> Expr:
    """PyTorch too multiplies by the reciprocal of a number."""
    if rounding_mode:
        raise Unsupported("it rounds a quotient")
    return apply("div", x, y) if isinstance(y, Expr) or not y else apply("mul", x, 1 / y)


def _pow(x: Value, y: Value) -> Expr:
    if not isinstance(x, Expr) and x > 0 and x != 1:
        return exp(as_number(y) * math.log(x))
    if not isinstance(x, Expr) or isinstance(y, Expr) or not 0 < abs(y) < math.inf:
        raise Unsupported("it has a power whose exponent is not a number other than 0")
    if abs(y) == 0.5:
        return apply("sqrt" if y > 0 else "rsqrt", x)
    if y != int(y):
        return exp(apply("log", where(apply("eq", x, -math.inf), math.inf, x)) * y)
    if abs(y) > _MOST_MULTIPLIED_POWER:
        raise Unsupported(f"it has a power of {y}")
    power = functools.reduce(Expr.__mul__, [x] * int(abs(y)))
    return as_number(power) if y > 0 else 1 / power


def _clamp(x: Expr, min: Value | None = None, max: Value | None = None) -> Expr:
    """At a bound all of the gradient passes. A bound that is a tensor may hold NaN."""
    if min is not None:
        x = where(x >= min, x, apply("maximum", x, min)) if isinstance(min, Expr) else where(x < min, min, x)
    if max is not None:
        x = where(x <= max, x, apply("minimum", x, max)) if isinstance(max, Expr) else where(x > max, max, x)
    return x


def _hardtanh(x: Expr, min_val: float = -1, max_val: float = 1) -> Expr:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    """The branch that is not taken must stay finite, or its gradient would be NaN."""
    scaled = as_number(_scaled(x, beta))
    linear = scaled > threshold
    return where(linear, x, _scaled(apply("log1p", exp(where(linear, 0, scaled))), 1 / beta))


def _elu(x: Expr, alpha: float = 1) -> Expr:
    return where(x > 0, x, _scaled(apply("expm1", where(x > 0, 0, x)), alpha))


def _of_conditions(op: str) -> Callable[..., Expr]:
    def lower(*args: Any) -> Expr:
        if not all(getattr(x, "is_condition", False) for x in args):
            raise Unsupported("it has a bitwise operation on numbers")
        return apply(op, *args)

    return lower


def _extreme(op: str) -> Callable[..., Expr]:
    def lower(x: Value, y: Value) -> Expr:
        if not isinstance(y, Expr):
            raise Unsupported(f"it takes a {op} along a dimension")
        return apply(op, x, y)

    return lower


def _unary(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x)


def _binary(op: str) -> Callable[[Value, Value], Expr]:
    return lambda x, y: apply(op, x, y)


_SAME = ("neg", "abs", "floor", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
LOWERINGS: dict[str, Callable[..., Expr]] = {
    **{op: _unary(op) for op in (*_SAME, "sigmoid", "relu", "silu")},
    **{op: _binary(op) for op in ("lt", "le", "eq", "ne", "maximum", "minimum")},
    **{f"logical_{op}": _binary(op) for op in ("and", "or")},
    **{f"bitwise_{op}": _of_conditions(op) for op in ("and", "or", "not")},
    **dict.fromkeys(("div", "divide", "true_divide"), _div),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "logical_not": _unary("not"),
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "add": _add,
    "sub": _sub,
    "rsub": lambda x, y, *, alpha=1: _sub(y, x, alpha=alpha),
    "mul": _mul,
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, y, z, *, value=1: x + _scaled(y * z, value),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "ceil": lambda x: -apply("floor", -x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "gelu": lambda x, approximate="none": apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) * (1 / 6),
    "softsign": lambda x: x / (1 + apply("abs", x)),
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "elu": _elu,
    "expit": sigmoid,
}


def lower(name: str, *args: Any, **kwargs: Any) -> Expr:
    if name not in LOWERINGS:
        raise Unsupported(f"it calls {name}, which is not a pointwise function that gemmery knows")
    try:
        return LOWERINGS[name](*args, **kwargs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        raise Unsupported(f"gemmery does not know these arguments of {name}") from None
