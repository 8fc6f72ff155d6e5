"""The private names of PyTorch's compiler that gemmery uses. A missing one costs only speed.

Importing Inductor takes seconds, so nothing here does: `when_loaded` waits for the program to do it.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import wrapt

Function = TypeVar("Function", bound=Callable[..., Any])

_ENTRY = "torch._inductor.compile_fx"
_marked: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        message = f"gemmery does not know this PyTorch's compiler, so compiled code may be slower: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def when_loaded(install: Callable[[], None]) -> None:
    wrapt.register_post_import_hook(_optional()(lambda _: install()), _ENTRY)


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def as_constant(number: float) -> float:
    """Dynamo may have made it a symbol. The graph then holds for this value alone."""
    if not torch.compiler.is_dynamo_compiling():
        return number
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


compile_context = torch._guards.CompileContext.try_get
detect_fake_mode: Any = torch._guards.detect_fake_mode


def _compilation() -> Any:
    """An object that lasts from a frame's trace to the compilation of its backward pass."""
    return torch._guards.TracingContext.try_get()


def mark_compilation() -> None:
    if (current := _compilation()) is not None:
        _marked.add(current)


def compilation_is_marked() -> bool:
    return _compilation() in _marked


def writes_python() -> bool:
    """Whether the code that Inductor generates can call Python, as that of AOTInductor cannot."""
    from torch._inductor import config

    return not (config.cpp_wrapper or getattr(config, "fx_wrapper", False))


def add_last_pass(rewrite: Callable[[torch.fx.Graph], None], identity: Callable[[], str | None]) -> None:
    """Runs `rewrite` after Inductor's passes and the user's, whenever `identity` gives a cache key.

    A device's own pass leaves the user's settings alone, which `torch.compile(options=...)` would replace.
    """
    from torch._inductor.codegen import common
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Pass(CustomGraphModulePass):
        def __init__(self, before: Any) -> None:
            self.before = before

        def __call__(self, module: torch.fx.GraphModule) -> None:
            if self.before:
                self.before(module)
            if identity():
                rewrite(module.graph)

        def uuid(self) -> Any:
            return (self.before.uuid(), identity()) if self.before else identity()

    common.init_backend_registration()
    for device in ("cpu", "cuda", "xpu"):
        common.custom_backend_passes[device] = Pass(common.custom_backend_passes.get(device))


def lower_to_call(
    operator: Any, name: str, arguments: Callable[..., tuple[Sequence[Any], str] | None]
) -> None:
    """Makes Inductor's code call `name(*tensors, text)` for the operator, whose results are contiguous.

    `arguments` picks the tensors and the text from the node and its own. None keeps the operator.
    The code imports gemmery, since another program may load it.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    keep = lowering.fallback_handler(operator, add_to_fallback_set=False)

    class Call(ir.ExternKernelAlloc):
        def codegen(self, wrapper: Any) -> None:
            wrapper.add_import_once("import gemmery")
            super().codegen(wrapper)

    def layout(value: torch.Tensor) -> Any:
        sizes = ir.convert_shape_to_inductor(value.shape)
        return ir.FixedLayout(value.device, value.dtype, sizes, ir.FlexibleLayout.contiguous_strides(sizes))

    def lower(*args: Any) -> Any:
        if not writes_python() or (picked := arguments(V.graph.current_node, *args)) is None:
            return keep(*args)
        inputs = [ir.ExternKernel.realize_input(x) for x in picked[0]]
        value = V.graph.current_node.meta["val"]
        if isinstance(value, torch.Tensor):
            return ir.TensorBox.create(Call(layout(value), inputs, picked[1:], None, name))
        call = Call(ir.MultiOutputLayout(device=value[0].device), inputs, picked[1:], None, name)
        call.outputs = [ir.MultiOutput(layout(x), call, [(tuple, i)], True) for i, x in enumerate(value)]
        return [ir.TensorBox.create(x) for x in call.outputs]

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(operator)


def stride_forcer() -> Any:
    """The operator that makes Inductor write a tensor, in the order of the given strides."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Inductor's passes run in a mode that makes every new tensor a fake one."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def has_symbols(value: Any) -> bool:
    """Whether a node's fake value has a size, a stride or an offset that is a symbol."""
    if isinstance(value, (list, tuple)):
        return any(map(has_symbols, value))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return has_symbols((*value.shape, *value.stride(), value.storage_offset()))
    return isinstance(value, torch.SymInt)


def size_hint(size: Any) -> int | None:
    """The value that a size had in the trace, without a guard on it. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint
