"""Algebra on formulas. PyTorch's compiler and libraries spell an activation in many ways."""

import math

from gemmery.values.activations import ACTIVATIONS
from gemmery.values.expression import ONE, Expr, normal_cdf, sigmoid
from gemmery.values.formula import Formula

Polynomial = list[tuple[float, tuple[str, ...]]]  # each term's coefficient and factors

_MOST_TERMS = 8


def addends(x: Expr) -> list[tuple[Expr, Expr]]:
    """Of a sum, in both orders."""
    return [(x.args[0], x.args[1]), (x.args[1], x.args[0])] if x.op == "add" else []


def _one_plus(op: str, x: Expr) -> Expr | None:
    """u, if x is 1 + op(u)."""
    return next((term.args[0] for one, term in addends(x) if one is ONE and term.op == op), None)


def _cheaper(x: Expr) -> Expr:
    if u := _one_plus("erf", x):
        return 2 * normal_cdf(math.sqrt(2) * u)
    if u := _one_plus("tanh", x):
        return 2 * sigmoid(2 * u)
    if x.op == "div" and (u := _one_plus("exp", x.args[1])):
        return sigmoid(-u) if x.args[0] is ONE else x.args[0] * sigmoid(-u)
    if x.op == "mul" and ONE in x.args:
        return x.args[x.args[0] is ONE]
    if x.op == "sub" and x.args[0] is ONE and (square := x.args[1]).op == "mul":
        tanh, other = square.args
        if tanh is other and tanh.op == "tanh":
            s = sigmoid(2 * tanh.args[0])
            return 4 * (s - s * s)
    return x


def _factors(x: Expr, depth: int = 2) -> list[Expr]:
    if x.op != "mul" or not depth:
        return [x]
    return [y for argument in x.args for y in _factors(argument, depth - 1)]


def _as_activation(y: Expr) -> Expr:
    """Its entry has folded the constants."""
    factors = _factors(y)
    if len(factors) > 1 and any(x.op in ("sigmoid", "normal_cdf") for x in factors):
        return next((Expr(name, x) for x in factors if (name := activation_of(y, x))), y)
    return y


def simplified(formula: Formula) -> Formula:
    """The same function in fewer instructions, and with no more error."""
    cheaper = formula.rewritten(_cheaper)
    # An activation may share terms with its derivative only as it was spelled.
    return min(cheaper.rewritten(_as_activation), cheaper, key=lambda x: x.instructions)


def _normal_form(y: Expr, x: Expr) -> str:
    """`y` multiplied out, with `x` as a variable.

    Like terms are not collected, since `(x + 2**23) - 2**23` is not `x` in floating point.
    """
    forms: dict[Expr, Polynomial] = {}

    def text(terms: Polynomial) -> str:
        return " + ".join(sorted(f"{coefficient:.10g} {sorted(factors)}" for coefficient, factors in terms))

    for node in Formula.of(y).replaced({x: Expr("x")}).expanded.nodes:
        parts = [forms[argument] for argument in node.args]
        small = math.prod(map(len, parts)) <= _MOST_TERMS
        if node.number is not None:
            terms: Polynomial = [(node.number, ())]
        elif node.op == "add" and small:
            terms = parts[0] + parts[1]
        elif node.op == "mul" and small:
            terms = [(c * d, f + g) for c, f in parts[0] for d, g in parts[1]]
        else:
            terms = [(1, (str(hash((node.op, *map(text, parts)))),))]
        if any(len(factors) > _MOST_TERMS for _, factors in terms):
            return ""
        forms[node] = terms
    return text(terms)


def activation_of(y: Expr, x: Expr) -> str | None:
    """The activation that a simplified `y` is of `x`, if it is one up to the order of sums and products."""
    form = _normal_form(y, x)
    return next((name for name in ACTIVATIONS if form == _normal_form(Expr(name, x), x)), None)
