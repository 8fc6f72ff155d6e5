"""Opens the pickles of earlier releases, which name classes and functions by the modules that held them."""

import functools
import pkgutil
import sys
import types
from typing import Any

# For each module that is gone, the names that a pickle can hold and their places in `gemmery` today.
MOVED = {
    "front": {},
    "front.accelerate": {
        "_blank": "integration.classes:blank",
        "_Chain": "integration.fusion:Chain",
        "_Conv1D": "integration.modules:Conv1DProjection",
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


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'gemmery.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"gemmery.{MOVED[module][name]}")


def register() -> None:
    """Puts an empty module at each old path. It imports nothing until a pickle asks it for a name."""
    for name in MOVED:
        module = sys.modules[f"gemmery.{name}"] = types.ModuleType(f"gemmery.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, name)
