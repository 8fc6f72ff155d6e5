"""PEFT's LoRA layers, without their float32 copies of the input and output, and the passes over those.

A float32 adapter's small matrices are split into two bfloat16 planes, which keep 16 bits of each number. So
tensor cores multiply them by the layer's own input and gradient, as those lie in memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.modules import observed, ordinary, tracing_model
from gemmery.ops import options
from gemmery.ops.dispatch import may_run_own
from gemmery.ops.gemm import gemm, linear
from gemmery.planner import policy
from gemmery.runtime import inductor_private, torch_private

# Where the low plane lies. (low, high, high) times (high, low, high) has every term but low times low.
_OF_WEIGHTS, _OF_ACTIVATIONS = 0, 1


def _planes(x: Tensor, low_at: int) -> Tensor:
    """Three planes of a float32 matrix, side by side: the low one, and the high one twice."""
    if torch.compiler.is_compiling():  # by bits, since it would drop a cast to bfloat16 and back
        high = ((x.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
        return torch.cat([x - high if i == low_at else high for i in range(3)], 1).bfloat16()
    # In two launches, since an eager step is launch-bound.
    planes = x.new_empty(x.shape[0], 3, x.shape[1], dtype=torch.bfloat16).copy_(x.unsqueeze(1))
    torch.sub(x, low := planes.select(1, low_at), out=low)
    return planes.flatten(1)


def _high_and_low(planes: Tensor) -> Tensor:
    return planes.narrow(1, 0, 2 * planes.shape[1] // 3)


def _summed(a: Tensor, b: Tensor, planes_dim: int, alpha: float = 1) -> Tensor:
    """alpha * a @ b in float32, where one operand is two planes, which give the result two halves."""
    return torch.add(*gemm(a, b, alpha=alpha, out_dtype=torch.float32).chunk(2, planes_dim))


class _Adapted(torch.autograd.Function):
    """y + scaling * x @ down.T @ up.T, for bfloat16 matrices `y` and `x`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
        weights = _planes(torch.cat((down.T, up)), _OF_WEIGHTS)
        down_planes, up_planes = weights.tensor_split((x.shape[1],))
        hidden = _planes(_summed(x, _high_and_low(down_planes), 1, scaling), _OF_ACTIVATIONS)
        ctx.save_for_backward(x, down, up, weights, hidden)
        ctx.scaling = scaling
        return linear(hidden, up_planes, residual=y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, weights, hidden = ctx.saved_tensors
        _, wants_x, wants_down, wants_up, _ = ctx.needs_input_grad
        # Planes have no derivative, and no rule for a batch of gradients.
        if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or torch_private.is_batched(grad)):
            wide, scaled = x.float(), grad.float() * ctx.scaling
            return grad, scaled @ up @ down, (scaled @ up).T @ wide, scaled.T @ (wide @ down.T), None
        down_planes, up_planes = weights.tensor_split((x.shape[1],))
        with torch.autocast(x.device.type, enabled=False):
            hidden_grad = _planes(_summed(grad, _high_and_low(up_planes), 1, ctx.scaling), _OF_ACTIVATIONS)
            x_grad = linear(hidden_grad, down_planes) if wants_x else None
            down_grad = _summed(_high_and_low(hidden_grad).T, x, 0) if wants_down else None
            up_grad = _summed(grad.T, _high_and_low(hidden), 1) if wants_up else None
        return grad, x_grad, down_grad, up_grad, None


@inductor_private.at_trace_time
def _least_elements(device: torch.device, compiling: bool, open_blocks: str) -> float:
    """A checkpoint's two passes must take the same path, though they may be in different `options` blocks."""
    checkpointed = not compiling and torch_private.saved_tensors_are_hooked()
    current = options.default_options() if checkpointed else options.current_options()
    if torch.compiler.is_exporting() or not may_run_own(device, current):
        return float("inf")
    return policy.least_lora_elements(current.backend, compiling)


def _is_plain(layer: nn.Module) -> bool:
    """Whether a call of it is no more than a GEMM with its weight."""
    parameters = layer._parameters
    linear = (type(layer).__module__, type(layer).__name__) == (nn.Linear.__module__, "Linear")
    unbiased = parameters.get("bias") is None
    return linear and unbiased and ordinary(parameters.get("weight")) and not observed(layer)


def _drop_rate(dropout: nn.Module) -> float | None:
    """None unless it is one of the two modules that PEFT puts there, and keeps something."""
    if observed(dropout) or type(dropout) not in (nn.Identity, nn.Dropout):
        return None
    rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0
    return rate if 0 <= rate < 1 else None


def _masked(x: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
    """Dropout without its factor, which would round x, and with the mask of PEFT's, which runs in `dtype`."""
    # On a GPU the mask of a seed depends on the dtype and the strides, but never on the values.
    mask = torch.native_dropout(torch.empty_like(x, dtype=dtype), rate, True)[1]
    return torch.ops.aten.native_dropout_backward(x, mask, 1.0)


class Lora(classes.Shortcut):
    def shortcut(self: Any, x: Any) -> Tensor | None:
        compiling = torch.compiler.is_dynamo_compiling()
        if (tracing_model() and not compiling) or not isinstance(x, Tensor):
            return None
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or len(names) != 1 or names[0] in self.lora_variant:
            return None
        down, up, dropout = self.lora_A[names[0]], self.lora_B[names[0]], self.lora_dropout[names[0]]
        rate = _drop_rate(dropout)
        if rate is None or not (ordinary(x) and x.ndim and _is_plain(down) and _is_plain(up)):
            return None
        down, up, device = down.weight, up.weight, x.device
        elements = x.numel() // (x.shape[-1] or 1) * (down.shape[1] + up.shape[0])
        if elements < _least_elements(device, compiling, options.open_blocks):
            return None
        autocasts = torch.is_autocast_enabled(device.type) and torch.float64 not in (x.dtype, down.dtype)
        splits = not autocasts and (x.dtype, down.dtype, up.dtype) == (torch.bfloat16, *[torch.float32] * 2)
        if not (splits or autocasts) or not getattr(self, "cast_input_dtype_enabled", True):
            return None

        y, scaling = self.base_layer(x), self.scaling[names[0]] / (1 - rate)
        dropped = _masked(x, rate, down.dtype) if rate else x
        rows, dropped = y.reshape(-1, y.shape[-1]), dropped.reshape(-1, x.shape[-1])
        if splits and y.dtype == x.dtype:
            return _Adapted.apply(rows, dropped, down, up, float(scaling)).view(y.shape)
        hidden = F.linear(dropped if autocasts else dropped.float(), down)
        if autocasts and y.dtype == hidden.dtype:
            return torch.addmm(rows, hidden, up.T, alpha=scaling).view(y.shape)
        return (rows + F.linear(hidden, up) * scaling).to(y.dtype).view(y.shape)


def is_layer(module: nn.Module) -> bool:
    """PEFT is recognised without importing it. Its other classes of layer do other things."""
    kind = classes.own_class(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")


def install(layer: Any) -> str | None:
    """Why the layer is left alone, if it is."""
    if classes.replaced_forward(layer):
        return "its forward has been replaced"
    if not hasattr(layer, "lora_variant"):
        return "this version of PEFT is too old"
    if layer.lora_A and all(name in layer.lora_variant for name in layer.lora_A):
        return "its adapters are variants of LoRA, such as DoRA"
    classes.install(layer, Lora)
    return None
