"""What an accelerated layer asks about its tensors, its module and its thread before it takes a call."""

from typing import Any

import torch
from torch import nn

from gemmery.integration import inductor
from gemmery.ops import checkpoints, operator, options
from gemmery.ops.dispatch import PLAIN_TYPES
from gemmery.runtime import torch_private
from gemmery.values import dtypes

_DTYPES = frozenset(getattr(torch, name) for name in dtypes.FLOATS)
MOVED: Any = object()  # in place of a parameter that is no longer one


def ordinary(x: Any) -> bool:
    """Whether this is a dense floating-point tensor and nothing more."""
    return type(x) in PLAIN_TYPES and x.dtype in _DTYPES and x.layout == torch.strided and not x.is_nested


def observed(module: nn.Module) -> bool:
    """Whether skipping this module's call would skip a hook, or a `forward` that was put on it."""
    found = torch_private.hooked(module) or "forward" in module.__dict__
    return found if torch.compiler.is_dynamo_compiling() else checkpoints.as_at_first(id(module), found)


def tracing_model() -> bool:
    """Whether a compiler, tracer or mode is to see the plain layers. Dynamo's graph is rewritten later."""
    if torch.compiler.is_dynamo_compiling():
        return inductor.take_this_graph(options.open_blocks)
    return operator.is_tracing_apart()


def sees_plain_layers() -> bool:
    """The same for layers that may be fused, whose steps must be the same in both passes of a checkpoint."""
    compiling = torch.compiler.is_dynamo_compiling()
    return tracing_model() and (compiling or not torch_private.saved_tensors_are_hooked())


def is_by_columns(layer: nn.Module) -> bool:
    """Whether a projection's weight has a column for each output, and not a row."""
    return not isinstance(layer, nn.Linear)


def is_conv1d(cls: type) -> bool:
    """Transformers is recognised without importing it."""
    return (cls.__name__, cls.__module__) == ("Conv1D", "transformers.pytorch_utils")


def need_grad(tensors: list[Any]) -> bool:
    for x in tensors:  # noqa: SIM110  (`any` would take a layer that is left a microsecond more)
        if getattr(x, "requires_grad", False) is True:  # a proxy of torch.fx has no truth value
            return True
    return False
