"""Every private name of PyTorch's that gemmery uses, apart from its compiler's."""

import atexit
import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

# Who is watching a call.
autocasting = torch._C._is_any_autocast_enabled
transforming = torch._C._are_functorch_transforms_active
dispatch_mode_count: Callable[[], Any] = torch._C._len_torch_dispatch_stack
jit_tracing = torch._C._is_tracing
FakeTensor = torch._subclasses.FakeTensor
_dispatch_mode_at = torch._C._get_dispatch_stack_at
_transforms = torch._C._functorch.get_interpreter_stack
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_ad_enabled = torch._C._is_fwd_grad_enabled
_forward_ad, _modules = vars(torch.autograd.forward_ad), vars(torch.nn.modules.module)
_thread = threading.local()
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_own_hooks = operator.itemgetter(*(f"_{name}" for name in _HOOKS))
_global_hooks = [_modules[f"_global_{name}"] for name in _HOOKS]


def in_forward_mode() -> bool:
    return _forward_ad["_current_level"] >= 0


FORWARD_MODE_LEVEL = _forward_ad, "_current_level"


def is_traced() -> bool:
    """By anything but Dynamo. All but forward mode show in the thread's dispatch keys, as autocast does."""
    return transforming() or dispatch_mode_count() or jit_tracing() or in_forward_mode()


def dispatch_keys_address() -> int:
    """Of the 16 bytes that hold this thread's included and excluded keys, or 0 if PyTorch hides them."""
    if not hasattr(_thread, "keys_at"):
        _thread.keys_at = 0
        with contextlib.suppress(OSError, ValueError):
            keys = ctypes.c_char.in_dll(ctypes.CDLL("libc10.so"), "_ZN3c104impl26raw_local_dispatch_key_setE")
            _thread.keys_at = ctypes.addressof(keys)
    return _thread.keys_at


def is_foreign_thread() -> bool:
    """Whether Python did not start it, as with autograd's."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def in_autograd_function() -> bool:
    """Its `forward` runs with forward-mode AD switched off, as otherwise only inference mode does."""
    return not (_forward_ad_enabled() or torch.is_inference_mode_enabled())


def dispatch_modes() -> list[Any]:
    return [_dispatch_mode_at(i) for i in range(dispatch_mode_count())]


def transformed_beyond_vmap() -> bool:
    return any(layer.key().name != "Vmap" for layer in _transforms() or ())


def saved_tensors_are_hooked() -> bool:
    """Activation checkpointing and offloading both work through such hooks."""
    return _saving_hooks(True) is not None


def place_in_checkpoint() -> tuple[dict[Any, Any], int, bool] | None:
    """A dict that both of its passes see, how many tensors this pass has saved, and whether it is the second.

    None unless the present hooks for saved tensors are those of `torch.utils.checkpoint`.
    """
    hooks: Any = _saving_hooks(True)
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if recomputing := "target_frame_ref" in cells:
        frame = cells["target_frame_ref"].cell_contents()
        position = frame.recomp_counter[cells["gid"].cell_contents]
    elif "frame" in cells:
        position = len((frame := cells["frame"].cell_contents).weak_holders)
    else:
        return None
    return vars(frame).setdefault("_gemmery", {}), position, recomputing


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A block that no dispatch mode or function transform sees."""
    with contextlib.ExitStack() as stack:
        if dispatch_mode_count():
            stack.enter_context(_python_dispatch._disable_current_modes())
        if transforming():
            stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        yield


def hooked(module: torch.nn.Module) -> bool:
    if torch.compiler.is_dynamo_compiling():  # it cannot trace the quick way
        return any([getattr(module, f"_{name}") for name in _HOOKS] + _global_hooks)
    return any(_own_hooks(module.__dict__)) or any(_global_hooks)


def global_forward_hooks() -> tuple[Any, ...]:
    return tuple(hook for hooks in _global_hooks[:2] for hook in hooks.values())


def forward_hooks(module: torch.nn.Module) -> tuple[Any, ...]:
    """Those that run before or after its `forward`."""
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values(), *global_forward_hooks()


# Where a backward pass is.
backward_node = torch._C._current_autograd_node
after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
version = operator.attrgetter("_version")
is_batched = torch._C._functorch.is_legacy_batchedtensor


def for_each_gradient(backward: Callable[..., Sequence[Any]], *grads: Any) -> Sequence[Any]:
    """backward(*grads), in a loop where `is_grads_batched` or `jacobian(vectorize=True)` has stacked them.

    Their tensors have no memory for a kernel to read, and lack many of PyTorch's views.
    """
    batched = [x for x in grads if x is not None and is_batched(x)]
    if not batched:
        return backward(*grads)
    # Asked for a level that it lacks, a tensor is repeated: here, zero times.
    level, size = next(
        (i, n) for i in range(1, 64) if (n := len(torch._remove_batch_dim(batched[0], i, 0, 0)))
    )
    stacks = [[None] * size if x is None else torch._remove_batch_dim(x, level, size, 0) for x in grads]
    results = zip(*(for_each_gradient(backward, *each) for each in zip(*stacks, strict=True)), strict=True)
    return [None if x[0] is None else torch._add_batch_dim(torch.stack(x), 0, level) for x in results]


def as_base(result: torch.Tensor) -> torch.Tensor:
    """For what an autograd function returns: were it a view, its caller could not change it in place."""
    return result if result._base is None else result.detach()


def assert_on_device(nonzero: torch.Tensor, message: str) -> None:
    """The host does not wait for a GPU, whose failure shows at a later call, as with PyTorch's own checks."""
    torch._assert_async(nonzero, message)


# GEMMs that have no public name.
int_mm, scaled_mm, addmm_activation = torch._int_mm, torch._scaled_mm, torch._addmm_activation

# Quicker ways to what a public function does.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # only GPU builds have these two
current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
set_grad_enabled = torch._C._set_grad_enabled
einsum = torch._C._VariableFunctions.einsum  # type: ignore[attr-defined]
increment_versions = torch._C._increment_version
_fp32_precision = torch._C._get_fp32_precision_getter


def untransformed_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, for callers that have ruled out `torch.func`."""
    return super(torch.autograd.Function, function).apply


def tf32_allowed() -> bool:
    """Either of PyTorch's two switches allows it, and NVIDIA's variable overrules both, as in cuBLAS."""
    return _fp32_precision("cuda", "matmul") == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


no_autocast = torch._C._DisableAutocast
no_function_modes = torch._C.DisableTorchFunction
no_subclass_functions = torch._C.DisableTorchFunctionSubclass


def inherited_local(key: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The getter and setter of a thread-local value, at first None, that autograd's threads inherit."""
    has, get, put = torch._C._is_key_in_tls, torch._C._get_obj_in_tls, torch._C._stash_obj_in_tls
    remove = getattr(torch._C, "_remove_obj_from_tls", None)  # PyTorch 2.11 lacks it

    def set_value(value: Any) -> None:
        if value is None and remove:
            remove(key)
            return
        box = [value]
        references = sys.getrefcount(box)
        put(key, box)
        if sys.getrefcount(box) == references:  # PyTorch 2.11 drops a reference that it never took
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))
        if not remove and threading.current_thread() is not threading.main_thread():
            _let_threads_end()

    return lambda: get(key)[0] if has(key) else None, set_value


@functools.cache
def _let_threads_end() -> None:
    """An ending thread needs the GIL to drop its value, and aborts the process if Python has shut down."""
    atexit.register(time.sleep, 0.02)


def overriding(key: str, kernels: dict[str, Callable[..., Any]]) -> object:
    """Puts these in place of ATen's kernels, until the result's last reference goes.

    `torch.library.Library` takes several times as long, and would refuse a program's own overrides meanwhile.
    """
    library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
    for overload, kernel in kernels.items():
        library.impl(overload, key, kernel, False)
    return library


# Capturing CUDA graphs.
def abandon_graph_pool(pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


# Watching operators.
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
schema_of = operator.attrgetter("_schema")


def run_composite(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """As the operators that it is made of. `decompose` might take a Python version, with other results."""
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_composite(overload: Any) -> bool:
    return overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def written(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that it changes."""
    formal = overload._schema.arguments
    given = dict(zip((x.name for x in formal), args, strict=False)) | kwargs
    return [given.get(x.name) for x in formal if x.is_write]


# Tensor subclasses.
wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def like_in_inference(x: torch.Tensor) -> Iterator[None]:
    """A block whose new tensors are inference tensors just if that one is."""
    if x.is_inference() == torch.is_inference_mode_enabled():
        yield
    else:
        with torch.inference_mode(x.is_inference()):
            yield
