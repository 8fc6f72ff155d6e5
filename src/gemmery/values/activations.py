"""The activations that the API names. One entry gives every kernel the function and its derivative."""

from collections.abc import Callable
from typing import NamedTuple

from gemmery.values.expression import Expr, normal_cdf, sigmoid, where


class Activation(NamedTuple):
    expression: Callable[[Expr], Expr]
    # The function of `torch.nn.functional` that does it in one kernel, and its keywords, if there is one.
    pytorch: str | None = None
    keywords: dict[str, str] = {}  # noqa: RUF012


ACTIVATIONS = {
    "relu": Activation(lambda x: where(x <= 0, 0, x), "relu"),
    "sigmoid": Activation(sigmoid, "sigmoid"),
    "silu": Activation(lambda x: x * sigmoid(x), "silu"),
    "gelu": Activation(lambda x: x * normal_cdf(x), "gelu"),
    # 1 + tanh(u) is 2 * sigmoid(2 * u).
    "gelu_tanh": Activation(
        lambda x: x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x)),
        "gelu",
        {"approximate": "tanh"},
    ),
}


def activated(name: str | None, x: Expr, up: Expr | None = None) -> Expr:
    """The activation of `x`, times `up` for a gate."""
    y = Expr(name, x) if name else x
    return y if up is None else y * up
