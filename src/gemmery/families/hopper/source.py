"""Writes `config.cuh`, the part of each kernel's source that depends on the problem."""

import functools
from pathlib import Path

from gemmery.families.hopper.factors import element_bytes, factors
from gemmery.families.hopper.tiling import NARROW, Tiling, kernel_widths, promotes
from gemmery.runtime import nvrtc
from gemmery.values import formats
from gemmery.values.problem import Problem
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
EXPERIMENT: dict = {}


@functools.cache
def _shipped_files() -> dict[str, str]:
    folder = Path(__file__).with_name("cuda")
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.cu*")}


def _constants(**values: int | float | bool) -> str:
    return "".join(f"constexpr {type(v).__name__} {name} = {str(v).lower()};\n" for name, v in values.items())


def _planes(problem: Problem) -> str:
    ratio = 2.0**-8 if problem.precision == "bf16x6" else 1.0
    scaled = int(problem.precision == "fp16x3")
    return _constants(PLANES=problem.planes, PLANE_RATIO=ratio) + f"#define SCALED_PLANES {scaled}\n"


def _wgmma(problem: Problem, widths: range) -> str:
    """`wgmma::multiply<WIDTH>` for each width. PTX wants every accumulator named."""
    a, b, *_ = factors(problem)
    types = ".".join(_PTX_TYPES[problem.precision or x.dtype] for x in (problem.a, problem.b))
    integer, size = problem.a.dtype == "int8", element_bytes(problem)
    sum_type, constraint = ("s32", "r") if integer else ("f32", "f")
    signs = "" if integer else ", 1, 1"
    transposes = f", {int(not a.k_major)}, {int(not b.k_major)}" if size == 2 else ""
    signature = f"(Acc (&d)[{widths[-1] // 2}], u64 a, u64 b, int keep)"
    lines = [f"template <int WIDTH> INLINE void multiply{signature};"]
    for width in widths:
        count = width // 2
        registers = ", ".join(f"%{i}" for i in range(count))
        sums = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
        lines.append(
            f"template <> INLINE void multiply<{width}>{signature} {{ asm volatile("
            f'"{{.reg .pred keep; setp.ne.b32 keep, %{count + 2}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // size}.{sum_type}.{types} "
            f'{{{registers}}}, %{count}, %{count + 1}, keep{signs}{transposes};}}" '
            f': {sums} : "l"(a), "l"(b), "r"(keep)); }}'
        )
    return "namespace wgmma {\n" + "\n".join(lines) + "\n}\n"


def _epilogue(problem: Problem) -> str:
    text = f"#define ACTIVATION {problem.activation or 'none'}\n"
    for role in ("scale_a", "scale_b", "c", "bias", "residual"):
        fields, dtype = "", "float32"
        if matrix := problem.operands.get(role):
            # By role where possible, so that a single row needs no kernel of its own.
            has_rows = role not in ("scale_b", "bias") or matrix.row_stride != 0
            paired = matrix.col_stride == 1 and problem.n % 2 == 0 and matrix.rows_aligned_to(2 * matrix.element_bytes)
            flags = (list(problem.operands).index(role), has_rows, matrix.col_stride != 0, paired)
            fields, dtype = ", ".join(str(flag).lower() for flag in flags), matrix.dtype
        text += f"constexpr Access {role.upper()} = {{{fields}}};\n"
        if not role.startswith("scale"):
            text += f"using {role.title()}Format = {dtype};\n"
    return text + _constants(HAS_ALPHA=problem.has_alpha, FUSED=problem.fused, EXACT_OUTPUT=problem.out.dtype == "int32")


def _registers(warpgroups: int, resident_blocks: int) -> tuple[int, int]:
    """How many each producer and each consumer thread gets; zeros where an even share is enough."""
    return (0, 0) if warpgroups == 1 or resident_blocks == 2 else (40, 232) if warpgroups == 2 else (32, 160)


def _resident_blocks(problem: Problem, tiling: Tiling) -> int:
    return 2 if tiling.width <= NARROW and tiling.warpgroups < 3 and not promotes(problem) else 1


def threads(problem: Problem, tiling: Tiling) -> int:
    """The producers are two warps, or a whole warpgroup where they must hand over their registers."""
    _, consumer = _registers(tiling.warpgroups, _resident_blocks(problem, tiling))
    return 128 * tiling.warpgroups + (128 if consumer else 64)


@functools.lru_cache(256)
def _gemm(text: str) -> bytes:
    return nvrtc.cubin("gemm.cu", _shipped_files() | {"config.cuh": text}, ARCH)


def gemm_files(problem: Problem, tiling: Tiling) -> dict[str, str]:
    a, b, *_ = factors(problem)
    warpgroups = int(tiling.warpgroups)
    widths = next(w for w in kernel_widths(problem, warpgroups, tiling.splits > 1) if tiling.width in w)
    resident_blocks = _resident_blocks(problem, tiling)
    producer, consumer = _registers(warpgroups, resident_blocks)
    sums, words = widths[-1] // 2, widths[-1] // problem.sides * problem.out.element_bytes // 8
    even_share = min(255, 512 // ceil_div(resident_blocks * threads(problem, tiling), 128) // 8 * 8)
    spare = (consumer or even_share) - sums * (1 + promotes(problem))
    config = (
        f"using Acc = {formats.accumulator(problem.a.dtype)};\nusing Out = {problem.out.dtype};\n"
        f"#define SPLIT_K {int(tiling.splits > 1)}\n"
        + _constants(
            ELEMENT_BYTES=element_bytes(problem),
            A_K_MAJOR=a.k_major,
            B_K_MAJOR=b.k_major,
            SIDES=problem.sides,
            TENSORS=len(problem.operands),
            PROMOTE=promotes(problem),
            WARPGROUPS=warpgroups,
            THREADS=threads(problem, tiling),
            MIN_WIDTH=widths[0],
            MAX_WIDTH=widths[-1],
            WIDTH_STEP=widths.step,
            RESIDENT_BLOCKS=resident_blocks,
            PRODUCER_REGISTERS=producer,
            CONSUMER_REGISTERS=consumer,
            HOLD_OUTPUT=words + 30 <= spare and EXPERIMENT.get("hold", True),
        )
        + _planes(problem)
        + _epilogue(problem)
        + _wgmma_cached(problem.a.dtype, problem.b.dtype, problem.precision, a.k_major, b.k_major, widths, problem)
    )
    return _shipped_files() | {"config.cuh": config}


_W: dict = {}


def _wgmma_cached(*key):
    if key[:-1] not in _W:
        _W[key[:-1]] = _wgmma(key[-1], key[-2])
    return _W[key[:-1]]


def gemm_cubin(problem: Problem, tiling: Tiling) -> bytes:
    return _gemm(gemm_files(problem, tiling)["config.cuh"])


def pack_files(problem: Problem) -> dict[str, str]:
    element = {1: "unsigned char", 2: "u16", 4: "u32"}[problem.a.element_bytes]
    plane = "float16" if problem.precision == "fp16x3" else "bfloat16"
    return _shipped_files() | {"config.cuh": f"using Element = {element};\nusing Plane = {plane};\n" + _planes(problem)}


def pack_cubin(problem: Problem) -> bytes:
    return nvrtc.cubin("pack.cu", pack_files(problem), ARCH)
