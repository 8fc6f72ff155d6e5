"""Cuts a GEMM into blocks, where its workspace would be too large or its int32 sums could overflow."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from gemmery.values.launches import Address
from gemmery.values.operand import Operand
from gemmery.values.problem import Epilogue, Problem
from gemmery.values.space import ceil_div, round_up

_STEP = 256  # blocks are whole tiles


class Block(NamedTuple):
    problem: Problem
    places: dict[str, Address]  # of its operands, within the whole GEMM's
    accumulates: bool  # it adds to what the blocks before it have written


def _stride(role: str, x: Operand, axis: str) -> int:
    axes = {"a": ("batch", "m", "k"), "b": ("batch", "k", "n")}.get(role, ("batch", "m", "n"))
    return x.strides[axes.index(axis)] if axis in axes else 0


def cut(problem: Problem, axis: str, count: int) -> list[Block]:
    """Into about `count` blocks along "batch", "m", "n" or "k"."""
    extent = getattr(problem, axis)
    size = ceil_div(extent, count) if axis == "batch" else round_up(ceil_div(extent, count), _STEP)
    steps_bytes = {role: _stride(role, x, axis) * x.element_bytes for role, x in problem.operands.items()}
    operands = {
        role: x._replace(alignment_bytes=math.gcd(x.alignment_bytes, size * steps_bytes[role]))
        for role, x in problem.operands.items()
    }

    def block(first: int) -> Block:
        sizes: dict[str, Any] = {axis: min(size, extent - first)}
        part = replace(problem.with_operands(operands), **sizes)
        places = {role: Address(role, first * step_bytes) for role, step_bytes in steps_bytes.items()}
        if accumulates := axis == "k" and first > 0:
            part = replace(part, epilogue=Epilogue(problem.epilogue.has_alpha, c=part.out))
            places["c"] = places["out"]
        return Block(part, places, accumulates)

    return [block(first) for first in range(0, extent, size)]
