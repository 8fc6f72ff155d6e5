"""The logits of a model that trains on the fused loss, which are computed only if the program reads them."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gemmery.ops.autocast import gemm_dtype
from gemmery.ops.loss.call import Criterion
from gemmery.runtime import inductor_private, torch_private

# What Accelerate, DDP and FSDP do to a model's outputs is among these, and computes nothing.
_FACTS = ("dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "grad_fn", "dim", "is_floating_point")
_COPIES = ("to", "float", "half", "bfloat16", "double", "cpu", "cuda", "clone")
_STALE = (
    "gemmery: with loss=True logits are computed when first read, and the head has been updated or sharded "
    "since the forward pass; read them sooner"
)


class Source(NamedTuple):
    hidden: Tensor
    layer: list[Tensor]  # the head's weight, and any bias
    columns: list[Tensor]  # a sample of each that is trained, as it was in the forward pass
    dtype: torch.dtype  # of the head's GEMM
    criterion: Criterion
    requires_grad: bool
    hooks: "OrderedDict[int, Callable[..., Any]]"
    casts: tuple[Tensor, ...] = ()  # empty tensors, with each dtype and device on the way
    in_function: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.hidden.shape[:-1], self.layer[0].shape[0]


def _columns(layer: list[Tensor]) -> list[Tensor]:
    """A sample that shows an optimizer's step. Version counters miss fused steps and writes to `.data`."""
    return [x.detach()[:, 0] if x.ndim == 2 else x.detach() for x in layer if x.requires_grad]


def _check_head(source: Source) -> None:
    compiling = torch.compiler.is_dynamo_compiling()
    if not (compiling or all(x.untyped_storage().nbytes() for x in source.layer)):
        raise RuntimeError(_STALE)
    for now, then in zip(_columns(source.layer), source.columns, strict=False):
        same = torch.isclose(now, then, 0, 0, equal_nan=True).all()
        if compiling:
            torch_private.assert_on_device(same, _STALE)
        elif not same:
            raise RuntimeError(_STALE)


def _computed(source: Source) -> Tensor:
    """The values are cached, so they must not depend on the first reader's grad mode or autocast."""
    _check_head(source)
    hidden = source.hidden
    with torch.set_grad_enabled(source.requires_grad), torch.autocast(hidden.device.type, enabled=False):
        y = source.criterion.squashed(F.linear(*[x.to(source.dtype) for x in (hidden, *source.layer)]))
        for hook in source.hooks.values():
            y.register_hook(hook)
        for like in source.casts:
            y = y.to(like.device, like.dtype)
    return y


def _in_function(source: Source) -> bool:
    """Whether an `autograd.Function` got the placeholder as its input, which has no gradient."""
    eager = not torch.compiler.is_dynamo_compiling()
    return source.in_function or (eager and source.requires_grad and torch_private.in_autograd_function())


def _read(x: Any) -> Any:
    """`x` with values in place of any lazy logits in it."""
    if type(x) in (list, tuple):
        return type(x)([_read(item) for item in x])
    if not isinstance(x, LazyLogits):
        return x
    if _in_function(x.source):
        raise RuntimeError(
            "gemmery: an autograd.Function would lose the gradient of the logits of a model with loss=True; "
            "give it logits.contiguous()"
        )
    if x.computed is None and torch.compiler.is_dynamo_compiling():
        x.computed = _computed(x.source)
    elif x.computed is None:
        with torch.inference_mode(False):
            x.computed = _computed(x.source)
    return x.computed


def _read_by_kernel(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
    """For what skips `__torch_function__`, such as `torch.tensor`. Autograd has been passed by now."""
    if func is not torch.ops.aten.detach.default:
        raise RuntimeError(
            f"gemmery: {func} would lose the values or the gradient of the logits of a model with loss=True; "
            "give it logits.contiguous()"
        )
    source, computed = args[0].source._replace(requires_grad=False, hooks=OrderedDict()), args[0].computed
    return _computed(source) if computed is None else computed.detach()


class _InstanceDispatch:
    """A `__torch_dispatch__` that only instances have. Dynamo would refuse a class that has its own."""

    def __get__(self, instance: Any, owner: type) -> Any:
        return Tensor.__torch_dispatch__ if instance is None else _read_by_kernel


class LazyLogits(Tensor):
    """All of its own elements are one NaN. PyTorch's functions get the values in its place."""

    source: Source
    computed: Tensor | None
    __torch_dispatch__ = _InstanceDispatch()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self = kwargs or {}, args[0] if args else None
        if not torch.compiler.is_dynamo_compiling() and inductor_private.compile_context() is not None:
            with torch_private.no_subclass_functions():  # Dynamo is asking what its guards will see
                return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if isinstance(self, LazyLogits) and self.computed is None:
            source, rest = self.source, args[1:]
            empty = source.casts[-1]
            if name in _FACTS:
                return func(empty)
            if name in ("shape", "size", "numel", "__len__"):
                return func(empty.new_empty(()).expand(source.shape), *rest, **kwargs)
            if name == "requires_grad":
                return source.requires_grad
            if name == "_base":
                return None
            if name == "register_hook" and source.requires_grad and rest:
                handle = RemovableHandle(source.hooks)
                source.hooks[handle.id] = rest[0]
                return handle
            if name in _COPIES and (like := func(empty, *rest, **kwargs)).is_floating_point():
                return self if like is empty else _copy(source, like)
        return func(*_read(args), **{key: _read(x) for key, x in kwargs.items()})


def _copy(source: Source, like: Tensor) -> LazyLogits:
    requires_grad = source.requires_grad and torch.is_grad_enabled()
    hooks = source.hooks if requires_grad else OrderedDict()
    copy = like.new_full((), math.nan).expand(source.shape).as_subclass(LazyLogits)
    copy.source = Source(*source[:5], requires_grad, hooks, (*source.casts, like), _in_function(source))
    copy.computed = None
    return copy


def lazy_logits(hidden: Tensor, head: Any, criterion: Criterion, like: Tensor) -> LazyLogits:
    """criterion.squashed(head(hidden)), with the dtype and device of the empty tensor `like`."""
    layer = [x for x in (head.weight, head.bias) if x is not None]
    columns, learns = [x.clone() for x in _columns(layer)], any(x.requires_grad for x in (hidden, *layer))
    return _copy(Source(hidden, layer, columns, gemm_dtype(hidden), criterion, learns, OrderedDict()), like)
