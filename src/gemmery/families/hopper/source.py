"""Writes `config.cuh`, the part of a kernel's source that depends on the problem."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmery.families.cuda import source as shared
from gemmery.families.cuda.printing import constants
from gemmery.families.hopper import epilogue
from gemmery.families.hopper.arguments import array_lengths
from gemmery.families.hopper.counters import TILE_COUNTERS
from gemmery.families.hopper.kernels import HALVED_WIDTH, Kind, kernel_widths, mostly_formula
from gemmery.families.hopper.operands import element_bytes, tma_operands
from gemmery.families.hopper.prefetching import PIECE_BYTES
from gemmery.families.hopper.tiling import Tiling, can_transpose
from gemmery.families.hopper.variants import VARIANTS
from gemmery.values import dtypes
from gemmery.values.formula import Formula
from gemmery.values.problem import Problem
from gemmery.values.quantized import E4M3_MAX, LEAST_SCALE
from gemmery.values.space import ceil_div

ARCH = "sm_90a"
_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "bf16x6": "bf16",
    "fp16x3": "f16",
    "tf32": "tf32",
}
# Registers of each producer and each consumer thread, by the number of consumer warpgroups.
_REGISTER_SHARES = {2: (40, 232), 3: (32, 160)}
_WORKING_REGISTERS = 30  # what a consumer needs beside its accumulators
_SCALE_REGISTERS = 10


@dataclass(frozen=True)
class Source(shared.Source):
    config: str = ""
    folder: str = "hopper"
    arch: str = ARCH
    generation: int = 90


def planes_config(problem: Problem) -> str:
    negative = sum((sign < 0) << i for i, sign in enumerate(problem.signs))
    planes = constants(PLANES=problem.mma.planes, EMBEDDED_B=bool(problem.signs), NEGATIVE_IN_BLOCK=negative)
    return f"{planes}#define SCALED_PLANES {int(problem.precision == 'fp16x3')}\n"


@functools.cache
def wgmma(dtypes: tuple[str, ...], size_bytes: int, k_major: tuple[bool, ...], widths: Sequence[int]) -> str:
    """`wgmma::multiply<WIDTH>` for each width. PTX wants every accumulator named.

    `k_major` is of the operands in shared memory. If that is B alone, A comes from registers.
    """
    types = ".".join(_PTX_TYPES[x] for x in dtypes)
    acc_type, constraint, signs = ("s32", "r", "") if types == "s8.s8" else ("f32", "f", ", 1, 1")
    transposes = "".join(f", {int(not flag)}" for flag in k_major) if size_bytes == 2 else ""
    a_type, a_inputs = (
        ("u64", ['"l"(a)']) if k_major[1:] else ("const u32*", [f'"r"(a[{i}])' for i in range(4)])
    )
    signature = f"(Acc* d, {a_type} a, u64 b, int accumulate)"
    lines = [f"template <int WIDTH> INLINE void multiply{signature};"]
    for width in widths:
        count, b = width // 2, width // 2 + len(a_inputs)
        registers, a = (", ".join(f"%{i}" for i in x) for x in (range(count), range(count, b)))
        a = a if k_major[1:] else f"{{{a}}}"
        accumulators = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
        lines.append(
            f"template <> INLINE void multiply<{width}>{signature} {{ asm volatile("
            f'"{{.reg .pred accumulate; setp.ne.b32 accumulate, %{b + 1}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // size_bytes}.{acc_type}.{types} "
            f'{{{registers}}}, {a}, %{b}, accumulate{signs}{transposes};}}" '
            f': {accumulators} : {", ".join(a_inputs)}, "l"(b), "r"(accumulate)); }}'
        )
    return "namespace wgmma {\n" + "\n".join(lines) + "\n}\n"


def _register_shares(tiling: Tiling) -> tuple[int, int]:
    """Zeros where an even share is enough."""
    return (0, 0) if tiling.light else _REGISTER_SHARES.get(tiling.warpgroups, (0, 0))


def threads(tiling: Tiling) -> int:
    """The producers are two warps, or a whole warpgroup where they must hand over their registers."""
    return 128 * tiling.warpgroups + (128 if any(_register_shares(tiling)) else 64)


class Parts(NamedTuple):
    """What gemm.cu is put together from: the names of its three parts, and its tile widths."""

    scheduler: str
    main_loop: str
    epilogue: str
    widths: Sequence[int]
    folder: str
    config: str = ""  # anything else that the three parts need
    registers: tuple[int, int] | None = None  # of a producer and a consumer, unless the usual shares serve
    formula: Formula | None = None  # unless it is the problem's


def _main_loop(kind: Kind, tiling: Tiling) -> str:
    if kind.promotes:
        staged = tiling.width == HALVED_WIDTH or tiling.scale_bytes
        return "float8" if staged else "block_scaled" if kind.block_scaled else "promoting"
    return "float64" if kind.dtype == "float64" else "wgmma"


def gemm(problem: Problem, tiling: Tiling) -> Source:
    kind, scheduler = Kind.of(problem), VARIANTS[type(problem)].scheduler
    widths = next(w for w in kernel_widths(kind, tiling.warpgroups, tiling.splits > 1) if tiling.width in w)
    names = scheduler.name, _main_loop(kind, tiling), kind.finish
    return assembled(problem, tiling, Parts(*names, widths, scheduler.folder, scheduler.config))


def assembled(problem: Problem, tiling: Tiling, parts: Parts) -> Source:
    kind, widths, (a, b, *_) = Kind.of(problem), parts.widths, tma_operands(problem)
    resident_blocks = 2 if tiling.light else 1
    producer_registers, consumer_registers = parts.registers or _register_shares(tiling)
    even_share = min(255, (512 // ceil_div(resident_blocks * threads(tiling), 128)) // 8 * 8)
    accumulator_registers = kind.a_tiles * (widths[-1] // 2) * (1 + kind.promotes)
    output_registers = (widths[-1] // kind.b_tiles) * problem.out.element_bytes // 8
    other_registers = _WORKING_REGISTERS + kind.block_scaled * _SCALE_REGISTERS
    defers = accumulator_registers + output_registers + other_registers <= (consumer_registers or even_share)
    lean_loop = parts.main_loop in ("wgmma", "float8") and not kind.block_scaled
    roomy = lean_loop and tiling.splits == 1 and not tiling.light
    roomy &= kind.finish == "elementwise"
    own_vectors = roomy and mostly_formula(problem)
    defers &= not own_vectors
    preloaded = epilogue.preloaded(problem, defers) if roomy else {}
    config = (
        f'#define SCHEDULER "schedulers/{parts.scheduler}.cuh"\n'
        f'#define MAIN_LOOP "mainloops/{parts.main_loop}.cuh"\n'
        f'#define EPILOGUE "epilogues/{parts.epilogue}.cuh"\n'
        f"#define SPLIT_K {int(tiling.splits > 1)}\n"
        f"using Acc = {dtypes.accumulator(problem.a.dtype)};\n"
        f"using Out = {problem.out.dtype};\n"
        f"using Word = {'u32' if problem.out.element_bytes == 2 else 'Out'};\n"
    )
    config += constants(
        ELEMENT_BYTES=element_bytes(problem),
        A_K_MAJOR=a.k_major,
        B_K_MAJOR=b.k_major,
        GATED=kind.a_tiles * kind.b_tiles == 2,
        **array_lengths(problem),
        WARPGROUPS=tiling.warpgroups,
        THREADS=threads(tiling),
        MIN_WIDTH=widths[0],
        MAX_WIDTH=widths[-1],
        RESIDENT_BLOCKS=resident_blocks,
        PRODUCER_REGISTERS=producer_registers,
        CONSUMER_REGISTERS=consumer_registers,
        DEFER_STORES=defers,
        MOSTLY_FORMULA=own_vectors,
        CAN_TRANSPOSE=can_transpose(problem),
        PIECE_BYTES=PIECE_BYTES,
        MIRRORED=kind.mirrored,
        TILE_COUNTERS=TILE_COUNTERS,
    )
    config += f"constexpr int WIDTHS[] = {{{', '.join(map(str, widths))}}};\n"
    if problem.mma.unit == "float8":
        scales = problem.b.scales if problem.block_scaled else None
        config += constants(SCALE_BLOCK_N=scales.block_mn if scales else 0)
    config += planes_config(problem) + epilogue.config(problem, parts.formula or problem.formula, preloaded)
    if kind.finish == "float8":
        config += constants(E4M3_MAX=E4M3_MAX, LEAST_SCALE=LEAST_SCALE)
    if kind.finish == "residues":
        moduli = ", ".join(f"{{{x}, {round(2**38 / x)}}}" for x in dtypes.OZAKI_MODULI)
        config += f"__constant__ const Modulus MODULI[] = {{{moduli}}};\n"
    if problem.a.dtype != "float64":
        types = tuple(problem.precision or x.dtype for x in (problem.a, problem.b))
        halved = parts.main_loop == "float8" and tiling.width == HALVED_WIDTH
        instruction_widths = (HALVED_WIDTH // 2,) if halved else widths
        config += wgmma(types, element_bytes(problem), (a.k_major, b.k_major), instruction_widths)
    return Source("gemm.cu", config + parts.config, parts.folder)
