"""Opens what earlier releases stored: pickles name modules, and exported programs name operators."""

import functools
import pkgutil
import sys
import types
from typing import Any

import torch

from gemmery.ops.experts import routing

# For each module that is gone, the names that a pickle can hold and their places in `gemmery` today.
MOVED = {
    "front": {},
    "front.accelerate": {
        "_blank": "integration.classes:blank",
        "_Chain": "integration.fusion:Chain",
        "_Conv1D": "integration.modules:Projection",
    },
    "front.fusion": {"Step": "integration.fusion:Step"},
    "front.modules": {
        "GatedMLP": "integration.modules:GatedMLP",
        "Linear": "integration.modules:Linear",
        "Projection": "integration.modules:Projection",
    },
    "integration.causal_lm": {
        "FusedLoss": "integration.huggingface.causal_lm:FusedLoss",
        "Recipe": "integration.huggingface.causal_lm:Recipe",
    },
    "integration.experts": {"Experts": "integration.huggingface.experts:Experts"},
    "integration.lora": {"Lora": "integration.huggingface.lora:Lora"},
    "integration.quantized": {},
    "integration.quantized.modules": {
        "_Facts": "integration.quantized_linear:_Facts",
        "QuantizedLinear": "integration.quantized_linear:QuantizedLinear",
        "blank_experts": "integration.huggingface.quantized_layers:blank_experts",
        "Float8Projection": "integration.huggingface.quantized_layers:Float8Projection",
    },
    "integration.quantized.quantizer": {
        "Config": "integration.huggingface.quantizer:Config",
        "Quantizer": "integration.huggingface.quantizer:Quantizer",
    },
}
# The operators of `gemmery_routing`. Each has the name and the arguments of the function that replaced it.
_ROUTING = ("sort_pairs", "spread_rows", "gate_rows", "collect_rows", "gate_rows_backward")
_library = torch.library.Library("gemmery_routing", "FRAGMENT")


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'gemmery.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"gemmery.{MOVED[module][name]}")


def register() -> None:
    """Puts an empty module at each old path. It imports nothing until a pickle asks it for a name."""
    for name in MOVED:
        module = sys.modules[f"gemmery.{name}"] = types.ModuleType(f"gemmery.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, name)
    for name in _ROUTING:
        _library.define(name + torch.library.infer_schema(getattr(routing, name), mutates_args=()))
        _library.impl(name, getattr(routing, name), "CompositeImplicitAutograd")
