"""Routes an existing model's products through gemmery.

Modules stay the objects that they were, with the same parameters, hooks and names. Only their class
changes, to a subclass with another `forward`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from gemmery.front import fusion
from gemmery.front.modules import Projection, ordinary

Model = TypeVar("Model", bound=nn.Module)
_CHAIN = "_gemmery_chain"


class _Conv1D(Projection):
    """Transformers' linear layer whose weight has a column for each output."""

    by_columns = True


class _Chain(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        steps, children = self.__dict__.get(_CHAIN, ((), None))
        # A child may have been added, removed or replaced since the chain was found.
        if len(args) == 1 and not kwargs and children == _children(self):
            return fusion.run(self, steps, args[0])
        return super().forward(*args, **kwargs)


def _children(module: nn.Module) -> list[tuple[str, str]]:
    return [(name, type(child).__name__) for name, child in module._modules.items()]


def _blank(mixin: type, original: type) -> nn.Module:
    return object.__new__(_subclass(mixin, original))


@functools.cache
def _subclass(mixin: type, original: type) -> type:
    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:  # pickle cannot find this class by name
        return _blank, (mixin, original), self.__getstate__()

    members = {"__module__": original.__module__, "__reduce_ex__": reduce, "_unaccelerated": original}
    return type(original.__name__, (mixin, original), members)


@dataclass(frozen=True)
class Change:
    """What `accelerate` did with one module."""

    name: str
    changed: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.name or '(the model)'}: {'changed' if self.changed else 'left alone'}, {self.reason}"


def _layer_class(module: nn.Module) -> type | None:
    """nn.Linear or Conv1D, if the module is one. Transformers is recognised without importing it."""
    known = (
        cls
        for cls in type(module).__mro__
        if cls is nn.Linear or (cls.__name__, cls.__module__) == ("Conv1D", "transformers.pytorch_utils")
    )
    return None if isinstance(module, Projection) else next(known, None)


def _obstacle(module: nn.Module, base: type) -> str | None:
    if type(module) is not base:
        return f"its class {type(module).__name__} may do more than {base.__name__}"
    if "forward" in vars(module):
        return "its forward has been replaced"
    for name in ("weight", "bias"):
        if (x := getattr(module, name, None)) is not None and not ordinary(x):
            return f"its {name} is a {type(x).__name__} of {x.dtype}, as a quantised or sharded one is"
    return None


def _restore(module: nn.Module) -> bool:
    original = vars(type(module)).get("_unaccelerated")
    if original:
        module.__class__ = original
        vars(module).pop(_CHAIN, None)
    return original is not None


def accelerate(
    model: Model, *, fuse: bool = True, undo: bool = False, report: Callable[[Change], Any] | None = None
) -> Model:
    """Makes `model`'s `nn.Linear` and Transformers `Conv1D` layers call gemmery, and returns it.

    fuse: also merges an activation or a gate into the layer before it, when no gradient is needed.
    undo: gives every module its own class back.
    report: is called for each module that is changed or deliberately left alone; try `report=print`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"gemmery.accelerate: model must be a torch.nn.Module, not {type(model).__name__}")
    tell = report or (lambda _: None)
    named = list(model.named_modules())
    for name, module in named:
        if _restore(module) and undo:
            tell(Change(name, True, "it has its own class again"))
    if undo:
        return model

    for name, module in named:
        if base := _layer_class(module):
            obstacle = _obstacle(module, base)
            if not obstacle:
                module.__class__ = _subclass(Projection if base is nn.Linear else _Conv1D, base)
            tell(Change(name, not obstacle, obstacle or "its product runs through gemmery"))
    for name, module in named if fuse else ():
        if steps := fusion.chain(module):
            module.__class__ = _subclass(_Chain, module.__class__)
            vars(module)[_CHAIN] = steps, _children(module)
            fused = (
                f"{step.activation}({step.child})" + (f" * {step.up}" if step.up else "")
                for step in steps
                if step.activation
            )
            tell(Change(name, True, f"it fuses {' and '.join(fused)}"))
    return model
