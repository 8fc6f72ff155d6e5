"""Turns a configuration into calls of the kernels."""

from dataclasses import dataclass

from gemmery.families.portable import printing
from gemmery.families.portable.calls import Form, with_reduction
from gemmery.families.portable.tiling import widens
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values import formula
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.quantized import BLOCK, QuantizedGemm
from gemmery.values.space import Config, ceil_div

MODULE = "gemmery.families.portable.quantized.kernels"


@dataclass(frozen=True)
class Places:
    """Of one weight's tensors among a call's, with 0 for those that it lacks."""

    codes: int
    scales: int
    scales_n: int


@dataclass(frozen=True, kw_only=True)
class ScaledForm(Form):
    scheme: str
    groups: int  # of 4-bit codes, in a block
    weight: Places
    weight2: Places
    block_n: int  # of B's scales, if both operands are float8
    experts: int
    experts_padded: int  # to a power of two
    by_rows: bool  # each row has a slot
    offs: int


def as_read(x: Operand) -> Operand:
    """float8 is read as bytes, since Triton has no e4m3 on some GPUs."""
    return x._replace(dtype="uint8") if x.dtype == "float8_e4m3fn" else x


def _result_operands(problem: QuantizedGemm, suffix: str) -> dict[str, Operand]:
    """The operands of one result's GEMM, as the kernel reads them."""
    found = {}
    for role, x in problem.operands.items():
        name = role.rstrip("23")
        if name == "b" and problem.bits == 4:
            x = Operand("int32", x.batch_stride // 4, x.row_stride // 4, 1, x.alignment_bytes)
        if name in ("bias", "scales_n"):  # each expert's is a batch of one row
            x = x._replace(batch_stride=x.row_stride, row_stride=0)
        if problem.gated or role in ("a", name + suffix):
            found[role] = as_read(x)
    # The kernel wants a, b and out first.
    return dict(sorted(found.items(), key=lambda x: problem.ROLES.index(x[0].removesuffix(suffix))))


def _steps(problem: Problem, gpu: Gpu, config: Config, suffix: str = "") -> Steps:
    """Those of the result whose roles have this suffix."""
    quantized, m, k = problem if isinstance(problem, QuantizedGemm) else None, problem.m, problem.k
    n = quantized.widths[suffix] if quantized else problem.n
    operands = _result_operands(quantized, suffix) if quantized else problem.operands
    places = {role.removesuffix(suffix): i for i, role in enumerate(operands)}
    split_k = BLOCK * ceil_div(k, BLOCK * config["splits"])
    row_tiles = int(quantized.row_slots(config["tile_m"])) if quantized else ceil_div(m, config["tile_m"])
    addends, epilogue = places.keys() - {"scale_a", "scale_b"}, problem.epilogue
    own = formula.named(addends, epilogue.activation, epilogue.has_alpha, gated="b2" in places)
    form = ScaledForm(
        config["tile_m"],
        config["tile_n"],
        printing.epilogue(own, tuple(places)),
        b2=places.get("b2", 1),
        overlaps=overlaps(gpu),
        splits_k=split_k < k,
        widens=widens(problem, gpu),
        scheme=quantized.scheme if quantized else "",
        groups=BLOCK // quantized.group_size if quantized and quantized.bits == 4 else 0,
        weight=Places(*(places.get(role, 0) for role in ("b", "scales", "scales_n"))),
        weight2=Places(*(places.get(role, 0) for role in ("b2", "scales2", "scales_n2"))),
        block_n=problem.b.scales.block_mn if problem.b.scales else 0,
        experts=problem.batch,
        experts_padded=1 << (problem.batch - 1).bit_length(),
        by_rows="offs" in places and row_tiles == m,
        offs=places.get("offs", 0),
    )
    name, tensors = "grouped_product" if form.offs else "product", tuple(operands.values())
    sizes = Varying(m), n, k, split_k, *(stride for x in tensors for stride in x.strides)
    grid = row_tiles * ceil_div(n, form.tile_n), ceil_div(k, split_k), 1
    call = Call(MODULE, name, tensors, sizes, form, grid, config["warps"], config["stages"])
    return with_reduction(call, operands, m, n)


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    if not isinstance(problem, QuantizedGemm):
        return _steps(problem, gpu, config)
    return [step for x, n in problem.results.items() if n for step in _steps(problem, gpu, config, x)]
