"""Takes a layer with a `Quantized` weight straight to its kernel, without the dispatcher's host time."""

from typing import Any

import torch
from torch import Tensor

from gemmery.integration import classes
from gemmery.integration.checks import is_by_columns, sees_plain_layers
from gemmery.integration.modules import Projection, repeats_with_gradients
from gemmery.ops.operation import Settings
from gemmery.ops.quantized import linear as quantized
from gemmery.ops.quantized import training
from gemmery.ops.quantized.tensor import STORED, TRANSPOSED, Quantized
from gemmery.ops.quantized.weight import Packed

_PLAIN = Settings("linear")


def packed_weight(layer: Any) -> Packed | None:
    """None if the weight has been replaced or parametrized since."""
    weight, orientation = layer._parameters.get("weight"), TRANSPOSED if is_by_columns(layer) else STORED
    return weight.packed if type(weight) is Quantized and weight.orientation == orientation else None


def _trains(layer: Any) -> bool:
    return layer.training if torch.is_grad_enabled() else repeats_with_gradients(layer)


class QuantizedProjection(Projection):
    def shortcut(self: Any, x: Any) -> Tensor | None:
        if sees_plain_layers() or not isinstance(x, Tensor) or not (weight := packed_weight(self)):
            return None
        if _trains(self) and (y := training.linear(x, weight, self.bias)) is not None:
            return y
        return quantized.linear(x, weight, self.bias, None, _PLAIN)

    def fused(self: Any, x: Any, activation: str, up: Any) -> Tensor | None:
        if not isinstance(x, Tensor) or (torch.is_grad_enabled() and x.requires_grad) or _trains(self):
            return None
        if not (weight := packed_weight(self)):
            return None
        if up is None:
            return quantized.linear(x, weight, self.bias, None, Settings("linear", activation=activation))
        if classes.has(up, QuantizedProjection) and self.bias is up.bias is None:
            return quantized.gated_linear(x, weight, packed_weight(up), activation)
        return None
