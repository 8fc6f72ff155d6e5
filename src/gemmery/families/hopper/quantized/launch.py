"""Turns a configuration into a launch."""

from gemmery.families.hopper.head_start import HeadStart
from gemmery.families.hopper.quantized.arguments import Arguments, arguments
from gemmery.families.hopper.quantized.source import source
from gemmery.families.hopper.quantized.tiling import BARRIER_BYTES, Tiling
from gemmery.values.launches import Address, CudaStep, Steps

_LEAST_STREAMED_BYTES = 4_000_000


def _streamed(t: Tiling) -> list[str]:
    """The operands that are read once and whole, which are worth prefetching beside earlier kernels."""
    p, roles = t.problem, [f"b{suffix}" for suffix in t.problem.widths]
    dense = all(p.size_bytes(role) == p.span_bytes(role) for role in roles)
    large = sum(map(p.size_bytes, roles)) >= _LEAST_STREAMED_BYTES
    return roles if dense and large and t.row_tiles == 1 and not p.offs else []


def build(t: Tiling) -> Steps:
    step = CudaStep(
        source(t),
        "quantized",
        (t.blocks, t.splits, 1),
        t.threads,
        (arguments(t).parameter(),),
        int(BARRIER_BYTES + t.stages * t.stage_bytes),
        (1 + t.paired, t.splits, 1),
        head_start=HeadStart(t.gpu, Arguments, t.blocks <= t.gpu.clusters[t.splits - 1]),
        streamed=tuple((Address(role), t.problem.size_bytes(role)) for role in _streamed(t)),
        spare_rows=0 if t.problem.offs else (t.problem.m - 1) % t.width,  # the last tile must keep a row
    )
    return [step]
