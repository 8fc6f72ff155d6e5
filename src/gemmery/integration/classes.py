"""Gives a module a quicker `forward`, and takes it away again.

The module keeps its class and only gets a mark, which copies, replicas and pickles carry along. Its class's
`forward` is wrapped once, to look for that mark. A `forward` on the instance would stay bound to the
original in a copy, and a subclass would be missed by code that goes by the exact class.
"""

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

_MARK, _ORIGINAL = "_gemmery_mark", "_unaccelerated"


class Shortcut(nn.Module):
    """Functions that a marked module's `forward` tries first. Their `self` is that module."""

    arguments = 1  # how many a call must have, all by position
    fx_traceable = True
    methods: tuple[str, ...] = ()  # those that the module's class must have as its own

    def shortcut(self, x: Any) -> Any:
        """The module's result, or None to have its own `forward` compute it."""

    def keyword_shortcut(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The same for a call with keywords. It is also given the module's own `forward`, unbound."""


class Mark:
    """Has the `forward` that `owner` defines try a shortcut. Unpickling one wraps that `forward` too."""

    def __init__(self, kind: Any, owner: Any) -> None:
        self.kind, self.owner = kind, owner
        for name in kind.methods:
            setattr(owner, name, getattr(kind, name))
        if not hasattr(owner.forward, _ORIGINAL):
            setattr(owner, _MARK, None)  # a missing attribute is slow to look up
            owner.forward = _wrapped(owner, owner.forward, kind.fx_traceable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.kind, self.owner)


def _wrapped(owner: type, original: Any, fx_traceable: bool) -> Any:
    lookup, length, key = getattr, len, _MARK  # it runs with the original's globals, and may use none

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark, y = lookup(self, key, None), None
        if mark is not None and mark.owner is owner:  # a subclass may have called this through `super`
            if kwargs:
                y = mark.kind.keyword_shortcut(self, original, args, kwargs)
            elif length(args) == mark.kind.arguments:
                y = mark.kind.shortcut(self, *args)
        return original(self, *args, **kwargs) if y is None else y

    # Dynamo counts recompilations by code object, and notes which sizes change by its name.
    code = forward.__code__.replace(co_name=f"{owner.__name__}_forward")
    # TorchScript compiles the original's source, and looks up its names in this function's globals.
    wrapper: Any = types.FunctionType(code, original.__globals__, closure=forward.__closure__)
    functools.update_wrapper(wrapper, original)
    vars(wrapper).update({_ORIGINAL: original, "__signature__": inspect.signature(original)})
    # torch.fx finds the arguments only by `__wrapped__`, but Accelerate's `unwrap_model` then calls that.
    if not fx_traceable:
        del wrapper.__wrapped__
    return wrapper


def kind_of(module: Any) -> Any:
    """The `Shortcut` that it is or has been given, and otherwise just its class."""
    cls, mark = type(module), getattr(module, _MARK, None)
    return mark.kind if mark is not None and cls.forward is mark.owner.forward else cls


def has(module: Any, kind: type) -> bool:
    return issubclass(kind_of(module), kind)


def own_class(module: nn.Module) -> Any:
    """Its class, without the one that `fully_shard` has derived from it."""
    first, *_, last = type(module).__bases__ * 2
    return last if first.__name__ == "FSDPModule" and first.__module__.startswith("torch.") else type(module)


def own_forward(module: nn.Module) -> Any:
    """Its class's `forward`, without any shortcut."""
    return getattr(type(module).forward, _ORIGINAL, type(module).forward)


def _kept_forwards(module: nn.Module) -> list[str]:
    """The attributes in which tools such as Accelerate's hooks keep its class's `forward`, bound."""
    own, members = (type(module).forward, own_forward(module)), vars(module)
    return [name for name in ("forward", "_old_forward") if getattr(members.get(name), "__func__", 0) in own]


def replaced_forward(module: nn.Module) -> bool:
    """Whether a call goes to a function that does not end in its class's `forward`."""
    inner = "_old_forward" if "_hf_hook" in vars(module) else "forward"
    return "forward" in vars(module) and inner not in _kept_forwards(module)


def _bind(module: nn.Module, names: list[str]) -> None:
    vars(module).update({name: types.MethodType(type(module).forward, module) for name in names})


def install(module: nn.Module, kind: Any) -> None:
    vars(module)[_MARK] = Mark(kind, next(cls for cls in type(module).__mro__ if "forward" in vars(cls)))
    _bind(module, _kept_forwards(module))
    # Code that Dynamo compiled before the class was wrapped has no guard on the mark, but has on these types.
    for name in vars(module).keys() & {"_parameters", "_modules"}:
        vars(module)[name] = OrderedDict(vars(module)[name])


def remove(module: nn.Module) -> bool:
    """Whether there was anything to remove."""
    return vars(module).pop(_MARK, None) is not None
