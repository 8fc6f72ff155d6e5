"""Layers that call gemmery, and what one may assume about a layer before doing its work elsewhere."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from gemmery.front.describe import tf32_allowed
from gemmery.front.dispatch import PLAIN_TYPES, may_run_own
from gemmery.front.operations import gated_linear, linear
from gemmery.front.options import Options, check_choice, thread
from gemmery.front.reference import ACTIVATIONS
from gemmery.planner import stored
from gemmery.runtime.device import capturing
from gemmery.values import formats

_DTYPES = tuple(getattr(torch, name) for name in formats.FLOATS)
_AUTO = Options("auto")
# Multiply-adds of a layer that PyTorch trains in about 0.6 ms on an H100: with tensor cores, and without.
_LONG_LAYER, _LONG_FLOAT32_LAYER = 2**36, 2**32


class Projection(nn.Module):
    """x @ weight.T + bias through gemmery. What gemmery does not take goes to the next class's `forward`."""

    weight: Any
    bias: Any
    by_columns = False  # whether the weight has a column for each output, and not a row

    def rows_for(self, x: Any) -> Tensor | None:
        """The weight with a row for each output, if gemmery takes its product with `x`."""
        weight = self.weight  # which may have been quantised or sharded since this layer was made
        if not _takes(x, weight):
            return None
        return weight.mT if self.by_columns else weight

    def forward(self, input: Tensor) -> Tensor:
        rows = self.rows_for(input)
        return super().forward(input) if rows is None else linear(input, rows, self.bias)


def _takes(x: Any, weight: Tensor) -> bool:
    if not (isinstance(x, Tensor) and ordinary(x) and ordinary(weight)):
        return False
    if x.dtype != weight.dtype and not torch._C._is_any_autocast_enabled():
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    # Where PyTorch's kernels would run anyway, the layer's own forward is the fastest way to them.
    if not may_run_own(x.device, thread.options):
        return False
    training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return not (training and _starves_gpu(x, weight))


def _starves_gpu(x: Tensor, weight: Tensor) -> bool:
    """Whether `auto` should let PyTorch train this layer, whose kernels are too short to hide the host.

    Autograd in Python costs up to 0.4 ms a layer more than PyTorch's. A graph pays that only once.
    """
    float32 = x.dtype == torch.float32 and not (torch._C._is_any_autocast_enabled() or tf32_allowed())
    short = math.prod(x.shape[:-1]) * weight.numel() < (_LONG_FLOAT32_LAYER if float32 else _LONG_LAYER)
    return short and thread.options == _AUTO and not (stored.locked() or capturing())


def ordinary(x: Tensor) -> bool:
    """Whether this is a dense floating-point tensor and nothing more, or a compiler's stand-in for one."""
    plain = type(x) in PLAIN_TYPES or isinstance(x, torch._subclasses.FakeTensor)
    return plain and x.dtype in _DTYPES and x.layout == torch.strided and not x.is_nested


def observed(module: nn.Module) -> bool:
    """Whether skipping this module's call would skip a hook, or a `forward` that was put on it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def _fusable_rows(x: Any, layer: Any) -> Tensor | None:
    """Training is left unfused: its backward pass would compute again what the forward pass never wrote."""
    if not (isinstance(layer, Projection) and isinstance(x, Tensor)):
        return None
    if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in layer.parameters())):
        return None
    return None if observed(layer) else layer.rows_for(x)


def fused(x: Any, layer: Any, activation: str, up: Any = None) -> Tensor | None:
    """activation(layer(x)), times up(x) if given, in one call. None where the layers must be called."""
    if (rows := _fusable_rows(x, layer)) is None:
        return None
    if up is None:
        return linear(x, rows, layer.bias, activation=activation)
    if (up_rows := _fusable_rows(x, up)) is None or layer.bias is not None or up.bias is not None:
        return None
    return gated_linear(x, rows, up_rows, activation=activation)


class Linear(Projection, nn.Linear):
    """`torch.nn.Linear`, through gemmery."""


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)), with the names of Llama's MLP and no biases."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, tuple(filter(None, ACTIVATIONS)))
        self.activation = activation
        self.gate_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if (hidden := fused(x, gate, self.activation, up)) is None:
            hidden = ACTIVATIONS[self.activation](gate(x)) * up(x)
        return self.down_proj(hidden)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
