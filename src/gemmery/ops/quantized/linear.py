"""`linear`, `gated_linear`, `multi_linear` and the GEMMs of `moe`, given a quantized weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import dispatch
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.operator import run
from gemmery.ops.options import current_options
from gemmery.ops.quantized.operation import GATED, GROUPED, LINEAR, MULTI, ROUNDING
from gemmery.ops.quantized.weight import Packed
from gemmery.runtime.inductor_private import at_trace_time

# Up to here the weights' bytes set the time, and rounding the input would only cost accuracy and a launch.
MOST_UNROUNDED_ROWS = 64
_MULTI, _GROUPED = Settings(MULTI), Settings(GROUPED)


def _input(x: Any, weight: Any, function: str) -> Tensor:
    """x with its columns in the weight's order. K is checked here, since packed codes do not show it."""
    if not isinstance(x, Tensor):
        raise TypeError(f"gemmery.{function}: x must be a tensor, not {type(x).__name__}")
    if x.shape[-1:] != (weight.k,) or weight.ndim != 2:
        shapes = f"x {tuple(x.shape)} and weight {tuple(weight.shape)}"
        raise ValueError(f"gemmery.{function}: {shapes} cannot be multiplied")
    return x if weight.order is None else x.index_select(-1, weight.order)


def _rounds(x: Any, weight: Packed) -> bool:
    """Whether x goes to 8 bits. Under batch invariance, that must not depend on the number of rows."""
    if not weight.activations or not isinstance(x, Tensor) or x.itemsize > 4:
        return False
    many = x.numel() > MOST_UNROUNDED_ROWS * weight.k or _batch_invariant()
    return many and (weight.activations == "int8" or not _lacks_float8(x.device))


@at_trace_time
def _lacks_float8(device: torch.device) -> bool:
    """NVIDIA's GPUs before Ada could only lose by it."""
    gpu = dispatch.gpu_for(device, "auto")
    return gpu is not None and 0 < gpu.generation < 89


@at_trace_time
def _batch_invariant() -> bool:
    return current_options().batch_invariant


def _alike(x: Any, weights: Sequence[Any]) -> bool:
    """Whether one launch can take them all."""
    first = weights[0]
    return all(
        isinstance(w, Packed)
        and (w.k, w.ndim, w.codes.dtype, w.group_size) == (first.k, 2, first.codes.dtype, first.group_size)
        and (w.scales is None or w.scales.dtype == first.scales.dtype)
        and (w.scales_n is None) == (first.scales_n is None)
        and w.order is None
        and not _rounds(x, w)
        for w in weights
    )


def call(
    x: Tensor, w: Packed, settings: Settings, bias: Any = None, residual: Any = None, offs: Any = None
) -> tuple[Settings, Inputs]:
    """The operation's form of a call with one weight."""
    if offs is not None:
        return Settings(GROUPED, *settings[1:]), (x, w.codes, w.scales, w.scales_n, bias, *[None] * 9, offs)
    inputs = _input(x, w, "linear"), w.codes, w.scales, w.scales_n, bias, residual
    return Settings(ROUNDING[str(w.activations)] if _rounds(x, w) else LINEAR, *settings[1:]), inputs


def linear(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None, settings: Settings) -> Tensor:
    return run(*call(x, w, settings, bias, residual))[0]


def gated_call(x: Tensor, gate: Any, up: Any, activation: str | None) -> tuple[Settings, Inputs] | None:
    """None if the weights differ too much for one launch."""
    if not _alike(x, (gate, up)):
        return None
    inputs = gate.codes, gate.scales, gate.scales_n, None, None, up.codes, up.scales, up.scales_n
    return Settings(GATED, activation=activation), (_input(x, gate, "gated_linear"), *inputs)


def gated_linear(x: Tensor, gate: Any, up: Any, activation: str | None) -> Tensor | None:
    return run(*found)[0] if (found := gated_call(x, gate, up, activation)) else None


def multi_linear(x: Tensor, weights: Sequence[Any], biases: Sequence[Any]) -> tuple[Tensor, ...] | None:
    """None if the weights differ too much for one launch."""
    if not _alike(x, weights):
        return None
    inputs: list[Any] = [_input(x, weights[0], "multi_linear")]
    for w, bias in zip(weights, biases, strict=True):
        inputs += w.codes, w.scales, w.scales_n, bias
    return run(_MULTI, (*inputs[:5], None, *inputs[5:]))


def grouped_mm(x: Tensor, w: Packed, *, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each expert's rows of x, which end at `offs`, times its weight's transpose."""
    return run(*call(x, w, _GROUPED, bias, offs=offs))[0]
