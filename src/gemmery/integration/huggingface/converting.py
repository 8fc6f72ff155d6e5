"""Quantizes a model in place."""

import fnmatch
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmery.integration import classes, quantized_state
from gemmery.integration.checks import is_by_columns, is_conv1d, ordinary
from gemmery.integration.huggingface import experts, saving
from gemmery.integration.huggingface.quantized_layers import is_float8_linear
from gemmery.integration.modules import Linear
from gemmery.integration.reporting import Reporter
from gemmery.ops.options import check_choice
from gemmery.ops.quantized import rounding
from gemmery.ops.quantized.tensor import Quantized
from gemmery.values.quantized import SCHEMES

_TIED = "its weight is tied to another module's"
_HEADS = ("lm_head", "head", "output", "classifier", "score")  # as models other than Transformers' call them


class Request(NamedTuple):
    scheme: str
    group_size: int | None
    activations: str | None
    skip: tuple[str, ...]


class Weight(NamedTuple):
    """The parameter `key` of the module `name`."""

    name: str
    module: Any
    key: str

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.key]

    @property
    def values(self) -> Tensor:
        """With a row for each output."""
        return self.parameter.detach().mT if is_transposed(self.module) else self.parameter.detach()


def patterns(skip: Iterable[str]) -> tuple[str, ...]:
    found = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(x, str) for x in found):
        raise TypeError(
            f"gemmery: skip takes patterns of module names, such as '*.down_proj'; not {skip!r:.80}"
        )
    return found


def request(
    weights: str | None, group_size: int | None, activations: str | None, skip: Any
) -> Request | None:
    """The checked arguments, if they ask for any weights."""
    check_choice("weights", weights, tuple(SCHEMES))
    rounding.check_activations(weights, activations)
    if not weights:
        if group_size is not None:
            raise ValueError("gemmery: group_size needs weights")
        return None
    rounding.check_group_size(weights, group_size)
    return Request(weights, group_size, activations, patterns(skip))


def check_device_map(device_map: Any) -> None:
    if isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError("gemmery.from_pretrained can offload a quantized model to the CPU, but not to disk")


def warn_of_undo(model: nn.Module, reporter: Reporter) -> None:
    names = [name for name, module in model.named_modules() if quantized_state.weights_of(module)]
    for name in names:
        reporter.tell(name, False, "it stays quantized, since undo cannot bring its weights back")
    if names:
        message = f"gemmery.accelerate: undo cannot bring back the weights of {len(names)} quantized modules"
        warnings.warn(f"{message}, which stay as they are; load the original model again", stacklevel=3)


def _pretrained(model: nn.Module) -> list[Any]:
    """The models of Transformers in it, the outermost first."""
    return [x for x in model.modules() if any(cls.__name__ == "PreTrainedModel" for cls in type(x).__mro__)]


def _heads(model: nn.Module) -> Iterator[Any]:
    yield from (x for name, x in model.named_children() if name in _HEADS)
    for whole in _pretrained(model):
        inside = set(whole.base_model.modules())
        yield from (x for x in whole.modules() if x not in inside and not [*x.children()])
        yield whole.get_output_embeddings()


def _exempt(model: nn.Module, skip: tuple[str, ...]) -> Iterator[tuple[nn.Module, str]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in skip):
            yield module, "skip names it"
    yield from ((x, "it is the model's head") for x in _heads(model) if x is not None)
    for parent in model.modules():
        for name in getattr(type(parent), "adapter_layer_names", ()):  # PEFT's
            if isinstance(adapter := getattr(parent, name, None), nn.Module):
                yield adapter, "it is an adapter"
        if "experts" in parent._modules:
            routers = (x for name, x in parent.named_children() if name.endswith(("gate", "router")))
            yield from ((x, "it routes tokens to experts") for x in routers)


def exemptions(model: nn.Module, skip: tuple[str, ...] = ()) -> dict[nn.Module, str]:
    """The modules that keep their precision, and why."""
    return {x: reason for module, reason in _exempt(model, skip) for x in module.modules()}


def warn_of_unused(model: nn.Module, skip: tuple[str, ...]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in (x for x in skip if not fnmatch.filter(names, x)):
        message = (
            f"gemmery: no module matches skip={pattern!r}; a pattern is for whole names, as {names[-1]!r}"
        )
        warnings.warn(message, stacklevel=3)


def weight_names(module: Any) -> list[str]:
    """None unless it is of a class that can be quantized."""
    kind = classes.own_class(module)
    if classes.replaced_forward(module):
        return []
    if experts.recognises(kind):
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return ["weight"] if kind in (Linear, nn.Linear) or is_conv1d(kind) else []


def is_transposed(module: Any) -> bool:
    """Whether such a module's weights have a column for each output."""
    return module.is_transposed if experts.recognises(classes.own_class(module)) else is_by_columns(module)


def plain_weights(name: str, module: Any) -> list[Weight]:
    """Those of its weights that can still be quantized."""
    found = {key: module._parameters.get(key) for key in weight_names(module)}
    left = {key: x for key, x in found.items() if not isinstance(x, Quantized)}
    return (
        [Weight(name, module, key) for key in left]
        if all(ordinary(x) and x.numel() for x in left.values())
        else []
    )


def _survey(model: nn.Module, skip: tuple[str, ...]) -> Iterator[tuple[Weight, str | None]]:
    """Each weight that can be quantized, and any reason to leave it."""
    reasons = exemptions(model, skip)
    holders = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    # Transformers ties them only once it has loaded them.
    promised = (x for pair in getattr(model, "all_tied_weights_keys", {}).items() for x in pair)
    tied = {x.rpartition(".")[0] for x in promised}
    for name, module in model.named_modules():
        weights = plain_weights(name, module)
        is_tied = any(holders[id(x.parameter)] > 1 or (name in tied and x.parameter.is_meta) for x in weights)
        yield from ((x, reasons.get(module, _TIED if is_tied else None)) for x in weights)


def _conflict(module: nn.Module, request: Request) -> str | None:
    """How it is quantized already, if that is not as asked."""
    if is_float8_linear(type(module)) and request.scheme != "float8":
        return "float8"
    for weight in quantized_state.weights_of(module).values():
        if weight.scheme != request.scheme:
            return weight.scheme
        if request.group_size:
            blank = torch.empty(1, weight.k, device="meta")
            if (
                weight.group_size
                != rounding.quantize(blank, weight.scheme, group_size=request.group_size).group_size
            ):
                return f"{weight.scheme} with other groups"
    return None


def check_weights(model: nn.Module, request: Request) -> None:
    """Raises before anything has changed, unless every weight can be quantized."""
    exempt = exemptions(model, request.skip)
    for name, module in model.named_modules():
        if module not in exempt and (present := _conflict(module, request)):
            raise ValueError(
                f"gemmery.accelerate: {name or 'the model'} is already quantized to {present}, and cannot "
                f"become {request.scheme}; load the original model again, or skip its quantized modules"
            )
    for x in (x for x, reason in _survey(model, request.skip) if not reason):
        name = f"{x.name}.{x.key}".lstrip(".")
        rounding.check(x.values, request.scheme, request.group_size, name)
        if x.parameter.is_meta and "_hf_hook" in vars(x.module):
            raise ValueError(f"gemmery.accelerate: {name} cannot be quantized, since it is offloaded")


def groups(model: nn.Module, request: Request) -> list[list[Weight]]:
    """The weights to quantize. Those that a server may join go together."""
    found = defaultdict(list)
    for weight, reason in _survey(model, request.skip):
        if not reason:
            found[saving.joined_name(weight.name), weight.key].append(weight)
    return list(found.values())


def quantize_group(group: list[Weight], request: Request) -> None:
    packed = rounding.quantize_together([x.values for x in group], request.scheme, request.group_size)
    for x, weight in zip(group, packed, strict=True):
        quantized_state.hold(x.module, {x.key: weight}, is_transposed(x.module))


def quantize_model(model: nn.Module, request: Request, reporter: Reporter) -> None:
    for name, reason in {x.name: reason for x, reason in _survey(model, request.skip) if reason}.items():
        reporter.tell(name, False, f"unquantized, since {reason}")
    for group in groups(model, request):
        quantize_group(group, request)
    exempt = exemptions(model, request.skip)
    for module in model.modules() if request.activations else ():  # those of an earlier call too
        if module not in exempt and (weight := quantized_state.weights_of(module).get("weight")) is not None:
            weight.packed = weight.packed.with_activations(request.activations)
    for whole in _pretrained(model):
        # A backbone must go on sharing its configuration with the model that it may be a part of.
        own = whole.base_model is not whole and not saving.has_other_quantizer(whole)
        if own and quantized_state.is_quantized(whole):
            saving.describe(whole)
