"""Casts matrices to float8, or the outputs of a formula of them, which are then never written in 16 bits."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.families.portable import float8 as kernels
from gemmery.ops import dispatch, operator
from gemmery.ops.operation import Inputs, matrix_of
from gemmery.ops.options import current_options
from gemmery.ops.pointwise import evaluate
from gemmery.runtime import device as devices
from gemmery.runtime import triton_kernel
from gemmery.runtime.replay import Program
from gemmery.values.float8 import IDENTITY, PADDING, Cast, Wanted, results
from gemmery.values.formula import Formula
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.space import round_up


class Codes(NamedTuple):
    """A matrix as an operand of a float8 GEMM, along whose K the rows of `codes` run."""

    codes: Any
    scales: Any


class Float8(NamedTuple):
    """What was not wanted is None."""

    rows: Codes
    columns: Codes


def _scales(x: Tensor) -> Tensor:
    """As in the kernels, for each row."""
    largest = x.abs().amax(1, keepdim=True)
    exponents = (((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp(min=1)
    return (exponents << 23).view(torch.float32).where(largest.isfinite(), torch.inf)


def _codes(x: Tensor, scales: Tensor) -> Tensor:
    return F.pad(x / scales, (0, -x.shape[1] % PADDING)).to(torch.float8_e4m3fn).contiguous()


def in_pytorch(
    operands: Sequence[Tensor], given: Tensor | None, text: str, wanted: Sequence[int]
) -> list[Tensor]:
    """The operator's reference and fallback."""
    inputs, found = {f"x{i}": x.float() for i, x in enumerate(operands)}, []
    for x, flags in zip(evaluate(Formula.parse(text), inputs), wanted, strict=True):
        if flags & Wanted.ROWS:
            found += [_codes(x, scales := _scales(x)), scales]
        scales = _scales(x.T) if given is None else given
        found += [_codes(x.T, scales)] if flags & Wanted.COLUMN_CODES else []
        found += [scales] if flags & Wanted.COLUMN_SCALES else []
    return found


def _layouts(m: int, n: int, wanted: Sequence[int]) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    """Each result's shape and dtype, by role."""
    each = ((i, item) for i, flags in enumerate(wanted) for item in results(m, n, flags).items())
    return {f"{name}{i}": (shape, getattr(torch, dtype)) for i, (name, (shape, dtype)) in each}


def described(operands: Sequence[Tensor], text: str, wanted: Sequence[int], m: int = PADDING) -> Cast:
    return Cast(m, operands[0].shape[1], tuple(map(matrix_of, operands)), tuple(wanted), Formula.parse(text))


def steps(cast: Cast, gpu: Gpu) -> Steps:
    zeros = dict.fromkeys(cast.formula.inputs, torch.zeros((), device="cpu"))
    return kernels.steps(replace(cast, keeps_zeros=not any(evaluate(cast.formula, zeros))), gpu)


@functools.lru_cache(1024)
def _program(cast: Cast, given: bool, gpu: Gpu, device: torch.device) -> Program:
    roles = [f"x{i}" for i in range(len(cast.operands))] + ["column_scales0"] * given
    return Program(steps(cast, gpu), list(_layouts(cast.m, cast.n, cast.wanted)), roles, gpu, device)


class _Offer(NamedTuple):
    """A `dispatch.Offer`, whose inputs are the operands and then any column scales."""

    text: str
    wanted: tuple[int, ...]

    def __call__(self, inputs: Inputs, out: Tensor | None, /) -> dispatch.Call:
        *operands, _ = inputs
        (m, n), device, options = operands[0].shape, operands[0].device, current_options()
        usable = triton_kernel.installed() and dispatch.may_run_own(device, options)
        if not (usable and (gpu := dispatch.gpu_for(device, options.backend))):
            return dispatch.declined
        top = round_up(m, PADDING)  # lengths with the same padding share a program
        cast = described(operands, self.text, self.wanted, top)
        allocators = [devices.allocator(*x, device) for x in _layouts(m, n, self.wanted).values()]
        return _program(cast, inputs[-1] is not None, gpu, device).call(allocators, True, top - m)


def _compute(operands: Sequence[Tensor], given: Tensor | None, text: str, wanted: Sequence[int]) -> Any:
    offer: Any = _Offer(text, tuple(wanted))  # mypy takes no tuple for a callable
    found = dispatch.run(offer, (*operands, given), None, 1, 1)
    return found or in_pytorch(operands, given, text, wanted)


def _describe(operands: Sequence[Tensor], given: Tensor | None, text: str, wanted: Sequence[int]) -> Any:
    m, n = operands[0].shape
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in _layouts(m, n, wanted).values()]


_SCHEMA = "(Tensor[] operands, Tensor? column_scales, str formula, int[] wanted) -> Tensor[]"
OPERATOR = operator.define("float8_cast", _SCHEMA, _compute, _describe)


def cast_outputs(
    formula: Formula, operands: Sequence[Tensor], wanted: Sequence[int], column_scales: Tensor | None = None
) -> list[Float8]:
    """The operands are matrices of one shape, and are `x0`, `x1` and so on. No gradient reaches them."""
    with torch.no_grad():
        run = OPERATOR if operator.is_tracing() else _compute
        found = iter(run(operands, column_scales, formula.text, [*map(int, wanted)]) if any(wanted) else ())

    def take(flags: int, flag: int) -> Tensor | None:
        return next(found) if flags & flag else None

    return [
        Float8(
            Codes(take(x, Wanted.ROWS), take(x, Wanted.ROWS)),
            Codes(take(x, Wanted.COLUMN_CODES), take(x, Wanted.COLUMN_SCALES)),
        )
        for x in wanted
    ]


def cast(x: Tensor, wanted: int) -> Float8:
    return cast_outputs(IDENTITY, [x], [wanted])[0]


def columns(x: Tensor, scales: Tensor) -> Codes:
    """By the column scales of an earlier cast."""
    return Codes(cast_outputs(IDENTITY, [x], [Wanted.COLUMN_CODES], scales)[0].columns.codes, scales)
