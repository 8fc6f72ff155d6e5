"""Dtypes as other tools spell them."""

from gemmery.ops.product import Product
from gemmery.values import dtypes

FLOAT4 = "float4_e2m1fn_x2"
# Those of C, rocBLAS, hipBLASLt, cuBLAS and CUTLASS, without their prefixes and suffixes.
_SPELLINGS = {
    "float16": "half h f16 16f",
    "bfloat16": "16bf",
    "float32": "float s f32 32f",
    "float64": "double d f64 64f",
    "complex64": "c f32_c c_32f cf32 complex<float>",
    "complex128": "z f64_c c_64f cf64 complex<double>",
    "int8": "i8 s8 8i signed_char",
    "int32": "int i32 s32 32i",
    "float8_e4m3fn": "f8 fe4m3 8f_e4m3",
    "float8_e5m2": "bf8 fe5m2 8f_e5m2",
    "float8_e4m3fnuz": "f8_fnuz 8f_e4m3_fnuz",
    "float8_e5m2fnuz": "bf8_fnuz 8f_e5m2_fnuz",
    FLOAT4: "f4 4f_e2m1",
}
_NAMES = dtypes.SHORT_NAMES | {word: name for name, words in _SPELLINGS.items() for word in words.split()}


def dtype_named(text: str) -> str:
    """PyTorch's name, or else the text itself, which is in lower case."""
    word = text.replace(" ", "_").removesuffix("_r")
    for prefix in ("torch.", "c10::", "cuda_", "r_"):
        word = word.removeprefix(prefix)
    unknown = text.removeprefix("torch.").removeprefix("c10::")
    return _NAMES.get(word, word if word in dtypes.BITS else unknown)


def as_quantized(product: Product) -> Product:
    """A GEMM of scaled operands as one with quantized weights, for lack of a row that says more.

    No operation has float4 operands, and no grouped one has float8.
    """
    block = product.scale_block
    scheme = "float8" if product.b_dtype != FLOAT4 else "nvfp4" if block == (1, 16) else "mxfp4"
    return product._replace(
        dtype=product.out_dtype if product.out_dtype in dtypes.FLOATS else "bfloat16",
        epilogue=tuple(word for word in product.epilogue if not word.endswith("scales")),
        b_dtype=None,
        out_dtype=None,
        weights=scheme,
    )
