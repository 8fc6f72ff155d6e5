"""Turns a configuration into a launch, whose parameter is `Arguments` in plan.cuh."""

import itertools

from gemmery.families.cuda.structs import Fields, Struct, divisor, struct
from gemmery.families.hopper import counters
from gemmery.families.hopper.graphs import GraphPlacement
from gemmery.families.hopper.quantized.source import has_rows, operand_roles, source
from gemmery.families.hopper.quantized.tiling import BARRIER_BYTES, Tiling
from gemmery.values.formula import SCALARS
from gemmery.values.launches import Address, CudaStep, Rows, Scalar, Steps, TensorMap
from gemmery.values.operand import Operand
from gemmery.values.quantized import BLOCK
from gemmery.values.space import ceil_div, round_up

_ABSENT = Operand("uint8", 0, 0, 0)
_RASTER_COLUMNS = 4096  # a wave of tiles then reads about as much of the weights as of x
_GROUP_BOX_ROWS = 32
_LEAD_BYTES = 4_000_000  # still to be loaded when the next kernel may start
_MOST_SHORT_BYTES = 16_000_000
_LEAST_PREFETCH_BYTES, _MOST_PREFETCH_BYTES = 6_000_000, 20_000_000
_LEAST_STREAMED_BYTES = 4_000_000


def _box_rows(t: Tiling) -> int:
    return _GROUP_BOX_ROWS if t.problem.offs and len(t.widths) > 1 else int(t.width)


def _input_map(t: Tiling) -> TensorMap:
    """x is seen as matrices that are 128 bytes wide, so that one copy can bring a block's two."""
    p, size = t.problem, t.problem.a.element_bytes
    cols, matrices = 128 // size, 1 if t.paired or len(t.widths) > 1 else size
    shape, box = (
        (cols, Rows(p.m * (p.batch if p.a.batch_stride else 1)), p.k // cols),
        (cols, _box_rows(t), matrices),
    )
    return TensorMap(Address("a"), f"UINT{8 * size}", shape, (size * (p.a.row_stride or p.k), 128), box)


def _codes_map(t: Tiling, suffix: str) -> TensorMap:
    p, role, n = t.problem, f"b{suffix}", t.problem.widths[suffix]
    pitch_bytes = p.operands[role].row_stride or p.k
    strides_bytes = pitch_bytes, p.operands[role].batch_stride or n * pitch_bytes
    return TensorMap(Address(role), "UINT8", (p.k, n, p.batch), strides_bytes, (BLOCK, t.columns, 1))


def _address(t: Tiling, role: str) -> Address | None:
    return Address(role) if role in t.problem.operands else None


def _weight(t: Tiling, suffix: str, first_tile: int) -> Fields:
    codes, scales, scales_n = (
        t.problem.operands.get(x + suffix, _ABSENT) for x in ("b", "scales", "scales_n")
    )
    block_stride = scales.batch_stride if t.problem.bits == 4 else scales.col_stride
    return Fields(
        codes=Address(f"b{suffix}"),
        scales=_address(t, f"scales{suffix}"),
        scales_n=_address(t, f"scales_n{suffix}"),
        code_block_bytes=codes.batch_stride,
        scale_step_bytes=block_stride * scales.element_bytes,
        scale_row_bytes=scales.row_stride * scales.element_bytes,
        scale_expert_bytes=scales.batch_stride * scales.element_bytes,
        scales_n_expert_stride=scales_n.row_stride,
        scales_n_stride=scales_n.col_stride,
        n=t.problem.widths[suffix],
        first_tile=first_tile,
    )


def _operand(t: Tiling, role: str) -> Fields | None:
    """A bias has a row for each expert."""
    if not (x := t.problem.operands.get(role)):
        return None
    row_strides = (0, x.row_stride) if has_rows(t.problem, role) else (x.row_stride, 0)
    return Fields(data=Address(role), strides=(*row_strides, x.col_stride))


def _groups(t: Tiling) -> Fields:
    p, table_at = t.problem, BARRIER_BYTES + t.stages * t.stage_bytes
    offsets = Fields(
        offs=_address(t, "offs"), stride=(p.offs or _ABSENT).col_stride, count=p.batch, total=p.m
    )
    return offsets | Fields(table_at=table_at, piece=divisor(t.width))


def _prefetch_bytes(t: Tiling) -> int:
    """How much to prefetch while the previous kernel ends. Widening limits 4-bit codes, so they need less."""
    p = t.problem
    # Chosen experts are known early only to a layer's second GEMM, which reads a batch from the first.
    if p.stacked:
        return _LEAST_PREFETCH_BYTES if p.experts and p.a.batch_stride else 0
    if t.row_tiles > 1:
        return _LEAST_PREFETCH_BYTES // 2
    share_bytes = p.total_bytes // 5 if p.bits == 8 else 0
    return min(max(share_bytes, _LEAST_PREFETCH_BYTES), _MOST_PREFETCH_BYTES)


def _lead_blocks(t: Tiling, wave_bytes: int) -> int:
    """How many blocks of K before its last load a block lets the next kernel start.

    One that fits beside this kernel must be placed before any block here has left. Else it crowds the SMs
    that finished first, and a chain of short kernels stays uneven. Long ones lose more by sharing their SMs,
    except with 4-bit codes and whole K ranges.
    """
    overlaps = t.resident == 2 and t.blocks <= t.wave and not t.problem.stacked
    early = t.problem.total_bytes <= _MOST_SHORT_BYTES or (t.problem.bits == 4 and t.splits == 1)
    return t.problem.blocks if overlaps and early else ceil_div(_LEAD_BYTES, wave_bytes)


def _reads_weights_once(t: Tiling) -> bool:
    p = t.problem
    return bool(2 * p.m <= p.busy_experts * t.width if p.offs else p.m <= t.width)


def _arguments(t: Tiling) -> Struct:
    p, first_tiles = t.problem, itertools.accumulate(t.tiles_of_results, initial=0)
    wave_bytes = min(t.blocks * t.splits, t.gpu.sms * t.resident) * t.weight_bytes
    return struct("Arguments", "hopper/quantized")(
        x=_input_map(t),
        codes=[_codes_map(t, suffix) for suffix in p.widths if p.bits == 8],
        m=Rows(p.m),
        blocks=p.blocks,
        width=t.width,
        box_rows=_box_rows(t),
        row_tiles=t.row_tiles,
        col_tiles=t.col_tiles,
        raster_group=round_up(_RASTER_COLUMNS // (64 * t.slabs), 2),
        stages=t.stages,
        prefetch_blocks=ceil_div(_prefetch_bytes(t), wave_bytes),
        lead_blocks=_lead_blocks(t, wave_bytes),
        counter=counters.CLAIMED if p.stacked else counters.NONE,
        reads_weights_once=_reads_weights_once(t),
        expert_rows=p.m if p.a.batch_stride else 0,
        choices=p.m * p.top,
        experts=_address(t, "experts"),
        x_scales=_address(t, "scale_a"),
        groups=_groups(t),
        weights=[_weight(t, *pair) for pair in zip(p.widths, first_tiles, strict=False)],
        outs=map(Address, p.outputs),
        operands=[_operand(t, role) for role in operand_roles(p)],
        scalars=[Scalar(i) if name in p.formula.inputs else None for i, name in enumerate(SCALARS)],
    )


def _streamed(t: Tiling) -> list[str]:
    """The operands that are read once and whole, which are worth prefetching beside earlier kernels."""
    p, roles = t.problem, [f"b{suffix}" for suffix in t.problem.widths]
    dense = all(p.size_bytes(role) == p.span_bytes(role) for role in roles)
    large = sum(map(p.size_bytes, roles)) >= _LEAST_STREAMED_BYTES
    return roles if dense and large and t.row_tiles == 1 and not p.stacked else []


def build(t: Tiling) -> Steps:
    args = _arguments(t)
    step = CudaStep(
        source(t),
        "quantized",
        (t.blocks, t.splits, 1),
        t.threads,
        (args.parameter(),),
        int(BARRIER_BYTES + t.stages * t.stage_bytes + t.table_bytes),
        (1 + t.paired, t.splits, 1),
        placement=GraphPlacement(t.gpu, type(args), bool(t.blocks <= t.wave)),
        streamed=tuple((Address(role), t.problem.size_bytes(role)) for role in _streamed(t)),
        spare_rows=0 if t.problem.stacked else t.problem.m - 1,
    )
    return [step]
