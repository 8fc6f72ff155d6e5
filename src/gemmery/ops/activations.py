"""The activations as PyTorch computes them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.runtime import torch_private
from gemmery.values.activations import ACTIVATIONS

ACTIVATE: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    **{name: partial(getattr(F, function), **keywords) for name, (function, keywords) in ACTIVATIONS.items()},
}


def samples() -> Tensor:
    """From -10^6 to 10^6."""
    return torch.linspace(-14.5, 14.5, 1001, dtype=torch.float64, device="cpu").sinh()


def values_of(compute: Callable[[], Tensor]) -> Tensor | None:
    """What some unknown code makes of the samples, unless it is not elementwise."""
    try:
        with torch.random.fork_rng(devices=()):  # some activations are random
            return compute()
    except (RuntimeError, LookupError, TypeError):
        return None


def agree(y: Tensor | None, expected: Tensor, tolerance: float = 1e-9) -> bool:
    alike = y is not None and (y.shape, y.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(y, expected, tolerance, tolerance)  # type: ignore[arg-type]


def identify(function: Callable[[Tensor], Tensor]) -> str | None:
    """Which activation a function is, going by its values."""
    x, y = samples(), values_of(lambda: function(samples()))
    return next((name for name in ACTIVATIONS if agree(y, ACTIVATE[name](x))), None)


def backpropagate(name: str | None, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The activation of `x`, and the gradient of `x` if that of the activation is `grad`."""
    if torch_private.transforming():  # `vmap` over a backward pass refuses `requires_grad_`
        y, pull_back = torch.func.vjp(ACTIVATE[name], x)[:2]
        return y, pull_back(grad)[0]
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        y = ACTIVATE[name](x)
        (found,) = torch.autograd.grad(y, x, grad, create_graph=differentiable)
    return (y if differentiable else y.detach()), found


def pre_gradients(name: str | None, grad: Tensor, pre: Tensor, pre2: Tensor | None = None) -> list[Tensor]:
    """The gradients of `pre` and of any `pre2`, if that of activation(pre) * pre2 is `grad`."""
    activated, found = backpropagate(name, pre, grad if pre2 is None else grad * pre2)
    return [found] if pre2 is None else [found, grad * activated]
