"""Has Transformers' causal language models train on `linear_cross_entropy`.

The model's own `forward` still runs, on a stand-in for `self`. There the head keeps its input and returns
logits for no tokens, and the loss function computes the fused loss. All else, such as adding the routers'
losses, goes on as before. What the model does to logits on the way is measured on made-up ones.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.checks import observed, ordinary, tracing_model
from gemmery.integration.huggingface.logits import lazy_logits
from gemmery.integration.modules import Projection
from gemmery.ops.autocast import gemm_dtype
from gemmery.ops.loss import linear_cross_entropy
from gemmery.ops.loss.call import Criterion
from gemmery.runtime import inductor_private

_RECIPE = "_gemmery_loss"
_STANDARD_LOSS = "transformers.loss.loss_utils", "ForCausalLMLoss"
_PLAIN = (bool, int, float, str, type(None))
_SMALL, _LARGE = 1e-9, 1e9  # logits at which a cap has no effect, and its whole effect


class Recipe(NamedTuple):
    head: str
    temperature: float
    softcap: float | None
    names: tuple[str, ...]  # of the model's and its configuration's settings that `forward` may read
    settings: tuple[Any, ...]  # as they were then
    obstacle: str | None = None  # why the loss cannot be fused under those


class Unproven(Exception):
    """Says why a model's loss is not known to be the fused one."""


class _StandIn:
    """A proxy of a model, with some attributes replaced."""

    def __init__(self, model: Any, replaced: dict[str, Any]) -> None:
        self._model, self._replaced = model, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._model, name)


class _Head(_StandIn):
    def __init__(self, layer: Any, call: Callable[[Tensor], Tensor]) -> None:
        super().__init__(layer, {})
        self._call = call

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._call(hidden)


class _Backbone:
    """Stands in for a measured model's other children, for their children, and for what they return."""

    def __init__(self, hidden: Tensor, called: bool = False) -> None:
        self.last_hidden_state, self._called = hidden, called

    def __call__(self, *_: Any, **__: Any) -> "_Backbone":
        if self._called:
            raise Unproven("more than one module comes before its head")
        return _Backbone(self.last_hidden_state, called=True)

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> Any:
        return None if self._called else self


def _settings(model: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple([getattr(owner, name, None) for name in names for owner in (model, model.config)])


def _standard_loss(
    cross_entropy: Callable[..., Tensor],
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Transformers' loss, given a function of the targets. Each token predicts the next one's label."""
    targets = F.pad(labels, (-1, 1), value=ignore_index) if shift_labels is None else shift_labels
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = cross_entropy(targets.reshape(-1), reduction=reduction, ignore_index=ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        return loss / num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _on_logits(model: Any, head: str, logits: Tensor, **keywords: Any) -> Tensor:
    """What the loss function gets if the head gives these logits. Raises unless the loss is the usual one."""
    tokens, layer, seen = logits.shape[1], model._modules[head], []
    hidden = logits.new_zeros(1, tokens, layer.in_features)
    labels = torch.arange(tokens, device="cpu")[None] % 2

    def recording(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen.append((logits, _standard_loss(partial(F.cross_entropy, logits[0].float()), *args, **kwargs)))
        return model.loss_function(logits, *args, **kwargs)

    replaced: dict[str, Any] = dict.fromkeys(model._modules, _Backbone(hidden))
    replaced |= {head: _Head(layer, lambda _: logits.clone()), "loss_function": recording, "training": True}
    forward = classes.own_forward(model)
    if "output_router_logits" in inspect.signature(forward).parameters:
        keywords["output_router_logits"] = False
    stand_in = _StandIn(model, replaced)
    loss = forward(stand_in, input_ids=labels, labels=labels, return_dict=True, **keywords).loss
    if len(seen) != 1 or seen[0][0].shape != logits.shape:
        raise Unproven("it does not give its head's logits to its loss function")
    if not torch.allclose(loss.float(), seen[0][1], 1e-6, 0):
        raise Unproven("its loss is more than the cross-entropy of its logits")
    return seen[0][0]


def _measure(model: Any, head: str) -> Criterion:
    count = model._modules[head].out_features
    wide = torch.linspace(-7, 7, 3 * count, dtype=torch.float64, device="cpu").sinh().view(1, 3, count)
    ends = wide.clone()
    ends[0, -1, 0], ends[0, -2, -1] = _LARGE, _SMALL
    found = _on_logits(model, head, ends)
    cap, scale = found[0, -1, 0].item(), found[0, -2, -1].item() / _SMALL
    if not (0 < scale < math.inf and cap > 0):
        raise Unproven("it does more to its logits than scale and cap them")
    # A model that casts its logits to float32 leaves that much noise in these.
    temperature, softcap = (float(f"{x:.7g}") for x in (1 / scale, cap))
    criterion = Criterion(0, 0 if cap > scale * _LARGE / 2 else softcap, temperature)
    found = _on_logits(model, head, wide, num_items_in_batch=5)
    if not torch.allclose(found.double(), criterion.squashed(wide), 2e-6, 1e-9):
        raise Unproven("it does more to its logits than scale and cap them")
    return criterion


def is_model(module: nn.Module) -> bool:
    """Transformers is recognised without importing it."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(module).__mro__}
    return {("transformers", "PreTrainedModel"), ("transformers", "GenerationMixin")} <= bases


def _obstacle(model: Any, layer: Any) -> str | None:
    """What can be seen without running the model's `forward`."""
    if not (type(layer) is nn.Linear or (classes.has(layer, Projection) and isinstance(layer, nn.Linear))):
        return "its head is not a plain linear layer"
    if observed(layer):
        return "its head has hooks, which the fused loss would skip"
    return "it has a loss function of its own" if "_loss_function" in model.__dict__ else None


def _recipe(model: Any, head: str) -> Recipe:
    read = inspect.unwrap(classes.own_forward(model)).__code__.co_names
    own = vars(model).keys() | vars(model.config).keys()
    known = (name for name in read if name in own and name != "training")
    names = tuple(name for name in known if all(type(x) in _PLAIN for x in _settings(model, (name,))))
    criterion, obstacle = Criterion(0, 0, 1), None
    try:
        if (model.loss_function.__module__, getattr(model.loss_function, "__name__", None)) != _STANDARD_LOSS:
            raise Unproven("it has a loss function of its own")
        with torch.no_grad():
            criterion = _measure(model, head)
    except Unproven as reason:
        obstacle = str(reason)
    except Exception as error:  # the model's own code, on stand-ins that it did not expect
        obstacle = f"its forward could not be followed ({type(error).__name__}: {error})"
    softcap = criterion.softcap or None
    return Recipe(head, criterion.temperature, softcap, names, _settings(model, names), obstacle)


@inductor_private.at_trace_time
def _warn(obstacle: str) -> bool:
    warnings.warn(f"gemmery: the model trains without the fused loss, since {obstacle}", stacklevel=1)
    return True


class FusedLoss(classes.Shortcut):
    fx_traceable, methods = False, ("_renew_recipe",)

    @inductor_private.at_trace_time  # a method, since PyTorch 2.11 takes no module as the argument of such
    def _renew_recipe(self) -> bool:
        """Measures again after a setting has changed, as the size of the vocabulary does with new tokens."""
        recipe = vars(self)[_RECIPE]
        if stale := _settings(self, recipe.names) != recipe.settings:
            vars(self)[_RECIPE] = _recipe(self, recipe.head)
        return stale

    def keyword_shortcut(self: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        if not self.training or kwargs.get("labels") is None or (tracing_model() and not compiling):
            return None
        self._renew_recipe()
        recipe = self.__dict__[_RECIPE]
        if compiling and _settings(self, recipe.names) != recipe.settings:  # so that Dynamo guards on them
            return None
        layer, kept = self._modules[recipe.head], []
        obstacle = _obstacle(self, layer) or recipe.obstacle
        if obstacle or not ordinary(layer._parameters.get("weight")):
            _warn(obstacle or "its head's weight is not a plain parameter")
            return None

        def head(hidden: Tensor) -> Tensor:
            kept.append(hidden)
            return hidden.new_empty((*hidden.shape[:-2], 0, layer.out_features), dtype=gemm_dtype(hidden))

        def cross_entropy(targets: Tensor, **settings: Any) -> Tensor:
            rows, targets = kept[0].reshape(-1, kept[0].shape[-1]), targets.to(kept[0].device)
            settings.update(softcap=recipe.softcap, temperature=recipe.temperature)
            return linear_cross_entropy(rows, layer.weight, targets, linear_bias=layer.bias, **settings)

        def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return _standard_loss(cross_entropy, *args, **kwargs)

        stand_in = _StandIn(self, {recipe.head: _Head(layer, head), "loss_function": loss_function})
        output = forward(stand_in, *args, **kwargs)
        # A tuple may have the routers' loss before the logits.
        keys = range(len(output)) if isinstance(output, tuple) else list(output.keys())
        results: dict[Any, Any] = {key: output[key] for key in keys}
        criterion = Criterion(0, recipe.softcap or 0, recipe.temperature)
        for key, x in list(results.items()):
            if isinstance(x, Tensor) and x.shape[-2:] == (0, layer.out_features):
                results[key] = lazy_logits(kept[0], layer, criterion, x)
        return tuple(results.values()) if isinstance(output, tuple) else type(output)(**results)


def install(model: Any) -> str | None:
    """Why the model is left alone, if it is. One that has the fused loss keeps it."""
    layer = model.get_output_embeddings()
    head = next((name for name, child in model._modules.items() if child is layer), None)
    if obstacle := _obstacle(model, None if head is None else layer):
        return obstacle
    if classes.replaced_forward(model) and not classes.has(model, FusedLoss):
        return "its forward has been replaced"
    if (recipe := _recipe(model, str(head))).obstacle:
        return recipe.obstacle
    if not classes.has(model, FusedLoss):
        classes.install(model, FusedLoss)
    vars(model)[_RECIPE] = recipe
    return None


def forget(module: nn.Module) -> None:
    vars(module).pop(_RECIPE, None)
