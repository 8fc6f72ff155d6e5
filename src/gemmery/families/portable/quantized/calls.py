"""Turns a configuration into calls of the kernels."""

import functools
from dataclasses import dataclass, replace

from gemmery.families.portable import printing
from gemmery.families.portable.tiling import widens
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values import formula
from gemmery.values.gpu import Gpu
from gemmery.values.launches import (
    Steps,
    Workspace,
)
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.quantized import BLOCK, QuantizedGemm
from gemmery.values.space import Config, ceil_div

MODULE, _REDUCTION = "gemmery.families.portable.quantized.kernels", "gemmery.families.portable.kernels"


@dataclass(frozen=True)
class Places:
    """Of one weight's tensors among a call's, with 0 for those that it lacks."""

    codes: int
    scales: int
    scales_n: int


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel. From `tile_m` on, it is like `portable.calls.Form`."""

    scheme: str
    groups: int  # of 4-bit codes, in a block
    weight: Places
    weight2: Places
    block_n: int  # of B's scales, if both operands are float8
    experts: int
    experts_padded: int  # to a power of two
    by_rows: bool  # each row has a slot
    offs: int
    tile_m: int
    tile_n: int
    epilogue: printing.Printed
    widens: bool
    splits_k: bool
    overlaps: bool
    b2: int
    precision: str = ""


def as_read(x: Operand) -> Operand:
    """4-bit codes are read as words, and float8 as bytes, since Triton has no e4m3 on some GPUs."""
    return x._replace(dtype="uint8") if x.dtype == "float8_e4m3fn" else x


def _weight_operands(problem: QuantizedGemm, suffix: str) -> dict[str, tuple[str, Operand]]:
    """By its role in one result's product, each operand's role in the problem and how it is read."""
    found = {}
    for own in QuantizedGemm.ROLES:
        name = own.rstrip("23")
        role = own if own == "a" or problem.gated else name + suffix
        if role in problem.operands and (own == name or problem.gated):
            x = as_read(problem.operands[role])
            if name == "b" and problem.bits == 4:
                x = Operand("int32", x.batch_stride // 4, x.row_stride // 4, 1, x.alignment_bytes)
            if name in ("bias", "scales_n"):  # each expert's is a batch of one row
                x = x._replace(batch_stride=x.row_stride, row_stride=0)
            found[own] = role, x
    return found


def _steps(
    problem: Problem, gpu: Gpu, config: Config, n: int, operands: dict[str, tuple[str, Operand]]
) -> Steps:
    places, (m, k) = {role: i for i, role in enumerate(operands)}, (problem.m, problem.k)
    split_k = BLOCK * ceil_div(k, BLOCK * config["splits"])
    splits, quantized = ceil_div(k, split_k), problem if isinstance(problem, QuantizedGemm) else None
    row_tiles = int(quantized.row_slots(config["tile_m"])) if quantized else ceil_div(m, config["tile_m"])
    weight, weight2 = (
        Places(*(places.get(name + x, 0) for name in ("b", "scales", "scales_n"))) for x in ("", "2")
    )
    addends, epilogue = places.keys() - {"scale_a", "scale_b"}, problem.epilogue
    own = formula.named(addends, epilogue.activation, epilogue.has_alpha, gated="b2" in places)
    form = Form(
        quantized.scheme if quantized else "",
        BLOCK // quantized.group_size if quantized and quantized.bits == 4 else 0,
        weight,
        weight2,
        block_n=problem.b.scales.block_mn if problem.b.scales else 0,
        experts=problem.batch,
        experts_padded=1 << (problem.batch - 1).bit_length(),
        by_rows="offs" in places and row_tiles == m,
        offs=places.get("offs", 0),
        tile_m=config["tile_m"],
        tile_n=config["tile_n"],
        epilogue=printing.epilogue(own, tuple(places)),
        widens=widens(problem, gpu),
        splits_k=splits > 1,
        overlaps=overlaps(gpu),
        b2=places.get("b2", 1),
    )
    roles, tensors = zip(*operands.values(), strict=True)
    sizes = (Varying(m), n, k, split_k, *(stride for x in tensors for stride in x.strides))
    tensors += (Operand("float32", 0, 0, 1),) * form.splits_k
    grid, name = (
        (row_tiles * ceil_div(n, form.tile_n), splits, 1),
        "grouped_product" if form.offs else "product",
    )
    call = functools.partial(Call, scalars=problem.scalars)
    calls = [call(MODULE, name, tensors, sizes, form, grid, config["warps"], config["stages"])]
    if form.splits_k:
        adder = replace(form, tile_m=1, tile_n=128)
        calls.append(call(_REDUCTION, "add_parts", tensors, sizes, adder, (m * ceil_div(n, 128), 1, 1), 1, 1))
    partials = [Workspace(4 * splits * (1 + ("b2" in places)) * m * n)] if form.splits_k else []
    return [x.on(*roles, *partials) for x in calls]


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    if not isinstance(problem, QuantizedGemm):
        return _steps(
            problem, gpu, config, problem.n, {role: (role, x) for role, x in problem.operands.items()}
        )
    results = list(problem.widths.items())[: len(problem.outputs)]
    each = (_steps(problem, gpu, config, n, _weight_operands(problem, suffix)) for suffix, n in results if n)
    return [step for steps in each for step in steps]
