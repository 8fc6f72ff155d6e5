import importlib.metadata
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import H100, python

from gemmery.bench import cases, contenders, roofline
from gemmery.bench.results import Results
from gemmery.command import app
from gemmery.planner import Plan
from gemmery.runtime import timer
from gemmery.values.measurement import Measurement
from gemmery.workloads import models, sources


def test_json_holds_consistent_figures():
    done = python(
        "-m", "gemmery", "bench", "--sizes", "48, 2x8X16x24", "--device", "cpu", "--iters", 4, "--json"
    )
    report = json.loads(done.stdout)
    assert (
        report["version"] == 1 and "PyTorch's kernels, not its own" in report["notes"][0] and not done.stderr
    )
    rows = report["rows"]
    assert [(row["batch"], row["m"], row["n"], row["k"]) for row in rows[::2]] == [
        (1, 48, 48, 48),
        (2, 8, 16, 24),
    ]
    for vendor, ours in zip(rows[::2], rows[1::2], strict=True):
        assert (vendor["contender"], ours["contender"], len(ours["samples_ms"])) == ("pytorch", "gemmery", 4)
        assert ours["speedup"] == pytest.approx(vendor["mean_ms"] / ours["mean_ms"])
        assert ours["tflops"] == pytest.approx(
            2e-9 * ours["batch"] * ours["m"] * ours["n"] * ours["k"] / ours["mean_ms"]
        )
        assert ours["peak_share"] is None


@pytest.mark.parametrize(
    "op", ["matmul", "gemm", "scaled", "linear", "gemv", "gated_linear", "gesummv", "axpy", "multi_linear"]
)
def test_each_operation_prints_a_markdown_table(op, command):
    status, out, _ = command(
        "bench", "--op", op, "--sizes", 32, "--device", "cpu", "--iters", 2, "--markdown"
    )
    rows = [line.split("|") for line in out.splitlines() if line.startswith("|")]
    assert status == 0 and len(rows) == 4 and {len(row) for row in rows} == {8}


@pytest.mark.parametrize(
    "flags", [("--dtype", "int8"), ("--dtype", "e5m2"), ("--dtype", "BF16"), ("--precision", "fp16x3")]
)
def test_each_dtype_is_raced(flags, command):
    status, out, _ = command("bench", *flags, "--sizes", "20x24x32", "--device", "cpu", "--iters", 2)
    assert status == 0 and "gemmery (PyTorch)" in out


def test_a_quantized_weights_rival_is_explained(command):
    status, out, _ = command("bench", "--op", "int4", "--dtype", "bf16", "--sizes", "4x16x128", "--iters", 2)
    assert status == 0 and "includes dequantizing" in out


def test_a_model_on_a_cpu_is_cut_short_and_says_so(command, monkeypatch):
    tiny = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    tiny |= {"vocab_size": 50}
    monkeypatch.setattr(sources, "known_models", lambda: {"tiny": tiny})
    monkeypatch.setattr(contenders, "effort", lambda _: timer.effort(2))
    status, out, _ = command("bench", "--model", "tiny", "--tokens", 4096, "--device", "cpu", "--tuned")
    assert out.count("tuned (PyTorch)") == out.count("gemmery (PyTorch)") > 0 and "Tuned, it spends" in out
    assert (
        status == 0 and "head 32x50x16" in out and "These are 32 tokens" in out and "One forward pass" in out
    )


def test_llama_has_the_weights_it_is_known_for():
    weights = sum(calls * p.n * p.k for p, calls, _ in models.merged_rows("llama-3.1-8b", 1)[0])
    assert weights + 128256 * 4096 + 65 * 4096 == 8_030_261_248  # with its embedding and its norms


def test_a_wrong_result_is_not_timed(command, monkeypatch):
    def one_wrong_element(_, a, b):
        return (a @ b).index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(0.0))

    monkeypatch.setattr(cases.Case, "ours", one_wrong_element)
    status, out, error = command("bench", "--sizes", 64, "--device", "cpu")
    assert status == 1 and not out and "gemmery is wrong" in error


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--sizes 12xbig", "12xbig"),
        ("--sizes 0", "'0'"),
        ("--sizes 4x4", "4x4"),
        ("--sizes 8,,8", "''"),
        ("--sizes 99999999", "GiB"),
        ("--dtype float17", "float17"),
        ("--device abacus", "abacus"),
        ("--device cuda:99", "cuda:99"),
        ("--layout xy", "xy"),
        ("--op sort", "sort"),
        ("--op linear --dtype int8", "int8"),
        ("--op gemv --sizes 2x4x4x4", "batch"),
        ("--precision tf32 --dtype bf16", "tf32"),
        ("--model hal", "llama-3.1-8b"),
        ("--model gpt2 --sizes 8", "not both"),
        ("--tokens 8", "--model"),
        ("--iters 0", "--iters"),
        ("--warmup many", "--warmup"),
        ("--json --markdown", "not both"),
        ("--markdown --json", "not both"),
        ("--colour", "--colour"),
    ],
)
def test_a_mistake_gets_one_line(flags, named, command):
    status, out, error = command("bench", *flags.split())
    assert status == 2 and not out and error.count("\n") == 1 and named in error


@pytest.mark.parametrize("name", [entry.callback.__name__ for entry in app.registered_commands])
def test_help_has_an_example(name, command):
    status, out, _ = command(name, "--help")
    assert status == 0 and f"Example: gemmery {name}" in out and "--json" in out and name in command()[1]


def test_the_list_of_subcommands_is_not_cut_short(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in command()[1].partition("Commands:")[2]


def test_the_version_is_the_installed_one(command):
    assert command("--version") == (0, f"gemmery {importlib.metadata.version('gemmery')}\n", "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("flags", [("--json",), ("--markdown",), (), ("--help",)])
def test_a_full_disk_under_stdout_gets_one_line(flags, command, monkeypatch):
    with Path("/dev/full").open("w") as full:  # closing it would raise if anything were still buffered
        monkeypatch.setattr(sys, "stdout", full)
        status, _, error = command("workload", "gpt2", "--tokens", 1, *flags)
    assert (status, error) == (2, "gemmery: cannot write the output: No space left on device\n")


def test_the_roofline_places_each_result(command, monkeypatch, tmp_path):
    monkeypatch.setattr(roofline, "_STREAM_BYTES", 1 << 22)
    monkeypatch.setattr(roofline, "_LOAD_S", 0.01)
    monkeypatch.setattr(roofline, "effort", lambda *_: timer.effort(2))
    flags = ("--sizes", "1x256x256,512", "--iters", 2, "--device", "cpu", "--roofline", "--sustain", 0.01)
    status, out, _ = command("bench", *flags, "--file", tmp_path / "a.json", "--file", tmp_path / "a.png")
    assert status == 0 and "Of roof" in out and "Sustained" in out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((tmp_path / "a.json").read_text())
    roof, (thin, _, cube, _) = report["roofline"], report["rows"]
    assert cube["flops_per_byte"] == pytest.approx(2 * 512 / 12) and thin["flops_per_byte"] < 0.5
    for row in thin, cube:
        limits = {"arithmetic": roof["peak_tflops"], "memory": row["flops_per_byte"] * roof["gb_per_s"] / 1e3}
        assert row["bottleneck"] == min(limits, key=limits.get)
        assert row["roof_share"] == pytest.approx(row["tflops"] / min(limits.values()))
        assert row["sustained"]["samples_ms"] and row["sustained"]["tflops"] > 0


@pytest.mark.parametrize(("time_us", "warned"), [(100, True), (140, False)])
def test_a_result_beyond_the_peak_is_distrusted(time_us, warned, monkeypatch):
    monkeypatch.setattr(Results, "gpu", H100)
    results = Results(torch.device("cpu"))
    results.audit(cases.Case.parse("matmul bf16 nt 4096"), Plan("vendor", ""), Measurement((time_us,), ""))
    assert any("exceeds the hardware's peak" in text for text in results.warnings) == warned
