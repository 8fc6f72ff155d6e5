"""`linear`, `gated_linear` and `multi_linear`, given `precision="float8"`.

Autocast decides only the result's dtype. Operands are rounded to float8 straight from their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import operator
from gemmery.ops.autocast import autocast_dtype, gemm_dtype
from gemmery.ops.float8 import layers
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import check_choice
from gemmery.ops.pointwise import ACTIVATE
from gemmery.ops.quantized.tensor import operand
from gemmery.ops.quantized.weight import Packed
from gemmery.values.dtypes import PRECISIONS

FLOAT8 = "float8"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def is_asked(precision: str | None) -> bool:
    check_choice("precision", precision, (*PRECISIONS, FLOAT8))
    return precision == FLOAT8


def _check_as_dense(inputs: Any, function: str, out_dtype: Any, activation: str | None) -> None:
    if dtype := autocast_dtype(inputs[0]):  # blanks stand for what autocast would make
        inputs = [
            t.new_empty((), dtype=dtype).expand(t.shape) if getattr(t, "dtype", None) in DTYPES else t
            for t in inputs
        ]
    Operation.of(Settings(function, out_dtype, None, activation), inputs)


_SCHEMA = "(Tensor?[] inputs, str function, ScalarType? out_dtype, str? activation) -> ()"
_check_traced = operator.composite("float8_check", _SCHEMA, _check_as_dense)  # Dynamo cannot trace the checks


def _check(function: str, *inputs: Any, out_dtype: Any = None, activation: str | None = None) -> None:
    if any(isinstance(operand(t), Packed) for t in inputs):
        raise TypeError(f"gemmery.{function}: precision='float8' needs weights that are not quantized")
    if (dtype := getattr(inputs[0], "dtype", DTYPES[0])) not in DTYPES:
        raise TypeError(f"gemmery.{function}: precision='float8' takes floats of 16 or 32 bits, not {dtype}")
    check = _check_traced if torch.compiler.is_dynamo_compiling() else _check_as_dense
    check(list(inputs), function, out_dtype, activation)


def linear(x: Tensor, weight: Tensor, bias: Any, residual: Any, settings: Settings) -> Tensor | None:
    """None, here and below, where the call is to run in its operands' own precision."""
    inputs = x, weight, None, None, None, None, bias, residual
    _check("linear", *inputs, out_dtype=settings.out_dtype, activation=settings.activation)
    if not layers.applies(x, weight):
        return None
    is_row = bias is None or bias.shape == weight.shape[:1]
    (y,) = layers.linears(x, [weight], [bias if is_row else None], settings.out_dtype or gemm_dtype(x))
    y = ACTIVATE[settings.activation](y if is_row else (y + bias).to(y.dtype))
    if residual is None:
        return y
    return y + residual if autocast_dtype(x) and not settings.out_dtype else (y + residual).to(y.dtype)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, activation: str | None) -> Tensor | None:
    _check("gated_linear", x, gate, up, activation=activation)
    return layers.mlp(x, gate, up, None, gemm_dtype(x), activation) if layers.applies(x, gate) else None


def multi_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> tuple[Tensor, ...] | None:
    for weight, bias in zip(weights, biases, strict=True):
        _check("multi_linear", x, weight, None, None, bias)
    if not (weights and layers.applies(x, *weights)):
        return None
    return tuple(layers.linears(x, weights, biases, gemm_dtype(x)))
