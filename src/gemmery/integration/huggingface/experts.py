"""The modules of Transformers' experts interface, under `accelerate` or `experts_implementation="gemmery"`.

`accelerate` leaves the model's configuration alone. Other models may share it, and it names the
implementation that runs wherever gemmery would not win.
"""

import functools
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from gemmery.integration.checks import observed, ordinary, tracing_model
from gemmery.integration.classes import Shortcut
from gemmery.integration.fusion import identify
from gemmery.ops import dispatch
from gemmery.ops.autocast import autocast_dtype
from gemmery.ops.experts import gates, quantized_layer
from gemmery.ops.experts.moe import moe, with_own_gate
from gemmery.ops.operation import Inputs, Operation, Settings, Shape
from gemmery.ops.options import current_options
from gemmery.ops.quantized.tensor import operand
from gemmery.ops.quantized.weight import Packed
from gemmery.planner import VENDOR, Plan, policy, stored
from gemmery.runtime.device import capturing
from gemmery.runtime.inductor_private import as_constant, at_trace_time

_INTERFACE, _NAME = "transformers.integrations.moe", "gemmery"
# Any other implementation is a specialised one that the user chose.
_GENERAL = (None, "auto", "eager", "grouped_mm", "batched_mm")
_TYPICAL_ROWS = 16  # of each expert


def _names(module: Any) -> list[str]:
    """Of its two weights, and then of any biases."""
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights if module.has_bias]


def _fused_activation(module: Any) -> str | None:
    """Its activation, if `moe` computes just what the module does."""
    usual = module.has_gate and not (module.is_transposed or getattr(module, "has_post_expert_norm", False))
    usual = usual and type(module)._apply_gate.__name__ == "_default_apply_gate"
    return _activation(module) if usual and "_apply_gate" not in module.__dict__ else None


def _activation(module: Any) -> str | None:
    hooked = not torch.compiler.is_compiling() and observed(module.act_fn)
    return None if hooked else identify(module.act_fn)


def _gate_formula(module: Any) -> tuple[str, bool] | None:
    """Of a gate that reads nothing of its module but numbers and a known activation."""
    if "_apply_gate" in module.__dict__:
        return None
    read: list[tuple[str, Any]] = [(x, getattr(module, x, None)) for x in _names_in_gate(type(module))]
    numbers = tuple((name, as_constant(x)) for name, x in read if type(x) in (int, float))
    return _traced_gate(type(module), _activation(module) if hasattr(module, "act_fn") else None, numbers)


@at_trace_time
def _names_in_gate(kind: Any) -> tuple[str, ...]:
    return kind._apply_gate.__code__.co_names


@at_trace_time
def _traced_gate(kind: Any, activation: str | None, numbers: Any) -> tuple[str, bool] | None:
    return gates.of_method(kind._apply_gate, activation, numbers)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """A gate that `moe` does not know runs as the module's own function, between the grouped GEMMs."""
    up, down, *biases = [getattr(module, name) for name in _names(module)]
    up_bias, down_bias = biases or (None, None)
    x = hidden_states.to(up.dtype)
    if activation := _fused_activation(module):
        routed = top_k_index, top_k_weights
        y = moe(x, up, down, *routed, activation=activation, gate_up_bias=up_bias, down_bias=down_bias)
    else:
        up, down = operand(up, module.is_transposed), operand(down, module.is_transposed)
        gate = module._apply_gate if module.has_gate else module.act_fn
        norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        formula = _gate_formula(module) if module.has_gate and isinstance(up, Packed) else None
        y = with_own_gate((x, up, down, top_k_index, top_k_weights, down_bias, up_bias), gate, norm, formula)
    return y.to(hidden_states.dtype)


@functools.lru_cache(256)
def _plan(shape: Shape, transposed: bool, dtype: torch.dtype, device: torch.device, *_: object) -> Plan:
    """For a grouped GEMM with this weight, at any number of tokens. The last arguments only key the cache."""
    weight = torch.empty(shape, dtype=dtype, device="meta")
    weight = weight if transposed else weight.mT
    rows, offs = weight.new_empty(_TYPICAL_ROWS * shape[0], weight.shape[1]), weight.new_empty(shape[0]).int()
    call = Operation.of(Settings("grouped_mm"), (rows, weight, offs))
    call.device = device
    choice = dispatch.choose(call)
    return policy.for_model_experts(choice.plan, choice.fallback.direct, current_options().by_default)


@at_trace_time
def _case_for_pytorch(shapes: tuple[Shape, ...], *layout: Any) -> str | None:
    plans = (_plan(shape, *layout, current_options(), stored.generation) for shape in shapes)
    return next((plan.reason for plan in plans if plan.family == VENDOR), None)


@at_trace_time
def _exporting() -> bool:
    """Not traced, since PyTorch 2.11's compiler makes `is_exporting` always true."""
    return torch.compiler.is_exporting()


def obstacle(module: Any) -> str | None:
    """Why gemmery does not run these experts as they are now."""
    if (chosen := module.config._experts_implementation) not in (*_GENERAL, _NAME):
        return f"its implementation is {chosen!r}"
    # They may have been quantized, sharded or parametrized.
    tensors = [module._parameters.get(name) for name in _names(module)]
    up, down = tensors[:2]
    if not all(ordinary(x) and x.dtype == up.dtype for x in tensors) or not up.ndim == down.ndim == 3:
        return "its weights are not plain tensors of one floating-point dtype"
    shapes = tuple(up.shape), tuple(down.shape)
    return _case_for_pytorch(shapes, module.is_transposed, up.dtype, up.device)


class Experts(Shortcut):
    arguments = 3

    def shortcut(self, x: Any, *routed: Any) -> Tensor | None:
        compiling = torch.compiler.is_dynamo_compiling()
        if _exporting() or (not compiling and tracing_model()) or obstacle(self):
            return None
        chosen, weights = routed
        down: Any = self.down_proj
        if not (ordinary(x) and ordinary(weights) and type(chosen) is Tensor and x.ndim == 2):
            return None
        # Transformers' implementations disagree on whether autocast reaches the weights.
        if (dtype := autocast_dtype(x)) and dtype != down.dtype:
            return None
        if not compiling and torch.is_grad_enabled() and (x.requires_grad or down.requires_grad):
            flops = 6 * chosen.numel() * down.shape[1] * down.shape[2]
            if current_options().by_default and not (capturing() or policy.is_gpu_bound(flops, True)):
                return None
        return forward(self, x, chosen, weights)


def decoding_call(module: Any) -> tuple[Settings, Inputs] | None:
    """For one token, if the module's calls will be one operation. Kernels can be compiled ahead from that."""
    up, down, *biases = tensors = [module._parameters.get(name) for name in _names(module)]
    top = getattr(module.config, "num_experts_per_tok", None)
    if type(top) is not int or any(x is None for x in tensors):
        return None
    up, down = operand(up, module.is_transposed), operand(down, module.is_transposed)
    x, weights = (torch.empty(1, size, dtype=up.dtype, device="meta") for size in (up.shape[-1], top))
    inputs = x, up, down, weights.long(), weights, *(biases[::-1] or (None, None))
    if not (activation := _fused_activation(module)):
        formula = module.has_gate and isinstance(up, Packed) and _gate_formula(module)
        return quantized_layer.call(inputs, *formula) if formula else None
    if isinstance(up, Packed):
        return quantized_layer.call(inputs, activation)
    return None if obstacle(module) else (Settings("moe", activation=activation), inputs)


def recognises(kind: type[nn.Module]) -> bool:
    """Whether a class's `forward` is the interface's own, which only looks up an implementation."""
    return getattr(kind.forward, "__globals__", {}).get("__name__") == _INTERFACE


def describe(module: Any) -> str:
    if reason := obstacle(module):
        return f"but Transformers runs its experts: {reason}"
    if _fused_activation(module):
        return "its experts run as one layer, gemmery.moe"
    return "its experts' GEMMs run through gemmery, around its own gate"


wrapt.register_post_import_hook(lambda moe: moe.ALL_EXPERTS_FUNCTIONS.register(_NAME, forward), _INTERFACE)
