"""Records the operators that a function runs, and refuses what would not repeat."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gemmery.integration.graphs import program
from gemmery.integration.graphs.program import Buffer, Node, Obstacle, View, leaves, without_dead_code
from gemmery.ops import autocast
from gemmery.runtime import torch_private

DRAWS = "the model draws random numbers, as dropout does before `model.eval()`"
_READS_ON_HOST = "the model reads a tensor's values on the host"
_OWN_KERNELS = "the model launches kernels that are not PyTorch operators"


class _NoPointers(TorchFunctionMode):
    """These methods reach a tensor's memory without an operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            raise Obstacle(_READS_ON_HOST)
        if func is Tensor.data_ptr:
            raise Obstacle(_OWN_KERNELS)
        return func(*args, **kwargs or {})


def _waits_for_gpu(op: Any, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor or op.__name__.startswith("index_put"):
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


def _changed(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if torch.Tag.inplace_view in op.tags:
        return []
    declared = torch_private.schema_of(op).arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    return leaves([given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write], Tensor)


class Recorder(torch_private.TorchDispatchMode):
    def __init__(self, device: torch.device, outputs: Iterable[Tensor]) -> None:
        """Of the tensors that exist already, only `outputs` may be changed."""
        super().__init__()
        self._device, self._nodes = device, list[Node]()
        self._buffers = WeakIdKeyDictionary()  # by storage
        self._outputs = {self._view(x).buffer for x in outputs}
        self._blank: set[Buffer] = set()  # allocated, and not yet written by any operator

    def record(self, function: Callable[[], Any]) -> list[Node]:
        with program.autocast(self._device, autocast.dtype_on(self._device.type)), _NoPointers(), self:
            function()
        nodes = without_dead_code(self._nodes)
        if any(node.buffers & self._blank for node in nodes):
            raise Obstacle(_OWN_KERNELS)
        return nodes

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records a function whole. It must depend only on its arguments, and change none of them."""
        with self.paused():
            return self._run(function, args, kwargs, [], autocast.dtype_on(self._device.type))

    def defer(self, result: Tensor, function: Callable[..., Tensor], *args: Any) -> None:
        """The same while `paused`, without running it. `result` is a new tensor that stands for its own."""
        self._nodes.append(Node(function, map_aggregate(args, self._view), {}, [self._result(result)]))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with torch_private.untraced(), torch_private.no_function_modes():
            yield

    def _view(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.is_conj() or x.is_neg() or x.layout != torch.strided:
            raise Obstacle("the model has a tensor that is more than its memory")
        if (storage := x.untyped_storage()) not in self._buffers:
            self._buffers[storage] = Buffer(x.device, x)
        return View.of(x, self._buffers[storage])

    def _result(self, x: Tensor) -> View | None:
        if (storage := x.untyped_storage()) in self._buffers:
            return None
        self._buffers[storage] = Buffer(x.device)
        return self._view(x)

    def _run(self, function: Any, args: Any, kwargs: Any, changed: list[Buffer], autocast: Any = None) -> Any:
        views = map_aggregate((args, kwargs), self._view)
        result = function(*args, **kwargs)
        tensors = leaves(result, Tensor)
        sources = {x.device for x in leaves((args, kwargs), Tensor)}
        if len(sources | {x.device for x in tensors}) > 1 and "copy" in getattr(function, "__name__", ""):
            raise Obstacle("the model copies a tensor between devices")
        results = [self._result(x) for x in tensors]
        if changed or any(results):
            self._nodes.append(Node(function, views[0], views[1], results, changed, autocast))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass runs the operators that it is made of
        if _waits_for_gpu(op, args):
            raise Obstacle(_READS_ON_HOST)
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__:
            raise Obstacle(DRAWS)
        with torch_private.no_function_modes():
            changed = [self._view(x).buffer for x in _changed(op, args, kwargs or {})]
            if any(x.given is not None and x not in self._outputs for x in changed):
                raise Obstacle("the model changes one of its own tensors")
            result = self._run(op, args, kwargs or {}, changed)
            self._blank.difference_update(changed)
            if "empty" in op.__name__ and result.numel():
                self._blank.add(self._view(result).buffer)
        return result
