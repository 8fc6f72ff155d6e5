"""Where a model's configuration comes from: a known name, a folder, or the Hugging Face Hub."""

import contextlib
import functools
import os
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from gemmery.integration.huggingface import hub
from gemmery.runtime.files import File
from gemmery.runtime.messages import cause, printable
from gemmery.workloads.document import Document
from gemmery.workloads.text import opened
from gemmery.workloads.workload import Workload

Config = dict[str, Any]
EXTRA = "pip install 'gemmery[transformers]'"
POOLED = "gemmery_pooled"  # a key that says that the model runs without the head that its class has
# Configurations of other libraries, by keys that only they have.
_OTHER_LIBRARIES = {
    "_diffusers_version": "a diffusers",
    "pretrained_cfg": "a timm",
    "architecture num_features": "a timm",
    "peft_type": "a PEFT adapter's",
}
_BESIDE = ("modules.json", "hf_quant_config.json")


@functools.cache
def data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def known_models() -> dict[str, Config]:
    return data()["models"]


def exists(source: File) -> bool:
    return os.path.lexists(source)


def named(source: File) -> Config | None:
    """The known model of that name, unless a file has it."""
    return None if exists(source) else known_models().get(os.fspath(source).strip().lower())


def located(source: File, workload: Workload, may_download: bool = True) -> Path:
    """A model's folder or name stands for its configuration. Notes the files in `workload`."""
    if exists(source):
        path = Path(source)
        if path.is_dir():  # a diffusers pipeline's has only the second
            configs = path / "config.json", path / "model_index.json"
            path = next(filter(exists, configs), configs[0])
    elif may_download and isinstance(source, str) and hub.is_name(source):
        path = _downloaded(source)
    else:
        raise ValueError(
            f"{printable(source)}: no such file or model; give a path, {', '.join(known_models())}, "
            f"or a model on the Hub as {hub.PREFIX}OWNER/NAME with --tokens"
        )
    beside = map(path.with_name, _BESIDE) if path.name == "config.json" else ()
    workload.files += [file.absolute() for file in (path, *beside)]
    return path


def _downloaded(source: str) -> Path:
    """A bare name may yet be a mistyped path, so the user's token goes only to a model that asks for it."""
    name, shown = source.removeprefix(hub.PREFIX), printable(source)
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError(
            f"{shown}: no such file, and a name on the Hub needs Transformers: {EXTRA}"
        ) from None

    def download(token: bool | None) -> Path:
        path = Path(hf_hub_download(name, "config.json", token=token))
        for beside in _BESIDE:
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(name, beside, token=token)
        return path

    try:
        if name == source:
            with contextlib.suppress(errors.GatedRepoError):
                return download(token=False)
        return download(token=None)
    except Exception as error:  # those of its HTTP client have no base in common with its own
        advice = f" For a private model, write {hub.PREFIX}{name}." * (name == source)
        raise ValueError(
            f"{shown}: no such file, and the Hub gave no config.json: {cause(error)}{advice}"
        ) from None


def refuse_other_libraries(document: Config) -> None:
    for keys, library in _OTHER_LIBRARIES.items():
        if document.keys() >= {*keys.split()} and "model_type" not in document:
            raise ValueError(
                f"it is {library} configuration, and gemmery reads only those of Transformers; run the model "
                "under gemmery.record(), and give the file that workload.save() writes"
            )


def _plain(value: Any) -> Any:
    """With Python's floats, which Transformers writes as {"__float__": "Infinity"} where JSON has none."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        tagged = value.keys() == {"__float__"}
        return float(str(value["__float__"])) if tagged else {key: _plain(x) for key, x in value.items()}
    return float(value) if isinstance(value, Decimal) else value


def document_at(path: Path) -> Any:
    with opened(path) as text, (document := Document(text)).entered():
        return _plain(document.value())


def completed(config: Config, path: Path) -> Config:
    """With what the files beside a config.json say about it."""
    config = _plain(config)
    modules, quantization = (path.with_name(name) for name in _BESIDE)
    if path.name == "config.json" and modules.is_file():  # Sentence Transformers'
        config[POOLED] = "Pooling" in str(document_at(modules))
    if path.name == "config.json" and quantization.is_file() and not config.get("quantization_config"):
        config["quantization_config"] = document_at(quantization)  # NVIDIA Model Optimizer's
    return config
