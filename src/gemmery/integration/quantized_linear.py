"""Modules that hold quantized weights. Their state is in the compressed-tensors format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.modules import Projection, tracing_model
from gemmery.ops.gated import gated_linear
from gemmery.ops.gemm import linear
from gemmery.ops.quantized import writing
from gemmery.ops.quantized.weight import Quantized

Layers = dict[str, Quantized]  # matrices, by their names in a checkpoint
_PARTS = ("codes", "scales", "scales_n", "order")


class _Facts(NamedTuple):
    """What a weight has beside its tensors."""

    k: int
    dtype: torch.dtype
    activations: str | None


def _resampled(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else x[..., torch.arange(size, device=x.device) * x.shape[-1] // size]


def _copy(source: Quantized, target: Quantized, name: str) -> None:
    """A checkpoint may repeat a scale that is stored once, or the reverse."""
    old, new = target.tensors, source.tensors
    fits = source.scheme == target.scheme and old.keys() == new.keys()
    if fits and any(x.shape != old[part].shape for part, x in new.items()):
        new = {part: _resampled(x, old[part].shape[-1]) for part, x in new.items()}
        fitted = replace(source, **new)  # type: ignore[arg-type]
        pairs = zip(fitted, source, strict=True) if source.ndim == 3 else [(fitted, source)]  # type: ignore[call-overload]
        fits = all(torch.equal(*(x.dequantize(torch.float32) for x in pair)) for pair in pairs)
    if not fits:
        raise ValueError(
            f"{name} is quantized to another scheme or other groups in the state dict ({source.scheme}) than "
            f"in the model ({target.scheme}); load_state_dict(assign=True) replaces the model's tensors"
        )
    for part, x in new.items():
        old[part].copy_(x)


class Holder(nn.Module):
    """Keeps each weight's tensors as buffers, so that tools move them and compilers take them as static."""

    _held: dict[str, _Facts]

    def hold(self, name: str, weight: Quantized) -> None:
        self._parameters.pop(name, None)
        self._buffers.pop(name, None)
        self._held = vars(self).get("_held", {}) | {name: _Facts(weight.k, weight.dtype, weight.activations)}
        for part in _PARTS:
            self.register_buffer(f"{name}_{part}", getattr(weight, part), persistent=False)

    def held(self, name: str) -> Quantized:
        (k, dtype, activations), buffers = self._held[name], self._buffers
        return Quantized(k, dtype, *[buffers[f"{name}_{part}"] for part in _PARTS], activations)  # type: ignore[arg-type, call-arg]

    @property
    def scheme(self) -> str:
        return " and ".join(dict.fromkeys(self.held(name).scheme for name in self._held))

    def layers(self) -> Layers:
        """Each name ends in a dot, unless it is empty."""
        raise NotImplementedError

    def assemble(self, layers: Layers) -> dict[str, Quantized]:
        """The reverse of `layers`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A change of dtype must leave codes and scales as they are, so they go through it as integers."""
        own = (f"{name}_{part}" for name in self._held for part in _PARTS)
        floats = {key: x for key in own if (x := self._buffers[key]) is not None and x.is_floating_point()}
        for key, x in floats.items():
            self._buffers[key] = x.view(getattr(torch, f"int{8 * x.itemsize}"))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update({key: self._buffers[key].view(x.dtype) for key, x in floats.items()})  # type: ignore[union-attr]
        for name, facts in self._held.items():
            self._held[name] = facts._replace(dtype=fn(torch.empty(0, dtype=facts.dtype, device="cpu")).dtype)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """All but float8 are repacked copies. They go to the CPU, since a GPU may have no room for them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self.layers().items():
            for part, x in writing.write(weight).items():
                destination[prefix + name + part] = x if weight.scheme == "float8" or x.is_meta else x.cpu()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Copies into the same memory, which a captured graph may read, unless it is asked to assign."""
        present, loaded, read = self.layers(), {}, set()
        for name, old in present.items():
            start = prefix + name
            tensors = {part: state[start + part] for part in writing.WRITTEN if start + part in state}
            read |= {start + part for part in tensors}
            if not tensors:
                missing.append(f"{start}weight_scale")
                continue
            new = Quantized.from_checkpoint("compressed-tensors", tensors, start[:-1])
            if new.shape != old.shape:
                raise ValueError(f"{start}weight has the shape {tuple(new.shape)} and not {tuple(old.shape)}")
            moved = new if old.codes.is_meta else new.to(old.device)
            loaded[name] = replace(moved, dtype=old.dtype, activations=old.activations)
        for name, weight in self.assemble(present | loaded).items() if loaded else ():
            if metadata.get("assign_to_params_buffers"):
                self.hold(name, weight)
            else:
                _copy(weight, self.held(name), prefix + name)
        others = {key: x for key, x in state.items() if key not in read}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)


class QuantizedLinear(Holder, Projection, nn.Linear):
    """`nn.Linear` with a frozen `Quantized` weight."""

    was_conv1d = False

    @property
    def weight(self) -> Quantized:  # type: ignore[override]
        return self.held("weight")

    def layers(self) -> Layers:
        return {"": self.weight}

    def assemble(self, layers: Layers) -> dict[str, Quantized]:
        return {"weight": layers[""]}

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            tracing_model()  # marks the graph for gemmery's Inductor pass
        return linear(input, self.weight, self.bias)

    def fused(self, x: Any, activation: str, up: Any) -> Tensor | None:
        if not isinstance(x, Tensor) or (torch.is_grad_enabled() and x.requires_grad):
            return None
        if up is None:
            return linear(x, self.weight, self.bias, activation=activation)
        if isinstance(up, QuantizedLinear) and self.bias is up.bias is None:
            return gated_linear(x, self.weight, up.weight, activation=activation)
        return None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={self.scheme}"


def make_linear(module: nn.Module, weight: Quantized) -> None:
    """Turns an `nn.Linear` or a `Conv1D` into a `QuantizedLinear`. It keeps its bias and its hooks."""
    if not isinstance(module, nn.Linear):
        module.was_conv1d = True  # type: ignore[assignment]
    Holder.hold(module, "weight", weight)  # type: ignore[arg-type]
    classes.replace(module, QuantizedLinear)
    module.out_features, module.in_features = weight.shape  # type: ignore[assignment]
