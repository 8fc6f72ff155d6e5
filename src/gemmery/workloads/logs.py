"""Lines that TunableOp, hipBLASLt, rocBLAS, cuBLAS and cuBLASLt write for each GEMM.

These libraries are column-major. PyTorch gets a row-major a @ b from them by asking for bᵀ @ aᵀ, so
their A is its b, and their m its n.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.ops.product import Product, Skip
from gemmery.values import dtypes
from gemmery.workloads.spellings import FLOAT4, as_quantized, dtype_named
from gemmery.workloads.text import Lines
from gemmery.workloads.workload import spread

Products = tuple[Product, ...]  # of one call
# The GELU of both libraries is the approximate one.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "sigmoid": "sigmoid"}
_ARGUMENT_LINE = re.compile(r"\bi!(?! cublas)")
LONGEST_CALL = 1 << 16  # characters
_MOST_PARTS = 200  # lines of one call
_GARBLED = "the line is cut short or garbled"


class _Operand(NamedTuple):
    """A column-major operand, which its transpose as a row-major one shares."""

    dtype: str
    transposed: bool
    leading: int  # 0 if unknown
    batch_stride: int | None = None


def _row_major(
    a: _Operand,
    b: _Operand,
    sizes: Sequence[int],
    epilogue: Sequence[str],
    out: str | None,
    tf32: bool,
    scale_block: tuple[int, int] | None = None,
) -> Product:
    """From the library's A and B, and its batch, m, n and k."""
    batch, n, m, k = sizes

    def strides(x: _Operand, rows: int, cols: int) -> tuple[int, int, int]:
        lines, length = (cols, rows) if x.transposed else (rows, cols)
        leading = max(x.leading, length)
        step = lines * leading if x.batch_stride is None else x.batch_stride
        return (step, 1, leading) if x.transposed else (step, leading, 1)

    found = Product(
        dtype_named(b.dtype),
        *(batch, m, n, k),
        epilogue=tuple(epilogue),
        b_dtype=dtype_named(a.dtype),
        out_dtype=out and dtype_named(out),
        precision="tf32" if tf32 else None,
        strides=strides(b, m, k) + strides(a, k, n),
        scale_block=scale_block,
    )
    return as_quantized(found) if found.b_dtype == FLOAT4 else found


_OPERATOR = re.compile(r"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_([\w:<>]{1,80})_[nt]{2}\b")
_PARAMETERS = re.compile(
    r"\b([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_b_(\d+))?(?:_ld_(\d+)_(\d+)_\d+)?(?:_rw_(\d))?(?:_bias_(\w+))?\b"
)


def _tunable(line: str) -> Products:
    if not ((operator := _OPERATOR.search(line)) and (parameters := _PARAMETERS.search(line))):
        raise Skip(_GARBLED)
    op, names = operator.groups()
    trans_a, trans_b, m, n, k, batch, lda, ldb, by_rows, bias = parameters.groups()
    if op == "gemmstridedbatched" and not batch:
        raise Skip(_GARBLED)
    epilogue = ["bias"] * (op == "gemmandbias" or bias not in (None, "none"))
    a, b, out = (*["float" if names == "tf32" else names] * 2, None)
    if op == "scaledgemm":
        a, b, out = re.findall(r"float8_[^_]+|[^_]+", names)
        epilogue.append("row_scales" if by_rows == "1" else "scales")
    factors = _Operand(a, trans_a == "t", int(lda or 0)), _Operand(b, trans_b == "t", int(ldb or 0))
    return (_row_major(*factors, [int(batch or 1), int(m), int(n), int(k)], epilogue, out, names == "tf32"),)


_FLAG = re.compile(r"(?<!\S)--?([a-z]\w*)(?:[\s=]+(?!--|-[a-z])([\w.+-]+))?")
_SYNONYMS = {
    "sizem": "m",
    "sizen": "n",
    "sizek": "k",
    "function": "f",
    "precision": "r",
    "transposea": "transa",
    "transposeb": "transb",
    "batch": "batch_count",
    "rocblas_function": "f",
}
_ENTRY = re.compile(r"""(\w+)["']?: *["']*([\w.+-]+)""")
_GEMM = re.compile(r"matmul|(rocblas_)?(?P<dtype>[hsdcz])?gemm(_strided)?(_batched)?(_ex3?)?(_64)?")
_HIP_SCALES = {"": "", "0": "", "1": "scales", "2": "row_scales", "3": "block_scales", "1001": "block_scales"}


def _bench(line: str, usual_dtype: str) -> Products:
    pairs = [(_SYNONYMS.get(name, name), value) for name, value in _FLAG.findall(line.partition("-bench")[2])]
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    flags = dict(pairs)
    if flags.get("grouped_gemm", "0") in ("0", "false") and len(values.get("m", ())) <= 1:
        return (_of_flags(flags, usual_dtype),)
    # Each size is repeated for each group, and a flag that is not holds for all.
    count = max(len(values.get(name, [""])) for name in "mnk")
    each = [{name: x[min(i, len(x) - 1)] for name, x in values.items()} for i in range(count)]
    return _grouped([_of_flags(group, usual_dtype) for group in each])


def _grouped(groups: list[Product]) -> Products:
    """One grouped GEMM if the groups differ in one size only, and else each of them."""
    axes = [axis for axis in "mnk" if len({getattr(x, axis) for x in groups}) > 1] or ["m"]
    if len(axes) > 1 or any(x.batch > 1 for x in groups):
        return tuple(groups)
    largest = max(groups, key=lambda x: x.flops).canonical()
    total: dict[str, Any] = {axes[0]: sum(getattr(x, axes[0]) for x in groups)}
    whole = as_quantized(largest) if largest.dtype in dtypes.FLOAT8S else largest
    return tuple(spread(whole._replace(**total), len(groups), axes[0]))


def _profile(line: str) -> Products:
    """A line of YAML, whose keys are the flags of the library's benchmark."""
    if "}" not in line:
        raise Skip(_GARBLED)
    pairs = ((_SYNONYMS.get(key, key), value) for key, value in _ENTRY.findall(line.partition("{")[2]))
    flags = {key: value for key, value in pairs if value != "false"}
    if flags.get("grouped_gemm", "0") != "0":
        raise Skip("a profile does not give the sizes of a grouped GEMM's groups")
    return (_of_flags(flags, "f32_r" if "rocblas_function" in line else "f16_r"),)


def _of_flags(flags: dict[str, str], usual_dtype: str) -> Product:
    if not (function := _GEMM.fullmatch(flags.get("f", "gemm"))):
        raise Skip(f"{flags['f']} is not a general matrix product")
    if not flags.keys() >= {"m", "n", "k"}:
        raise Skip("the line lacks -m, -n or -k")

    def operand(x: str) -> _Operand:
        transposed = {"n": False, "t": True, "c": True}[flags.get(f"trans{x}", "n")]
        stride = int(flags[f"stride_{x}"]) if f"stride_{x}" in flags else None
        dtype = flags.get(f"{x}_type") or flags.get("r") or function["dtype"] or usual_dtype
        return _Operand(dtype, transposed, int(flags.get(f"ld{x}") or 0), stride)

    modes = [flags.get(f"scale{x}", "0") for x in "ab"]
    if unknown := [mode for mode in modes if mode not in _HIP_SCALES]:
        raise Skip(f"the scale mode {unknown[0]} is not known")
    scales = _HIP_SCALES[max(modes, key=list(_HIP_SCALES).index)]
    wanted = {
        scales: True,
        "alpha": float(flags.get("alpha", 1)) != 1,
        "c": float(flags.get("beta", 0)) != 0,
        "bias": "bias_vector" in flags and "gradient" not in flags,
        _ACTIVATIONS.get(flags.get("activation_type", ""), ""): "gradient" not in flags,
    }
    epilogue = [word for word, present in wanted.items() if word and present]
    sizes = [int(flags.get("batch_count", 1)), *(int(flags[name]) for name in "mnk")]
    tf32 = flags.get("compute_type") in ("x", "xf32_r", "c_xf32_r") or flags.get("math_mode") == "1"
    block = (1, 32) if scales == "block_scales" else None
    return _row_major(operand("a"), operand("b"), sizes, epilogue, flags.get("d_type"), tf32, block)


_CUBLAS_FUNCTION = re.compile(r" cublas(\w+)\(")
_CUBLAS_GEMM = re.compile(r"(?P<dtype>[hsdcz])?gemm(3m)?(strided)?(batched)?(ex)?(_v2)?(_64)?")
_CUBLAS_ARGUMENT = re.compile(r"i! +(\w+): type=[^;]*; val=(\w+)")


def _cublas(line: str) -> Products:
    """A call's lines, joined. alpha and beta are logged as addresses, so they are not known."""
    name = _CUBLAS_FUNCTION.findall(line)[0]
    if not (function := _CUBLAS_GEMM.fullmatch(name)):
        if name.startswith(("set", "get", "create", "destroy")):
            raise Skip("the call only sets cuBLAS up")
        raise Skip(f"{name.removesuffix('_v2')} is not a general matrix product")
    given = dict(_CUBLAS_ARGUMENT.findall(line))
    if "ldc" not in given or ("batched" in name and "batchcount" not in given):
        raise Skip(_GARBLED)

    def operand(x: str) -> _Operand:
        stride = int(given[f"stride{x}"]) if f"stride{x}" in given else None
        dtype = given.get(f"{x}type") or function["dtype"] or given[f"{x}type"]
        return _Operand(dtype, given[f"trans{x}"] != "cublas_op_n", int(given[f"ld{x}"]), stride)

    sizes = [int(given.get("batchcount", 1)), *(int(given[size]) for size in "mnk")]
    return (_row_major(operand("a"), operand("b"), sizes, (), given.get("ctype"), "_tf32" in line),)


_DESCRIPTOR = re.compile(r"\b(a|b|d|compute)desc=\[([^\[\]]*)\]")
_BETA = re.compile(r"\bbeta=([\w.+?-]+)")  # 2 is logged as "?"

_BLOCKS = {
    "vec16_ue4m3": (1, 16),
    "vec32_ue8m0": (1, 32),
    "vec128_32f": (1, 128),
    "blk128x128_32f": (128, 128),
}


def _cublaslt(line: str) -> Products:
    beta = _BETA.search(line)
    # Without its addresses, a line is one of a few.
    descriptors = tuple((name, re.sub(r"=0x\w+", "=set", text)) for name, text in _DESCRIPTOR.findall(line))
    return (_described(descriptors, beta is not None and beta[1].strip("0.") != ""),)


@functools.lru_cache(1024)
def _described(descriptors: tuple[tuple[str, str], ...], adds_c: bool) -> Product:
    found = {name: dict(word.partition("=")[::2] for word in text.split()) for name, text in descriptors}
    compute, d = found["compute"], found["d"]
    if "rows" not in d and any("group" in key or "array" in key for key in d):
        raise Skip("the sizes of a grouped GEMM's groups are on the GPU, and not in the log")

    def by_rows(x: dict[str, str]) -> bool:
        return x.get("order") == "order_row"

    def operand(name: str) -> tuple[_Operand, int, int]:
        """With the rows and columns of op(x)."""
        x, turned = found[name], compute.get(f"trans{name}", "op_n") != "op_n"
        transposed = turned ^ by_rows(x) ^ by_rows(d)
        rows, cols = (int(x["rows"]), int(x["cols"]))[:: -1 if turned else 1]
        return _Operand(x["type"], transposed, int(x["ld"]), int(x.get("stridedbatchoffset", 0))), rows, cols

    (a, m, k), (b, depth, n) = operand("a"), operand("b")
    if (m, n, k) != (int(d["rows"]), int(d["cols"]), depth):
        raise Skip("the shapes of its factors do not match")
    if by_rows(d):  # it is as PyTorch sees it already
        a, b, m, n = b, a, n, m

    modes = [compute.get(f"{name}scalemode", "scalar_32f") for name in ("ba" if by_rows(d) else "ab")]
    if unknown := [mode for mode in modes if mode not in ("scalar_32f", "outer_vec_32f", *_BLOCKS)]:
        raise Skip(f"the scale mode {unknown[0]} is not known")
    block = _BLOCKS.get(modes[0]) or _BLOCKS.get(modes[1])
    words = compute.get("epilogue", "").split("_")
    epilogue = ["c"] * adds_c + ["bias"] * ("bias" in words) + [*filter(None, map(_ACTIVATIONS.get, words))]
    if block:
        epilogue.append("block_scales")
    elif compute.keys() & {"ascalepointer", "bscalepointer"}:
        epilogue.append("row_scales" if "outer_vec_32f" in modes else "scales")
    sizes = [int(d.get("batchcount", 1)), m, n, k]
    return _row_major(
        a, b, sizes, epilogue, d["type"], compute.get("computetype", "").endswith("tf32"), block
    )


class Format(NamedTuple):
    name: str
    word: str  # in every such line; much faster to look for than `mark`
    mark: re.Pattern[str]
    parser: Callable[[str], Products]

    def parse(self, line: str) -> Products | str:
        """The call's GEMMs, or why it has none."""
        if len(line) > LONGEST_CALL:
            return f"the call is longer than {LONGEST_CALL:,} characters"
        try:
            return self.parser(line)
        except Skip as reason:
            return str(reason)
        except (IndexError, KeyError, ValueError):
            return _GARBLED


def _command(program: str, usual_dtype: str) -> Format:
    parser = functools.lru_cache(1024)(functools.partial(_bench, usual_dtype=usual_dtype))
    return Format(f"{program} log", program, re.compile(rf"{program}(\.exe)?\s+-"), parser)


TUNABLE = Format("TunableOp file", "tunableop_", re.compile("(gemm|bias|batched)tunableop_"), _tunable)
# A call is logged at the level Trace, and at higher levels also as Api, like every query about it.
CUBLASLT, CUBLASLT_API = (
    Format("cuBLASLt log", "[cublaslt]", re.compile(rf"\[{level}\]\[cublaslt[a-z]{{0,9}}matmul\]"), _cublaslt)
    for level in ("trace", "api")
)
CUBLAS = Format("cuBLAS log", "i! cublas", re.compile(r"i! cublas \(v[\d.]+\) function "), _cublas)
HIPBLASLT, ROCBLAS = _command("hipblaslt-bench", "f16_r"), _command("rocblas-bench", "f32_r")
HIPBLASLT_PROFILE = Format(
    "hipBLASLt profile", "matmul", re.compile(r"- *\{ *function: *[\"']*matmul"), _profile
)
ROCBLAS_PROFILE = Format(
    "rocBLAS profile", "rocblas_function", re.compile(r"\{ *rocblas_function:"), _profile
)
_ALL = (CUBLASLT, CUBLASLT_API, CUBLAS, TUNABLE, HIPBLASLT, ROCBLAS, HIPBLASLT_PROFILE, ROCBLAS_PROFILE)
# A log may hold each call in two formats. Then the second of a pair counts.
FULLER = {CUBLASLT_API: CUBLASLT, CUBLAS: CUBLASLT, HIPBLASLT_PROFILE: HIPBLASLT, ROCBLAS_PROFILE: ROCBLAS}


def format_of(line: str) -> Format | None:
    """`line` is in lower case, here and in the rest of this module."""
    return next((kind for kind in _ALL if kind.word in line and kind.mark.search(line)), None)


def count_of(line: str) -> int:
    """The calls that a line stands for: as `sort | uniq -c` tallies them, or as a profile does."""
    tally = re.match(r" *(\d{1,12}) \S{0,200}-bench ", line) or re.search(r"call_count: *(\d{1,12})", line)
    return int(tally[1]) if tally else 1


def joined(lines: Lines) -> Lines:
    """Each call on one line. A backslash carries a command on, and cuBLAS gives each argument a line."""
    start = 0
    parts: list[str] = []
    for number, line in lines:
        carried = parts and (
            parts[-1].endswith("\\") or ("i! cublas" in parts[0] and _ARGUMENT_LINE.search(line))
        )
        if parts and not (carried and len(parts) < _MOST_PARTS):
            yield start, " ".join(part.removesuffix("\\") for part in parts)
            parts = []
        if parts:
            parts.append(line[: LONGEST_CALL + 1])
        elif "i! cublas" in line or (line.endswith("\\") and "-bench" in line):
            start, parts = number, [line]
        else:
            yield number, line
    if parts:
        yield start, " ".join(part.removesuffix("\\") for part in parts)
