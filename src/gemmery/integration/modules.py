"""Layers that call gemmery. They run as the plain layers while traced, and where gemmery would not win."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes, foresight, inductor
from gemmery.integration.addmm import addmm, addmm_after, saves_as_pytorch
from gemmery.ops import checkpoints, dispatch, linear_node, operator, options, training
from gemmery.ops.dispatch import PLAIN_TYPES, may_run_own
from gemmery.ops.operation import Inputs, Settings
from gemmery.ops.options import check_choice, current_options
from gemmery.ops.pointwise import ACTIVATE
from gemmery.planner import ahead, policy, stored
from gemmery.runtime import torch_private
from gemmery.runtime.device import capturing
from gemmery.runtime.torch_private import autocasting, jit_tracing, tf32_allowed
from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS

# Takes x, the weight and the bias. None leaves the layer to its `forward`.
Way = Callable[[Any, Any, Any], Tensor | None]

_DTYPES = frozenset(getattr(torch, name) for name in dtypes.FLOATS)
_PLAIN_OR_NONE = (*PLAIN_TYPES, type(None))
_MOVED: Any = object()  # in place of a parameter that is no longer one
_LINEAR = {name: Settings("linear", activation=name) for name in (None, *ACTIVATIONS)}
_GATED = {name: Settings("gated_linear", activation=name) for name in (None, *ACTIVATIONS)}

_foreseen: set[tuple[Any, ...]] = set()


def ordinary(x: Any) -> bool:
    """Whether this is a dense floating-point tensor and nothing more."""
    return type(x) in PLAIN_TYPES and x.dtype in _DTYPES and x.layout == torch.strided and not x.is_nested


def observed(module: nn.Module) -> bool:
    """Whether skipping this module's call would skip a hook, or a `forward` that was put on it."""
    found = torch_private.hooked(module) or "forward" in module.__dict__
    return found if torch.compiler.is_dynamo_compiling() else checkpoints.as_at_first(id(module), found)


def tracing_model() -> bool:
    """Whether a compiler, tracer or mode is to see the plain layers. Dynamo's graph is rewritten later."""
    if torch.compiler.is_dynamo_compiling():
        return inductor.take_this_graph(options.open_blocks)
    return operator.is_tracing_apart()


def sees_plain_layers() -> bool:
    """The same for layers that may be fused, whose steps must be the same in both passes of a checkpoint."""
    compiling = torch.compiler.is_dynamo_compiling()
    return tracing_model() and (compiling or not torch_private.saved_tensors_are_hooked())


def _minds_host() -> bool:
    """A graph pays for the host only once, and a lockfile's plans always run."""
    return current_options().by_default and not (capturing() or stored.locked())


def _least_rows(x: Tensor, weight: Tensor, alone: bool) -> float:
    on_tensor_cores = x.dtype != torch.float32 or autocasting() or tf32_allowed()
    return policy.least_trained_rows(weight.shape, on_tensor_cores, alone)


def is_left(x: Any, weight: Any, alone: bool = False) -> bool:
    """Whether a layer stays on PyTorch if it trains. Most do, by their size, so this comes first."""
    if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or x.is_nested or jit_tracing():
        return True
    return x.shape[:-1].numel() < _least_rows(x, weight, alone) and _minds_host()


def _is_left_in_training(layer: Any, x: Any, activation: Any, up: Any, down: Any) -> bool:
    """A frozen layer in training mode counts too: its lengths change as the others' do."""
    weight = layer._parameters.get("weight")
    if type(weight) not in PLAIN_TYPES or not (layer.training or _need_grad([x, weight])):
        return False
    if type(x) not in PLAIN_TYPES or x.is_nested or jit_tracing():
        return True
    least_rows = _least_rows(x, weight, not activation)
    rows = x.shape[:-1].numel()
    if (
        rows * ahead.GROWTH >= least_rows
        and (key := (weight.shape, x.dtype, x.device, activation)) not in _foreseen
    ):
        _foreseen.add(key)
        _foresee(layer, x, math.ceil(least_rows), activation, up, down)
    return rows < least_rows and _minds_host()


def _on_meta(layer: Any, rows: int, dtype: torch.dtype) -> foresight.Layer | None:
    weight: Any = classes.has(layer, Projection) and layer._parameters.get("weight")
    if not ordinary(weight) or weight.ndim != 2:
        return None
    b = torch.empty(weight.shape, dtype=dtype, device="meta")
    b = b if is_by_columns(layer) else b.t()
    bias = None if layer._parameters.get("bias") is None else b.new_empty(b.shape[1])
    return foresight.Layer(b.new_empty(rows, len(b)), b, bias, weight.requires_grad)


def _foresee(layer: Any, x: Tensor, rows: int, activation: str | None, up: Any, down: Any) -> None:
    """Compiles the kernels for batches on either side of the threshold, which is at these rows."""
    dtype, waits = _autocast_dtype(x) or x.dtype, x.shape[:-1].numel() >= rows
    with torch_private.untraced():
        first, second = (_on_meta(each, rows, dtype) for each in (layer, down))
    # The layer's own call will say what is wrong with it.
    with torch_private.untraced(), contextlib.suppress(TypeError, ValueError):
        if first and activation and training.fuses(activation, dtype, up is not None):
            foresight.compile_for(
                [*foresight.fused(activation, first, up is not None, second)], x.device, waits
            )
        elif first and _least_rows(x, first.b, alone=True) <= rows:
            calls = [call for each in (first, second) if each for call in foresight.alone(each)]
            foresight.compile_for(calls, x.device, waits)
    for each, like in ((layer, first), (down, second)) if waits and activation and _minds_host() else ():
        if like and each.training:
            takes_node(x, each.weight, not is_by_columns(each), each.bias)


def repeats_with_gradients(layer: Any) -> bool:
    """Whether this may be the first pass of a reentrant checkpoint, which is to round as the second does."""
    return layer.training and torch_private.in_autograd_function()


def _autocast_dtype(x: Any) -> torch.dtype | None:
    """What autocast has a GEMM of x run in, if it is on."""
    if not (autocasting() and isinstance(x, Tensor)) or x.is_meta:
        return None
    device_type = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _narrows(x: Tensor | None, dtype: torch.dtype | None) -> bool:
    return x is not None and dtype is not None and x.dtype not in (dtype, torch.float64)


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast keeps its copy of a parameter and hands it to einsum. This einsum returns a view of it."""
    return torch_private.einsum("...", (x,)) if x.requires_grad and x.is_leaf else x.to(dtype)


def is_by_columns(layer: nn.Module) -> bool:
    """Whether a projection's weight has a column for each output, and not a row."""
    return not isinstance(layer, nn.Linear)


def is_conv1d(cls: type) -> bool:
    """Transformers is recognised without importing it."""
    return (cls.__name__, cls.__module__) == ("Conv1D", "transformers.pytorch_utils")


def layer_class(module: nn.Module) -> type | None:
    """nn.Linear or Conv1D, if the module is one."""
    known = (cls for cls in type(module).__mro__ if cls is nn.Linear or is_conv1d(cls))
    return None if classes.has(module, Projection) else next(known, None)


def _as_call(
    tensors: list[Any], activation: str | None, gated: bool, by_columns: bool
) -> tuple[Settings, Inputs]:
    """`tensors` are the input, the weight, and the bias or the second weight."""
    x, weight, third = tensors
    if by_columns:
        weight, third = weight.t(), third.t() if gated else third
    if gated:
        return _GATED[activation], (x, weight, third)
    return _LINEAR[activation], (x, weight, None, None, None, None, third)


def _multipliable(tensors: list[Any], gated: bool, by_columns: bool) -> bool:
    """Operands that do not fit go to PyTorch, so that the error is PyTorch's own."""
    x, weight, third = tensors
    if weight.ndim != 2 or x.shape[-1] != weight.shape[not by_columns]:
        return False
    if third is not None and third.shape != (weight.shape if gated else (weight.shape[by_columns],)):
        return False
    return all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in (weight, third))


def _tensors(layer: Any, x: Any, up: Any) -> list[Any] | None:
    """The input, the weight, and the bias or the second weight, unless the two layers differ too much."""
    # They may have been quantised, sharded or parametrized since the layer was made.
    parameters = layer._parameters
    weight, bias = parameters.get("weight", _MOVED), parameters.get("bias", _MOVED)
    if up is None:
        return [x, weight, bias]
    unbiased = bias is None and up._parameters.get("bias", _MOVED) is None
    alike = unbiased and is_by_columns(up) == is_by_columns(layer)
    return [x, weight, up._parameters.get("weight", _MOVED)] if alike else None


def _are_ordinary(tensors: list[Any]) -> bool:
    x, weight, third = tensors
    return ordinary(x) and x.ndim > 0 and ordinary(weight) and (third is None or ordinary(third))


def _need_grad(tensors: list[Any]) -> bool:
    for x in tensors:  # noqa: SIM110  (`any` would take a layer that is left a microsecond more)
        if getattr(x, "requires_grad", False) is True:  # a proxy of torch.fx has no truth value
            return True
    return False


def _operands(tensors: list[Any], gated: bool, by_columns: bool) -> list[Any] | None:
    """The tensors as autocast gives them to a GEMM, if they can be multiplied."""
    dtype: Any = _autocast_dtype(tensors[0])
    if not tensors[0].is_cuda and any(_narrows(x, dtype) for x in tensors):
        return None
    cast = [_narrowed(x, dtype) if _narrows(x, dtype) else x for x in tensors]
    return cast if _multipliable(cast, gated, by_columns) else None


@functools.cache
def _offer(settings: Settings, dtype: Any) -> dispatch.Offer:
    """For layers in inference, under autocast to this dtype. Only a call's first time pays for the checks."""

    def prepare(inputs: Inputs, _: object) -> dispatch.Call:
        tensors, gated = [*inputs[:2], inputs[-1]], settings.function == "gated_linear"
        if not (_are_ordinary(tensors) and may_run_own(inputs[0].device, current_options())):
            return dispatch.declined
        like = tensors
        if narrows := dtype and any(_narrows(x, dtype) for x in tensors):
            like = [torch.empty_like(x, dtype=dtype) if _narrows(x, dtype) else x for x in tensors]
        if (narrows and not inputs[0].is_cuda) or not _multipliable(like, gated, False):
            return dispatch.declined
        if narrows and not gated and getattr(tensors[2], "dtype", None) == torch.float32:
            like[2] = tensors[2]  # the epilogue adds it as it is, which saves a launch
        _, stand_ins = _as_call(like, None, gated, False)
        declines = bool(dtype) or settings == _LINEAR[None]
        call = dispatch.prepare(settings, stand_ins, None, declines, True, None if narrows else prepare)
        narrowed = [i for i, x in enumerate(inputs) if x is not stand_ins[i]]
        if call is dispatch.declined or not narrowed:
            return call

        def casting(inputs: Inputs, *rest: Any) -> Tensor:
            cast = list(inputs)
            for i in narrowed:
                cast[i] = _narrowed(cast[i], dtype)
            return call(cast, *rest)

        return casting

    return prepare


def _may_take(x: Tensor) -> bool:
    return not tracing_model() and may_run_own(x.device, current_options())


def project(layer: Any, x: Any, activation: str | None = None, up: Any = None) -> Tensor | None:
    """activation(layer(x)), times up(x) if given, in one call. None where the layers must run as they are."""
    if torch.compiler.is_dynamo_compiling():
        tracing_model()  # marks the graph for gemmery's Inductor pass
        return None
    learning = torch.is_grad_enabled()
    if up is None and isinstance(layer, nn.Linear) and not (learning or repeats_with_gradients(layer)):
        # The commonest call. Between a model's kernels Python runs cold, so every frame counts.
        parameters: Any = layer._parameters
        weight, bias = parameters.get("weight", _MOVED), parameters.get("bias", _MOVED)
        offer = _offer(_LINEAR[activation], _autocast_dtype(x) if autocasting() else None)
        y = dispatch.repeat(offer, (x, weight, None, None, None, None, bias), None, 1, 1)
        if y is None and activation is None:  # its `forward` takes as long to find these as asking took
            return F.linear(x, weight, bias)
        if y is not NotImplemented:
            return y
    paired = learning and torch_private.saved_tensors_are_hooked() and ordinary(x) and not saves_as_pytorch(x)
    if (
        not paired
        and (learning or repeats_with_gradients(layer))
        and (way := small(layer, x, activation, up))
    ):
        return way(x, layer._parameters.get("weight"), layer._parameters.get("bias"))
    if (tensors := _tensors(layer, x, up)) is None:
        return None
    call = tensors, activation, up is not None, not isinstance(layer, nn.Linear)
    if paired:
        return checkpoints.fused_alike(_under_autograd, *call)
    return _under_autograd(*call) if learning else _inferred(*call)


class Projection(classes.Shortcut):
    """x @ weight.T + bias"""

    shortcut: Any = project
    fused: Any = project


Conv1DProjection = Projection  # pickles name it


def _inferred(tensors: list[Any], activation: str | None, gated: bool, by_columns: bool) -> Tensor | None:
    if by_columns and not _are_ordinary(tensors):
        return None
    settings, inputs = _as_call(tensors, activation, gated, by_columns)
    offer = _offer(settings, _autocast_dtype(tensors[0]) if autocasting() else None)
    if (y := dispatch.repeat(offer, inputs, None, 1, 1)) is not NotImplemented:
        return y
    if not operator.is_tracing():
        return dispatch.run(offer, inputs, None, 1, 1)
    cast = _are_ordinary(tensors) and _may_take(tensors[0]) and _operands(tensors, gated, by_columns)
    return operator.run(*_as_call(cast, activation, gated, by_columns)) if cast else None  # for `record`


def _under_autograd(
    tensors: list[Any], activation: str | None, gated: bool, by_columns: bool
) -> Tensor | None:
    if not _need_grad(tensors):
        return _inferred(tensors, activation, gated, by_columns)
    x, weight, _ = tensors
    if activation or gated or is_left(x, weight, alone=True) or not (_are_ordinary(tensors) and _may_take(x)):
        return None
    cast = _operands(tensors, False, by_columns)
    return None if cast is None else addmm(cast[2], cast[0], cast[1] if by_columns else cast[1].t())


def _for_training(layer: Any, x: Any, up: Any = None) -> list[Any] | None:
    """The operands of layers whose calls may be skipped, with the weights by columns."""
    tensors = _tensors(layer, x, up)
    if not (tensors and _need_grad(tensors)) or is_left(x, tensors[1]):
        return None
    skippable = all(_fuser(m) is Projection.fused for m in (layer, up) if m is not None)
    if not (skippable and _are_ordinary(tensors) and _may_take(x)):
        return None
    if (cast := _operands(tensors, up is not None, is_by_columns(layer))) is None or is_by_columns(layer):
        return cast
    return [cast[0], cast[1].t(), cast[2] if up is None else cast[2].t()]


def trained(layer: Any, x: Any, activation: str, up: Any, down: Any) -> Tensor | None:
    """`fused` and then any `down`, in training. The derivative joins down's backward GEMM."""
    return (
        checkpoints.fused_alike(_trained, layer, x, activation, up, down) if torch.is_grad_enabled() else None
    )


def _trained(layer: Any, x: Any, activation: str, up: Any, down: Any) -> Tensor | None:
    first = _for_training(layer, x, up)
    if not (kept := first and training.keep(activation, first[0], first[1], first[2], up is not None)):
        return None
    if second := down is not None and _for_training(down, kept.output):
        y = addmm_after(second[2], kept, second[1])
        return y.view(*x.shape[:-1], y.shape[1])
    return kept.shaped_like(x) if down is None else down(kept.shaped_like(x))


def _fuser(layer: Any) -> Any:
    """Its `fused`, unbound, if it is a projection whose call may be skipped."""
    kind = classes.kind_of(layer)
    return kind.fused if issubclass(kind, Projection) and not observed(layer) else None


def fused(layer: Any, x: Any, activation: str, up: Any = None) -> Tensor | None:
    """`project`, for layers whose own calls it would skip."""
    fuser = _fuser(layer)
    return fuser(layer, x, activation, up) if fuser and (up is None or _fuser(up)) else None


def takes_node(x: Tensor, weight: Tensor, transposed: bool, bias: Any) -> bool:
    """Whether a layer that `is_left` in training runs as `linear_node.linear`."""
    dtype = x.dtype
    if autocasting() and x.is_cuda and dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    bias_dtype = None if bias is None else bias.dtype if bias.dtype == torch.float32 else dtype
    rows = x.shape[:-1].numel()
    return linear_node.takes(
        rows, weight.shape, dtype, x.device, transposed, bias_dtype, weight.requires_grad
    )


def _by_own_forward(*_: Any) -> None:
    return None


def _casting(way: Way, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any) -> Way:
    """`way` after autocast's casts. The epilogue adds a float32 bias as it is, which saves a launch."""
    casts_x, casts_weight = _narrows(x, dtype), _narrows(weight, dtype)
    casts_bias = _narrows(bias, dtype) and bias.dtype != torch.float32

    def casting(x: Tensor, weight: Tensor, bias: Any) -> Tensor | None:
        x, bias = x.to(dtype) if casts_x else x, bias.to(dtype) if casts_bias else bias
        return way(x, _narrowed(weight, dtype) if casts_weight else weight, bias)

    return casting


def _choose_way(layer: Any, x: Any, activation: str | None, up: Any, down: Any) -> Way | None:
    if not _is_left_in_training(layer, x, activation, up, down):
        return None
    weight, bias = layer._parameters["weight"], layer._parameters.get("bias", _MOVED)
    if activation or not ordinary(x) or type(bias) not in _PLAIN_OR_NONE or jit_tracing():
        return _by_own_forward
    transposed, dtype = not is_by_columns(layer), _autocast_dtype(x)
    fits = layer.training and x.is_contiguous() and (dtype or bias is None or bias.dtype == x.dtype)
    if not (fits and takes_node(x, weight, transposed, bias)):
        return F.linear if transposed else _by_own_forward
    way = linear_node.linear if transposed else linear_node.addmm
    return _casting(way, dtype, x, weight, bias) if dtype else way


@functools.cache
def _question(*facts: Any) -> Callable[..., Any]:
    """Stands in for an offer, since under autocast `dispatch.recall` takes nothing else."""
    return functools.partial(_by_own_forward)


def small(layer: Any, x: Any, activation: str | None = None, up: Any = None, down: Any = None) -> Way | None:
    """How a layer in training is to run, if it is too small for the general path.

    Choosing takes half as long as PyTorch's whole layer, so the call path's guard remembers the choice.
    """
    inputs = x, layer._parameters.get("weight"), layer._parameters.get("bias", _MOVED)
    question = layer.training and _question(layer.__class__, activation, autocasting() and _autocast_dtype(x))
    if (way := dispatch.recall(question, inputs, None) if question else NotImplemented) is NotImplemented:
        way = _choose_way(layer, x, activation, up, down)
        if question and not (operator.is_tracing() or capturing()):
            with torch.no_grad():
                if key := dispatch.key_of(question, inputs, None):
                    dispatch.remember(key, _unless_captured(way, x.device))
    return checkpoints.as_at_first((id(layer), activation), way)


def _unless_captured(way: Way | None, device: torch.device) -> dispatch.Call:
    """A prepared call that gives the way. The default stream is never captured."""
    if device.type != "cuda":
        return lambda *_: way
    stream, index = torch_private.raw_stream, device.index
    return lambda *_: NotImplemented if stream(index) and capturing() else way


class Linear(Projection, nn.Linear):
    """`torch.nn.Linear`, through gemmery.

    Args:
        in_features, out_features, bias, device, dtype: as in `torch.nn.Linear`.

    Example:
        >>> y = gemmery.nn.Linear(32, 64)(torch.randn(8, 32))
    """

    def forward(self, input: Tensor) -> Tensor:
        y = self.shortcut(input)
        return super().forward(input) if y is None else y


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)), with the names of Llama's MLP and no biases.

    Args:
        hidden_size: the width of the input and of the output.
        intermediate_size: the width of the gate.
        activation: as in `gemmery.linear`.
        device, dtype: of the weights.

    Example:
        >>> y = gemmery.nn.GatedMLP(32, 64)(torch.randn(8, 32))
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, tuple(ACTIVATIONS))
        self.activation = activation
        self.gate_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, False, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        tracing = sees_plain_layers()
        if not tracing and (y := trained(gate, x, self.activation, up, self.down_proj)) is not None:
            return y
        if tracing or (hidden := fused(gate, x, self.activation, up)) is None:
            hidden = ACTIVATE[self.activation](gate(x)) * up(x)
        return self.down_proj(hidden)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
