"""Prints a formula as the PyTorch code that a user would write."""

import enum
import math
from collections import Counter
from collections.abc import Mapping

from gemmery.values.activations import ACTIVATIONS
from gemmery.values.expression import PRIMITIVES, Expr
from gemmery.values.formula import Formula

# Python's precedence, from the loosest binding to the tightest.
_Level = enum.IntEnum("_Level", "COMPARISON OR AND SUM PRODUCT UNARY POWER ATOM")
_INFIX = {
    "lt": ("<", _Level.COMPARISON),
    "le": ("<=", _Level.COMPARISON),
    "eq": ("==", _Level.COMPARISON),
    "ne": ("!=", _Level.COMPARISON),
    "or": ("|", _Level.OR),
    "and": ("&", _Level.AND),
    "add": ("+", _Level.SUM),
    "sub": ("-", _Level.SUM),
    "mul": ("*", _Level.PRODUCT),
    "div": ("/", _Level.PRODUCT),
}
_PREFIX = {"neg": "-", "not": "~"}


def _form(x: Expr) -> tuple[str, _Level, list[tuple[Expr, int]]]:
    """A node's template and precedence, and its arguments with the precedence that each must have."""
    first = x.args[0]
    if x.op == "mul" and first is x.args[1]:
        return "{} ** 2", _Level.POWER, [(first, _Level.ATOM)]
    picks_extreme = x.op == "where" and first.op == "lt" and {*first.args} == {*x.args[1:]}
    if picks_extreme and x.args[1].number is not None:
        side = "min" if first.args[1] is x.args[1] else "max"
        return f"torch.clamp({{}}, {side}={{}})", _Level.ATOM, [(x.args[2], 0), (x.args[1], 0)]
    if x.op in _PREFIX:
        return _PREFIX[x.op] + "{}", _Level.UNARY, [(first, _Level.UNARY)]
    if x.op in _INFIX:
        (symbol, level), second = _INFIX[x.op], x.args[1]
        if "<" in symbol and first.number is not None:
            symbol, first, second = symbol.replace("<", ">"), second, first
        return f"{{}} {symbol} {{}}", level, [(first, level), (second, level + 1)]
    slots = ["{}"] * len(x.args)
    if activation := ACTIVATIONS.get(x.op):
        slots += [f"{name}={value!r}" for name, value in activation.keywords.items()]
    name = f"F.{activation.pytorch or x.op}" if activation else f"torch.{PRIMITIVES[x.op].pytorch}"
    return f"{name}({', '.join(slots)})", _Level.ATOM, [(y, 0) for y in x.args]


def spelled(formula: Formula, names: Mapping[str, str]) -> str:
    """With other `names` for some inputs. A value that is read twice is first assigned to a variable."""
    reads = Counter(formula.outputs)
    for x in reversed(formula.nodes):
        if x.args and reads[x]:
            reads.update(y for y, _ in _form(x)[2])

    code: dict[Expr, tuple[str, _Level]] = {}
    statements: list[str] = []
    for x in filter(reads.get, formula.nodes):
        if x.args:
            template, level, arguments = _form(x)
            parts = (code[y][0] if code[y][1] >= least else f"({code[y][0]})" for y, least in arguments)
            code[x] = template.format(*parts), level
        elif x.number is None:
            code[x] = names.get(x.op, x.op), _Level.ATOM
        else:
            code[x] = f"{x.number:.7g}" if math.isfinite(x.number) else f"float('{x.op}')", _Level.UNARY
        if x.args and reads[x] > 1:
            variable = f"t{len(statements)}"
            statements.append(f"{variable} = {code[x][0]}")
            code[x] = variable, _Level.ATOM
    return "; ".join((*statements, ", ".join(code[y][0] for y in formula.outputs)))
