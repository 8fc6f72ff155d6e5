"""Transformers' experts and `FP8Linear`, with quantized weights."""

from typing import Any

import torch
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.checks import sees_plain_layers, tracing_model
from gemmery.integration.huggingface import experts
from gemmery.ops.operation import Settings
from gemmery.ops.quantized.linear import linear
from gemmery.ops.quantized.weight import Packed
from gemmery.values.quantized import BLOCK


class QuantizedExperts(classes.Shortcut):
    arguments = 3

    def shortcut(self, x: Any, *routed: Any) -> Tensor | None:
        traced = not torch.compiler.is_dynamo_compiling() and sees_plain_layers()
        return None if traced else experts.forward(self, x, *routed)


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
        weight = Packed(layer.in_features, x.dtype, layer.weight.detach(), *parts, None, "float8")
        return linear(
            x, weight, None if layer.bias is None else layer.bias.to(x.dtype), None, Settings("linear")
        )


def is_float8_linear(kind: type) -> bool:
    return kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.")


def float8_obstacle(layer: Any) -> str | None:
    if type(layer.weight) not in (Tensor, nn.Parameter) or layer.weight.dtype != torch.float8_e4m3fn:
        return "its weight is not a plain tensor of float8_e4m3fn"
    if layer.block_size is not None and tuple(layer.block_size) != (BLOCK, BLOCK):
        return f"its blocks are {tuple(layer.block_size)}, and gemmery's are {(BLOCK, BLOCK)}"
    return None
