"""`from_pretrained` gives Transformers only folders that exist and plain names of the Hub."""

from pathlib import Path

import pytest

import gemmery

transformers = pytest.importorskip("transformers")


class Asked(Exception):
    pass


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    """The first call that could reach the Hub raises what it was asked for."""

    def ask(name, **_):
        raise Asked(name)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", ask)
    monkeypatch.chdir(tmp_path)
    Path("finetunes/secret").mkdir(parents=True)


@pytest.mark.parametrize(
    "typo",
    ["finetunes/secert", "finetuens/secret", "checkpoints/secret", "secret", "./secret", Path("acme/secret")],
)
def test_a_mistyped_path_is_refused(typo):
    with pytest.raises(FileNotFoundError, match=r"no folder .*hf://OWNER/NAME"):
        gemmery.from_pretrained(typo)
    with pytest.raises(FileNotFoundError, match="no folder"):
        gemmery.from_pretrained("finetunes/secret", config=typo)


@pytest.mark.parametrize(
    "name", ["finetunes/secret", "Qwen/Qwen2.5-7B-AWQ", "hf://models/x.y", "gpt2", "bert-base-uncased"]
)
def test_folders_and_names_reach_transformers(name):
    with pytest.raises(Asked) as asked:
        gemmery.from_pretrained(name)
    assert asked.value.args == (name.removeprefix("hf://"),)
