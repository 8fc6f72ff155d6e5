"""Layers in eager training that are too small to fuse. Each runs as one node of gemmery's, or on PyTorch."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes, foresight
from gemmery.integration.checks import (
    MOVED,
    is_by_columns,
    is_conv1d,
    need_grad,
    ordinary,
)
from gemmery.ops import checkpoints, dispatch, linear_node, operator, training
from gemmery.ops.autocast import autocast_dtype, gemm_dtype, must_narrow, narrow
from gemmery.ops.dispatch import PLAIN_TYPES
from gemmery.ops.options import current_options
from gemmery.planner import ahead, policy, stored
from gemmery.runtime import guards, torch_private
from gemmery.runtime.device import capturing
from gemmery.runtime.torch_private import autocasting, jit_tracing, tf32_allowed

# Takes x, the weight and the bias. None leaves the call to the module's own `forward`.
Forward = Callable[[Any, Any, Any], Tensor | None]
_PLAIN_OR_NONE = (*PLAIN_TYPES, type(None))

_foreseen: set[tuple[Any, ...]] = set()


def _minds_host() -> bool:
    """A graph pays for the host only once, and a lockfile's plans always run."""
    return current_options().by_default and not (capturing() or stored.locked())


def _least_rows(x: Tensor, weight: Tensor, alone: bool) -> float:
    on_tensor_cores = x.dtype != torch.float32 or autocasting() or tf32_allowed()
    return policy.least_trained_rows(weight.shape, on_tensor_cores, alone)


def is_left(x: Any, weight: Any, alone: bool = False) -> bool:
    """Whether a layer stays on PyTorch if it trains. Most do, by their size, so this comes first."""
    if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or x.is_nested or jit_tracing():
        return True
    return x.shape[:-1].numel() < _least_rows(x, weight, alone) and _minds_host()


def _is_left_in_training(layer: Any, x: Any, activation: Any, up: Any, down: Any) -> bool:
    """A frozen layer in training mode counts too: its lengths change as the others' do."""
    weight = layer._parameters.get("weight")
    if type(weight) not in PLAIN_TYPES or not (layer.training or need_grad([x, weight])):
        return False
    if type(x) not in PLAIN_TYPES or x.is_nested or jit_tracing():
        return True
    least_rows = _least_rows(x, weight, not activation)
    near = x.shape[:-1].numel() * ahead.GROWTH >= least_rows
    if near and (key := (weight.shape, x.dtype, x.device, activation)) not in _foreseen:
        _foreseen.add(key)
        _foresee(layer, x, math.ceil(least_rows), activation, up, down)
    return is_left(x, weight, alone=not activation)


def _on_meta(layer: Any, rows: int, dtype: torch.dtype) -> foresight.Layer | None:
    taken = classes.has(layer, classes.Shortcut) and (isinstance(layer, nn.Linear) or is_conv1d(type(layer)))
    weight: Any = taken and layer._parameters.get("weight")
    if not ordinary(weight) or weight.ndim != 2:
        return None
    b = torch.empty(weight.shape, dtype=dtype, device="meta")
    b = b if is_by_columns(layer) else b.t()
    bias = None if layer._parameters.get("bias") is None else b.new_empty(b.shape[1])
    return foresight.Layer(b.new_empty(rows, len(b)), b, bias, weight.requires_grad)


def _foresee(layer: Any, x: Tensor, rows: int, activation: str | None, up: Any, down: Any) -> None:
    """Compiles the kernels for batches on either side of the threshold, which is at these rows."""
    dtype, waits = gemm_dtype(x), x.shape[:-1].numel() >= rows
    with torch_private.untraced():
        first, second = (_on_meta(each, rows, dtype) for each in (layer, down))
    # The layer's own call will say what is wrong with it.
    with torch_private.untraced(), contextlib.suppress(TypeError, ValueError):
        if first and activation and training.fuses(activation, dtype, up is not None):
            foresight.compile_for(
                [*foresight.fused(activation, first, up is not None, second)], x.device, waits
            )
        elif first and _least_rows(x, first.b, alone=True) <= rows:
            calls = [call for each in (first, second) if each for call in foresight.alone(each)]
            foresight.compile_for(calls, x.device, waits)
    for each, like in ((layer, first), (down, second)) if waits and activation and _minds_host() else ():
        if like and each.training:
            takes_node(x, each.weight, not is_by_columns(each), each.bias)


def takes_node(x: Tensor, weight: Tensor, transposed: bool, bias: Any) -> bool:
    """Whether a layer that `is_left` in training runs as `linear_node.linear`."""
    dtype = gemm_dtype(x) if x.is_cuda else x.dtype
    bias_dtype = None if bias is None else bias.dtype if bias.dtype == torch.float32 else dtype
    rows = x.shape[:-1].numel()
    return linear_node.takes(
        rows, weight.shape, dtype, x.device, transposed, bias_dtype, weight.requires_grad
    )


def _casting(forward: Forward, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any) -> Forward:
    """`forward` after autocast's casts. The epilogue adds a float32 bias as it is, which saves a launch."""
    casts_x, casts_weight = must_narrow(x, dtype), must_narrow(weight, dtype)
    casts_bias = must_narrow(bias, dtype) and bias.dtype != torch.float32

    def casting(x: Tensor, weight: Tensor, bias: Any) -> Tensor | None:
        x, bias = x.to(dtype) if casts_x else x, bias.to(dtype) if casts_bias else bias
        return forward(x, narrow(weight, dtype) if casts_weight else weight, bias)

    return casting


def _choose_forward(layer: Any, x: Any, activation: str | None, up: Any, down: Any) -> Forward | None:
    if not _is_left_in_training(layer, x, activation, up, down):
        return None
    weight, bias = layer._parameters["weight"], layer._parameters.get("bias", MOVED)
    if activation or not ordinary(x) or type(bias) not in _PLAIN_OR_NONE or jit_tracing():
        return dispatch.declined
    transposed, dtype = not is_by_columns(layer), autocast_dtype(x)
    fits = layer.training and x.is_contiguous() and (dtype or bias is None or bias.dtype == x.dtype)
    if not (fits and takes_node(x, weight, transposed, bias)):
        return F.linear if transposed else dispatch.declined
    forward = linear_node.linear if transposed else linear_node.addmm
    return _casting(forward, dtype, x, weight, bias) if dtype else forward


@functools.cache
def _question(*facts: Any) -> Callable[..., Any]:
    """Stands in for an offer, since under autocast `dispatch.recall` takes nothing else."""
    return functools.partial(dispatch.declined)


def small(
    layer: Any, x: Any, activation: str | None = None, up: Any = None, down: Any = None
) -> Forward | None:
    """How a layer in training is to run, if it is too small for the general path.

    Choosing takes half as long as PyTorch's whole layer, so the call path's guard remembers the choice.
    """
    inputs = x, layer._parameters.get("weight"), layer._parameters.get("bias", MOVED)
    question = layer.training and _question(layer.__class__, activation, autocasting() and autocast_dtype(x))
    if (forward := dispatch.recall(question, inputs, None) if question else NotImplemented) is NotImplemented:
        forward = _choose_forward(layer, x, activation, up, down)
        if question and guards.extension and not (operator.is_tracing() or capturing()):
            with torch.no_grad():
                if key := dispatch.key_of(question, inputs, None):
                    dispatch.remember(key, _unless_captured(forward, x.device))
    return checkpoints.as_at_first((id(layer), activation), forward)


def _unless_captured(forward: Forward | None, device: torch.device) -> dispatch.Call:
    """A prepared call that gives that choice. The default stream is never captured."""
    if device.type != "cuda":
        return lambda *_: forward
    stream, index = torch_private.raw_stream, device.index
    return lambda *_: NotImplemented if stream(index) and capturing() else forward
