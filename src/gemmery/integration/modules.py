"""Layers that call gemmery. They run as the plain layers while traced, and where gemmery would not win."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.addmm import addmm, addmm_after, saves_as_pytorch
from gemmery.integration.checks import (
    MOVED,
    is_by_columns,
    is_conv1d,
    need_grad,
    observed,
    ordinary,
    sees_plain_layers,
    tracing_model,
)
from gemmery.integration.small_layers import is_left, small
from gemmery.ops import checkpoints, dispatch, operator, training
from gemmery.ops.autocast import autocast_dtype, must_narrow, narrow
from gemmery.ops.dispatch import may_run_own
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.options import check_choice, current_options
from gemmery.ops.pointwise import ACTIVATE
from gemmery.runtime import torch_private
from gemmery.runtime.torch_private import autocasting
from gemmery.values.activations import ACTIVATIONS

_LINEAR = {name: Settings("linear", activation=name) for name in (None, *ACTIVATIONS)}
_GATED = {name: Settings("gated_linear", activation=name) for name in (None, *ACTIVATIONS)}


def repeats_with_gradients(layer: Any) -> bool:
    """Whether this may be the first pass of a reentrant checkpoint, which is to round as the second does."""
    return layer.training and torch_private.in_autograd_function()


def layer_class(module: nn.Module) -> type | None:
    """nn.Linear or Conv1D, if the module is one."""
    known = (cls for cls in type(module).__mro__ if cls is nn.Linear or is_conv1d(cls))
    return None if classes.has(module, Projection) else next(known, None)


def _as_call(
    tensors: list[Any], activation: str | None, gated: bool, by_columns: bool
) -> tuple[Settings, Inputs]:
    """`tensors` are the input, the weight, and the bias or the second weight."""
    x, weight, third = tensors
    if by_columns:
        weight, third = weight.t(), third.t() if gated else third
    if gated:
        return _GATED[activation], (x, weight, third)
    return _LINEAR[activation], (x, weight, None, None, None, None, third)


def _multipliable(tensors: list[Any], gated: bool, by_columns: bool) -> bool:
    """Operands that do not fit go to PyTorch, so that the error is PyTorch's own."""
    x, weight, third = tensors
    if weight.ndim != 2 or x.shape[-1] != weight.shape[not by_columns]:
        return False
    if third is not None and third.shape != (weight.shape if gated else (weight.shape[by_columns],)):
        return False
    return all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in (weight, third))


def _tensors(layer: Any, x: Any, up: Any) -> list[Any] | None:
    """The input, the weight, and the bias or the second weight, unless the two layers differ too much."""
    # They may have been quantised, sharded or parametrized since the layer was made.
    parameters = layer._parameters
    weight, bias = parameters.get("weight", MOVED), parameters.get("bias", MOVED)
    if up is None:
        return [x, weight, bias]
    unbiased = bias is None and up._parameters.get("bias", MOVED) is None
    alike = unbiased and is_by_columns(up) == is_by_columns(layer)
    return [x, weight, up._parameters.get("weight", MOVED)] if alike else None


def _are_ordinary(tensors: list[Any]) -> bool:
    x, weight, third = tensors
    return ordinary(x) and x.ndim > 0 and ordinary(weight) and (third is None or ordinary(third))


def _operands(tensors: list[Any], gated: bool, by_columns: bool) -> list[Any] | None:
    """The tensors as autocast gives them to a GEMM, if they can be multiplied."""
    dtype: Any = autocast_dtype(tensors[0])
    if not tensors[0].is_cuda and any(must_narrow(x, dtype) for x in tensors):
        return None
    cast = [narrow(x, dtype) if must_narrow(x, dtype) else x for x in tensors]
    return cast if _multipliable(cast, gated, by_columns) else None


@functools.cache
def _offer(settings: Settings, dtype: Any) -> dispatch.Offer:
    """For layers in inference, under autocast to this dtype. Only a call's first time pays for the checks."""

    def prepare(inputs: Inputs, _: object) -> dispatch.Call:
        tensors, gated = [*inputs[:2], inputs[-1]], settings.function == "gated_linear"
        if not (_are_ordinary(tensors) and may_run_own(inputs[0].device, current_options())):
            return dispatch.declined
        like = tensors
        if narrows := dtype and any(must_narrow(x, dtype) for x in tensors):
            like = [torch.empty_like(x, dtype=dtype) if must_narrow(x, dtype) else x for x in tensors]
        if (narrows and not inputs[0].is_cuda) or not _multipliable(like, gated, False):
            return dispatch.declined
        if narrows and not gated and getattr(tensors[2], "dtype", None) == torch.float32:
            like[2] = tensors[2]  # the epilogue adds it as it is, which saves a launch
        _, stand_ins = _as_call(like, None, gated, False)
        declines = bool(dtype) or settings == _LINEAR[None]
        call = dispatch.prepare(settings, stand_ins, None, declines, True, None if narrows else prepare)
        narrowed = [i for i, x in enumerate(inputs) if x is not stand_ins[i]]
        if call is dispatch.declined or not narrowed:
            return call

        def casting(inputs: Inputs, *rest: Any) -> Tensor:
            cast = list(inputs)
            for i in narrowed:
                cast[i] = narrow(cast[i], dtype)
            return call(cast, *rest)

        return casting

    return prepare


def _may_take(x: Tensor) -> bool:
    return not tracing_model() and may_run_own(x.device, current_options())


def project(layer: Any, x: Any, activation: str | None = None, up: Any = None) -> Tensor | None:
    """activation(layer(x)), times up(x) if given, in one call. None where the layers must run as they are."""
    if torch.compiler.is_dynamo_compiling():
        tracing_model()  # marks the graph for gemmery's Inductor pass
        return None
    learning = torch.is_grad_enabled()
    if up is None and isinstance(layer, nn.Linear) and not (learning or repeats_with_gradients(layer)):
        # The commonest call. Between a model's kernels Python runs cold, so every frame counts.
        parameters: Any = layer._parameters
        weight, bias = parameters.get("weight", MOVED), parameters.get("bias", MOVED)
        offer = _offer(_LINEAR[activation], autocast_dtype(x) if autocasting() else None)
        y = dispatch.repeat(offer, (x, weight, None, None, None, None, bias), None, 1, 1)
        if y is None and activation is None:  # its `forward` takes as long to find these as asking took
            return F.linear(x, weight, bias)
        if y is not NotImplemented:
            return y
    paired = learning and torch_private.saved_tensors_are_hooked() and ordinary(x) and not saves_as_pytorch(x)
    if (
        not paired
        and (learning or repeats_with_gradients(layer))
        and (forward := small(layer, x, activation, up))
    ):
        return forward(x, layer._parameters.get("weight"), layer._parameters.get("bias"))
    if (tensors := _tensors(layer, x, up)) is None:
        return None
    call = tensors, activation, up is not None, not isinstance(layer, nn.Linear)
    if paired:
        return checkpoints.fused_alike(_under_autograd, *call)
    return _under_autograd(*call) if learning else _inferred(*call)


class Projection(classes.Shortcut):
    """x @ weight.T + bias"""

    shortcut: Any = project
    fused: Any = project


def _inferred(tensors: list[Any], activation: str | None, gated: bool, by_columns: bool) -> Tensor | None:
    if by_columns and not _are_ordinary(tensors):
        return None
    settings, inputs = _as_call(tensors, activation, gated, by_columns)
    offer = _offer(settings, autocast_dtype(tensors[0]) if autocasting() else None)
    if (y := dispatch.repeat(offer, inputs, None, 1, 1)) is not NotImplemented:
        return y
    if not operator.is_tracing():
        return dispatch.run(offer, inputs, None, 1, 1)
    cast = _are_ordinary(tensors) and _may_take(tensors[0]) and _operands(tensors, gated, by_columns)
    return operator.run(*_as_call(cast, activation, gated, by_columns)) if cast else None  # for `record`


def _under_autograd(
    tensors: list[Any], activation: str | None, gated: bool, by_columns: bool
) -> Tensor | None:
    if not need_grad(tensors):
        return _inferred(tensors, activation, gated, by_columns)
    x, weight, _ = tensors
    if activation or gated or is_left(x, weight, alone=True) or not (_are_ordinary(tensors) and _may_take(x)):
        return None
    cast = _operands(tensors, False, by_columns)
    return None if cast is None else addmm(cast[2], cast[0], cast[1] if by_columns else cast[1].t())


def _for_training(layer: Any, x: Any, up: Any = None) -> list[Any] | None:
    """The operands of layers whose calls may be skipped, with the weights by columns."""
    tensors = _tensors(layer, x, up)
    if not (tensors and need_grad(tensors)) or is_left(x, tensors[1]):
        return None
    skippable = all(_fuser(m) is Projection.fused for m in (layer, up) if m is not None)
    if not (skippable and _are_ordinary(tensors) and _may_take(x)):
        return None
    if (cast := _operands(tensors, up is not None, is_by_columns(layer))) is None or is_by_columns(layer):
        return cast
    return [cast[0], cast[1].t(), cast[2] if up is None else cast[2].t()]


def trained(layer: Any, x: Any, activation: str, up: Any, down: Any) -> Tensor | None:
    """`fused` and then any `down`, in training. The derivative joins down's backward GEMM."""
    return (
        checkpoints.fused_alike(_trained, layer, x, activation, up, down) if torch.is_grad_enabled() else None
    )


def _trained(layer: Any, x: Any, activation: str, up: Any, down: Any) -> Tensor | None:
    first = _for_training(layer, x, up)
    if not (kept := first and training.keep(activation, first[0], first[1], first[2], up is not None)):
        return None
    if second := down is not None and _for_training(down, kept.output):
        y = addmm_after(second[2], kept, second[1])
        return y.view(*x.shape[:-1], y.shape[1])
    return kept.shaped_like(x) if down is None else down(kept.shaped_like(x))


def _fuser(layer: Any) -> Any:
    """Its `fused`, unbound, if it is a projection whose call may be skipped."""
    kind = classes.kind_of(layer)
    return kind.fused if issubclass(kind, Projection) and not observed(layer) else None


def fused(layer: Any, x: Any, activation: str, up: Any = None) -> Tensor | None:
    """`project`, for layers whose own calls it would skip."""
    fuser = _fuser(layer)
    return fuser(layer, x, activation, up) if fuser and (up is None or _fuser(up)) else None


class Linear(Projection, nn.Linear):
    """`torch.nn.Linear`, through gemmery.

    Args:
        in_features, out_features, bias, device, dtype: as in `torch.nn.Linear`.

    Example:
        >>> y = gemmery.nn.Linear(32, 64)(torch.randn(8, 32))
    """

    def forward(self, input: Tensor) -> Tensor:
        y = self.shortcut(input)
        return super().forward(input) if y is None else y


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)), with the names of Llama's MLP and no biases.

    Args:
        hidden_size: the width of the input and of the output.
        intermediate_size: the width of the gate.
        activation: as in `gemmery.linear`.
        device, dtype: of the weights.

    Example:
        >>> y = gemmery.nn.GatedMLP(32, 64)(torch.randn(8, 32))
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, tuple(ACTIVATIONS))
        self.activation = activation
        self.gate_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        tracing = sees_plain_layers()
        if not tracing and (y := trained(gate, x, self.activation, up, self.down_proj)) is not None:
            return y
        if tracing or (hidden := fused(gate, x, self.activation, up)) is None:
            hidden = ACTIVATE[self.activation](gate(x)) * up(x)
        return self.down_proj(hidden)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
