"""Prints a formula as CUDA C++."""

import functools
import math
import struct
from collections import defaultdict

import numpy as np

from gemmery.values.expression import CONDITIONS, PRIMITIVES, Expr
from gemmery.values.formula import SCALARS, Formula

_PARAMETERS = "float acc, float acc2, const float* operands, const float* scalars, float* results"


def printable(formula: Formula) -> bool:
    return all(PRIMITIVES[x.op].cuda for x in formula.expanded.nodes if x.args)


def constants(**values: float) -> str:
    return "".join(f"constexpr {type(v).__name__} {name} = {str(v).lower()};\n" for name, v in values.items())


def _constant(number: float) -> str:
    with np.errstate(over="ignore"):
        narrow = float(np.float32(number))
    if math.isfinite(narrow):
        return f"{narrow!r}f"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', narrow))[0]:#x})"


def _clamps_as_extremes(x: Expr) -> Expr:
    """Rewrites a clamp as `maximum` or `minimum`, from which it differs only in its gradient."""
    if x.op == "where" and (test := x.args[0]).op == "lt" and set(test.args) == set(x.args[1:]):
        bound = x.args[1]
        if bound.number is not None:
            return Expr("maximum" if test.args[1] is bound else "minimum", *test.args)
    return x


def _error_gains(formula: Formula) -> dict[Expr, float]:
    """By how much each node's relative error may have grown when it reaches the outputs."""
    gains = defaultdict(float, dict.fromkeys(formula.outputs, 1.0))
    for x in reversed(formula.nodes):
        for argument in x.args:
            gains[argument] += gains[x] if x.op in ("mul", "div", "neg") else math.inf
    return gains


@functools.lru_cache(256)
def function(formula: Formula, operands: tuple[str, ...], result_bytes: int) -> str:
    """`formula(acc, acc2, operands, scalars, results)`, for one element of each of OPERANDS and RESULTS."""
    places = {name: f"scalars[{i}]" for i, name in enumerate(SCALARS)}
    places |= {role: f"operands[{i}]" for i, role in enumerate(operands)}

    def leaf(x: Expr) -> str:
        return places.get(x.op, x.op) if x.number is None else _constant(x.number)

    def template(x: Expr) -> str:
        if x.op == "sigmoid" and result_bytes == 1:
            return "math::rough_sigmoid({0})"
        rough = x.op == "tanh" and result_bytes <= 2 and _error_gains(expanded)[x] <= 1
        return "math::rough_tanh({0})" if rough else PRIMITIVES[x.op].cuda or ""

    expanded = formula.expanded.rewritten(_clamps_as_extremes)
    assignments, results = expanded.printed(leaf, template)
    types = ("bool" if x.op in CONDITIONS else "float" for x in expanded.nodes)
    lines = [
        f"constexpr int OPERANDS = {len(operands)}, RESULTS = {len(results)};",
        f"INLINE void formula({_PARAMETERS}) {{",
        *(f"  const {kind} {name} = {code};" for kind, (name, code) in zip(types, assignments, strict=True)),
        *(f"  results[{i}] = {name};" for i, name in enumerate(results)),
    ]
    return "\n".join(lines) + "\n}\n"
