"""Opens what earlier releases stored: pickles name modules, and exported programs name operators."""

import functools
import pkgutil
import sys
import types
from typing import Any, NamedTuple

import torch

from gemmery.integration import classes, modules, quantized_state
from gemmery.integration.huggingface.quantized_layers import QuantizedExperts
from gemmery.integration.quantized_linear import QuantizedProjection
from gemmery.ops.experts import routing
from gemmery.ops.quantized import weight
from gemmery.ops.quantized.tensor import Quantized
from gemmery.ops.quantized.weight import Packed

# For each module that is gone, the names that a pickle can hold and their places in `gemmery` today.
MOVED = {
    "front": {},
    "front.accelerate": {
        "_blank": "migrations:_blank_marked",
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
        "_Facts": "migrations:_Facts",
        "QuantizedLinear": "migrations:_QuantizedLinear",
        "blank_experts": "migrations:_blank_module",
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


class _Facts(NamedTuple):
    """What a quantized module had for each weight, beside a buffer for each of its tensors."""

    k: int
    dtype: torch.dtype
    activations: str | None


def _blank_marked(kind: Any, cls: Any) -> torch.nn.Module:
    """An accelerated module had a class derived from both. Unpickling fills in its state."""
    classes.install(module := object.__new__(cls), kind)
    return module


def _blank_module(kind: Any) -> torch.nn.Module:
    """Unpickling calls the instance's `__setstate__`, which makes parameters of those buffers."""

    def fill(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        for name, facts in vars(module).pop("_held").items():
            keys = [f"{name}_{part}" for part in ("codes", "scales", "scales_n", "order")]
            module._non_persistent_buffers_set -= {*keys}
            packed = Packed(facts.k, facts.dtype, *map(module._buffers.pop, keys), facts.activations)  # type: ignore[call-arg]
            quantized_state.hold(module, {name: packed}, False)
        classes.install(module, QuantizedProjection if kind is torch.nn.Linear else QuantizedExperts)

    vars(module := object.__new__(kind))["__setstate__"] = fill
    return module


class _QuantizedLinear:
    def __new__(cls) -> Any:
        return _blank_module(torch.nn.Linear)


class _QuantizedRecord:
    """`Quantized` was a dataclass with the fields of `Packed`."""

    def __new__(cls) -> Any:
        blank = Quantized(Packed(1, torch.float32, torch.empty(1, 1, dtype=torch.int8)))
        vars(blank)["__setstate__"] = lambda state: torch.utils.swap_tensors(
            blank, Quantized(Packed(**state))
        )
        return blank


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'gemmery.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"gemmery.{MOVED[module][name]}")


def register() -> None:
    """Puts an empty module at each old path. It imports nothing until a pickle asks it for a name."""
    for name in MOVED:
        module = sys.modules[f"gemmery.{name}"] = types.ModuleType(f"gemmery.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, name)
    vars(classes)["blank"] = _blank_marked
    vars(modules)["Conv1DProjection"] = modules.Projection
    vars(weight)["Quantized"] = _QuantizedRecord
    for name in _ROUTING:
        _library.define(name + torch.library.infer_schema(getattr(routing, name), mutates_args=()))
        _library.impl(name, getattr(routing, name), "CompositeImplicitAutograd")
