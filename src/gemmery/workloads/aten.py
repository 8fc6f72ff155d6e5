"""From a call of one of PyTorch's operators to its GEMMs, for traces, recordings and models alike."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.operation import dtype_name
from gemmery.ops.product import Product, Skip
from gemmery.runtime.torch_private import schema_of
from gemmery.workloads.spellings import FLOAT4, as_quantized
from gemmery.workloads.workload import spread


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


Arguments = dict[str, Any]  # by name: tensors as Operands, dtypes by name, and what is not known as None

_ADDING = [name + suffix for name in ("addmm", "baddbmm", "addbmm", "addmv") for suffix in ("", "_")]
GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_PACKED = ("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu")
# The roles of each operator's first arguments. The others go by their names in its schema.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "mv", "dot", "vdot", "linear", "_int_mm"), ("a", "b")),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", *GROUPED, *_PACKED), ("a", "b")),
    **dict.fromkeys((*_ADDING, "_addmm_activation"), ("c", "a", "b")),
}
_BLOCKS = {2: (1, 16), 3: (1, 32), 4: (1, 128), 5: (128, 128)}  # by F.ScalingType
_BLOCKS_BY_DTYPE = {"float8_e4m3fn": (1, 16), "float8_e8m0fnu": (1, 32)}

_OPAQUE_ATEN_OPS = re.compile(
    r"_scaled_dot_product_(?!attention_math)\w+|convolution(_backward)?|_native_multi_head_attention"
    r"|_transformer_encoder_layer_fwd|(_cudnn|miopen|mkldnn)_rnn(_layer)?(_backward)?|_trilinear"
    r"|\w*(sparse|cslt|dyn_quant|mixed_dtypes|foreach|int4pack)\w*_(mm|addmm|matmul|linear)(_4bit|_with\w+)?"
)
# Other libraries' operators are known by the words in their names.
_MULTIPLIES = re.compile(r"\w*gem[mv]\w*|q?linear|matmul|[bg]?mm|addmm|moe|fmoe|experts?|marlin|machete|tem")
_ATTENDS = re.compile(r"attention|attn|fmha|mha|mla")
_ONLY_PREPARES = re.compile(
    r"align|sum|topk|sort\w*|\w*permute|\w*pack|shuffle|supports?|cache|update|data|metadata|merge|backward\d"
)


@functools.lru_cache(4096)
def hides_products(name: str) -> bool:
    """Whether an operator, such as `vllm::moe_forward`, runs GEMMs that no nested operator shows."""
    space, _, operator = name.rpartition("::")
    if space == "aten":
        return bool(_OPAQUE_ATEN_OPS.fullmatch(operator))
    if not re.fullmatch(r"(\w+::)?\w+", name) or (name.startswith("triton_") and "_tem_" not in name):
        return False
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", operator.replace("MoE", "Moe").replace("MatMul", "Matmul"))
    words = spaced.lower().split("_")
    suspect = any(_MULTIPLIES.fullmatch(word) or _ATTENDS.fullmatch(word) for word in words)
    return suspect and not any(map(_ONLY_PREPARES.fullmatch, words))


def hidden_in(name: str) -> Skip:
    return Skip(f"{name} hides its GEMMs")


@functools.cache
def signatures(name: str) -> list[list[tuple[str, bool]]]:
    """For each overload, the default first: each argument's name, and whether it may be a tensor."""
    packet = getattr(torch.ops.aten, name, None)
    schemas = [schema_of(getattr(packet, overload)) for overload in packet.overloads()] if packet else []
    schemas.sort(key=lambda schema: schema.overload_name != "")
    return [[(x.name, "Tensor" in str(x.type)) for x in schema.arguments] for schema in schemas]


def named(name: str, names: Sequence[str], values: Sequence[Any]) -> Arguments:
    roles = PRODUCTS[name]
    return dict(zip((*roles, *names[len(roles) :]), values, strict=False))


def _described(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_described(x) for x in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided or value.is_nested:
        raise Skip("an operand is sparse or nested")
    return Operand(dtype_name(value.dtype), tuple(value.shape), value.stride())


def products_of_call(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Product]:
    """Of a call that a dispatch mode has met."""
    name, names = overload.overloadpacket.__name__, [x.name for x in schema_of(overload).arguments]
    return products(name, {key: _described(x) for key, x in (named(name, names, args) | kwargs).items()})


def _matrix(x: Operand, left: bool) -> Operand:
    """A vector is a row on the left and a column on the right."""
    if len(x.shape) > 1:
        return x
    order = 1 if left else -1
    return Operand(x.dtype, (1, *x.shape)[::order], x.strides and (0, *x.strides)[::order])


def _transposed(x: Operand) -> Operand:
    return Operand(x.dtype, x.shape[::-1], x.strides and x.strides[::-1])


def _layout(a: Operand, b: Operand) -> str | None:
    if not (a.strides and b.strides):
        return None
    return "".join("t" if x[-2] == 1 and x[-1] != 1 else "n" for x in (a.strides, b.strides))


def products(name: str, given: Arguments) -> list[Product]:
    """One, except that a grouped call may take two rows."""
    a, b = given.get("a"), given.get("b")
    if not (isinstance(a, Operand) and isinstance(b, Operand) and a.shape and b.shape):
        raise Skip("the call has no shapes; profile with record_shapes=True")
    if name in _PACKED:
        return [_packed(name, a, b, given)]
    a, b = _matrix(a, True), _matrix(_transposed(b) if name == "linear" else b, False)
    (*a_batch, m, k), (*b_batch, depth, n) = a.shape, b.shape
    if k != depth:
        raise Skip("the shapes of its operands do not match")

    layout = _layout(a, b) or ("nt" if name == "linear" else "nn")
    out_dtype = given["out_dtype"] if isinstance(given.get("out_dtype"), str) else None
    k *= 2 if b.dtype == FLOAT4 else 1  # PyTorch counts pairs
    found = Product(
        a.dtype, 1, m, n, k, layout, _epilogue(name, given, n), b_dtype=b.dtype, out_dtype=out_dtype
    )
    if name in GROUPED:
        return _grouped(found, a_batch, b_batch, given)

    batch = math.prod(max(pair) for pair in itertools.zip_longest(a_batch[::-1], b_batch[::-1], fillvalue=1))
    # PyTorch takes batches that share b as more rows.
    found = _scaled(found._replace(batch=batch) if b_batch else found._replace(m=batch * m), given, 1)
    if b.dtype == FLOAT4:
        return [as_quantized(found)]
    if a.strides and b.strides and len(a_batch) == len(b_batch) <= 1:
        found = found._replace(strides=(0, *a.strides)[-3:] + (0, *b.strides)[-3:])
    return [found]


def _epilogue(name: str, given: Arguments, n: int) -> tuple[str, ...]:
    alpha, beta = (x if isinstance(x := given.get(key), (int, float)) else 1 for key in ("alpha", "beta"))
    words = ["alpha"] * (alpha != 1)
    if isinstance(c := given.get("c") or given.get("bias"), Operand) and beta:
        words.append("bias" if name in GROUPED or (c.shape in ((n,), (1, n)) and beta == 1) else "c")
    if name == "_addmm_activation":
        words.append("gelu_tanh" if given.get("use_gelu") else "relu")  # cuBLASLt's is the approximate one
    return tuple(words)


def _scaled(p: Product, given: Arguments, groups: int) -> Product:
    """With its scales, which are known by their recipe, their dtype or their number."""
    a, b, recipe = (
        x[0] if isinstance(x, list) and x else x for x in map(given.get, ("scale_a", "scale_b", "recipe_b"))
    )
    if not (isinstance(a, Operand) and isinstance(b, Operand)):
        return p
    of_a, of_b = math.prod(a.shape), math.prod(b.shape)
    by_rows = of_a in (1, p.m, groups * p.m) and of_b in (1, p.n, groups * p.n)
    block = _BLOCKS.get(recipe) or _BLOCKS_BY_DTYPE.get(b.dtype)  # type: ignore[arg-type]
    if not (block or by_rows):
        block = (1, 128) if of_b >= groups * p.n * (p.k // 128 or 1) else (128, 128)
    word = "block_scales" if block else "scales" if of_a == of_b == 1 else "row_scales"
    return p._replace(epilogue=(word, *p.epilogue), scale_block=block)


def _grouped(p: Product, a_batch: list[int], b_batch: list[int], given: Arguments) -> list[Product]:
    """An operand with three dimensions has a matrix for each group, and the offsets cut up the others."""
    offsets = given.get("offs")
    if not (counts := a_batch or b_batch or (isinstance(offsets, Operand) and offsets.shape)):
        raise Skip("the number of its groups is not known")
    groups = counts[0]
    p = _scaled(p, given, groups)
    p = as_quantized(p) if given.get("scale_b") else p
    if a_batch and b_batch:
        return spread(p._replace(m=groups * p.m), groups)
    return spread(p, groups, "m" if b_batch else "n" if a_batch else "k")


def _packed(name: str, a: Operand, b: Operand, given: Arguments) -> Product:
    m, k = a.shape
    if "int8" in name:
        return Product(a.dtype, 1, m, b.shape[0], k, weights="int8")
    groups, n, _ = given["qScaleAndZeros"].shape
    return Product(a.dtype, 1, m, n, k, weights="int4", scale_block=(1, k // (groups or 1)))
