"""The launches of a cast to float8. They have no choices, and so no plan.

A column's scale depends on every row, so codes by columns take two passes over the operands. `scan` finds the
scales, and writes the codes by rows too where a program holds whole rows. `write` makes all other codes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmery.families.portable import printing
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.float8 import PADDING, Cast, Rounding, Wanted
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Rows, TritonStep, Workspace
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div, next_power_of_two, round_up

_MODULE = f"{__name__}.kernels"
_BYTES, _FLOATS = Operand("uint8", 0, 0, 1), Operand("float32", 0, 0, 1)
_WIDEST_ROW = 16384  # that fits in an SM's registers beside the maxima of its columns


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int = 1
    programs_per_sm: int = 1  # of `scan`, in which each takes many tiles
    fold: int = 4  # how many rows a thread of `write` holds


class Places(NamedTuple):
    """Where an output's tensors are among a kernel's, or 0. Exponents are those of scales for part of K."""

    row_codes: int = 0
    row_scales: int = 0
    row_exponents: int = 0
    column_codes: int = 0
    column_scales: int = 0
    column_exponents: int = 0


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    rows: int
    cols: int
    overlaps: bool
    stages: int = 1
    converts: bool = False  # the GPU has an instruction that rounds to e4m3
    formula: printing.Printed | None = None
    keeps_zeros: bool = True
    outputs: tuple[Places, ...] = ()
    fold: int = 4
    operands: int = 1
    rounding: Rounding | None = None
    joined_strips: int = 1  # that have one scale for each row, and whose programs each read them all
    groups: int = 0  # in a block of an int4 weight, for the kernel that finds its scales beside `scan`


def _scan_writes_rows(cast: Cast) -> bool:
    narrow = all(x.col_stride == 1 for x in cast.operands) and cast.n <= _WIDEST_ROW
    return len(cast.wanted) == 1 and bool(cast.wanted[0] & Wanted.ROWS and (narrow or cast.rounding))


def scan_tile(cast: Cast, gpu: Gpu) -> Tile:
    """These sizes, and those of `write`, were the fastest on an H100 and an H200."""
    if _scan_writes_rows(cast):
        by_blocks = cast.rounding and cast.rounding.by_blocks
        cols = PADDING if by_blocks else min(max(PADDING, next_power_of_two(cast.n)), _WIDEST_ROW)
        warps = max(4, cols // 1024)
        if not cast.wanted[0] & Wanted.COLUMN_SCALES:  # nothing is carried from row to row
            return Tile(max(1, 4096 // cols), cols, warps, 1, 1024 // warps)
        if cols <= 4096:
            return Tile(4096 // cols, cols, warps, 1, 5)
        # Too few programs fit in an SM to hide the latency, so two more rows load into shared memory.
        fits = 2 * cols * sum(x.element_bytes for x in cast.operands) < gpu.shared_bytes
        return Tile(1, cols, warps, 3 if fits else 1, 16 // warps)
    return Tile(2, 1024, 4, 3, 6) if cast.operands[0].col_stride == 1 else Tile(64, 64, 4, 1, 4)


def _write_tile(cast: Cast) -> Tile:
    return Tile(128, 64, 4) if len(cast.wanted) == 1 else Tile(32, 128, 4, fold=2)


def _pass(
    name: str, cast: Cast, gpu: Gpu, tile: Tile, programs: int, outputs: list[dict[str, Any]]
) -> TritonStep:
    """`outputs` has the place of each tensor that the kernel has for an output, by its name in `Places`."""
    tensors, places = list(cast.operands), [f"x{i}" for i in range(len(cast.operands))]
    formula, indices = printing.of_blocks(cast.formula, tuple(places)), []
    for output in outputs:
        indices.append(Places(**{key: len(places) + i for i, key in enumerate(output)}))
        tensors += [_FLOATS if key.endswith("scales") else _BYTES for key in output]
        places += output.values()
    strides = (stride for x in cast.operands for stride in x.strides[1:])
    sizes = Rows(cast.m), cast.n, round_up(cast.m, PADDING), round_up(cast.n, PADDING), *strides
    joined = ceil_div(cast.n, tile.cols) if cast.rounding and not cast.rounding.by_blocks else 1
    form = Form(
        *(tile.rows, tile.cols, overlaps(gpu), tile.stages, gpu.generation >= 89, formula, cast.keeps_zeros),
        *(tuple(indices), tile.fold, len(cast.operands), cast.rounding, joined),
    )
    return Call(_MODULE, name, tuple(tensors), sizes, form, (programs, 1, 1), tile.warps, 1).on(*places)


def _merge(gpu: Gpu, exponents: Workspace, parts: int, length: int, scales: str) -> TritonStep:
    form, sizes = Form(256, 16, overlaps(gpu)), (Varying(parts), length, round_up(length, PADDING))
    call = Call(_MODULE, "merge", (_BYTES, _FLOATS), sizes, form, (ceil_div(length, form.cols), 1, 1), 4, 1)
    return call.on(exponents, scales)


def steps(cast: Cast, gpu: Gpu) -> list[TritonStep]:
    """Column scales that are given have the role that they would have as a result.

    They serve fewer rows too, as long as the codes by columns keep their padded length.
    """
    tile, whole_rows = scan_tile(cast, gpu), _scan_writes_rows(cast)
    m, n = round_up(cast.m, PADDING), round_up(cast.n, PADDING)
    strips = ceil_div(n, tile.cols)
    bands = min(ceil_div(cast.m, tile.rows), max(1, gpu.sms * tile.programs_per_sm // strips))
    scanned, written = ([dict[str, Any]() for _ in cast.wanted] for _ in range(2))
    merges = []
    for i, wanted in enumerate(cast.wanted):
        scan, write = scanned[i], written[i]
        if wanted & Wanted.ROWS:
            (scan if whole_rows else write).update(row_codes=f"row_codes{i}", row_scales=f"row_scales{i}")
        if wanted & Wanted.ROWS and not whole_rows:
            scan["row_exponents"] = Workspace(strips * m)
            merges.append(_merge(gpu, scan["row_exponents"], strips, Rows(cast.m), f"row_scales{i}"))
        if wanted & Wanted.COLUMN_SCALES:
            scan["column_exponents"] = Workspace(bands * n)
            merges.append(_merge(gpu, scan["column_exponents"], bands, Varying(cast.n), f"column_scales{i}"))
        if wanted & Wanted.COLUMN_CODES:
            write.update(column_codes=f"column_codes{i}", column_scales=f"column_scales{i}")
    found = [_pass("scan", cast, gpu, tile, bands * strips, scanned), *merges] if any(scanned) else []
    if any(written):
        tile = _write_tile(cast)
        found.append(_pass("write", cast, gpu, tile, (m // tile.rows) * (n // tile.cols), written))
    return found
