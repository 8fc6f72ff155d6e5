"""The examples and snippets run, the manual's commands and signatures exist, and its links lead somewhere."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import typer

import gemmery
from gemmery.command import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMERY_BACKEND", "auto")
    monkeypatch.setattr("sys.argv", [""])
    with gemmery.options(backend="auto"):
        yield


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, as_a_user, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["README.md", "docs/getting-started.md"])
def test_the_first_snippets_run_as_they_stand(name, as_a_user, capsys):
    exec("".join(blocks(ROOT / name, "python")), {})
    assert capsys.readouterr().out


def what_a_reader_has():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 32}
    ids, layer = torch.arange(8).view(1, 8), torch.nn.Linear(32, 32)
    return {
        "gemmery": gemmery,
        "torch": torch,
        "model": LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)),
        "prompt": {"input_ids": ids},
        "target": torch.arange(32),
        "router": torch.nn.Linear(32, 4),
        "gate_up": torch.randn(4, 16, 32),
        "down": torch.randn(4, 32, 8),
        **dict.fromkeys(("input_ids", "labels"), ids),
        **dict.fromkeys(("layer", "head"), layer),
        **{name: torch.randn(32, 32) for name in ("a", "b", "x", "w", "hidden", "skip")},
        **{name: torch.randn(32) for name in ("bias", "gate")},
    }


@pytest.mark.parametrize(
    "name", ["inference", "quantized", "training", "epilogues", "scientific", "tuning", "workloads"]
)
def test_a_tasks_snippets_run(name, as_a_user):
    local = [x for x in blocks(ROOT / f"docs/{name}.md", "python") if "from_pretrained" not in x]
    assert local
    for snippet in local:
        exec(snippet, what_a_reader_has())


def test_the_commands_parse_and_their_flags_exist():
    commands = typer.main.get_command(app).commands
    lines = "".join(block for page in PAGES for block in blocks(page, "sh"))
    for name, *arguments in (shlex.split(x, comments=True) for x in re.findall(r"(?m)^gemmery (.*)", lines)):
        commands[name].make_context(name, arguments)
    flags = {flag for command in commands.values() for x in command.params for flag in x.opts}
    named = set(re.findall(r"--[a-z][\w-]*", (ROOT / "docs/command.md").read_text(encoding="utf-8")))
    assert named - flags == {"--help", "--version"}


def test_the_signatures_are_the_functions():
    table = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"`(\w+)\((.*?)\)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", table))))
    assert listed.keys() == set(gemmery.__all__) - {"Quantized", "nn", "options"}
    for name, arguments in listed.items():
        names = re.findall(r"\w+", re.sub(r'=".*?"', "", arguments))
        assert names == list(inspect.signature(getattr(gemmery, name)).parameters)


@pytest.mark.parametrize("name", ["contributing", "design", "kernels"])
def test_the_files_that_contributors_are_sent_to_exist(name):
    paths = [x.as_posix() for folder in ("src", "tests", "benchmarks") for x in (ROOT / folder).rglob("*")]
    text = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    named = re.findall(r"`(\w+/[\w/.]+|\w+\.(?:py|cu))`", text)
    assert [x for x in named if not any(path.endswith(f"/{x}") for path in paths)] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
