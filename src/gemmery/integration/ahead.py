"""Has an accelerated model's kernels compiled in the background, before its first call."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gemmery.integration import classes, fusion
from gemmery.integration.huggingface import experts
from gemmery.integration.modules import GatedMLP, Projection, is_by_columns, ordinary
from gemmery.ops.dispatch import gpu_for, may_run_own
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import current_options
from gemmery.planner import ahead
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.values.problem import Problem

_DEVICE_TYPES = ("cuda",)
_ROWS = 2  # any number gives the same layer


def _calls(model: nn.Module) -> Iterator[tuple[Any, str | None, Any]]:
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


def _problem(activation: str | None, *facts: Any) -> Problem:
    weight, up, bias = (x and torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in facts)
    x, options = weight.new_empty(_ROWS, weight.shape[1]), current_options()
    settings = Settings("linear" if up is None else "gated_linear", activation=activation)
    operation = Operation.of(settings, (x, weight, up, None, None, None, bias))
    problem = operation.describe(options).problem
    tf32 = (
        x.dtype == torch.float32 and not problem.precision and tf32_allowed()
    )  # meta tensors do not heed it
    return replace(problem, precision="tf32") if tf32 else problem


def compile_for(model: nn.Module) -> None:
    ahead.expect_every_layer()
    distinct, options = dict[tuple[Any, ...], None](), current_options()
    for layer, activation, up in _calls(model):
        weight, bias = map(layer._parameters.get, ("weight", "bias"))
        tensors = weight, None if up is None else up._parameters.get("weight"), bias
        given = [x for x in tensors if x is not None]
        if (
            ordinary(weight)
            and weight.device.type in _DEVICE_TYPES
            and weight.ndim == 2
            and all(x.dtype == weight.dtype for x in given)
        ):
            order = -1 if is_by_columns(layer) else 1
            facts = (None if x is None else (x.shape[::order], x.stride()[::order], x.dtype) for x in tensors)
            distinct[weight.device, activation, *facts] = None
    problems = defaultdict(list)
    for device, *call in distinct:
        if may_run_own(device, options) and (gpu := gpu_for(device, options.backend)):
            with contextlib.suppress(ValueError):  # the layer's own call will say what is wrong
                problems[gpu].append(_problem(*call))
    for module in (x for x in model.modules() if classes.has(x, experts.Experts)):
        if (problem := experts.decoding_problem(module)) and (
            gpu := gpu_for(module.get_parameter("down_proj").device, options.backend)
        ):
            problems[gpu].append(problem)
    for gpu, some in problems.items():
        ahead.expect(some, gpu, options.backend)
