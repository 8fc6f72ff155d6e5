"""Writes docs/performance.md and the README's table from the results in benchmarks/results. Needs no GPU.

    python benchmarks/figures.py [FILE...]

Each FILE is what a benchmark wrote with `--json`, say on another machine. Its rows first replace the saved
ones of the same name and baseline. The page's prose is in performance.md.in.
"""

import argparse
import json
import re
import statistics
import string
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from gemmery.bench.provenance import provenance
from gemmery.runtime import device as devices
from gemmery.runtime import files

VERSION = 5  # of a results file
HERE = Path(__file__).parent
RESULTS, PAGE, README = HERE / "results", HERE.parent / "docs/performance.md", HERE.parent / "README.md"
# The rows of the table of models that the README shows, by name and baseline.
HEADLINES = [
    ("Llama-3.2-1B with graphs, token of `generate`", "bfloat16, eager"),
    ("Llama-3.2-1B, token of `generate`", "bfloat16, eager"),
    ("Llama-3.2-1B with int4 weights, token of `generate`", "bfloat16, eager"),
    ("BERT-base, batch of sentence-transformers", "float32, eager"),
    ("Llama-3.2-1B, LoRA step of `Trainer`", "bfloat16, eager"),
    ("Qwen2.5-0.5B, step of `Trainer`", "autocast, eager"),
    ("Llama-3.1-8B in float8, training step of 4x2048", "bfloat16, compiled"),
    ("Llama-3.1-8B with int4 weights, decode at batch 1", "bfloat16, compiled, CUDA graph"),
    ("Llama-3.1-8B, prefill of 4096", "bfloat16, compiled"),
]
Row = dict[str, Any]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def load(path: Path) -> dict[str, Any]:
    result = json.loads(_text(path))
    if not isinstance(result, dict) or result.get("version") != VERSION:
        raise ValueError(f"{path} is not a benchmark's result of version {VERSION}")
    return result


def _merge(table: str, rows: Iterable[Row], path: Path | None = None) -> None:
    path = path or RESULTS / f"{table}.json"
    earlier = load(path) if path.exists() else {"table": table, "rows": []}
    if earlier["table"] != table:
        raise ValueError(f"{path} holds the results of {earlier['table']}, not of {table}")
    merged = {(row["name"], row.get("baseline")): row for row in (*earlier["rows"], *rows)}
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in merged.values())
    files.write(path, f'{{"version": {VERSION}, "table": "{table}", "rows": [\n{lines}\n]}}\n')


def save(table: str, rows: Iterable[Row], path: Path | None = None) -> None:
    """Adds rows that were just measured to `path`, or else to the saved results, and notes what ran them."""
    found = provenance(devices.default())
    setup = {
        "device": found["device"],
        "gemmery": tomllib.loads(_text(HERE.parent / "pyproject.toml"))["project"]["version"],
        "torch": torch.__version__,
        "date": found["created"][:10],
    }
    _merge(table, (row | setup for row in rows), path)


def timed(name: str, baseline: str, baseline_us: float, gemmery_us: float) -> Row:
    """A row for `save`. It is printed too."""
    speedup = baseline_us / gemmery_us
    print(f"{name:52}{gemmery_us:10.1f} µs {speedup:7.3f}× {baseline}", flush=True)
    times = {"baseline_us": round(baseline_us, 2), "gemmery_us": round(gemmery_us, 2)}
    return {"name": name, "baseline": baseline, **times, "speedup": round(speedup, 3)}


def parser(description: str | None) -> argparse.ArgumentParser:
    """For a script that calls `save`."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--json", type=Path, help="save the results here, and not in benchmarks/results")
    return made


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    names = header.split(" | ")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (names, ["---"] * len(names), *rows))


def _gpu(row: Row) -> str:
    return row["device"].removeprefix("NVIDIA ").split()[0]


def _caption(rows: Iterable[Row]) -> str:
    found = {f"{_gpu(row)} with gemmery {row['gemmery']} and PyTorch {row['torch']}" for row in rows}
    return f"\n\nMeasured on an {', and an '.join(sorted(found))}."


def _speedup(row: Row) -> str:
    return f"{row['speedup']:.2f}×"


def _times(subject: str, rows: Sequence[Row], unit: str) -> str:
    def cells(row: Row) -> Sequence[str]:
        time = f"{row['gemmery_us'] / 1e3:.3g}" if unit == "ms" else f"{row['gemmery_us']:.0f}"
        peaks = f" ({row['baseline_gb']:.1f} → {row['gemmery_gb']:.1f} GB)" if "gemmery_gb" in row else ""
        return row["name"] + peaks, row["baseline"], time, _speedup(row)

    return _table(f"{subject} | Baseline | gemmery ({unit}) | Speed-up", map(cells, rows)) + _caption(rows)


def _suites(rows: Sequence[Row]) -> str:
    by_case, lines = {row["name"]: row for row in rows}, []
    for name, suite in tomllib.loads(_text(HERE / "suites.toml")).items():
        if found := [by_case[case] for case in suite["cases"] if case in by_case]:
            mean = statistics.geometric_mean(row["speedup"] for row in found)
            worst = min(found, key=lambda row: row["speedup"])
            lines.append((f"`{name}`: {suite['about']}", f"{mean:.2f}×", _speedup(worst)))
    return _table("Suite | Mean | Worst", lines) + _caption(rows)


def _perplexities(rows: Sequence[Row]) -> str:
    return _table("Weights | Perplexity", ((row["name"], f"{row['perplexity']:.2f}") for row in rows))


def page() -> str:
    tables = ("models", "operations", "suites", "perplexity")
    models, operations, suites, perplexities = (load(RESULTS / f"{name}.json")["rows"] for name in tables)
    return string.Template(_text(HERE / "performance.md.in")).substitute(
        models=_times("Program", models, "ms"),
        operations=_times("Operation", operations, "µs"),
        suites=_suites(suites),
        perplexity=_perplexities(perplexities),
    )


def readme() -> str:
    saved = {(row["name"], row["baseline"]): row for row in load(RESULTS / "models.json")["rows"]}
    rows = ((*key, _speedup(saved[key]), _gpu(saved[key])) for key in HEADLINES)
    table = _table("Program | Baseline | Speed-up | GPU", rows)
    return re.sub(
        r"(?s)(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", lambda _: table + "\n", _text(README)
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("files", nargs="*", type=Path, metavar="FILE")
    for result in [load(path) for path in options.parse_args().files]:
        _merge(result["table"], result["rows"])
    files.write(PAGE, page())
    files.write(README, readme())


if __name__ == "__main__":
    main()
