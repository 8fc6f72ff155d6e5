"""Builds a configuration's architecture in Transformers, without weights, and runs it.

Only classes that are part of Transformers are built. A repository's own code is never loaded.
"""

import contextlib
import inspect
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from torch import Tensor, nn

from gemmery.integration import fusion
from gemmery.integration.accelerate import accelerate
from gemmery.integration.huggingface.conversions import Conversions
from gemmery.runtime import messages
from gemmery.workloads import meta, sources
from gemmery.workloads.decoder import TEXT_ONLY, letters, nested, traits_of
from gemmery.workloads.layer import Layer, Role
from gemmery.workloads.sources import Config
from gemmery.workloads.workload import GROUPED, Workload, brief, spread

# Keys that could make Transformers fetch code, kernels or weights.
_FETCHING = re.compile(
    r"auto_map|custom_pipelines|trust_remote_code|_?(attn|experts)_implementation.*|quantization_config"
)
_LIBRARY = f"Transformers {transformers.__version__}"
_MOST_OPERATORS = 2_000_000
# A recurrent layer takes a few operators for each token. Beyond so many, it gets short sequences.
_MANY_OPERATORS, _SHORT_SEQUENCE = 80_000, 8
_LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
_MEDIA = ("pixel_values", "input_features", "input_values", "pixel_values_videos")
_BINS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
_TOGETHER = {
    "qkv": re.compile(r"([qkv]|query|key|value)(_proj|_lin|_layer)?|w[qkv]|linear_[qkv]"),
    "gate and up": re.compile(r"(gate|up)_proj|w[13]|wi_[01]"),
}
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.(expert_)?\d+")


class Unknown(Exception):
    """Transformers has no class for a configuration."""


class _Inputs(NamedTuple):
    tensors: dict[str, Tensor]
    text: str


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Transformers looks up on the Hub some names that a configuration holds, such as a backbone's."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng(devices=()):
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        transformers.logging.set_verbosity(verbosity)


def _cause(error: Exception) -> str:
    if isinstance(error, OfflineModeIsEnabled):
        return "it names another model, which gemmery does not fetch"
    text = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return messages.cause(text, 240).rstrip(".")


def _harmless(config: Config) -> Config:
    kept = {key: value for key, value in config.items() if not _FETCHING.fullmatch(key)}
    kept |= {key: _harmless(value) for key, value in kept.items() if isinstance(value, dict)}
    by_timm = kept.get("use_timm_backbone") and not kept.get("backbone_config")
    settings = by_timm and kept.get("backbone_kwargs")
    if settings and (name := kept.get("backbone")):  # Transformers would ask the Hub before it asks timm
        kept["backbone_config"] = {"model_type": "timm_backbone", "backbone": name, **settings}
    return kept | {key: False for key in ("use_pretrained_backbone",) if key in kept}


def _stated_class(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _class_named(name: str) -> Any:
    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _is_known(config: Config) -> bool:
    known_type = str(config.get("model_type")) in transformers.CONFIG_MAPPING
    return known_type or bool(_class_named(_stated_class(config)))


def _built(config: Config) -> Any:
    """The class that the configuration names, or else the nearest that its type has."""
    name, kind = _stated_class(config), str(config.get("model_type"))
    stated, known_type = _class_named(name), kind in transformers.CONFIG_MAPPING
    config_class = transformers.CONFIG_MAPPING[kind] if known_type else stated.config_class
    settings = config_class.from_dict(_harmless(config))
    mappings = [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_MAPPING,
    ]
    if config.get(sources.POOLED) or (name and not re.search("LM|Generation", name)):
        mappings = mappings[-1:]
    if stated and not (config.get(sources.POOLED) and re.search("For|LMHead", name)):
        chosen = stated
    elif not (chosen := next((x[type(settings)] for x in mappings if type(settings) in x), None)):
        raise ValueError(f"it has no model for the type {kind!r}")
    chosen = chosen[0] if isinstance(chosen, tuple) else chosen
    if chosen.config_class is type(language_model := settings.get_text_config(decoder=True)):
        settings = settings if chosen.config_class is type(settings) else language_model
    with torch.device("meta"), meta.Run(_MOST_OPERATORS):
        # The public way is through an Auto class, which cannot name every model.
        return chosen._from_config(settings, dtype=torch.bfloat16, attn_implementation="eager").eval()


def _setting(config: Any, names: tuple[str, ...], otherwise: Any = None) -> Any:
    """The first that a configuration has, or that one within it has."""
    configs = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    return next((x for own in configs for name in names if (x := getattr(own, name, None))), otherwise)


class Architecture:
    def __init__(self, config: Config, tokens: int, workload: Workload) -> None:
        """A first pass, of `tokens`, shows what the model takes."""
        self._workload = workload
        if not (candidates := [x for x in nested(config) if _is_known(x)]):
            kind = brief(str(nested(config)[-1].get("model_type") or ""), 40)
            cause = f"{_LIBRARY} lacks the type {kind!r}"
            raise Unknown(cause if kind else "it names no model_type")
        errors = []
        for candidate in candidates:  # if the whole will not run, its language model may
            try:
                with _quiet_and_offline():
                    self._adopt(_built(candidate))
                    self._passes = {tokens: self._first_pass(tokens)}
                break
            except Exception as error:
                errors.append(error)
        else:
            cause = f"{_LIBRARY} cannot run it ({_cause(errors[0])})"
            # Then it may be written for the repository's own class, or an older version. A guess may do.
            if config.get("auto_map") or traits_of(nested(config)[-1]):
                raise Unknown(cause)
            raise ValueError(f"{cause}; run it under gemmery.record()")

        built, stated = type(self._model).__name__, _stated_class(candidate)
        workload.note(f"The rows are those of {built} in {_LIBRARY}.")
        if stated and not _class_named(stated) and letters(stated) != letters(built):
            workload.guess = True
            workload.note(f"They are a guess, since Transformers lacks the class {brief(stated, 60)}.")
        if self._mode == ("text",) and any(key.startswith(("vision_", "audio_")) for key in config):
            workload.note(TEXT_ONLY)

    def _adopt(self, model: Any) -> None:
        self._model, self._modules = model, dict(model.named_modules(remove_duplicate=False))
        self._conversions = Conversions.for_saving(model)
        self._decoder = model.config.get_text_config(decoder=True)
        self._longest = _setting(self._decoder, _LENGTHS, -1)
        names = sorted(  # a head shares its weight with the embedding
            model.named_parameters(remove_duplicate=False),
            key=lambda x: not isinstance(self._modules[x[0].rpartition(".")[0]], nn.Embedding),
        )
        for name, parameter in names:
            setattr(parameter, meta.WEIGHT, (name.removesuffix(".weight"), parameter.numel()))
        for module in self._modules.values():  # some hybrids' caches fail, and none changes a GEMM
            if isinstance(module, transformers.PreTrainedModel):
                module.config.use_cache = False
        accelerate(model, fuse=False)
        chains = {path: fusion.install(module) or () for path, module in model.named_modules()}
        self._fusions = {
            f"{path}.{x.child}": x for path, steps in chains.items() for x in steps if x.activation
        }
        accelerate(model, undo=True)

    def _first_pass(self, tokens: int) -> tuple[_Inputs, meta.Run]:
        """On text alone if the model takes that."""
        accepted = inspect.signature(self._model.forward).parameters
        media = [name for name in _MEDIA if name in accepted]
        text = [("text",)] * ("input_ids" in accepted)
        modes = [*text, *((name,) for name in media), *(("text", name) for name in media if text)]
        if not modes:
            raise ValueError(f"its input, {self._model.main_input_name}, is not text, an image or sound")
        errors = []
        for mode in modes:
            self._mode = mode
            try:
                return self._pass(tokens)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _medium(self, name: str, count: int, length: int) -> Tensor:
        config = self._model.config
        if name == "input_values":  # enough samples for a frame for each token
            samples = _setting(config, ("inputs_to_logits_ratio",), 320)
            shape = [samples * length + samples // 4]
            if bins := getattr(config, "num_mel_bins", None):
                shape = [config.max_length, bins]
        elif name == "input_features":
            bins = _setting(config, _BINS, 80)
            whole_clip = "whisper" in config.model_type
            shape = [bins, 2 * config.max_source_positions] if whole_clip else [length, bins]
        else:
            size = _setting(config, ("image_size", "crop_size"), 224)
            frames = _setting(config, ("num_frames", "frames_per_clip"))
            shape = [*[frames] * bool(frames), _setting(config, ("num_channels",), 3)]
            shape += [size] * 2 if isinstance(size, int) else size
        return torch.empty(count, *shape, dtype=torch.bfloat16, device="meta")

    def _inputs(self, mode: tuple[str, ...], count: int, length: int) -> _Inputs:
        accepted = inspect.signature(self._model.forward).parameters
        ids = torch.full((count, length), 3)
        if isinstance(end := getattr(self._model.config, "eos_token_id", None), int):
            ids[:, -1] = end  # which classifiers look for
        names = ["input_ids"] * ("text" in mode) + ["decoder_input_ids"] * ("decoder_input_ids" in accepted)
        tensors = {name: meta.with_values(ids) for name in names}
        if names and "musicgen" in self._decoder.model_type:  # which takes a row for each codebook
            tensors[names[-1]] = meta.with_values(ids.repeat(self._decoder.num_codebooks, 1))
        words = [f"{count:,} × {length:,} tokens" + " in each stack" * (len(names) > 1)] * bool(names)
        for name in (name for name in mode if name != "text"):
            tensors[name] = self._medium(name, count, length)
            words.append(f"{name} of {' × '.join(map(str, tensors[name].shape))}")
        return _Inputs(tensors, " and ".join(words))

    def _run(self, inputs: _Inputs, most_operators: int) -> meta.Run:
        with meta.Run(most_operators) as run:
            self._model(**inputs.tensors)
        return run

    def _pass(self, tokens: int) -> tuple[_Inputs, meta.Run]:
        """Tokens come in equal sequences, as long as the model allows, or in the whole images that fit."""
        mode = self._mode
        lengths = [self._inputs(mode, 1, length).text for length in (1, 2)]
        if lengths[0] == lengths[1]:
            calls = self._run(self._inputs(mode, 1, 1), _MOST_OPERATORS).calls
            inputs = self._inputs(mode, max(1, tokens // calls[0].product.m) if calls else 1, 1)
            return inputs, self._run(inputs, _MOST_OPERATORS)

        def split(longest: int) -> _Inputs:
            length = next(x for x in range(min(tokens, longest), 0, -1) if tokens % x == 0)
            return self._inputs(mode, tokens // length, length)

        try:
            inputs = split(self._longest if self._longest > 0 else tokens)
            return inputs, self._run(inputs, _MANY_OPERATORS)
        except meta.TooLong:
            inputs = split(_SHORT_SEQUENCE)
            return inputs, self._run(inputs, _MOST_OPERATORS)

    def forward(self, tokens: int, merge: bool) -> list[Layer]:
        try:
            with _quiet_and_offline():
                inputs, run = self._passes.get(tokens) or self._pass(tokens)
        except Exception as error:
            raise ValueError(f"{_LIBRARY} cannot run it on {tokens:,} tokens ({_cause(error)})") from None
        if inputs.text != f"1 × {tokens:,} tokens":
            self._workload.note(f"--tokens {tokens} is a pass over {inputs.text}.")
        for reason, count in run.skipped.items():
            self._workload.skip(reason, count=count)
        if any(call.product.dtype == "float32" for call in run.calls):
            self._workload.note(
                "Transformers casts a few of these to float32. They are shown in the model's dtype."
            )
        layers = self._merged(run.calls) if merge else map(self._layer, run.calls)
        return self._grouped(self._fused(list(layers)))

    def _layer(self, call: meta.Call) -> Layer:
        module, parts = self._modules.get(call.weight), call.weight.split(".")
        owner = type(self._modules.get(".".join(parts[:-1]), module)).__name__ + type(module).__name__
        in_experts = ("Experts" in owner or "experts" in parts) and "Shared" not in owner
        is_sliced = call.product.batch > 1 or not call.is_whole
        routed = _EXPERT_NUMBER.search(call.weight) or (in_experts and is_sliced)
        is_linear = isinstance(module, (nn.Linear, transformers.pytorch_utils.Conv1D))
        role: Role = "linear" if is_linear else "bare"
        if call.product.kind == GROUPED or routed:
            role = "experts"
        elif module is not None and module is self._model.get_output_embeddings():
            role = "head"
        elif re.search(r"router|(mlp|moe|forward)\.gate$|shared_expert_gate", call.weight):
            role = "router"
        path = _EXPERT_NUMBER.sub("", call.weight)
        name = ".".join([part for part in path.split(".") if not part.isdigit()][-2:])
        stored = self._conversions.stored_key(f"{path}.weight").removesuffix(".weight")
        return Layer(name, path, role, call.product, stored)

    def _merged(self, calls: list[meta.Call]) -> Iterator[Layer]:
        """Q, K and V of one module, or its gate and up, are one GEMM if they take the same input."""

        def key(call: meta.Call) -> Any:
            parent, _, child = call.weight.rpartition(".")
            kind = next((name for name, children in _TOGETHER.items() if children.fullmatch(child)), None)
            # The calls keep their inputs alive, so no two storages have had one id.
            same = id(call.source.untyped_storage()), call.product._replace(n=0, epilogue=(), strides=None)
            return (kind, parent, same) if kind else (None, id(call))

        for (kind, *_), group in itertools.groupby(calls, key):
            first, *others = map(self._layer, group)
            if not others:
                yield first
                continue
            n = sum(x.product.n for x in (first, *others))
            yield first._replace(name=kind, product=first.product._replace(n=n, strides=None))

    def _fused(self, layers: list[Layer]) -> list[Layer]:
        """With the activations and gates that `accelerate` fuses."""
        found: list[Layer] = []
        for layer in layers:
            step = self._fusions.get(found[-1].path) if found else None
            if step and step.up and layer.path == f"{found[-1].path.rpartition('.')[0]}.{step.up}":
                if layer.product == found[-1].product and not layer.product.epilogue:
                    gated = layer.product._replace(kind="gated", epilogue=(str(step.activation),))
                    found[-1] = found[-1]._replace(name="gate and up", product=gated)
                    continue
            elif (step := self._fusions.get(layer.path)) and not step.up:
                epilogue = (*layer.product.epilogue, str(step.activation))
                layer = layer._replace(product=layer.product._replace(epilogue=epilogue))
            found.append(layer)
        return found

    def _grouped(self, layers: list[Layer]) -> list[Layer]:
        """Some models call their experts one by one, and Llama 4 gives every token to every expert."""
        found, single = [], Counter[Layer]()
        for x in layers:
            if x.role != "experts" or x.product.kind == GROUPED:
                found.append(x)
            elif x.product.batch == 1:
                single[x] += 1
            else:
                rows = x.product.m * _setting(self._model.config, ("num_experts_per_tok",), x.product.batch)
                found += [x._replace(product=p) for p in spread(x.product._replace(m=rows), x.product.batch)]
        for x, count in single.items():
            found.append(x._replace(product=x.product._replace(kind=GROUPED, batch=count, strides=None)))
        return found
