"""Gives modules `Quantized` parameters, whose state is in the compressed-tensors format.

That has each matrix as a layer of its own, with a row for each output, however the module holds it.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from gemmery.integration.checks import ordinary
from gemmery.ops.quantized import checkpoints, updating, writing
from gemmery.ops.quantized.rounding import concatenated, stacked
from gemmery.ops.quantized.tensor import TRANSPOSED, Quantized
from gemmery.ops.quantized.weight import Packed
from gemmery.values.quantized import ROW_STEP

Layers = dict[str, Packed]  # by their names within a module, which end in a dot unless they are empty
MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_unwritten = contextvars.ContextVar("unwritten", default=False)


@contextlib.contextmanager
def unwritten() -> Iterator[None]:
    """A block in which a state dict has the parameters themselves, for tools that go by their names."""
    token = _unwritten.set(True)
    try:
        yield
    finally:
        _unwritten.reset(token)


def weights_of(module: Any) -> dict[str, Quantized]:
    """Those of its own parameters that are quantized."""
    return {name: x for name, x in module._parameters.items() if isinstance(x, Quantized)}


def scheme_of(module: nn.Module) -> str:
    """Empty unless it has such a parameter."""
    return " and ".join(dict.fromkeys(x.scheme for x in weights_of(module).values()))


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(x, Quantized) for x in model.parameters())


def _oriented(packed: Packed, transposed: bool) -> Any:
    return Quantized(packed).mT if transposed else Quantized(packed)


def hold(module: nn.Module, weights: Mapping[str, Packed], transposed: bool) -> None:
    """Makes these its parameters, or their transposes."""
    for name, packed in weights.items():
        setattr(module, name, nn.Parameter(_oriented(packed, transposed), requires_grad=False))
    add_hooks(module)


def add_hooks(module: nn.Module) -> None:
    if _write not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_write)
        module.register_load_state_dict_pre_hook(_read)


def _has_whole_steps(weight: Packed, rows: int) -> bool:
    """Whether its scales allow it to be cut, or joined to another, after this many rows."""
    return weight.scales is None or rows % (ROW_STEP if weight.four_bit else weight.scale_rows) == 0


def layers_of(module: Any) -> Layers:
    found, offloaded = {}, getattr(vars(module).get("_hf_hook"), "weights_map", None)  # by Accelerate
    for name, own in weights_of(module).items():
        weight = offloaded[name] if own.is_meta and offloaded is not None else own
        if weight.ndim == 2:
            found["" if name == "weight" else f"{name}."] = weight.packed
            continue
        n = weight.packed.shape[1]
        halves = name == "gate_up_proj" and module.is_concatenated and _has_whole_steps(weight.packed, n // 2)
        for i, matrix in enumerate(weight.packed.matrices):
            if halves:
                found[f"{i}.gate_proj."] = matrix.rows(0, n // 2)
                found[f"{i}.up_proj."] = matrix.rows(n // 2, n)
            else:
                found[f"{i}.{name}."] = matrix
    return found


def _side_by_side(gate: Packed, up: Packed) -> Packed:
    if not _has_whole_steps(gate, n := gate.shape[0]):
        raise ValueError(
            f"an expert's gate and up weights cannot be joined in {gate.scheme}, since each has {n} rows"
        )
    by_rows = [x if x.scales_n is None else replace(x, scales_n=x.scales_n.expand(n)) for x in (gate, up)]
    return concatenated(by_rows)


def assemble(shapes: Mapping[str, tuple[int, ...]], layers: Layers) -> dict[str, Packed]:
    """The reverse of `layers_of`, for a module with weights of these shapes."""
    left = {}
    for name, weight in layers.items():
        *index, last, _ = (name or "weight.").split(".")
        left[".".join((*index, MIXTRAL_NAMES.get(last, last)))] = weight

    def take(name: str) -> Packed:
        if name not in left:
            raise ValueError(f"the expert's layer {name} is missing or is not quantized")
        if left[name].order is not None:
            raise ValueError("experts whose columns are reordered (desc_act, actorder) are not supported")
        return left.pop(name)

    def expert(i: int, name: str) -> Packed:
        if name == "gate_up_proj" and f"{i}.{name}" not in left:
            return _side_by_side(take(f"{i}.gate_proj"), take(f"{i}.up_proj"))
        return take(f"{i}.{name}")

    found = {
        name: left.pop(name) if name in left else stacked([expert(i, name) for i in range(shape[0])])
        for name, shape in shapes.items()
    }
    if left:
        raise ValueError(f"the model has no place for the expert's layer {min(left)}")
    return found


def _write(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """All but float8 are repacked copies. They go to the CPU, since a GPU may have no room for them."""
    keys = [prefix + name for name in weights_of(module)]
    if _unwritten.get() or any(isinstance(state[key], nn.Parameter) for key in keys):  # by `keep_vars`
        return
    for key in keys:
        del state[key]
    for name, weight in layers_of(module).items():
        for part, x in writing.write(weight).items():
            state[prefix + name + part] = x if weight.scheme == "float8" or x.is_meta else x.cpu()


def _taken(state: dict[str, Any], start: str, old: Packed) -> Packed | None:
    """One layer, out of the state. A plain or a `Quantized` weight stays there, for `copy_`."""
    parts = [part for part in writing.WRITTEN if start + part in state]
    weight = state.get(f"{start}weight")
    if not parts or (parts == ["weight"] and (ordinary(weight) or isinstance(weight, Quantized))):
        return None
    new = checkpoints.read("compressed-tensors", {x: state.pop(start + x) for x in parts}, start[:-1])
    if new.shape != old.shape:
        raise ValueError(f"{start}weight has the shape {tuple(new.shape)} and not {tuple(old.shape)}")
    moved = new if old.codes.is_meta else new.map(lambda x: x.to(old.device))
    return replace(moved, dtype=old.dtype).with_activations(old.activations)


def _read(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    _: bool,
    missing: list[str],
    *__: Any,
) -> None:
    """Puts each weight into the state under its parameter's name."""
    present, weights = layers_of(module), weights_of(module)
    loaded = {name: new for name, old in present.items() if (new := _taken(state, prefix + name, old))}
    if not loaded:
        return
    missing += (f"{prefix}{name}weight_scale" for name in present if name not in loaded)
    for name, new in assemble({name: x.shape for name, x in weights.items()}, present | loaded).items():
        old = weights[name]
        fitted = new if metadata.get("assign_to_params_buffers") else updating.fitted(new, old.packed)
        if fitted is None:
            raise ValueError(
                f"{prefix}{name} is quantized to another scheme or other groups in the state dict "
                f"({new.scheme}) than in the model ({old.scheme}); load_state_dict(assign=True) replaces "
                "the model's tensors"
            )
        state[prefix + name] = _oriented(fitted, old.orientation == TRANSPOSED)
