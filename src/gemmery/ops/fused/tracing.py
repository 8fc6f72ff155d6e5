"""Turns a Python function of tensors into a formula, by calling it on stand-ins.

That takes a few microseconds an operation, so it is done on every call, and follows the numbers that the
function reads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.fused.lowering import Unsupported, lower
from gemmery.values import identities
from gemmery.values.expression import Expr, as_condition, as_number
from gemmery.values.formula import ACC, SCALARS, Formula
from gemmery.values.fused import FusedGemm

MOST_NODES = 64  # a kernel repeats its formula for each of a thread's accumulators
# By the name in Python's special method.
_OPERATORS = {x: x for x in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")}
_OPERATORS |= {"truediv": "div", "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not"}


class Traced(NamedTuple):
    formula: Formula
    scalars: tuple[float, ...]  # all of SCALARS
    operands: list[Tensor]  # those that it reads, from its arguments or from elsewhere
    several: bool  # the function returned a tuple

    @property
    def with_constants(self) -> Formula:
        """The formula, with the scalars' values in their places."""
        values = map(as_number, self.scalars)
        return self.formula.replaced(dict(zip(map(Expr, SCALARS), values, strict=True)))


class _Proxy:
    """It stands for a tensor in the accumulators' dtype, or for a boolean one."""

    def __init__(self, tracer: "_Tracer", expression: Expr | Tensor) -> None:
        self._tracer, self._expression = tracer, expression

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tracer = next(x._tracer for x in (*args, *kwargs.values()) if isinstance(x, _Proxy))
        name = function.__name__.removeprefix("special_")
        name = _OPERATORS.get(name[2:-2], name) if name.startswith("__") else name.lstrip("_")
        return tracer.call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._tracer.call, name, self)

    def __bool__(self) -> bool:
        raise Unsupported("it branches on a tensor's value")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self._tracer.expression(self).is_condition else self._tracer.wide

    def to(self, dtype: Any) -> "_Proxy":
        if dtype is not self._tracer.wide:
            raise Unsupported(f"it converts a tensor to {dtype}")
        return _Proxy(self._tracer, as_number(self._tracer.expression(self)))

    def float(self) -> "_Proxy":
        return self.to(torch.float32)

    def where(self, condition: Any, other: Any) -> "_Proxy":
        return self._tracer.call("where", condition, self, other)


for _special, _name in _OPERATORS.items():
    setattr(_Proxy, f"__{_special}__", lambda x, *y, name=_name: x._tracer.call(name, x, *y))
    setattr(_Proxy, f"__r{_special}__", lambda x, y, name=_name: x._tracer.call(name, y, x))
    setattr(_Proxy, f"__i{_special}__", lambda x, y, name=_name: x._tracer.call(f"{name}_", x, y))


class _Tracer:
    def __init__(self, wide: torch.dtype) -> None:
        self.wide = wide
        self.operands: list[Tensor] = []

    def expression(self, x: Any) -> Any:
        """A tensor becomes an operand when it is first read."""
        x = x._expression if isinstance(x, _Proxy) else x
        if not isinstance(x, Tensor):
            return x
        index = next((i for i, known in enumerate(self.operands) if known is x), len(self.operands))
        if index == len(FusedGemm.OPERANDS):
            raise Unsupported(f"it reads more than {index} tensors")
        self.operands[index : index + 1] = [x]
        operand = Expr(FusedGemm.OPERANDS[index])
        return as_condition(operand) if x.dtype == torch.bool else operand

    def call(self, name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> _Proxy:
        keywords = {key: self.expression(x) for key, x in kwargs.items()}
        result = lower(name.removesuffix("_"), *map(self.expression, args), **keywords)
        if not (inplace or name.endswith("_")):
            return _Proxy(self, result)
        if not isinstance(args[0], _Proxy) or isinstance(args[0]._expression, Tensor):
            raise Unsupported("it changes an operand in place")
        args[0]._expression = result
        return args[0]


@functools.lru_cache(256)
def _finished(outputs: tuple[Expr, ...]) -> tuple[Formula, tuple[float, ...], tuple[int, ...]]:
    """The formula, its scalars, and which of the traced operands it reads."""
    if not 0 < len(outputs) <= len(FusedGemm.OUTPUTS):
        raise Unsupported(f"it has {len(outputs)} results")
    formula = identities.simplified(Formula.of(*outputs))
    if len(formula.nodes) > MOST_NODES:
        raise Unsupported(f"it has more than {MOST_NODES} operations")
    if len({*formula.outputs}) < len(outputs) or any(ACC.op not in Formula.of(y).inputs for y in outputs):
        raise Unsupported("a result is repeated, or does not depend on the product")
    read = sorted(formula.operands)
    formula = formula.replaced(dict(zip(map(Expr, read), map(Expr, FusedGemm.OPERANDS), strict=False)))
    formula, scalars = formula.with_scalars()
    padded = *scalars, *[0.0] * (len(SCALARS) - len(scalars))
    return formula, padded, tuple(map(FusedGemm.OPERANDS.index, read))


def trace(function: Callable[..., Any], operands: Sequence[Any], wide: torch.dtype) -> Traced:
    """Raises Unsupported unless `function(accumulators, *operands)` is pointwise. `wide` is their dtype."""
    tracer = _Tracer(wide)
    try:
        proxies = [_Proxy(tracer, x) if isinstance(x, Tensor) else x for x in operands]
        result = function(_Proxy(tracer, ACC), *proxies)
        several = isinstance(result, (tuple, list))
        outputs = tuple(map(tracer.expression, result if several else (result,)))
    except Unsupported:
        raise
    except Exception as error:  # if it is the function's own fault, real tensors will show it
        raise Unsupported(f"it does more with a tensor than pointwise operations: {error}") from None
    if not all(isinstance(y, Expr) for y in outputs):
        raise Unsupported("a result is not a tensor")
    formula, scalars, read = _finished(outputs)
    return Traced(formula, scalars, [tracer.operands[i] for i in read], several)
