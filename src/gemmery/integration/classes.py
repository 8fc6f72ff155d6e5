"""Gives a module a subclass with a quicker `forward`, and takes it away again.

Other tools change a module in between: FSDP and parametrizations derive a class of their own from its class,
and Accelerate's hooks keep its bound `forward`.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

_ORIGINAL = "_unaccelerated"


class Shortcut(nn.Module):
    """A mixin. Its subclasses' `forward` tries `shortcut` first."""

    arguments = 1  # how many a call must have, all by position
    fx_traceable = True

    def shortcut(self, x: Any) -> Any:
        """The module's result, or None to have its own `forward` compute it."""

    def keyword_shortcut(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The same for a call with keywords. It is also given the module's own `forward`, unbound."""


def blank(mixin: Any, original: Any) -> nn.Module:
    return object.__new__(_subclass(mixin, original))


@functools.cache
def _subclass(mixin: Any, original: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        y = None
        if isinstance(self, mixin):  # whoever kept the bound method may call it after `undo`
            if kwargs:
                y = self.keyword_shortcut(original.forward, args, kwargs)
            elif len(args) == mixin.arguments:
                y = self.shortcut(*args)
        return original.forward(self, *args, **kwargs) if y is None else y

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:  # pickle cannot find this class by name
        return blank, (mixin, original), self.__getstate__()

    # torch.fx finds the arguments only by `__wrapped__`, but Accelerate's `unwrap_model` then calls that.
    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    if mixin.fx_traceable:
        forward.__wrapped__ = original.forward  # type: ignore[attr-defined]
    members = {"__module__": original.__module__, "forward": forward, "__reduce_ex__": reduce}
    return type(original.__name__, (mixin, original), members | {_ORIGINAL: original})


@functools.cache
def _rebased(cls: Any, old: Any, new: Any) -> Any:
    """`cls` with `new` in place of its ancestor `old`."""
    if cls is old or not issubclass(cls, old):
        return new if cls is old else cls
    return type(cls)(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), dict(vars(cls)))


def replace(module: Any, old: Any, new: Any) -> None:
    cls: Any = type(module)
    module.__class__ = _rebased(cls, old, new)
    # Dynamo's guards look at a module's class again only after its attributes have changed.
    vars(module)[_ORIGINAL] = None
    del vars(module)[_ORIGINAL]
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old.forward:
            vars(module)[name] = types.MethodType(new.forward, module)


def own_class(module: nn.Module) -> Any:
    """Its class, without the one that `fully_shard` has derived from it."""
    first, *_, last = type(module).__bases__ * 2
    return last if first.__name__ == "FSDPModule" and first.__module__.startswith("torch.") else type(module)


def unaccelerated(module: nn.Module) -> Any:
    """Its class, without any that `install` has given it."""
    return vars(type(module)).get(_ORIGINAL, type(module))


def own_forward(module: nn.Module) -> Any:
    """Its class's `forward`, without any shortcut."""
    return getattr(type(module), _ORIGINAL, type(module)).forward


def replaced_forward(module: nn.Module) -> bool:
    """Whether a call goes to a function that does not end in its class's `forward`."""
    members = vars(module)
    inner = members.get("_old_forward") if "_hf_hook" in members else members.get("forward")
    return "forward" in members and getattr(inner, "__func__", None) is not type(module).forward


def install(module: nn.Module, mixin: Any) -> None:
    original = own_class(module)
    replace(module, original, _subclass(mixin, original))


def remove(module: nn.Module) -> bool:
    """Whether there was anything to remove."""
    installed = next((cls for cls in type(module).__mro__ if _ORIGINAL in vars(cls)), None)
    if installed:
        replace(module, installed, vars(installed)[_ORIGINAL])
    return installed is not None
