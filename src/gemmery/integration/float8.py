"""`accelerate(model, precision="float8")`: layers and MLPs that run in float8 wherever that gains."""

import math
import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.integration import classes, fusion, quantized_state
from gemmery.integration.checks import is_by_columns, observed, ordinary, tracing_model
from gemmery.integration.modules import GatedMLP, Projection
from gemmery.integration.reporting import Reporter
from gemmery.ops import dispatch, operator, options
from gemmery.ops.autocast import autocast_dtype, gemm_dtype
from gemmery.ops.float8 import layers
from gemmery.ops.float8.casts import Float8
from gemmery.ops.float8.functions import DTYPES, FLOAT8
from gemmery.planner import policy
from gemmery.runtime import inductor_private, torch_private
from gemmery.runtime.device import capturing

_ASKED = "_gemmery_float8"  # it outlasts the mark, which each call of `accelerate` makes anew


@inductor_private.at_trace_time
def _least_rows(n: int, k: int, device: torch.device, compiling: bool, open_blocks: str) -> float:
    """A checkpoint's two passes must take the same path, though they may be in different `options` blocks."""
    checkpointed = not compiling and torch_private.saved_tensors_are_hooked()
    current = options.default_options() if checkpointed else options.current_options()
    gpu = dispatch.gpu_for(device, current.backend)
    rows = policy.least_float8_rows(n, k, gpu, current.backend, compiling)
    return 0 if current.batch_invariant and rows < math.inf else rows


def _weight(layer: Any) -> Any:
    """With a row for each output. None unless it is plain: it may have been sharded or quantized since."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", NotImplemented)
    if not (ordinary(weight) and weight.ndim == 2 and (bias is None or ordinary(bias))):
        return None
    return weight.T if is_by_columns(layer) else weight


def _gains(weight: Tensor, x: Tensor) -> bool:
    """At as many rows as x has."""
    (n, k), compiling = map(int, weight.shape), torch.compiler.is_dynamo_compiling()
    least = _least_rows(n, k, x.device, compiling, options.open_blocks)
    return least < math.inf and x.numel() >= least * x.shape[-1]


def _taken_weight(layer: Any, x: Any) -> Tensor | None:
    """Its weight, if the layer is to run in float8. Operands that do not fit get PyTorch's own error."""
    weight = _weight(layer) if classes.has(layer, Float8Layer) and ordinary(x) else None
    if weight is None or x.shape[-1:] != weight.shape[1:] or x.device != weight.device:
        return None
    fits = x.dtype in DTYPES and weight.dtype in (DTYPES if autocast_dtype(x) else (x.dtype,))
    return weight if fits and layers.applies(x, weight) and _gains(weight, x) else None


class _LastInput(threading.local):
    """Layers that get one input in turn, as Q, K and V do, share its cast. A compiler merges equal casts."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Any] = {}  # one cast at most, until its input is freed

    def cast(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Float8:
        # A leaf may be written without a change of its version, as through `.data` or by a graph's replay.
        if x.grad_fn is None or operator.is_tracing():
            return layers.cast_input(x, [weight])
        stream = x.is_cuda and (torch_private.raw_stream(x.device.index), capturing())
        key = id(x), torch_private.version(x), torch.is_grad_enabled() and weight.requires_grad, stream
        kept = self.kept
        cast, users, _ = kept.get(key, (None, set(), None))
        if cast is None or id(layer) in users:
            kept.clear()
            cast, users = layers.cast_input(x, [weight]), set()
            kept[key] = cast, users, weakref.ref(x, lambda _: kept.clear())
        users.add(id(layer))
        return cast


_last_input = _LastInput()


class Float8Layer(Projection):
    def shortcut(self: Any, x: Any) -> Tensor | None:
        if (weight := _taken_weight(self, x)) is None:
            return Projection.shortcut(self, x)
        compiling = torch.compiler.is_dynamo_compiling() and tracing_model()
        cast = None if compiling else _last_input.cast(self, x, weight)
        return layers.linears(x, [weight], [self.bias], gemm_dtype(x), cast)[0]

    def fused(self: Any, x: Any, activation: str, up: Any) -> Tensor | None:
        return Projection.fused(self, x, activation, up) if _taken_weight(self, x) is None else None


def _may_skip(layer: Any) -> bool:
    return classes.has(layer, Float8Layer) and not observed(layer) and layer._parameters.get("bias") is None


def _mlp(module: Any, first: fusion.Step, second: fusion.Step, x: Any) -> Tensor | None:
    """The first two steps of a chain, if both run in float8 and nothing needs the values in between."""
    children, activation = module._modules, first.activation
    if first.activator:
        activation = None if observed(activator := children[first.activator]) else fusion.identify(activator)
    gate, up, down = children[first.child], children[first.up or first.child], children[second.child]
    if not (activation and _may_skip(gate) and _may_skip(up) and _may_skip(down)):
        return None
    gate, up, down = _taken_weight(gate, x), _taken_weight(up, x), _weight(down)
    if gate is None or up is None or down is None or gate.shape != up.shape or not _gains(down, x):
        return None
    if (down.shape[1], down.dtype, down.device) != (gate.shape[0], gate.dtype, gate.device):
        return None
    tracing_model()
    return layers.mlp(x, gate, up if first.up else None, down, gemm_dtype(x), activation)


class Float8Chain(fusion.Chain):
    """An MLP, and then any children without an activation, such as dropout."""

    def shortcut(self: Any, x: Any) -> Any:
        steps = fusion.current_steps(self)
        if not steps or (y := _mlp(self, steps[0], steps[1], x)) is None:
            return fusion.Chain.shortcut(self, x)
        for step in steps[2:]:
            y = self._modules[step.child](y)
        return y


class Float8GatedMLP(classes.Shortcut):
    def shortcut(self: Any, x: Any) -> Tensor | None:
        return _mlp(
            self, fusion.Step("gate_proj", self.activation, up="up_proj"), fusion.Step("down_proj"), x
        )


def check(model: nn.Module, precision: str, exempt: Mapping[nn.Module, str], with_others: bool) -> None:
    """Raises before anything has changed."""
    options.check_choice("precision", precision, (FLOAT8,))
    if with_others:
        raise ValueError("gemmery.accelerate: precision goes with neither weights nor undo")
    for name, module in model.named_modules():
        if module not in exempt and quantized_state.weights_of(module):
            raise ValueError(
                f"gemmery.accelerate: {name or 'the model'} is quantized, and cannot take "
                "precision='float8'; skip its quantized modules"
            )


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ASKED, None)


def _outcome(layer: Any) -> tuple[str | None, str]:
    """Why the layer stays in 16 bits, if it does, and otherwise where it does not."""
    (n, k), backend = layer.weight.shape, options.current_options().backend
    gpu = dispatch.gpu_for(layer.weight.device, backend)
    if (rows := policy.float8_break_even_rows(n, k, backend)) == math.inf:
        return "it stays in 16 bits, since it is too small to gain from float8", ""
    if gpu and policy.least_float8_rows(n, k, gpu, backend, True) == math.inf:
        return f"it stays in 16 bits, since float8 has no measured gain on {gpu.name}", ""
    where = "" if gpu else ", on a GPU that gains from that"
    return None, "it runs in float8" + f" from {rows} rows on" * bool(rows) + where


def _is_mlp(module: Any) -> bool:
    steps = fusion.steps_of(module) if classes.has(module, fusion.Chain) else ()
    two_layers = len(steps) > 1 and not any(x.activation for x in steps[1:])
    return two_layers and classes.has(module._modules[steps[0].child], Float8Layer)


def install(model: nn.Module, asked: bool, exempt: Mapping[nn.Module, str], reporter: Reporter) -> None:
    """Gives float8 to the model's projections if it is `asked`, and to those that an earlier call gave it."""
    for name, layer in model.named_modules():
        if getattr(classes.kind_of(layer), "fused", None) is not Projection.fused:
            continue
        if asked and layer in exempt and _ASKED not in vars(layer):
            reporter.tell(name, False, f"it stays in 16 bits, since {exempt[layer]}")
        elif asked:
            reporter.tried(name, *_outcome(layer))
            vars(layer)[_ASKED] = True
        if _ASKED in vars(layer):
            n, k = layer.weight.shape
            if policy.float8_break_even_rows(n, k, "own") < math.inf:  # no backend takes more than this one
                classes.install(layer, Float8Layer)
    for module in model.modules():
        if _is_mlp(module):
            classes.install(module, Float8Chain)
        elif classes.own_class(module) is GatedMLP and classes.has(module._modules["gate_proj"], Float8Layer):
            classes.install(module, Float8GatedMLP)
