"""Inductor's code calls gemmery's operators directly, past PyTorch's dispatcher and its host time."""

import functools
import json
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import dispatch
from gemmery.ops.operation import BY_FUNCTION, Run, Settings, dtype_name, unpack
from gemmery.runtime import guards, inductor_private

_NAME = "call_site"
# By name, what a pass has put around a call. Cached code names these, so they must exist once gemmery does.
WRAPPERS: dict[str, Callable[[Run], Run]] = {}
WRAPPER = "gemmery wrapper"  # the key of such a name in a node's `meta`
_static: "weakref.WeakKeyDictionary[torch.fx.Graph, bool]" = weakref.WeakKeyDictionary()


def _is_static(graph: torch.fx.Graph) -> bool:
    if graph not in _static:
        _static[graph] = not any(inductor_private.has_symbols(node.meta.get("val")) for node in graph.nodes)
    return _static[graph]


def _arguments(node: Any, *args: Any) -> tuple[list[Any], str] | None:
    """The tensors, and all else as text: cached code must make sense in another process and release."""
    settings, inputs, scalars = unpack(args)
    if not all(isinstance(x, (int, float)) for x in scalars):  # they are symbols
        return None
    given = [i for i, x in enumerate(inputs) if x is not None]
    named = settings._replace(out_dtype=settings.out_dtype and dtype_name(settings.out_dtype))  # type: ignore[arg-type]
    # Where no size is a symbol, a site with a name of its own needs a shorter guard.
    name = secrets.token_hex(8) if _is_static(node.graph) else None
    fields = named, given, *scalars, node.meta.get(WRAPPER), name
    return [inputs[i] for i in given], json.dumps(fields)


@functools.cache
def _site(text: str) -> Callable[[Sequence[Tensor]], Any]:
    (function, out_dtype, *rest), given, *scalars, wrapper, name = json.loads(text)
    settings = Settings(function, out_dtype and getattr(torch, out_dtype), *rest)
    run = WRAPPERS[wrapper](dispatch.run) if wrapper else dispatch.run
    guard = guards.fixed() if name else guards.layout
    operator = getattr(torch.ops.gemmery, BY_FUNCTION[function].OPERATOR)
    places = [given.index(i) if i in given else None for i in range(given[-1] + 1)]
    absent = [None] * (len(BY_FUNCTION[function].INPUTS) - len(places))

    def call(tensors: Sequence[Tensor]) -> Any:
        inputs = tensors if len(tensors) == len(places) else [i if i is None else tensors[i] for i in places]
        result = run(settings, inputs, None, *scalars, guard=guard)
        return operator(*inputs, *absent, *scalars, *settings) if result is None else result

    return call


def _call_site(*args: Any) -> Any:
    return _site(args[-1])(args[:-1])


# Saved code calls it by this name.
setattr(torch.ops.gemmery, _NAME, _call_site)


@functools.cache
def lower_directly(name: str) -> None:
    operator = getattr(torch.ops.gemmery, name).default
    inductor_private.when_loaded(
        lambda: inductor_private.lower_to_call(operator, f"torch.ops.gemmery.{_NAME}", _arguments)
    )
