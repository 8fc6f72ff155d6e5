"""The problems that the portable kernel takes, and the configurations that it offers for each."""

from gemmery.families.portable import cdna, tiling
from gemmery.families.portable.tiling import Menu, Tiling, through_registers
from gemmery.values import dtypes
from gemmery.values.fused import FusedDualGemm, FusedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.problem import GatedGemm, Gemm, Problem, SummedGemm
from gemmery.values.space import Space, ceil_div
from gemmery.values.target import TARGETS, is_cdna, matrix_instructions

_WORKSPACE_LIMIT_BYTES = 32 << 20

# tile_m, tile_n, the bytes of K in a step, warps and stages. Each is a kernel to compile.
_MATRIX_UNITS = (
    (16, 16, 128, 1, 2),
    (16, 64, 256, 4, 4),
    (32, 32, 128, 4, 3),
    (64, 64, 128, 4, 4),
    (128, 128, 128, 8, 3),
    (128, 256, 128, 8, 3),
)
# Where TMA can copy the operands, these take the place of the two largest, and run persistent.py's kernel.
_PERSISTENT = (*_MATRIX_UNITS[:-2], (128, 128, 128, 4, 3), (128, 256, 128, 8, 4))
# Where a step's operands pass through registers, the largest tile has room for only half as much of K.
_OPERANDS_IN_REGISTERS = (*(tile for tile in _MATRIX_UNITS if tile[1] < 256), (128, 256, 64, 8, 4))
# On those GPUs, int8 whose K is not contiguous is transposed byte by byte, which takes more registers still.
_TRANSPOSED_INT8 = (*(tile for tile in _MATRIX_UNITS if tile[0] < 128), (128, 128, 64, 8, 4))
# Three planes of each operand leave room for only half as much of K.
_PLANES_IN_REGISTERS = (*_MATRIX_UNITS[:3], (64, 64, 64, 4, 4))
# A Radeon has 64 KiB of LDS for a block, and RDNA 3 holds each operand's fragment twice in its registers.
_RDNA = (
    (16, 16, 128, 1, 2),
    (16, 64, 128, 4, 2),
    (32, 32, 128, 4, 2),
    (64, 64, 64, 4, 2),
    (128, 128, 64, 8, 2),
)
_PLAIN_FMA = (
    (16, 16, 256, 4, 3),
    (16, 32, 128, 4, 3),
    (32, 32, 64, 4, 3),
    (64, 64, 64, 4, 3),
    (128, 128, 64, 8, 3),
)
_RDNA_FMA = (*_PLAIN_FMA[:3], (64, 64, 64, 8, 2))
_FLOAT64 = ((16, 16, 256, 2, 2), (32, 32, 256, 4, 3), (64, 64, 128, 4, 3), (128, 64, 128, 4, 4))
# A single row, against a B whose K is contiguous and against one whose N is.
_VECTOR_ALONG_K = (
    (1, 1, 4096, 2, 1),
    (1, 2, 4096, 4, 1),
    (1, 4, 8192, 8, 1),
    (1, 8, 1024, 4, 1),
    (1, 64, 128, 4, 1),
)
_VECTOR_ALONG_N = (
    (1, 16, 2048, 8, 1),
    (1, 32, 1024, 8, 1),
    (1, 32, 2048, 16, 1),
    (1, 128, 256, 8, 1),
    (1, 256, 64, 4, 1),
)
# The interpreter's time goes by the number of operations, and not by their size.
_INTERPRETER = (16, 512, 1024, 4, 1)


def accepts(problem: Problem, gpu: Gpu) -> bool:
    names = {problem.a.dtype, problem.b.dtype}
    if type(problem) not in (Gemm, GatedGemm, SummedGemm, FusedGemm, FusedDualGemm) or problem.block_scaled:
        return False
    if not names <= {*dtypes.FLOATS, "int8", *dtypes.FLOAT8S} or problem.precision == "ozaki":
        return False
    if 0 < gpu.generation < 89 and "float8_e4m3fn" in names:
        return False  # Triton has no e4m3 there
    if names.intersection(dtypes.FNUZ) and not (is_cdna(gpu) or gpu.arch == "interpreter"):
        return False
    # There the lower planes would lose their smallest parts.
    return not (problem.mma.planes > 1 and is_cdna(gpu) and TARGETS[gpu.arch].flushes_halves)


def _matrix_tiles(problem: Problem, gpu: Gpu) -> Menu:
    if is_cdna(gpu) and matrix_instructions(problem, gpu):
        return cdna.TILES
    if gpu.is_amd and gpu.lanes == 32:
        if problem.mma.unit in ("float32", "tf32", "float64"):  # WMMA has none of these
            return _RDNA_FMA if problem.a.element_bytes == 4 else _FLOAT64[:2]
        return _RDNA[:-1] if problem.mma.planes > 1 else _RDNA
    if problem.mma.unit in ("float32", "float64"):
        return _PLAIN_FMA if problem.mma.unit == "float32" else _FLOAT64
    if tiling.suits_tma(problem, gpu):
        return _PERSISTENT
    if gpu.generation in (0, 90):
        return _MATRIX_UNITS
    k_major = problem.a.col_stride == problem.b.row_stride == 1
    if problem.mma.unit == "int8" and through_registers(gpu) and not k_major:
        return _TRANSPOSED_INT8
    if problem.mma.planes > 1 and through_registers(gpu):
        return _PLANES_IN_REGISTERS
    # The larger tiles spill with these, and planes would not fit in Blackwell's tensor memory.
    most_accumulators = (
        64 * 64 if problem.mma.planes > 1 else 128 * 128 if problem.mma.unit == "int8" else 128 * 256
    )
    tiles = _OPERANDS_IN_REGISTERS if through_registers(gpu) else _MATRIX_UNITS
    return [tile for tile in tiles if tile[0] * tile[1] <= most_accumulators]


def _menu(problem: Problem, gpu: Gpu) -> Menu:
    if gpu.arch == "interpreter" and problem.n * problem.k >= 2**16 and not problem.batch_invariant:
        return [_INTERPRETER]
    # Two GEMMs, or a partial beside each accumulator, take twice the registers.
    most_accumulators = (
        128 * 256 // len(problem.B_ROLES) // (1 + (problem.mma.planes > 1 or problem.a.element_bytes == 8))
    )
    menu = [tile for tile in _matrix_tiles(problem, gpu) if tile[0] * tile[1] <= most_accumulators]
    if problem.batch_invariant and gpu.arch == "interpreter":  # its tl.dot is BLAS, which treats rows unalike
        return [(1, 256, 4096, 4, 1)]
    if problem.batch_invariant:  # tiles of different sizes may use different instructions
        return [next((tile for tile in menu if tile[0] == 64), menu[-1])]
    if problem.m == 1 and problem.mma.planes == 1:
        along_n = problem.b.col_stride == 1 and problem.b.row_stride != 1
        vectors = _VECTOR_ALONG_N if along_n else _VECTOR_ALONG_K
        menu += [(*tile, ceil_div(32 * warps, gpu.lanes), stages) for *tile, warps, stages in vectors]
    return menu


def space(problem: Problem, gpu: Gpu) -> Space:
    rows, by_tma = [], tiling.suits_tma(problem, gpu)
    splitting = not problem.batch_invariant and problem.k < 2**31  # a split's start is counted in 32 bits
    for m, n, k_bytes, warps, most_stages in _menu(problem, gpu):
        k = k_bytes // (4 if m == 1 else problem.a.element_bytes)
        stage_bytes = (m + len(problem.B_ROLES) * n) * k_bytes
        persistent = by_tma and m >= tiling.PERSISTENT_ROWS
        free_bytes = gpu.shared_bytes - persistent * tiling.staging_bytes(m, n)
        depths = [
            stages
            for stages in range(most_stages, 0, -1)
            if m == 1 or tiling.pipeline_bytes(problem, gpu, stages, stage_bytes) <= free_bytes
        ]
        # On CDNA a stage less can make room for another program. Elsewhere the deepest pipeline serves.
        depths = depths if is_cdna(gpu) else depths[:1]
        tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
        most_splits = min(problem.k // (2 * k), 64, _WORKSPACE_LIMIT_BYTES // tiling.partial_bytes(problem))
        fills = {min(programs * gpu.sms // tiles, most_splits) for programs in (1, 2, 4)}
        fills = fills if splitting and not persistent else set()
        # HIP counts a launch's threads in 32 bits, and CUDA its blocks in 31.
        most_tiles = 2**32 // (warps * gpu.lanes) if gpu.is_amd else 2**31
        if tiles < most_tiles and tiling.exchange_bytes(problem, m, n) <= gpu.shared_bytes:
            rows += [
                (m, n, k, warps, stages, splits) for stages in depths for splits in sorted({1} | fills - {0})
            ]
    found = Space.of(("tile_m", "tile_n", "tile_k", "warps", "stages", "splits"), rows)
    if not is_cdna(gpu):
        return found
    found *= cdna.options(problem, gpu)
    return found.where(cdna.fits(problem, gpu, Tiling(problem, gpu, found.columns)))
