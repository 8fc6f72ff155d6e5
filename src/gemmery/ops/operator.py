"""Each operation as a PyTorch operator, for calls under `torch.compile`, `vmap` or a dispatch mode.

An operator's wrappers cost several times the host time of the call itself, so the other calls go straight to
`dispatch`, or by way of autograd alone. The dense operations share `torch.ops.gemmery.run`.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from gemmery.ops import arrays, checkpoints, compiled, dispatch
from gemmery.ops.autocast import NARROWABLE, autocast_dtype
from gemmery.ops.operation import BY_FUNCTION, Backward, Inputs, Operation, Settings, unpack
from gemmery.ops.options import Using, current_options
from gemmery.ops.product import OPERATIONS
from gemmery.runtime import torch_private
from gemmery.runtime.torch_private import (
    as_base,
    autocasting,
    dispatch_mode_count,
    in_forward_mode,
    is_traced,
    jit_tracing,
)

Kind = TypeVar("Kind", bound=type[Operation])

_SETTINGS = "str function, ScalarType? out_dtype, str? precision, str? activation, bool has_alpha"
_library = torch.library.Library("gemmery", "FRAGMENT")
_operators: dict[str, Any] = {}
_eager: dict[str, Callable[..., Any]] = {}  # each operator with its derivative, but without the dispatcher
_is_compiling = torch.compiler.is_dynamo_compiling


def is_tracing() -> bool:
    """Whether a compiler, a transform, a tracer or a mode is looking at this thread's calls."""
    return _is_compiling() or is_traced()


def only_recording() -> bool:
    """Whether the only active mode is `gemmery.record`, which must see a call before it is decomposed."""
    modes = torch_private.dispatch_modes()
    return bool(modes) and all(hasattr(mode, "workload") for mode in modes)


def is_tracing_apart() -> bool:
    """Whether a tracer is to see separate GEMMs and activations. `gemmery.record` sees what would run."""
    return _is_compiling() or (is_traced() and not only_recording())


def run(
    settings: Settings,
    inputs: Inputs,
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    *more: float,
) -> Any:
    """Where every call of the API starts. It takes all of the operation's SCALARS."""
    if not _is_compiling():
        result = dispatch.repeat(settings, inputs, out, alpha, beta, *more)
        if result is not NotImplemented:
            return result
    eager = not is_tracing()
    if eager and not autocasting():
        result = dispatch.run(settings, inputs, out, alpha, beta, *more)
        if result is not None:
            return result

    kind = BY_FUNCTION[settings.function]
    if not _is_compiling() and not _are_tensors(*inputs, out):
        if any(map(arrays.is_array, (*inputs, out))):
            return arrays.run_on_arrays(run, settings, inputs, out, alpha, beta)
        Operation.of(settings, inputs, out)  # says what is wrong
    settings, inputs = as_autocast(settings, inputs, out)
    args = *inputs, *[None] * (len(kind.INPUTS) - len(inputs)), alpha, beta, *more, *settings
    if out is None and not _is_compiling():
        if (
            settings.activation
            and (result := checkpoints.fused_alike(_trained, settings, inputs)) is not None
        ):
            return result
        own_derivative = eager and _needs_own_derivative(inputs[0].device)
        if own_derivative and (result := _eager[kind.OPERATOR](*args)) is not None:
            return result

    if not _is_compiling():
        operation = Operation.of(settings, inputs, out)
        if _better_left_to_pytorch(operation):
            with torch_private.no_autocast():
                result = operation.pytorch(current_options(), traced=True).compute(inputs, alpha, beta, *more)
            if kind.SEVERAL:
                return tuple(x.contiguous() for x in result)
            return result.contiguous() if out is None else out.copy_(result)
    result = _operators[kind.OPERATOR](*args)
    if out is None:
        return tuple(result) if kind.SEVERAL else result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(f"gemmery.{settings.function}: out does not have the result's shape and dtype")
    return out.copy_(result)


def _are_tensors(first: Any, *optional: Any) -> bool:
    return isinstance(first, Tensor) and all(x is None or isinstance(x, Tensor) for x in optional)


def _trained(settings: Settings, inputs: Inputs) -> Tensor | None:
    if is_tracing() or not dispatch.may_run_own(inputs[0].device, current_options()):
        return None
    return BY_FUNCTION[settings.function].in_training(settings, inputs)


def _needs_own_derivative(device: torch.device) -> bool:
    """A checkpoint's two passes must save the same tensors, though their options may differ."""
    return dispatch.may_run_own(device, current_options()) or torch_private.saved_tensors_are_hooked()


def _better_left_to_pytorch(operation: Operation) -> bool:
    """Its own kernels would run anyway, or the operator has no rule for what surrounds the call."""
    plain = all(type(x) in dispatch.PLAIN_TYPES for x in operation.inputs.values())
    if plain and not (_needs_own_derivative(operation.device) or only_recording()):
        return True
    foreign = not (plain or torch.compiler.is_compiling() or dispatch_mode_count())  # such as DTensor
    return foreign or torch_private.transformed_beyond_vmap() or in_forward_mode() or jit_tracing()


def as_autocast(settings: Settings, inputs: Inputs, out: Tensor | None) -> tuple[Settings, Inputs]:
    """As `torch.addmm` does. A float32 residual keeps its dtype and gives it to the result, as `+` would."""
    kind = BY_FUNCTION[settings.function]
    if out is not None or not kind.IS_PRODUCT or (dtype := autocast_dtype(inputs[0])) is None:
        return settings, inputs
    cast = list(inputs)
    for i, x in enumerate(inputs):
        role = kind.INPUTS[i]
        if x is None or x.dtype not in NARROWABLE or not kind.follows_autocast(role):
            continue
        if role == "residual" and x.dtype == torch.float32:
            settings = Settings(settings.function, settings.out_dtype or torch.float32, *settings[2:])
        elif inputs[0].itemsize > 1:
            cast[i] = x.to(dtype)
    return Settings(settings.function, settings.out_dtype, None, *settings[3:]), cast


def recomputed(forward: Any, inputs: dict[str, Any], wanted: Collection[str], grad: Any) -> dict[str, Tensor]:
    """The wanted inputs' gradients, by running `forward(inputs)` again under autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without views, a gradient would include paths through other inputs, as a tied head's does through x.
        views = [inputs[role].view_as(inputs[role]) for role in wanted]
        result = forward(inputs | dict(zip(wanted, views, strict=True)))
        found = torch.autograd.grad(result, views, grad, create_graph=create_graph)
    return dict(zip(wanted, found, strict=True))


def _compute(*args: Any) -> Any:
    settings, inputs, scalars = unpack(args)
    with torch_private.no_autocast(), torch.set_grad_enabled(False):
        result = dispatch.run(settings, inputs, None, *scalars)
    if result is None:
        return None
    return tuple(map(as_base, result)) if isinstance(result, tuple) else as_base(result)


def _describe(*args: Any) -> Any:
    operation = Operation.of(*unpack(args)[:2])
    compiled.lower_directly(operation.OPERATOR)  # a compiler may be asking
    layouts = zip(operation.shapes, operation.result_dtypes, strict=True)
    results = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts]
    return results if operation.SEVERAL else results[0]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.settings, tensors, ctx.scalars = unpack(inputs)
    kind = BY_FUNCTION[ctx.settings.function]
    given = kind.by_role(tensors)
    wanted = [role for role, x in given.items() if x.requires_grad]
    if kind.RESULTS:
        given |= dict(zip(kind.RESULTS, output, strict=False))
        ctx.set_materialize_grads(False)
    ctx.kept, ctx.blanks = kind.saved(ctx.settings, given, wanted), kind.blanks(given)
    ctx.save_for_backward(*map(given.get, ctx.kept))
    ctx.options = current_options()  # the backward pass may come after an `options` block has ended


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    kind = BY_FUNCTION[ctx.settings.function]
    inputs = ctx.blanks | dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
    wanted = list(itertools.compress(kind.INPUTS, ctx.needs_input_grad))

    def gradients(*grads: Any) -> list[Tensor | None]:
        grad = grads if kind.SEVERAL else grads[0]
        found = kind.gradients(Backward(ctx.settings, inputs, ctx.scalars, grad, wanted))
        return [found[role] if role in wanted else None for role in kind.INPUTS]

    given = grads[0] if isinstance(grads[0], (list, tuple)) else grads
    with Using(ctx.options), torch_private.no_autocast():
        found = torch_private.for_each_gradient(gradients, *given)
    return *found, *[None] * (len(ctx.scalars) + len(ctx.settings))


def _vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
    settings, inputs, scalars = unpack(args)
    kind, size = BY_FUNCTION[settings.function], info.batch_size
    mapped = dict(zip(kind.INPUTS, dims, strict=False))
    stacks = {
        role: x[None] if (dim := mapped[role]) is None else x.movedim(dim, 0)
        for role, x in kind.by_role(inputs).items()
    }
    one = kind(settings, {role: x.new_empty(()).expand(x.shape[1:]) for role, x in stacks.items()})
    operator = _operators[kind.OPERATOR]
    if (lifted := one.vmapped(stacks, size)) is not None:
        result = operator(*kind.in_order(lifted), *scalars, *settings._replace(function=kind.PROBLEM.op))
        return result.reshape(size, *one.shapes[0]), 0
    each = ({role: x[i % len(x)] for role, x in stacks.items()} for i in range(size))
    results = [operator(*kind.in_order(x), *scalars, *settings) for x in each]
    if not kind.SEVERAL:
        return torch.stack(results), 0
    return [torch.stack(parts) for parts in zip(*results, strict=True)], [0] * len(one.shapes)


def define(name: str, schema: str, compute: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """A new operator in `torch.ops.gemmery`. `describe` gives its results on meta tensors."""
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, compute, "CompositeExplicitAutograd")
    _library.impl(name, describe, "Meta")
    return getattr(torch.ops.gemmery, name).default


def composite(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """A new operator that Dynamo keeps whole, and whose function autograd and the later stages see."""
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.gemmery, name).default


def differentiable(operator: Any, compute: Any, remember: Any, backward: Any) -> Callable[..., Any]:
    """Registers an operator's derivative, and gives the same without the dispatcher's host time."""

    def forward(ctx: Any, *args: Any) -> Any:
        if (result := compute(*args)) is not None:  # it is None wherever `dispatch.run` gives that
            remember(ctx, args, result)
        return result

    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    # A profiler's trace calls it by the class's name.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(operator.name(), (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def _define(kind: type[Operation]) -> None:
    name, tensors = kind.OPERATOR, (f"Tensor? {role}" for role in kind.INPUTS)
    arguments = ", ".join((*tensors, *(f"float {scalar}" for scalar in kind.SCALARS), _SETTINGS))
    _operators[name] = define(name, f"({arguments}) -> Tensor{'[]' * kind.SEVERAL}", _compute, _describe)
    _eager[name] = differentiable(_operators[name], _compute, _remember, _backward)
    torch.library.register_vmap(_operators[name], _vmap, lib=_library)


def register(kind: Kind) -> Kind:
    """Makes an operation known to the call path, to PyTorch and to every tool."""
    OPERATIONS[kind.PROBLEM.op] = kind
    BY_FUNCTION.update(dict.fromkeys((*kind.FUNCTIONS, *kind.ALIASES, kind.PROBLEM.op), kind))
    if kind.OPERATOR not in _operators:
        _define(kind)
    return kind
