"""Runs a model on the meta device, where tensors have shapes and no values, and notes its weight GEMMs.

A model does read a few values: its positions, its masks, and which tokens go to which expert. So a small
tensor that depends on no weight is also computed on the CPU, and routers choose their experts in turn.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.product import Product, Skip
from gemmery.runtime.torch_private import TorchDispatchMode
from gemmery.workloads import aten

_MOST_VALUES = 1 << 22  # of a tensor that is computed
# Attributes of meta tensors: the same tensor on the CPU, and the name of the weight that it was made from.
_VALUES, WEIGHT = "gemmery_values", "gemmery_weight"
_NEEDS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_RANDOM = torch.Tag.nondeterministic_seeded
_CPU, _META = torch.device("cpu"), torch.device("meta")


class TooLong(Exception):
    """The forward pass has exceeded its limit on operator calls."""


class Call(NamedTuple):
    weight: str
    product: Product
    source: Tensor  # the other operand
    is_whole: bool  # and not a slice of the weight


class _Shape(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "_Shape":
        return cls(x.shape, x.stride(), x.dtype)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=_META)


def _tensors(values: Any) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, (list, tuple)):
            yield from _tensors(x)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return tuple(_mapped(function, x) for x in value) if isinstance(value, (list, tuple)) else value


def _values(x: Tensor) -> Tensor | None:
    return x.__dict__.get(_VALUES) if x.is_meta else x


def with_values(x: Tensor) -> Tensor:
    blank = _Shape.of(x).blank()
    setattr(blank, _VALUES, x)
    return blank


def _on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    moved = {key: _CPU if key == "device" else _mapped(_values, x) for key, x in kwargs.items()}
    return func(*_mapped(_values, args), **moved)


class Run(TorchDispatchMode):
    """Weights are the tensors that have the attribute WEIGHT: a name, and a number of elements."""

    def __init__(self, most_operators: int) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.skipped: Counter[str] = Counter()
        self._operators_left = most_operators
        self._shapes: dict[Any, Any] = {}  # most of PyTorch's meta kernels are Python, and slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operators_left -= 1
        if self._operators_left < 0:
            raise TooLong
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = list(_tensors((*args, *kwargs.values())))
        if not (any(x.is_meta for x in inputs) or kwargs.get("device") == _META):
            return func(*args, **kwargs)
        known = all(_values(x) is not None for x in inputs)
        leaves = name == "_to_copy" and kwargs.get("device") == _CPU
        if leaves or (name not in ("index", "one_hot") and any(tag in func.tags for tag in _NEEDS_VALUES)):
            return self._read(func, name, args, kwargs, known)
        if name == "index":
            args = (args[0], self._without_masks(args[1]))

        result = self._shaped(func, name, args, kwargs)
        outputs = list(_tensors([result]))
        weights = [x for x in inputs if WEIGHT in x.__dict__]
        if weights and len(weights) == len(inputs) and name not in aten.PRODUCTS:
            for x in outputs:
                setattr(x, WEIGHT, getattr(weights[0], WEIGHT))
        if weights:
            self._note(func, name, args, kwargs)
        small = all(x.numel() <= _MOST_VALUES for x in outputs)
        if known and small and not (_RANDOM in func.tags or "empty" in name):
            self._compute(func, args, kwargs, outputs)
        elif name.endswith("_"):
            args[0].__dict__.pop(_VALUES, None)
        elif name in ("all", "_is_all_true") and not result.ndim:  # a check that all is well
            setattr(result, _VALUES, torch.tensor(True, device=_CPU))
        elif name in ("topk", "argmax", "max") and outputs[-1].dtype == torch.int64 and small:
            self._route(args, kwargs, name, outputs[-1])
        return result

    def _read(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], known: bool) -> Any:
        if known:
            return _on_cpu(func, args, kwargs)
        if name == "_local_scalar_dense" and args[0].dtype == torch.bool:
            return False  # a check for overflow, or the like
        if name == "repeat_interleave" and kwargs.get("output_size") is not None:
            return func(*args, **kwargs)
        raise ValueError("its calls depend on its weights' values")

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for x in indices:
            if x is None or x.dtype != torch.bool:
                found.append(x)
            else:
                places = self._read(torch.nonzero, "nonzero", (x,), {}, _values(x) is not None)
                found += places.unbind(1)
        return found

    def _shaped(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags or "out" in kwargs:
            return func(*args, **kwargs)
        if name.endswith("_") and not name.startswith("__"):
            return args[0]
        if name == "_grouped_mm":  # whose own meta kernel refuses some dtypes and sizes
            return args[0].new_empty(*args[0].shape[:-1], args[1].shape[-1])
        if name in aten.PRODUCTS:  # some models are written for float32 alone
            args = _mapped(lambda x: x.to(args[0].dtype), args)
        # 1, 1.0 and True are equal keys, and may give different dtypes.
        key = (func, *map(type, args), *kwargs, _mapped(_Shape.of, (*args, *kwargs.values())))
        if key in self._shapes:
            shapes, several = self._shapes[key]
            return tuple(x.blank() for x in shapes) if several else shapes[0].blank()
        result = func(*_mapped(lambda x: x if x.is_meta or not x.ndim else x.to(_META), args), **kwargs)
        outputs = result if isinstance(result, tuple) else [result]
        if all(isinstance(x, Tensor) and x.is_meta for x in outputs):
            self._shapes[key] = list(map(_Shape.of, outputs)), isinstance(result, tuple)
        return result

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        try:
            values = _on_cpu(func, args, kwargs)
        except (RuntimeError, IndexError):  # the CPU lacks a kernel; most values are never read
            return
        for x, value in zip(outputs, _tensors([values]), strict=True):
            setattr(x, _VALUES, value)

    def _route(self, args: Any, kwargs: dict[str, Any], name: str, indices: Tensor) -> None:
        place = 2 if name == "topk" else 1
        dim = args[place] if len(args) > place else kwargs.get("dim", -1)
        if isinstance(dim, int) and args[0].ndim:
            setattr(indices, _VALUES, torch.arange(indices.numel()).view(indices.shape) % args[0].shape[dim])

    def _note(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name not in aten.PRODUCTS:
            if aten.hides_products(full_name := f"{func.namespace}::{name}"):
                self.skipped[str(aten.hidden_in(full_name))] += 1
            return
        a, b = args[aten.PRODUCTS[name].index("a") :][:2]
        weight, source = (b, a) if WEIGHT in b.__dict__ else (a, b)
        if WEIGHT not in weight.__dict__ or not source.numel():
            return
        try:
            products = aten.products_of_call(func, args, kwargs)
        except Skip as reason:
            self.skipped[str(reason)] += 1
            return
        path, elements = getattr(weight, WEIGHT)
        for product in products:
            if weight is b and product.batch > 1 and not b.stride(0):  # `accelerate` takes these as more rows
                product = product._replace(batch=1, m=product.batch * product.m, strides=None)
            self.calls.append(Call(path, product, source, math.prod(weight.shape) >= elements))
