"""Turns a configuration into a launch."""

from typing import NamedTuple

from gemmery.families.hopper.head_start import HeadStart
from gemmery.families.hopper.quantized import source
from gemmery.families.hopper.quantized.arguments import Arguments, arguments
from gemmery.families.hopper.quantized.tiling import Tiling
from gemmery.values.launches import (
    Address,
    CudaStep,
    Steps,
    TensorMap,
)
from gemmery.values.quantized import BLOCK


class _Source(NamedTuple):
    config: str

    def cubin(self) -> bytes:
        return source.cubin(self.config)


def _input_map(t: Tiling) -> TensorMap:
    """x is seen as matrices of 64 columns, so that one copy can bring two."""
    p = t.problem
    shape, box = (64, p.m, p.k // 64), (64, t.width, 1 if t.paired else 2)
    return TensorMap(Address("a"), "UINT16", shape, (2 * (p.a.row_stride or p.k), 128), box)


def _codes_map(t: Tiling, suffix: str) -> TensorMap:
    p, role, n = t.problem, f"b{suffix}", t.problem.widths[suffix]
    pitch_bytes = p.operands[role].row_stride or p.k
    strides_bytes = pitch_bytes, p.operands[role].batch_stride or n * pitch_bytes
    return TensorMap(Address(role), "UINT8", (p.k, n, p.batch), strides_bytes, (BLOCK, t.columns, 1))


def build(t: Tiling) -> Steps:
    p, args, (blocks, splits) = t.problem, arguments(t), map(int, t.grid)
    args.fill(x=_input_map(t), codes=[_codes_map(t, suffix) for suffix in p.widths if p.bits == 8])
    step = CudaStep(
        _Source(source.config(t)),
        "quantized",
        (blocks, splits, 1),
        int(t.threads),
        (args.parameter(),),
        int(t.shared_bytes),
        (1 + t.paired, splits, 1),
        head_start=HeadStart(t.gpu, Arguments, blocks <= t.gpu.clusters[splits - 1]),
        streamed=tuple((Address(role), p.size_bytes(role)) for role in t.streamed),
    )
    return [step]
