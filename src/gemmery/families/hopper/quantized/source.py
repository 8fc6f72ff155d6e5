"""Writes `config.cuh`, the part of the kernel's source that depends on the problem."""

from collections.abc import Sequence

from gemmery.families.cuda import printing
from gemmery.families.hopper.counters import TILE_COUNTERS
from gemmery.families.hopper.prefetching import PIECE_BYTES
from gemmery.families.hopper.quantized.tiling import Tiling, scale_bytes
from gemmery.families.hopper.source import Source, wgmma
from gemmery.values.quantized import BLOCK, QuantizedGemm

_FROM_TILING = (
    *("rows", "lanes", "split_k", "paired", "by_warps", "strips", "scales_sums"),
    *("steps", "producers", "threads", "stage_bytes"),
)


def operand_roles(problem: QuantizedGemm) -> Sequence[str]:
    """In the order of `Arguments::operands`. Several results have a bias each, or none."""
    return ("bias", "bias2", "bias3") if len(problem.results) > 1 else problem.formula.operands


def has_rows(problem: QuantizedGemm, role: str) -> bool:
    """By role where possible, so that a single row needs no kernel of its own."""
    return role == "residual" or (not role.startswith("bias") and problem.operands[role].row_stride > 0)


def _epilogue(problem: QuantizedGemm) -> str:
    given = [role for role in operand_roles(problem) if role in problem.operands]
    visits = (
        f"f.template operator()<{problem.operands[role].dtype}, {int(has_rows(problem, role))}>({i});"
        for i, role in enumerate(given[: len(problem.formula.operands)])
    )
    return (
        printing.function(problem.formula, problem.formula.operands, problem.out.element_bytes)
        + f"template <class F> INLINE void for_each_operand(F f) {{ {' '.join(visits)} }}\n"
    )


def source(tiling: Tiling) -> Source:
    problem, (producer_registers, consumer_registers) = tiling.problem, tiling.register_shares
    constants = {
        "BFLOAT16": problem.a.dtype == "bfloat16",
        "FLOAT8_X": tiling.float8,
        "GROUP_SIZE": problem.group_size or BLOCK,
        "SCALE_BYTES": scale_bytes(problem),
        "SCALE_ROWS": problem.scale_rows,
        "SIDES": problem.sides,
        "GATED": problem.gated,
        "INTERLEAVED": problem.interleaved,
        "OUTPUTS": len(problem.results),
        "PIECE_BYTES": PIECE_BYTES,
        "TILE_COUNTERS": TILE_COUNTERS,
        "GROUPED": problem.offs is not None,
        "CHOSEN": problem.experts is not None,
        "HAS_BLOCK_SCALES": problem.bits == 8 and problem.scales is not None,
        "HAS_SCALES_N": problem.scales_n is not None,
        "EVEN_N": all(n % 2 == 0 for n in problem.results.values()),
        "WIDTH": tiling.kernel_width,
        "MANY_WIDTHS": len(tiling.widths) > 1,
        "RESIDENT_BLOCKS": tiling.resident,
        "PRODUCER_REGISTERS": producer_registers,
        "CONSUMER_REGISTERS": consumer_registers,
    }
    constants |= {name.upper(): getattr(tiling, name) for name in _FROM_TILING}
    config = (
        f"using In = {'float16' if tiling.float8 else problem.a.dtype};\nusing Out = {problem.out.dtype};\n"
        f"using Expert = {'i64' if problem.experts and problem.experts.dtype == 'int64' else 'int'};\n"
        "using Acc = float;\n"
        f"constexpr Scheme SCHEME = Scheme::{problem.scheme};\n"
        f"constexpr int WIDTHS[] = {{{', '.join(map(str, tiling.widths))}}};\n"
        + printing.constants(**{name: int(value) for name, value in constants.items()})
        + _epilogue(problem)
        + wgmma((problem.a.dtype,) * 2, problem.a.element_bytes, (True,), tuple(tiling.widths))
    )
    return Source("quantized.cu", config, "hopper/quantized")
