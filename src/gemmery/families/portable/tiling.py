"""The free choices of the portable kernel, and all that follows from them."""

from collections.abc import Sequence

import numpy as np

from gemmery.families.portable import cdna
from gemmery.values import dtypes, mfma
from gemmery.values.fused import FusedDualGemm, FusedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.problem import GatedGemm, Gemm, Problem, SummedGemm
from gemmery.values.space import Choices, Numbers, Space, ceil_div, round_up
from gemmery.values.target import TARGETS, is_cdna, matrix_instructions

Menu = Sequence[tuple[int, ...]]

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
_PERSISTENT_ROWS = 128
_PERSISTENT = (*_MATRIX_UNITS[:-2], (128, 128, 128, 4, 3), (128, 256, 128, 8, 4))
# Where a step's operands pass through registers, the largest tile has room for only half as much of K.
_OPERANDS_IN_REGISTERS = (*(tile for tile in _MATRIX_UNITS if tile[1] < 256), (128, 256, 64, 8, 4))
# There int8 whose K is not contiguous is transposed byte by byte, which takes more registers still.
_TRANSPOSED_INT8 = (*(tile for tile in _MATRIX_UNITS if tile[0] < 128), (128, 128, 64, 8, 4))
# And three planes of each operand leave room for only half as much of K.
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
# The interpreter pays for each operation, whatever its size.
_INTERPRETER = (16, 512, 1024, 4, 1)


class Tiling:
    """The geometry of one configuration, or of a whole space at once."""

    def __init__(self, problem: Problem, gpu: Gpu, choices: Choices) -> None:
        self.m, self.n, self.k = choices["tile_m"], choices["tile_n"], choices["tile_k"]
        self.warps, self.stages = choices["warps"], choices["stages"]
        self.instruction, self.waves_per_eu = choices.get("instruction", 0), choices.get("waves_per_eu", 0)
        self.tiles = problem.batch * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)
        self.split_k = round_up(ceil_div(max(problem.k, 1), choices["splits"]), self.k)
        self.splits = ceil_div(max(problem.k, 1), self.split_k)
        self.stage_bytes = (self.m + len(problem.B_ROLES) * self.n) * self.k * problem.a.element_bytes
        self.accumulator_bytes = dtypes.BYTES[dtypes.accumulator(problem.a.dtype)]
        self.partials_bytes = (self.splits > 1) * self.splits * _partial_bytes(problem)
        # A single row keeps an accumulator for each term of a step.
        self.accumulators_bytes = (
            (self.m + (self.m == 1) * (self.k - 1)) * self.n * (len(problem.B_ROLES) * self.accumulator_bytes)
        )
        self.persistent = _suits_tma(problem, gpu) & (self.m >= _PERSISTENT_ROWS) & (self.splits == 1)
        pipeline_bytes = _pipeline_bytes(problem, gpu, self.stages, self.stage_bytes)
        pipeline_bytes = pipeline_bytes + self.persistent * _staging_bytes(self.m, self.n)
        self.shared_bytes = (self.m > 1) * np.maximum(
            pipeline_bytes, _exchange_bytes(problem, self.m, self.n)
        )


def persistent_programs(gpu: Gpu, t: Tiling) -> Numbers:
    """How many programs of persistent.py's kernel an SM runs at once."""
    return np.maximum(1, gpu.shared_bytes // np.maximum(t.shared_bytes, 1))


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


def widens(problem: Problem, gpu: Gpu) -> bool:
    """Whether float8 is multiplied as float16, or TF32 as float32.

    Only a CDNA chip's own float8 is left as it is: NVIDIA's float8 instructions drop bits of the sum.
    """
    if problem.mma.unit == "tf32":
        return gpu.is_amd and not mfma.find(gpu.arch, "tf32", "tf32")
    return problem.mma.unit == "float8" and not (
        is_cdna(gpu) and mfma.find(gpu.arch, problem.a.dtype, problem.b.dtype)
    )


def _has_tma(gpu: Gpu) -> bool:
    """And tensor cores that read what it has copied."""
    return gpu.generation > 0 and not _through_registers(gpu)


def _suits_tma(problem: Problem, gpu: Gpu) -> bool:
    if not _has_tma(gpu) or problem.fused:
        return False
    operands = problem.a.along_rows(), problem.b.along_rows()
    steps = problem.batch * ceil_div(problem.m, 128) * ceil_div(problem.n, 128) * ceil_div(problem.k, 64)
    return (
        problem.a.dtype == problem.out.dtype in dtypes.HALVES
        and problem.n % 8 == 0  # so that no store ends inside 16 bytes
        and 0 < problem.k < 2**30
        and max(problem.m, problem.n, steps) < 2**30  # TMA's coordinates and the fused loop have 32 bits
        and all(
            x.col_stride == 1 and x.row_stride and x.rows_aligned_to(16) for x in (*operands, problem.out)
        )
    )


def _staging_bytes(m: Numbers, n: Numbers) -> Numbers:
    """For half of a 16-bit tile on its way out, and for barriers."""
    return m * n + 128


def _partial_bytes(problem: Problem) -> int:
    accumulator_bytes = dtypes.BYTES[dtypes.accumulator(problem.a.dtype)]
    return len(problem.B_ROLES) * problem.batch * problem.m * problem.n * accumulator_bytes


def _exchange_bytes(problem: Problem, m: Numbers, n: Numbers) -> Numbers:
    """To meet other operands, a whole tile of accumulators may change threads by way of shared memory."""
    meets = problem.fused or problem.mma.planes > 1
    return m * n * (meets * dtypes.BYTES[dtypes.accumulator(problem.a.dtype)])


def _pipeline_bytes(problem: Problem, gpu: Gpu, stages: Numbers, stage_bytes: Numbers) -> Numbers:
    if is_cdna(gpu) and matrix_instructions(problem, gpu):
        return cdna.pipeline_bytes(gpu, stages, stage_bytes)
    # Triton may take more to convert or transpose a tile before it is multiplied.
    spare = 2 if problem.mma.unit == "float8" or problem.mma.planes > 1 else problem.a.element_bytes != 2
    return (stages + spare - (_through_registers(gpu) & (stages > 1))) * stage_bytes


def _through_registers(gpu: Gpu) -> bool:
    """Whether NVIDIA's tensor cores take their operands from registers, and not from shared memory."""
    return gpu.generation // 10 not in (0, 9, 10, 11)


def _matrix_tiles(problem: Problem, gpu: Gpu) -> Menu:
    if is_cdna(gpu) and matrix_instructions(problem, gpu):
        return cdna.TILES
    if gpu.is_amd and gpu.lanes == 32:
        if problem.mma.unit in ("float32", "tf32", "float64"):  # WMMA has none of these
            return _RDNA_FMA if problem.a.element_bytes == 4 else _FLOAT64[:2]
        return _RDNA[:-1] if problem.mma.planes > 1 else _RDNA
    if problem.mma.unit in ("float32", "float64"):
        return _PLAIN_FMA if problem.mma.unit == "float32" else _FLOAT64
    if _suits_tma(problem, gpu):
        return _PERSISTENT
    if gpu.generation in (0, 90):
        return _MATRIX_UNITS
    k_major = problem.a.col_stride == problem.b.row_stride == 1
    if problem.mma.unit == "int8" and _through_registers(gpu) and not k_major:
        return _TRANSPOSED_INT8
    if problem.mma.planes > 1 and _through_registers(gpu):
        return _PLANES_IN_REGISTERS
    # The larger tiles spill with these, and planes would not fit in Blackwell's tensor memory.
    most_accumulators = (
        64 * 64 if problem.mma.planes > 1 else 128 * 128 if problem.mma.unit == "int8" else 128 * 256
    )
    tiles = _OPERANDS_IN_REGISTERS if _through_registers(gpu) else _MATRIX_UNITS
    return [tile for tile in tiles if tile[0] * tile[1] <= most_accumulators]


def _menu(problem: Problem, gpu: Gpu) -> Menu:
    if gpu.arch == "interpreter" and problem.n * problem.k >= 2**16 and not problem.batch_invariant:
        return [_INTERPRETER]
    # Two products, or a partial beside each accumulator, take twice the registers.
    most_accumulators = (
        128 * 256 // len(problem.B_ROLES) // (1 + (problem.mma.planes > 1 or problem.a.element_bytes == 8))
    )
    menu = [tile for tile in _matrix_tiles(problem, gpu) if tile[0] * tile[1] <= most_accumulators]
    if problem.batch_invariant and gpu.arch == "interpreter":  # its tl.dot is BLAS, which treats rows unalike
        return [(1, 256, 4096, 4, 1)]
    if problem.batch_invariant:  # tiles of different sizes may use different instructions
        return [next(tile for tile in menu if tile[0] == 64)]
    if problem.m == 1 and problem.mma.planes == 1:
        along_n = problem.b.col_stride == 1 and problem.b.row_stride != 1
        vectors = _VECTOR_ALONG_N if along_n else _VECTOR_ALONG_K
        menu += [(*tile, ceil_div(32 * warps, gpu.lanes), stages) for *tile, warps, stages in vectors]
    return menu


def space(problem: Problem, gpu: Gpu) -> Space:
    rows, suits_tma = [], _suits_tma(problem, gpu)
    splitting = not problem.batch_invariant and problem.k < 2**31  # a split's start is counted in 32 bits
    for m, n, k_bytes, warps, most_stages in _menu(problem, gpu):
        k = k_bytes // (4 if m == 1 else problem.a.element_bytes)
        stage_bytes = (m + len(problem.B_ROLES) * n) * k_bytes
        persistent = suits_tma and m >= _PERSISTENT_ROWS
        free_bytes = gpu.shared_bytes - persistent * _staging_bytes(m, n)
        depths = [
            stages
            for stages in range(most_stages, 0, -1)
            if m == 1 or _pipeline_bytes(problem, gpu, stages, stage_bytes) <= free_bytes
        ]
        # On CDNA a stage less can make room for another program. Elsewhere the deepest pipeline serves.
        depths = depths if is_cdna(gpu) else depths[:1]
        tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
        most_splits = min(problem.k // (2 * k), 64, _WORKSPACE_LIMIT_BYTES // _partial_bytes(problem))
        fills = {min(programs * gpu.sms // tiles, most_splits) for programs in (1, 2, 4)}
        fills = fills if splitting and not persistent else set()
        # HIP counts a launch's threads in 32 bits, and CUDA its blocks in 31.
        most_tiles = 2**32 // (warps * gpu.lanes) if gpu.is_amd else 2**31
        if tiles < most_tiles and _exchange_bytes(problem, m, n) <= gpu.shared_bytes:
            rows += [
                (m, n, k, warps, stages, splits) for stages in depths for splits in sorted({1} | fills - {0})
            ]
    found = Space.of(("tile_m", "tile_n", "tile_k", "warps", "stages", "splits"), rows)
    if not is_cdna(gpu):
        return found
    found *= cdna.options(problem, gpu)
    return found.where(cdna.sound(problem, gpu, Tiling(problem, gpu, found.columns)))
