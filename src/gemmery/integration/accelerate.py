"""Routes an existing model's GEMMs through gemmery.

Modules stay the objects that they were, with the same class, parameters, hooks and names.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from gemmery.integration import ahead, classes, float8, fusion, quantized_state, reporting
from gemmery.integration.checks import ordinary
from gemmery.integration.huggingface import causal_lm, converting, experts, generation, lora, quantized_layers
from gemmery.integration.modules import Projection, layer_class
from gemmery.integration.quantized_linear import QuantizedProjection
from gemmery.integration.reporting import Change

Model = TypeVar("Model", bound=nn.Module)


def _obstacle(module: nn.Module, base: type) -> str | None:
    if classes.own_class(module) is not base:
        return f"its class {type(module).__name__} may do more than {base.__name__}"
    if classes.replaced_forward(module):
        return "its forward has been replaced"
    for name in ("weight", "bias"):
        x = getattr(module, name, None)
        if x is not None and not (ordinary(x) or reporting.is_sharded(x)):
            return f"its {name} is a {type(x).__name__} of {x.dtype}, as a quantised one is"
    return None


def _install(name: str, module: nn.Module, reporter: reporting.Reporter) -> None:
    """Takes over the module's own GEMMs, if it has any that gemmery knows."""
    cls = classes.own_class(module)
    if (scheme := quantized_state.scheme_of(module)) and converting.weight_names(module):
        quantized_state.add_hooks(module)
        classes.install(
            module, quantized_layers.QuantizedExperts if experts.recognises(cls) else QuantizedProjection
        )
        reporter.tried(name, None, f"gemmery multiplies its {scheme} weights")
    elif quantized_layers.is_float8_linear(cls):
        if not (obstacle := quantized_layers.float8_obstacle(module)):
            classes.install(module, quantized_layers.Float8Projection)
        reporter.tried(name, obstacle, "gemmery multiplies its float8 weights")
    elif experts.recognises(cls) and not classes.replaced_forward(module):
        classes.install(module, experts.Experts)
        reporter.tried(name, None, experts.describe(module))
    elif not (base := layer_class(module)):
        reporter.passed_over(name, module)
    elif obstacle := _obstacle(module, base):
        reporter.left_alone(name, obstacle)
    else:
        classes.install(module, Projection)
        reporter.changed(name, module)


def accelerate(
    model: Model,
    *,
    fuse: bool = True,
    undo: bool = False,
    report: Callable[[Change], Any] | None = None,
    loss: bool = False,
    weights: str | None = None,
    activations: str | None = None,
    graphs: bool = False,
    precision: str | None = None,
    group_size: int | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Makes `model`'s `nn.Linear` layers, and Transformers' `Conv1D` and experts, call gemmery. Returns it.

    Under `torch.compile` gemmery takes the GEMMs that it wins in every graph that has such a layer.
    A second call adds to the first.

    Args:
        model: It is changed in place.
        fuse: Also merges an activation or a gate into the layer before it.
        undo: Gives every module its own forward back. Quantized weights stay quantized.
        report: Is called for each group of like modules that is changed or deliberately left alone, and
            then with a summary; try `report=print`.
        loss: A Transformers language model that trains with `labels` uses `linear_cross_entropy`. Its
            logits are computed only if they are read.
        weights: Quantizes the layers and experts, to one of `quantize`'s schemes. The head is spared.
        activations: Layers quantize their input too: to "float8" with float8 or int4 weights, or to "int8".
        graphs: A Transformers model's `generate` replays CUDA graphs. If a call cannot, `report` hears why.
        precision: "float8" runs the layers' forward and backward GEMMs in e4m3, where that gains.
        group_size: As in `quantize`.
        skip: `fnmatch` patterns for the names of modules that keep their precision, with all that they hold.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
        >>> gemmery.accelerate(model, weights="int4", skip=["2"])[0].weight.scheme
        'int4'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"gemmery.accelerate: model must be a torch.nn.Module, not {type(model).__name__}")
    skip = converting.patterns(skip)
    request = converting.request(weights, group_size, activations, skip)
    if request and undo:
        raise ValueError("gemmery.accelerate: undo takes no weights")
    exempt = converting.exemptions(model, skip) if precision else {}
    if precision is not None:
        float8.check(model, precision, exempt, bool(request or undo))
    converting.warn_of_unused(model, skip)
    named, reporter = list(model.named_modules()), reporting.Reporter(model, report)
    if request:
        converting.check_weights(model, request)
    for name, module in named:
        generation.release(module, undo)
        # Only `undo` removes these: a later call need not repeat `loss=True`, and cannot redo a wrapped one.
        if not undo and (classes.has(module, causal_lm.FusedLoss) or classes.replaced_forward(module)):
            continue
        if undo and quantized_state.weights_of(module):
            continue
        fusion.forget(module)
        causal_lm.forget(module)
        if classes.remove(module) and undo:
            reporter.tell(name, True, "it has its own forward again")
    if undo:
        float8.forget(model)
        converting.warn_of_undo(model, reporter)
        reporter.finish()
        return model
    if request:
        converting.quantize_model(model, request, reporter)

    for name, module in named:
        _install(name, module, reporter)
    for name, module in named if fuse else ():
        if steps := fusion.install(module):
            reporter.fused(name, steps)
    float8.install(model, bool(precision), exempt, reporter)
    for name, module in named:
        if lora.is_layer(module) and not classes.has(module, lora.Lora):
            reporter.tried(name, lora.install(module), "it adds its adapter without float32 copies")
        elif (loss and causal_lm.is_model(module)) or classes.has(module, causal_lm.FusedLoss):
            reporter.tried(name, causal_lm.install(module), "it trains on the fused loss")
    if loss and not any(causal_lm.is_model(module) for _, module in named):
        reporter.tried("", "it holds no language model of Transformers' whose loss could be fused", "")
    if graphs:
        generation.install(model, reporter, report)
    reporter.finish()
    ahead.compile_for(model, trains=loss)
    return model
