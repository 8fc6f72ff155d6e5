"""Finds the modules whose `forward` is a chain with a fusable step, and runs such chains."""

import dis
import functools
import inspect
import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from gemmery.integration import classes
from gemmery.integration.checks import observed, sees_plain_layers
from gemmery.integration.modules import Projection, fused, trained
from gemmery.integration.small_layers import small
from gemmery.ops.pointwise import ACTIVATE

_FUNCTIONS: dict[Any, str] = {
    F.relu: "relu",
    torch.relu: "relu",
    torch.sigmoid: "sigmoid",
    F.silu: "silu",
    F.gelu: "gelu",
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by `approximate`
_TORCH, _TIMM = "torch.nn.modules.activation", "timm.layers.activations"
_TRANSFORMERS = "transformers.activations"
# By exact class: the activation that a module is, or a function of the module that says which.
_MODULES: dict[tuple[str, str], Any] = {
    (_TORCH, "ReLU"): "relu",
    (_TORCH, "Sigmoid"): "sigmoid",
    (_TORCH, "SiLU"): "silu",
    (_TORCH, "GELU"): lambda module: _GELUS.get(module.approximate),
    (_TRANSFORMERS, "SiLUActivation"): "silu",
    (_TRANSFORMERS, "NewGELUActivation"): "gelu_tanh",
    (_TRANSFORMERS, "FastGELUActivation"): "gelu_tanh",
    (_TRANSFORMERS, "AccurateGELUActivation"): lambda module: (
        "gelu_tanh" if module.precomputed_constant == math.sqrt(2 / math.pi) else None
    ),
    (_TRANSFORMERS, "GELUActivation"): lambda module: _held(module.act),
    (_TRANSFORMERS, "GELUTanh"): lambda module: _held(module.act),
    (_TIMM, "Sigmoid"): "sigmoid",
    (_TIMM, "Swish"): "silu",
    (_TIMM, "GELU"): "gelu",
    (_TIMM, "GELUTanh"): "gelu_tanh",
}
_METHODS = {
    (_TRANSFORMERS, "GELUActivation._gelu_python"): "gelu",
    (_TRANSFORMERS, "GELUTanh._gelu_tanh_python"): "gelu_tanh",
}
_CHAIN = "_gemmery_chain"
# Bytecode that branches or has a side effect
_UNSAFE = re.compile("JUMP|FOR_ITER|STORE_(ATTR|SUBSCR|GLOBAL|DEREF)|DELETE|POP_TOP|WITH|SPECIAL")


class Step(NamedTuple):
    """activation(child(x)) * up(x), where all but the child may be missing. Children go by name."""

    child: str
    activation: str | None = None
    activator: str | None = None  # the child that applies the activation, unless a function does
    up: str | None = None


def identify(module: Any) -> str | None:
    """Which activation a module is at this moment: it may have been replaced, or its settings changed."""
    found = _MODULES.get((type(module).__module__, type(module).__qualname__))
    return found(module) if callable(found) else found


def _held(function: Any) -> str | None:
    """Which activation the function is that a module of Transformers' holds."""
    if isinstance(function, functools.partial):
        plain = function.func is F.gelu and not function.args
        return _GELUS.get(function.keywords.get("approximate", "none")) if plain else None
    if inspect.ismethod(function):
        return _METHODS.get((function.__module__, function.__qualname__))
    return _FUNCTIONS.get(function)


class _ChildrenAreLeaves(fx.Tracer):
    def is_leaf_module(self, *_: Any) -> bool:
        return True


def _is_straight(module: nn.Module) -> bool:
    """Whether `forward` takes one argument, and always runs the same calls on it.

    A trace shows one path. This reads the bytecode for other paths and for side effects.
    """
    forward = classes.own_forward(module)
    if type(module).forward is nn.Sequential.forward:
        return True
    if classes.replaced_forward(module) or not inspect.isfunction(forward):
        return False
    code, variadic = forward.__code__, inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_freevars or code.co_flags & variadic:
        return False
    # Only children, and the functions that can be fused, may be named: any other call could hide a branch.
    known = {*module._modules, "torch", "nn", "functional", "F", "relu", "sigmoid", "silu", "gelu"}
    return {*code.co_names} <= known and not any(_UNSAFE.search(x.opname) for x in dis.get_instructions(code))


def _child(children: dict[str, Any], node: fx.Node, source: fx.Node) -> str | None:
    """The name of the child, if `node` is a call of one on `source` alone."""
    called = node.op == "call_module" and node.args == (source,) and not node.kwargs
    return str(node.target) if called and node.target in children else None


def _activation(children: dict[str, Any], node: fx.Node, source: fx.Node) -> tuple[str | None, str | None]:
    """The activation that `node` applies to `source`, and the child that does so."""
    if name := _child(children, node, source):
        return identify(children[name]), name
    plain = node.op == "call_function" and node.args == (source,) and not any(node.kwargs.values())
    return _FUNCTIONS.get(node.target) if plain else None, None


def _step(children: dict[str, Any], source: fx.Node) -> tuple[Step, list[fx.Node]] | None:
    """The step that consumes `source`, and its nodes."""
    calls = {user: name for user in source.users if (name := _child(children, user, source))}
    if len(calls) != len(source.users) or len(calls) not in (1, 2):
        return None
    layers = all(classes.has(children[name], Projection) for name in calls.values())
    for first, *up in itertools.permutations(calls):
        after, fusable = next(iter(first.users), first), layers and len(first.users) == 1
        activation, activator = _activation(children, after, first) if fusable else (None, None)
        step, product = Step(calls[first], activation, activator), next(iter(after.users), after)
        if not up:
            return (step, [first, after]) if activation else (Step(step.child), [first])
        if activation and product.target is operator.mul and {*product.args} == {after, *up}:
            return step._replace(up=calls[up[0]]), [first, after, *up, product]
    return None


def _chain(module: nn.Module) -> tuple[Step, ...] | None:
    """`module.forward` as steps, if it is a chain of children of which some can be fused."""
    if not any(classes.has(child, Projection) for child in module.children()) or not _is_straight(module):
        return None
    # A trace calls a shared child by its first name, though a program may replace it under just one.
    unshared = object.__new__(type(module))
    vars(unshared).update(vars(module), _modules={name: nn.Module() for name in module._modules})
    try:
        node, *rest, end = _ChildrenAreLeaves().trace(unshared).nodes
    except Exception:  # whatever stops the trace, the module stays as it is
        return None
    steps, covered = [], 0
    while covered < len(rest) and (found := _step(module._modules, node)):
        steps.append(found[0])
        node, covered = found[1][-1], covered + len(found[1])
    whole = covered == len(rest) and end.args == (node,)
    return tuple(steps) if whole and any(step.activation for step in steps) else None


def _children(module: nn.Module) -> list[tuple[str, str]]:
    return [(name, type(child).__name__) for name, child in module._modules.items()]


def _is_small(children: dict[Any, Any], steps: Sequence[Step], x: Any) -> bool:
    """Whether the first of these steps trains, and is too small to fuse."""
    step, layer = steps[0], children.get(steps[0].child)
    if not (step.activation and layer is not None):
        return False
    down = children.get(steps[1].child) if len(steps) > 1 and not steps[1].activation else None
    return small(layer, x, step.activation, children.get(step.up), down) is not None


class Chain(classes.Shortcut):
    def shortcut(self, x: Any) -> Any:
        """Each step is fused if it can be at this moment, and otherwise calls its children as before."""
        children: dict[Any, Any] = self._modules
        learning = not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
        steps = steps_of(self) if learning else ()
        is_block = len(steps) == 1 or (len(steps) == 2 and not steps[1].activation)
        if is_block and _is_small(children, steps, x):
            return None
        if sees_plain_layers() or not (waiting := list(current_steps(self))):
            return None
        while waiting:
            left = learning and not is_block and _is_small(children, waiting, x)
            step = waiting.pop(0)
            child, up, y = children[step.child], children[step.up] if step.up else None, None
            activator: Any = children[step.activator] if step.activator else ACTIVATE[step.activation]
            activation = None if left else step.activation
            if activation and step.activator:
                activation = None if observed(activator) else identify(activator)
            if activation:
                down = children[waiting[0].child] if waiting and not waiting[0].activation else None
                if (y := trained(child, x, activation, up, down)) is None:
                    y = fused(child, x, activation, up)
                elif down is not None:
                    del waiting[0]
            if y is None:
                y = activator(child(x)) if up is None else activator(child(x)) * up(x)
            x = y
        return x


def install(module: nn.Module) -> tuple[Step, ...] | None:
    """Makes the module run as a chain, if it is one."""
    if steps := _chain(module):
        classes.install(module, Chain)
        vars(module)[_CHAIN] = steps, _children(module)
    return steps


def steps_of(module: nn.Module) -> tuple[Step, ...]:
    return vars(module).get(_CHAIN, ((),))[0]


def current_steps(module: nn.Module) -> tuple[Step, ...]:
    """None of them once a child has been added, removed or replaced."""
    steps, found = module.__dict__.get(_CHAIN, ((), None))
    return steps if found == _children(module) else ()


def forget(module: nn.Module) -> None:
    vars(module).pop(_CHAIN, None)
