"""Prints a formula as CUDA C++."""

import functools
import math
import struct

import numpy as np

from gemmery.values.expression import CONDITIONS, PRIMITIVES, Expr
from gemmery.values.formula import SCALARS, Formula


def printable(formula: Formula) -> bool:
    return all(PRIMITIVES[x.op].cuda for x in formula.expanded.nodes if x.args)


def _constant(number: float) -> str:
    with np.errstate(over="ignore"):
        narrow = float(np.float32(number))
    if math.isfinite(narrow):
        return f"{narrow!r}f"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', narrow))[0]:#x})"


@functools.lru_cache(256)
def function(formula: Formula, operands: tuple[str, ...]) -> str:
    """`formula(acc, acc2, operands, scalars, results)`, for one element of each of OPERANDS and RESULTS."""
    places = {name: f"scalars[{i}]" for i, name in enumerate(SCALARS)}
    places |= {role: f"operands[{i}]" for i, role in enumerate(operands)}

    def leaf(x: Expr) -> str:
        return places.get(x.op, x.op) if x.number is None else _constant(x.number)

    expanded = formula.expanded
    assignments, results = expanded.printed(leaf, lambda x: PRIMITIVES[x.op].cuda or "")
    types = ("bool" if x.op in CONDITIONS else "float" for x in expanded.nodes)
    return "".join(
        (
            f"constexpr int OPERANDS = {len(operands)}, RESULTS = {len(results)};\n",
            "INLINE void formula(float acc, float acc2, const float* operands, const float* scalars,",
            " float* results) {\n",
            *(
                f"  const {kind} {name} = {code};\n"
                for kind, (name, code) in zip(types, assignments, strict=True)
            ),
            *(f"  results[{i}] = {name};\n" for i, name in enumerate(results)),
            "}\n",
        )
    )
