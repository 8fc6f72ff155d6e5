"""The weight products of a transformer."""

import functools
import tomllib
from pathlib import Path
from typing import Any, NamedTuple


class Product(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]  # batch, m, n and k
    calls: int = 1  # in one forward pass


@functools.cache
def known_models() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def products(model: str, tokens: int) -> list[Product]:
    """As inference engines run them: Q, K and V are one product, and so are gate and up."""
    sizes = known_models().get(model.strip().lower())
    if sizes is None:
        raise ValueError(f"unknown model {model!r}; use one of {', '.join(known_models())}")
    hidden, intermediate, layers = sizes["hidden"], sizes["intermediate"], sizes["layers"]
    weights = [
        ("qkv", hidden + 2 * sizes["key_value"], hidden, layers),
        ("attention out", hidden, hidden, layers),
        ("gate and up", 2 * intermediate, hidden, layers)
        if sizes["gated"]
        else ("up", intermediate, hidden, layers),
        ("down", hidden, intermediate, layers),
        ("head", sizes["vocabulary"], hidden, 1),
    ]
    return [Product(name, (1, tokens, n, k), calls) for name, n, k, calls in weights]
