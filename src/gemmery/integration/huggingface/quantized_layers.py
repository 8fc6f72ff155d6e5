"""Transformers' experts and `FP8Linear`, with quantized weights."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.huggingface import experts
from gemmery.integration.modules import tracing_model
from gemmery.integration.quantized_linear import Holder, Layers
from gemmery.ops.gemm import linear
from gemmery.ops.quantized.rounding import concatenated, stacked
from gemmery.ops.quantized.weight import Quantized
from gemmery.values.quantized import BLOCK, ROW_STEP

MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _has_whole_steps(weight: Quantized, rows: int) -> bool:
    """Whether its scales allow it to be cut, or joined to another, after this many rows."""
    return weight.scales is None or rows % (ROW_STEP if weight.four_bit else BLOCK) == 0


def _side_by_side(gate: Quantized, up: Quantized) -> Quantized:
    if not _has_whole_steps(gate, n := gate.shape[0]):
        raise ValueError(
            f"an expert's gate and up weights cannot be joined in {gate.scheme}, since each has {n} rows"
        )
    by_rows = [x if x.scales_n is None else replace(x, scales_n=x.scales_n.expand(n)) for x in (gate, up)]
    return concatenated(by_rows)


class QuantizedExperts(Holder):
    """A mixin for Transformers' experts. A checkpoint has each expert's layers apart."""

    gate_up_proj = property(lambda self: self.held("gate_up_proj"))
    up_proj = property(lambda self: self.held("up_proj"))
    down_proj = property(lambda self: self.held("down_proj"))

    def layers(self) -> Layers:
        found = {}
        for name in self._held:
            weights = self.held(name)
            count, n, _ = weights.shape
            halves = name == "gate_up_proj" and self.is_concatenated and _has_whole_steps(weights, n // 2)
            for i in range(count):
                if halves:
                    found[f"{i}.gate_proj."] = weights[i].rows(0, n // 2)
                    found[f"{i}.up_proj."] = weights[i].rows(n // 2, n)
                else:
                    found[f"{i}.{name}."] = weights[i]
        return found

    def assemble(self, layers: Layers) -> dict[str, Quantized]:
        return assemble_experts({name: self.held(name).shape[0] for name in self._held}, layers)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts.forward(self, hidden_states, top_k_index, top_k_weights)


def assemble_experts(counts: Mapping[str, int], layers: Layers) -> dict[str, Quantized]:
    """Each of the module's weights, from a checkpoint's layers. `counts` has each one's experts."""
    left = {}
    for name, weight in layers.items():
        *index, last, _ = name.split(".")
        left[".".join((*index, MIXTRAL_NAMES.get(last, last)))] = weight

    def take(name: str) -> Quantized:
        if name not in left:
            raise ValueError(f"the expert's layer {name} is missing or is not quantized")
        if left[name].order is not None:
            raise ValueError("experts whose columns are reordered (desc_act, actorder) are not supported")
        return left.pop(name)

    def expert(i: int, name: str) -> Quantized:
        if name == "gate_up_proj" and f"{i}.{name}" not in left:
            return _side_by_side(take(f"{i}.gate_proj"), take(f"{i}.up_proj"))
        return take(f"{i}.{name}")

    found = {
        name: take(name) if name in left else stacked([expert(i, name) for i in range(count)])
        for name, count in counts.items()
    }
    if left:
        raise ValueError(f"the model has no place for the expert's layer {min(left)}")
    return found


@functools.cache
def _experts_class(original: Any) -> Any:
    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:  # pickle cannot find this class by name
        return blank_experts, (original,), self.__getstate__()

    return type(f"Quantized{original.__name__}", (QuantizedExperts, original), {"__reduce_ex__": reduce})


def blank_experts(original: Any) -> nn.Module:
    return object.__new__(_experts_class(original))


def make_experts(module: nn.Module, weights: dict[str, Quantized]) -> None:
    """Each weight has a row for each output, however the module had them."""
    for name, weight in weights.items():
        Holder.hold(module, name, weight)  # type: ignore[arg-type]
    module.is_transposed = False  # type: ignore[assignment]
    classes.replace(module, _experts_class(type(module)))  # type: ignore[arg-type]


class Float8Projection(classes.Shortcut):
    """For Transformers' `FP8Linear`, whose tensors are already laid out as gemmery's are."""

    def shortcut(self, x: Any) -> Tensor | None:
        layer: Any = self
        if float8_obstacle(layer):
            return None
        if torch.compiler.is_dynamo_compiling():
            tracing_model()  # marks the graph for gemmery's Inductor pass
        scales = layer.weight_scale_inv.detach().float()
        parts: tuple[Any, Any] = (None, scales.flatten()) if layer.block_size is None else (scales, None)
        weight = Quantized(layer.in_features, x.dtype, layer.weight.detach(), *parts, None, "float8")
        return linear(x, weight, None if layer.bias is None else layer.bias.to(x.dtype))


def is_float8_linear(kind: type) -> bool:
    return kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.")


def float8_obstacle(layer: Any) -> str | None:
    if type(layer.weight) not in (Tensor, nn.Parameter) or layer.weight.dtype != torch.float8_e4m3fn:
        return "its weight is not a plain tensor of float8_e4m3fn"
    if layer.block_size is not None and tuple(layer.block_size) != (BLOCK, BLOCK):
        return f"its blocks are {tuple(layer.block_size)}, and gemmery's are {(BLOCK, BLOCK)}"
    return None
