"""The weight GEMMs of a model, from its Hugging Face configuration.

The built-in reader takes the types that it knows exactly. Transformers builds any other that it has, and
what is left is a guess.
"""

import contextlib
import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from gemmery.integration.huggingface.quantization_config import MXFP4, Quantization
from gemmery.ops.product import Product, Skip
from gemmery.values import dtypes
from gemmery.workloads import sources
from gemmery.workloads.decoder import TEXT_ONLY, Decoder, is_config, nested
from gemmery.workloads.layer import Layer
from gemmery.workloads.sources import Config
from gemmery.workloads.workload import GROUPED, Row, Workload, brief

_MOST_LAYERS, _MOST_LABELS = 10_000, 1_000_000
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_DEPTHS = re.compile(r"(^|_)(layers?|depths?|blocks)$")
_NUMBER = re.compile(r"\d+(\.0*)?")


class Reader(Protocol):
    def forward(self, tokens: int, merge: bool) -> list[Layer]: ...


def parse_tokens(tokens: int | str | Sequence[int] | None) -> list[tuple[int, int]]:
    """Each number of tokens with its number of forward passes, from such as `4096,1:256`."""
    if tokens is None:
        return []
    text = ",".join(map(str, tokens)) if isinstance(tokens, (list, tuple, range)) else str(tokens)
    found = [re.fullmatch(r"\s*([1-9]\d{0,8})(?::([1-9]\d{0,8}))?\s*", word) for word in text.split(",")]
    if not all(found):
        raise ValueError(
            f"bad tokens {brief(text)!r}; write whole numbers above 0, as in 16,4096 or 4096,1:256"
        )
    return [(int(x[1]), int(x[2] or 1)) for x in found if x]


def _check_depth(config: Config) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif key == "num_labels" and isinstance(value, int) and value > _MOST_LABELS:  # each gets a name
            raise ValueError(f"there are more than {_MOST_LABELS:,} labels, which is the limit")
        elif _DEPTHS.search(key) and _NUMBER.fullmatch(str(value)) and float(str(value)) > _MOST_LAYERS:
            raise ValueError(f"there are more than {_MOST_LAYERS:,} layers, which is the limit")


def _reader(config: Config, tokens: int, workload: Workload) -> Reader:
    _check_depth(config)
    with contextlib.suppress(ValueError):  # Transformers may have a default for what is missing
        if (decoder := Decoder(config)).is_exact:
            decoder.forward(1, False)
            return decoder
    obstacle, remedy = "Transformers is not installed", sources.EXTRA
    if importlib.util.find_spec("transformers"):
        from gemmery.workloads.architecture import Architecture, Unknown

        try:
            return Architecture(config, tokens, workload)
        except Unknown as reason:
            obstacle, remedy = str(reason), "run it under gemmery.record()"
    try:
        (decoder := Decoder(config)).forward(1, False)
    except ValueError as error:
        raise ValueError(f"{error}, and {obstacle}; {remedy}") from None
    workload.guess = True
    workload.note(
        f"These rows are a guess: {obstacle}, so its layers are taken to be like "
        f"{'those of its type' if decoder.traits else 'those of Llama'}. To be sure, {remedy}."
    )
    return decoder


def _dtype(config: Config, workload: Workload) -> str:
    said = (x.get("dtype") or x.get("torch_dtype") for x in reversed(nested(config)))
    name = str(next(filter(None, said), "auto"))
    return workload.assumed_dtype() if workload.dtype or name == "auto" else dtypes.parse(name)


def _quantization(config: Config, workload: Workload) -> Quantization:
    found = (x[key] for x in nested(config) for key in _QUANTIZATION_KEYS if isinstance(x.get(key), dict))
    settings: Config = {} if workload.dtype else next(found, {})
    try:
        quantization = Quantization(settings)
    except ValueError as error:
        raise ValueError(f"{error}; --dtype ignores it") from None
    if settings and config.get("expert_dtype") == "fp4":  # DeepSeek-V4
        quantization.usual["experts"] = MXFP4
    if settings and not quantization:
        workload.note("The quantization_config names no scheme for the weights, so they are taken as plain.")
    return quantization


def ungrouped(row: Row) -> Row:
    """A grouped GEMM as a call for each group."""
    product = row.product._replace(batch=1, kind=Product._field_defaults["kind"])
    return Row(product, row.calls * row.product.batch, row.name)


def _rows(config: Config, passes: Sequence[tuple[int, int]], merge: bool, workload: Workload) -> list[Row]:
    """In the model's order."""
    reader, dtype = _reader(config, passes[0][0], workload), _dtype(config, workload)
    scheme_of = functools.cache(_quantization(config, workload).scheme_of)
    if isinstance(reader, Decoder) and any(key in config for key in ("vision_config", "audio_config")):
        workload.note(TEXT_ONLY)
    calls: Counter[tuple[Product, str]] = Counter()
    for tokens, repeats in passes:
        for layer in reader.forward(tokens, merge):
            product = layer.product._replace(dtype=dtype, b_dtype=None)
            if scheme := scheme_of((layer.path, layer.stored_path or layer.path), layer.role):
                product = product._replace(weights=scheme.name, scale_block=scheme.block)
            calls[product, layer.name] += repeats
    rows = [Row(product, count, name) for (product, name), count in calls.items()]
    return [
        x if x.product.kind != GROUPED or dtype in x.product.operation.DTYPES else ungrouped(x) for x in rows
    ]


def read(config: Config, passes: Sequence[tuple[int, int]], merge: bool, workload: Workload) -> None:
    if not passes:
        raise ValueError("a model's GEMMs depend on the number of tokens; give --tokens, such as 16,4096")
    workload.kind = "model configuration"
    for row in _rows(config, passes, merge, workload):
        try:
            workload.add(*row)
        except Skip as reason:
            raise ValueError(f"{row.name}: {reason}") from None


def merged_rows(model: str, tokens: int, dtype: str | None = None) -> tuple[list[Row], Workload]:
    """Each weight's GEMM, with Q, K and V as one, and gate and up too. The workload has only the notes."""
    workload = Workload(model, dtype)
    if not (config := sources.named(model)):
        config = sources.document_at(path := sources.located(model, workload))
        config = sources.completed(config, path) if isinstance(config, dict) else {}
    try:
        if not is_config(config):
            raise ValueError("it is not a model's config.json")
        return _rows(config | {"dtype": "bfloat16"}, [(tokens, 1)], True, workload), workload
    except ValueError as error:
        raise ValueError(f"{model}: {error}") from None
