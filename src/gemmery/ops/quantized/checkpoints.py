"""One layer's tensors in the formats of quantized checkpoints. Whatever is not understood is refused."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops.operation import dtype_name
from gemmery.ops.options import check_choice
from gemmery.ops.quantized import layout
from gemmery.ops.quantized.layout import Fields
from gemmery.values import dtypes
from gemmery.values.quantized import BLOCK, LEAST_GROUP, SCHEMES
from gemmery.values.space import ceil_div

if TYPE_CHECKING:
    from gemmery.ops.quantized.weight import Quantized

# A bias is the layer's business. Activations are quantized on the fly, if at all, and the KV cache never is.
UNUSED = frozenset(("bias", "input_global_scale", "activation_scale")).union(
    f"{x}_{part}" for x in ("input", "output", "q", "k", "v", "kv") for part in ("scale", "zero_point")
)
WRITTEN = (
    "weight",
    *(f"weight_{x}" for x in ("packed", "scale", "global_scale", "zero_point", "shape", "g_idx")),
)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight neighbouring outputs lies in their word


class _Layer:
    """Its tensors, each of which must be asked for."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors, self.unread = tensors, set(tensors) - UNUSED

    def get(self, name: str, allowed: tuple[str, ...], shape: tuple[int | None, ...] | None = None) -> Tensor:
        """In `shape`, None is any size."""
        if not isinstance(x := self.tensors.get(name), Tensor):
            raise ValueError(f"the tensor {name!r} is missing; there are {', '.join(self.tensors) or 'none'}")
        if dtype_name(x.dtype) not in allowed:
            raise ValueError(f"{name} is {dtype_name(x.dtype)}, and only {' or '.join(allowed)} is supported")
        if shape and (
            x.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, x.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has the shape {tuple(x.shape)}, and only ({wanted}) is supported")
        if not x.numel():
            raise ValueError(f"{name} is empty")
        self.unread.discard(name)
        return x.detach()

    def optional(
        self, name: str, allowed: tuple[str, ...], shape: tuple[int | None, ...] | None = None
    ) -> Tensor | None:
        return self.get(name, allowed, shape) if name in self.tensors else None


def _int4(codes: Tensor, scales: Tensor, zeros: Tensor, owners: Tensor | None = None) -> Fields:
    """From (N, K) codes and (N, groups) scales and zero points. `owners` has the group of each column."""
    k, groups, order = codes.shape[1], scales.shape[1], None
    if owners is None:
        if k % groups:
            raise ValueError(
                f"{groups} groups do not divide K = {k}, and no tensor says which column is in which"
            )
        size = k // groups
    else:
        ordered, order = owners.long().sort(stable=True)
        size, columns = int((ordered == ordered[0]).sum()), torch.arange(k, device=owners.device)
        if ceil_div(k, size) != groups or not torch.equal(ordered, columns // size):
            raise ValueError(f"g_idx does not share out the columns evenly among the {groups} groups")
        codes, order = (codes, None) if torch.equal(order, columns) else (codes[:, order], order.int())
    return layout.four_bit(codes, layout.join_zeros(scales, zeros), size, scales.dtype) | {"order": order}


def _check_four_bits(name: str, words: Tensor, n: int) -> None:
    if words.shape[1] != ceil_div(n, 8):
        bits = f"{32 * words.shape[1] / n:g}"
        raise ValueError(
            f"{name} {tuple(words.shape)} has {bits} bits for each of {n} outputs, and only 4 are supported"
        )


def _gptq(layer: _Layer, version: int) -> Fields:
    scales = layer.get("scales", dtypes.FLOATS, (None, None))
    groups, n = scales.shape
    zeros = layer.get("qzeros", ("int32",), (groups, None))
    _check_four_bits("qzeros", zeros, n)
    if version == 1:  # GPTQModel takes one from each zero point by one subtraction from their word
        zeros = zeros + 0x11111111
    codes = layout.nibbles(layer.get("qweight", ("int32",), (None, n)).T)
    owners = layer.optional("g_idx", ("int32", "int64"), codes.shape[1:])
    return _int4(codes, scales.T, layout.nibbles(zeros)[:, :n].T, owners)


def _awq(layer: _Layer) -> Fields:
    """The layout that AutoAWQ calls GEMM."""
    scales = layer.get("scales", dtypes.FLOATS, (None, None))
    zeros = layer.get("qzeros", ("int32",), (len(scales), None))
    _check_four_bits("qzeros", zeros, scales.shape[1])
    codes, zeros = (
        layout.nibbles(x).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)[:, : scales.shape[1]].T
        for x in (layer.get("qweight", ("int32",), (None, zeros.shape[1])), zeros)
    )
    return _int4(codes, scales.T, zeros)


def _eight_bit(codes: Tensor, name: str, scales: Tensor) -> Fields:
    (n, k), codes = codes.shape, codes.contiguous()
    dtype = scales.dtype if scales.itemsize == 2 else torch.bfloat16
    if codes.is_floating_point() and scales.shape == (ceil_div(n, BLOCK), ceil_div(k, BLOCK)):
        return {"k": k, "dtype": dtype, "codes": codes, "scales": scales.float()}
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return {"k": k, "dtype": dtype, "codes": codes, "scales_n": scales.float().flatten()}
    raise ValueError(
        f"{name} {tuple(scales.shape)} is not supported for a weight of {(n, k)}: 8-bit codes take a scale "
        f"for the tensor or for each row, and float8 ones for each {BLOCK}x{BLOCK} too"
    )


def _fp8(layer: _Layer) -> Fields:
    codes = layer.get("weight", ("float8_e4m3fn",), (None, None))
    name = "weight_scale" if "weight_scale" in layer.tensors else "weight_scale_inv"  # which multiplies too
    return _eight_bit(codes, name, layer.get(name, (*dtypes.FLOATS, "float8_e8m0fnu")))


def _mxfp4(layer: _Layer) -> Fields:
    """gpt-oss's, which may have experts."""
    blocks = layer.get("blocks", ("uint8",))
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != 16:
        raise ValueError(
            f"blocks has the shape {tuple(blocks.shape)}, and only (..., N, K / 32, 16) is supported"
        )
    scales = layer.get("scales", ("uint8",), blocks.shape[:-1])
    return layout.four_bit(layout.nibbles(blocks.flatten(-2)), scales, 32, torch.bfloat16)


def _packed_floats(layer: _Layer) -> Fields:
    codes = layout.nibbles(layer.get("weight_packed", ("uint8",), (None, None)))
    if (shape := layer.optional("weight_shape", ("int32", "int64"), (2,))) is not None:
        codes = codes[:, : int(shape[1])]
    overall = layer.optional("weight_global_scale", dtypes.FLOATS)
    scheme = SCHEMES["mxfp4" if overall is None else "nvfp4"]
    scales = layer.get(
        "weight_scale", (scheme.scales,), (len(codes), ceil_div(codes.shape[1], scheme.group_size))
    )
    weight = layout.four_bit(codes, scales, scheme.group_size, torch.bfloat16)
    if overall is not None and overall.numel() != 1:
        raise ValueError(f"weight_global_scale {tuple(overall.shape)} is not one number")
    return weight if overall is None else weight | {"scales_n": overall.float().reciprocal().flatten()}


def _packed_integers(layer: _Layer) -> Fields:
    n, k = layer.get("weight_shape", ("int32", "int64"), (2,)).tolist()
    words, scales = (
        layer.get("weight_packed", ("int32",), (n, None)),
        layer.get("weight_scale", dtypes.FLOATS),
    )
    if words.shape[1] == ceil_div(k, 4):
        codes = layout.regrouped(words, torch.uint8)[:, :k] ^ 128
        return _eight_bit(codes.view(torch.int8), "weight_scale", scales)
    if words.shape[1] != ceil_div(k, 8):
        raise ValueError(
            f"weight_packed has {32 * words.shape[1] / k:g}-bit codes, and only 4 and 8 are supported"
        )
    scales = (
        scales.reshape(1, 1).expand(n, 1)
        if scales.numel() == 1
        else layer.get("weight_scale", dtypes.FLOATS, (n, None))
    )
    zeros = layer.optional("weight_zero_point", ("int32",), (ceil_div(n, 8), scales.shape[1]))
    zeros = torch.full_like(scales, 8) if zeros is None else layout.nibbles(zeros.T)[:, :n].T
    owners = layer.optional("weight_g_idx", ("int32", "int64"), (k,))
    return _int4(layout.nibbles(words)[:, :k], scales, zeros, owners)


def _compressed_tensors(layer: _Layer) -> Fields:
    if "weight" in layer.tensors:
        codes = layer.get("weight", ("float8_e4m3fn", "int8"), (None, None))
        return _eight_bit(codes, "weight_scale", layer.get("weight_scale", dtypes.FLOATS))
    floats = layer.get("weight_packed", ("int32", "uint8")).dtype == torch.uint8
    return _packed_floats(layer) if floats else _packed_integers(layer)


_READERS: dict[str, Callable[[_Layer], Fields]] = {
    "gptq": partial(_gptq, version=1),
    "gptq_v2": partial(_gptq, version=2),
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}


def read(format: str, tensors: Mapping[str, Tensor], name: str) -> Fields:
    check_choice("checkpoint format", format or repr(format), tuple(_READERS))
    layer = _Layer(tensors)
    try:
        weight = _READERS[format](layer)
        if layer.unread:
            raise ValueError(
                f"{' and '.join(sorted(layer.unread))} would change its values, and is not supported"
            )
    except ValueError as error:
        raise ValueError(f"gemmery cannot read the {format} layer{name and ' '}{name}: {error}") from None
    return weight


def _words(codes: Tensor) -> Tensor:
    return layout.regrouped(layout.octets(F.pad(codes.byte(), (0, -codes.shape[1] % 8))), torch.int32)


def _narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """In the weight's own dtype, as readers expect, unless that would change them."""
    narrow = scales.to(dtype)
    return (narrow if scales.is_meta or torch.equal(narrow.float(), scales) else scales).contiguous()


def written_group(weight: "Quantized") -> int:
    """Of a 4-bit weight. Other readers want groups that divide K, and int4's can be cut to that."""
    size = math.gcd(weight.group_size, weight.k)
    return size if size >= LEAST_GROUP and weight.scheme == "int4" else weight.group_size


def _write_int4(weight: "Quantized", codes: Tensor, words: Tensor) -> dict[str, Tensor]:
    size, tensors = written_group(weight), {}
    columns = torch.arange(weight.k, device=weight.device)
    scales, zeros = layout.split_zeros(words[:, columns[::size] // weight.group_size])
    if weight.order is not None or weight.k % size:
        places = columns if weight.order is None else weight.order.argsort()
        codes, tensors["weight_g_idx"] = codes[:, places], (places // size).int()
    return tensors | {
        "weight_packed": _words(codes),
        "weight_scale": _narrowed(scales, weight.dtype),
        "weight_zero_point": _words(zeros.T).T.contiguous(),
        "weight_shape": torch.tensor(weight.shape),
    }


def write(weight: "Quantized") -> dict[str, Tensor]:
    """A matrix in the compressed-tensors format, which has room for every scheme."""
    n, k = weight.shape
    if not weight.four_bit:
        scales = weight.scales if weight.scales_n is None else weight.scales_n.expand(n)[:, None]
        assert scales is not None
        tensors = {"weight_scale": _narrowed(scales, weight.dtype)}
        if weight.scheme == "float8":
            return tensors | {"weight": weight.codes}
        # Unpacked integers would mean that the activations are integers too.
        packed = layout.regrouped(F.pad(weight.codes.view(torch.uint8) ^ 128, (0, -k % 4)), torch.int32)
        return tensors | {"weight_packed": packed, "weight_shape": torch.tensor(weight.shape)}
    assert weight.scales is not None
    codes, scales = layout.unpack_codes(weight.codes, k), layout.unpack_scales(weight.scales, n)
    if weight.scheme == "int4":
        return _write_int4(weight, codes, scales)
    tensors = {
        "weight_packed": layout.octets(F.pad(codes, (0, k % 2))),
        "weight_scale": scales[:, : ceil_div(k, weight.group_size)].contiguous(),
    }
    if k % 2:
        tensors["weight_shape"] = torch.tensor(weight.shape)
    if weight.scales_n is not None:
        tensors["weight_global_scale"] = weight.scales_n[:1].reciprocal()
    return tensors


def description(weight: "Quantized") -> dict[str, Any]:
    """What a compressed-tensors configuration says of the layers that `write` gives for such weights."""
    scheme, arguments = (
        weight.scheme,
        {"num_bits": SCHEMES[weight.scheme].bits, "symmetric": True, "dynamic": False},
    )
    found: dict[str, Any] = {"weights": arguments | {"type": "int" if scheme.startswith("int") else "float"}}
    if scheme == "int4":
        found["weights"] |= {"strategy": "group", "group_size": written_group(weight), "symmetric": False}
        found["weights"] |= {} if weight.order is None else {"actorder": "group"}
    elif weight.four_bit:
        strategy = "group" if scheme == "mxfp4" else "tensor_group"
        found["weights"] |= {"strategy": strategy, "group_size": weight.group_size}
        found["weights"]["scale_dtype"] = f"torch.{SCHEMES[scheme].scales}"
    else:
        by_blocks = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        found["weights"] |= {"strategy": "channel"} if weight.scales is None else by_blocks
    if weight.activations:
        found["input_activations"] = arguments | {
            "type": "float",
            "strategy": "group",
            "group_size": BLOCK,
            "dynamic": True,
        }
    formats = {"int4": "pack-quantized", "float8": "float-quantized", "int8": "pack-quantized"}
    return found | {"format": formats.get(scheme, f"{scheme}-pack-quantized")}
