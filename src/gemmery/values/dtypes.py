"""Dtypes and precisions, under PyTorch's names."""

BITS = {
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
    "complex64": 64,
    "complex128": 128,
    "bool": 8,
    "int8": 8,
    "uint8": 8,
    "int32": 32,
    "int64": 64,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2fnuz": 8,
}
BYTES = {name: bits // 8 for name, bits in BITS.items() if bits % 8 == 0}
HALVES = ("float16", "bfloat16")
# The MI300's encodings: the exponent's bias is one more, and the one NaN stands in place of -0.
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2", *FNUZ)
FLOATS = (*HALVES, "float32", "float64")
PARTS = {"complex64": "float32", "complex128": "float64"}  # the dtype of the real and the imaginary part
OPERANDS = (*FLOATS, "int8", *FLOAT8S, *PARTS)
SHORT_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "c64": "complex64",
    "c128": "complex128",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
}

# Each precision, and the real dtype that it is for.
PRECISION_DTYPES = dict.fromkeys(("ieee", "bf16x6", "fp16x3", "tf32"), "float32") | {"ozaki": "float64"}
PRECISIONS = tuple(PRECISION_DTYPES)
# What the default may choose from: these two keep every bit of every float32.
FULL_RANGE_PRECISIONS = ("bf16x6", "ieee")
PLANES = {"bf16x6": 3, "fp16x3": 2}
# The largest coprime numbers whose residues fit in int8, and as many as match float64's error: 110 bits.
OZAKI_MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199)


def parse(text: str) -> str:
    """The dtype of A and B that `text` names, in either spelling."""
    name = text.strip().lower().removeprefix("torch.")
    name = SHORT_NAMES.get(name, name)
    if name not in OPERANDS:
        raise ValueError(f"unknown dtype {text!r}; use one of {', '.join((*OPERANDS, *SHORT_NAMES))}")
    return name


def real(dtype: str) -> str:
    return PARTS.get(dtype, dtype)


def flops_per_term(dtype: str) -> int:
    return 8 if dtype in PARTS else 2


def takes(dtype: str, precision: str | None) -> bool:
    """Whether `precision` is one for such operands."""
    return PRECISION_DTYPES.get(precision or "") == real(dtype)


def mismatch(dtype: str, precision: str) -> str:
    suited = " and ".join(name for name in OPERANDS if takes(name, precision))
    return f"precision {precision!r} is for {suited} operands, not {dtype}"


def label(dtype: str, precision: str | None) -> str:
    """One word for both, such as `bfloat16`, `tf32` or `complex128/ozaki`."""
    return f"{dtype}/{precision}" if precision and dtype in PARTS else precision or dtype


def implied(precision: str | None, otherwise: str) -> str:
    """The dtype of a user who names only a precision."""
    return PRECISION_DTYPES.get((precision or "").lower(), otherwise)


def parse_label(text: str) -> tuple[str, str | None]:
    name, _, precision = text.partition("/")
    return (PRECISION_DTYPES[text], text) if text in PRECISIONS else (parse(name), precision or None)


def outputs(operand: str) -> tuple[str, ...]:
    """The dtypes that a product of such operands can have, the default first."""
    if operand in FLOAT8S:
        return ("bfloat16", "float16", "float32")
    if operand in HALVES:
        return (operand, "float32")
    return ("int32",) if operand == "int8" else (operand,)


def accumulator(operand: str) -> str:
    return {"int8": "int32", "float64": "float64"}.get(operand, "float32")
