"""Has an accelerated model's kernels compiled in the background, before its first call."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gemmery.integration import classes, fusion
from gemmery.integration.checks import is_by_columns, ordinary
from gemmery.integration.huggingface import experts
from gemmery.integration.huggingface.quantized_layers import QuantizedExperts
from gemmery.integration.modules import GatedMLP, Projection
from gemmery.integration.quantized_linear import packed_weight
from gemmery.ops.dispatch import gpu_for, may_run_own
from gemmery.ops.operation import Inputs, Operation, Settings
from gemmery.ops.options import current_options
from gemmery.ops.quantized import linear as quantized
from gemmery.planner import ahead
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.values.problem import Problem

_DEVICE_TYPES = ("cuda",)
_ROWS = 2  # any number gives the same layer


def _layers(model: nn.Module) -> Iterator[tuple[Any, str | None, Any]]:
    """Each layer with the activation and the second layer that are fused into it, as in inference."""
    fused = set()
    for module in model.modules():
        steps = fusion.steps_of(module)
        if isinstance(module, GatedMLP):
            steps = (fusion.Step("gate_proj", module.activation, up="up_proj"),)
        for step in (step for step in steps if step.activation):
            layer, up = module.get_submodule(step.child), module.get_submodule(step.up) if step.up else None
            if classes.has(layer, Projection) and (up is None or layer.bias is up.bias is None):
                fused |= {layer, up}
                yield layer, step.activation, up
    yield from ((x, None, None) for x in model.modules() if classes.has(x, Projection) and x not in fused)


def _plain_calls(layer: Any, activation: str | None, up: Any) -> Iterator[tuple[Settings, Inputs]]:
    weight, bias = map(layer._parameters.get, ("weight", "bias"))
    weights = [weight] if up is None else [weight, up._parameters.get("weight")]
    if all(ordinary(x) and x.ndim == 2 and x.dtype == weight.dtype for x in weights):
        weight, *second = (x.t() if is_by_columns(layer) else x for x in weights)
        x = torch.empty(_ROWS, weight.shape[1], dtype=weight.dtype, device="meta")
        settings = Settings("gated_linear" if second else "linear", activation=activation)
        if bias is None or bias.dtype == weight.dtype:
            yield settings, (x, weight, *(second or [None]), None, None, None, bias)


def _quantized_calls(layer: Any, activation: str | None, up: Any) -> Iterator[tuple[Settings, Inputs]]:
    """Many rows may be rounded to 8 bits, and then a gate's two layers run apart."""
    if not (weight := packed_weight(layer)):
        return
    second, bias = None if up is None else packed_weight(up), layer._parameters.get("bias")
    if weight.order is not None:  # x is shuffled beforehand, for each layer apart
        weight, second = replace(weight, order=None), None
    for rows in _ROWS, quantized.MOST_UNROUNDED_ROWS + 1:
        x = torch.empty(rows, weight.k, dtype=weight.dtype, device="meta")
        settings = Settings("linear", activation=activation if up is None else None)
        yield quantized.gated_call(x, weight, second, activation) or quantized.call(x, weight, settings, bias)


def _calls(model: nn.Module) -> Iterator[tuple[Settings, Inputs]]:
    """Their weights are the model's own, and their other inputs are meta tensors."""
    for layer in _layers(model):
        yield from _plain_calls(*layer)
        yield from _quantized_calls(*layer)
    for module in model.modules():
        if issubclass(classes.kind_of(module), experts.Experts | QuantizedExperts):
            yield from filter(None, [experts.decoding_call(module)])


def _problem(settings: Settings, facts: tuple[Any, ...]) -> Problem:
    inputs = [x and torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in facts]
    operation = Operation.of(settings, inputs)
    problem = operation.describe(current_options()).problem
    # Meta tensors do not heed PyTorch's switch.
    tf32 = problem.a.dtype == "float32" and not problem.precision and tf32_allowed()
    return replace(problem, precision="tf32") if tf32 else problem


def compile_for(model: nn.Module, trains: bool) -> None:
    """A model that `trains` needs other kernels first, and gets these from its first evaluation on."""
    ahead.expect_every_layer()
    if trains:
        return
    distinct, options = dict[tuple[Any, ...], None](), current_options()
    for settings, inputs in _calls(model):
        if (device := inputs[1].device).type in _DEVICE_TYPES:
            facts = tuple(None if x is None else (x.shape, x.stride(), x.dtype) for x in inputs)
            distinct[device, settings, facts] = None
    problems = defaultdict(list)
    for device, *call in distinct:
        if may_run_own(device, options) and (gpu := gpu_for(device, options.backend)):
            with contextlib.suppress(TypeError, ValueError):  # the layer's own call will say what is wrong
                problems[gpu].append(_problem(*call))
    for gpu, some in problems.items():
        ahead.expect(some, gpu, options.backend)
