"""PEFT's LoRA layers, without their float32 copies of the input and output, and the passes over those."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.checks import ordinary, tracing_model
from gemmery.integration.modules import Projection
from gemmery.integration.quantized_linear import QuantizedProjection, packed_weight
from gemmery.integration.small_layers import is_left, takes_node
from gemmery.ops import checkpoints, lora, operator, options
from gemmery.ops.autocast import autocast_dtype
from gemmery.ops.dispatch import may_run_own
from gemmery.ops.quantized import training
from gemmery.runtime import inductor_private, torch_private, triton_kernel


@inductor_private.at_trace_time
def _runs_kernels(device: torch.device, open_blocks: str) -> bool:
    """Dynamo guards on the second argument."""
    usable = triton_kernel.installed() and not torch.compiler.is_exporting()
    return usable and may_run_own(device, options.current_options())


def _unobserved(*modules: nn.Module) -> bool:
    return not any(torch_private.hooked(module) or "forward" in module.__dict__ for module in modules)


def _is_frozen(x: Any, dtype: torch.dtype) -> bool:
    return ordinary(x) and x.dtype == dtype and not x.requires_grad


def _joins(base: Any, x: Tensor, dtype: torch.dtype, outputs: int) -> bool:
    """Whether the base layer is frozen, has PyTorch run its GEMMs in training, and need not be called."""
    if not (type(base) is nn.Linear and base.training and torch.is_grad_enabled() and _unobserved(base)):
        return False
    weight: Any = base._parameters.get("weight")
    kind, bias = classes.kind_of(base), base.bias
    if kind is QuantizedProjection:
        left = (packed := packed_weight(base)) is not None and training.takes(x, packed, adapted=True)
    else:
        left = kind is Projection and _is_frozen(weight, dtype) and is_left(x, weight, alone=True)
    fits = left and weight.shape == (outputs, x.shape[-1]) and (bias is None or _is_frozen(bias, dtype))
    return fits and not operator.is_tracing()


def _plain_weight(layer: nn.Module) -> Any:
    """Its weight, if its `forward` is no more than a GEMM with that."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    return weight if type(layer) is nn.Linear and bias is None and ordinary(weight) else None


def _drop_rate(dropout: nn.Module) -> float | None:
    """None unless it is one of the two modules that PEFT puts there, and keeps something."""
    if type(dropout) is not nn.Dropout:
        return 0 if type(dropout) is nn.Identity else None
    rate = dropout.p if dropout.training else 0
    return rate if 0 <= rate < 1 else None


def _mask(x: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
    """That of PEFT's dropout, which runs in `dtype`."""
    # On a GPU the mask of a seed depends on the dtype and the strides, but never on the values.
    return torch.native_dropout(torch.empty_like(x, dtype=dtype), rate, True)[1]


def _gemm_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The dtype in which the kernels are to read x. None where they would be less accurate than PEFT."""
    if (dtype := autocast_dtype(x)) and x.dtype != torch.float64:
        return dtype if dtype.itemsize == 2 else None
    # In float16 the planes of a float32 adapter would underflow.
    exact = x.dtype == torch.bfloat16 or x.dtype == weight.dtype == torch.float16
    return x.dtype if exact else None


class Lora(classes.Shortcut):
    def shortcut(self: Any, x: Any) -> Tensor | None:
        compiling = torch.compiler.is_dynamo_compiling()
        if (tracing_model() and not compiling) or not (ordinary(x) and x.ndim):
            return None
        children = self._modules  # attributes take several times as long
        downs = children["lora_A"]._modules
        names = [name for name in self.active_adapters if name in downs]
        if self.disable_adapters or self.merged or len(names) != 1 or (name := names[0]) in self.lora_variant:
            return None
        modules = downs[name], children["lora_B"]._modules[name], children["lora_dropout"]._modules[name]
        down, up, rate = _plain_weight(modules[0]), _plain_weight(modules[1]), _drop_rate(modules[2])
        if down is None or up is None or rate is None or not getattr(self, "cast_input_dtype_enabled", True):
            return None
        if not lora.takes(x, down, up) or (dtype := _gemm_dtype(x, down)) is None:
            return None
        base, joined, own = children["base_layer"], False, False
        runs = _unobserved(*modules) and _runs_kernels(x.device, options.open_blocks)
        if not compiling:  # a checkpoint's two passes take the same path, though hooks or options may change
            joined = runs and _joins(base, x, dtype, up.shape[0])
            own = joined and takes_node(x, base._parameters["weight"], True, base._parameters["bias"])
            runs, joined, own = checkpoints.as_at_first(id(self), (runs, joined, own))
        if not runs:
            return None

        y, scaling = None if joined else base(x), float(self.scaling[name] / (1 - rate))
        mask, narrow = _mask(x, rate, down.dtype) if rate else None, x if x.dtype == dtype else x.to(dtype)
        if y is None:
            weight = packed_weight(base) or base._parameters["weight"]
            return lora.adapted_linear(
                narrow.contiguous(), down, up, mask, scaling, weight, base._parameters["bias"], own
            )
        if ordinary(y) and (y.dtype, y.device, y.shape) == (dtype, x.device, (*x.shape[:-1], up.shape[0])):
            return lora.adapted(narrow, down, up, mask, y, scaling)
        return (y + F.linear(F.linear(lora.dropped(x.to(down.dtype), mask), down), up) * scaling).to(y.dtype)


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
