"""Races gemmery against PyTorch on the suites in suites.toml, and writes the manual's table and plot.

    python benchmarks/suites.py --warm 8    # compiles the kernels, in 8 processes
    python benchmarks/suites.py             # every suite; or name some
    python benchmarks/suites.py --publish   # docs/performance.md and its plot, from the saved results

A result is checked element by element against float64 before it is timed. No stored search takes part.
"""

import argparse
import functools
import json
import multiprocessing
import re
import statistics
import tomllib
from pathlib import Path
from typing import Any

import torch

import gemmery
from gemmery.bench.cases import Case
from gemmery.bench.provenance import provenance
from gemmery.planner import VENDOR, Plan, policy
from gemmery.runtime import device as devices
from gemmery.runtime import files
from gemmery.runtime.timer import Stopwatch
from gemmery.values.gpu import Gpu

VERSION = 4
HERE = Path(__file__).parent
MANUAL = HERE.parent / "docs" / "performance.md"
SAMPLES, SAMPLE_US = 8, 10_000
Json = dict[str, Any]


def parse(line: str) -> Case:
    words = line.split()
    case = Case.parse(" ".join(words[:4]))
    return Case.of(case.product._replace(epilogue=tuple(words[4:]))) if words[4:] else case


def plan_of(case: Case, gpu: Gpu | None) -> Plan:
    return policy.untuned(case.problem, gpu, "own")


def compile_case(gpu: Gpu, line: str) -> None:
    if (plan := plan_of(case := parse(line), gpu)).family != VENDOR:
        plan.compile(case.problem, gpu)


def warm(lines: list[str], processes: int) -> None:
    with multiprocessing.get_context("fork").Pool(processes) as pool:  # before this process starts CUDA
        if gpu := devices.gpu_of(devices.default()):
            pool.map(functools.partial(compile_case, gpu), lines, chunksize=1)


def duel(line: str, eager: bool, device: torch.device) -> Json:
    """Without rest, so that large products meet the power limit as they do in a model."""
    case = parse(line)
    plan, operands = plan_of(case, devices.gpu_of(device)), case.draw(device)
    if eager:  # a case's own wrappers would add to the host's time
        calls = {"pytorch": getattr(torch, case.op), "gemmery": getattr(gemmery, case.op)}
    else:
        calls = {"pytorch": case.vendor, "gemmery": case.pinned(plan)}
    with gemmery.options(backend=VENDOR if plan.family == VENDOR else "own"):
        case.check(calls["gemmery"](*operands), case.exact(operands), "gemmery")
        stopwatch = Stopwatch(operands, device, "warm" if eager else "cold", graphs=not eager)
        theirs, ours = stopwatch.measure(calls, warmup=1, samples=SAMPLES, sample_us=SAMPLE_US).values()
    return {
        "speedup": round(theirs.median_us / ours.median_us, 3),
        "pytorch_us": round(theirs.median_us, 2),
        "gemmery_us": round(ours.median_us, 2),
        "verdict": ours.against(theirs),
        "family": plan.family,
    }


def speedups(suite: Json) -> dict[str, float]:
    return {line: row["speedup"] for line, row in suite["cases"].items()}


def measure(suites: dict[str, Json], path: Path) -> None:
    """Suites that are not run keep their saved results, if those are from this kind of device."""
    device = devices.default()
    results = {"version": VERSION, **provenance(device), "suites": {}}
    saved = json.loads(path.read_text()) if path.exists() else {}
    if (saved.get("version"), saved.get("device")) == (VERSION, results["device"]):
        results["suites"] = saved["suites"]
    for name, suite in suites.items():
        rows = {}
        for line in suite["cases"]:
            row = rows[line] = duel(line, suite.get("eager", False), device)
            print(
                f"  {line:48}{row['gemmery_us']:10.1f} µs {row['speedup']:7.3f}× {row['family']}", flush=True
            )
        results["suites"][name] = done = {"about": suite["about"], "cases": rows}
        ratios = speedups(done).values()
        print(f"{name}: mean {statistics.geometric_mean(ratios):.3f}×, worst {min(ratios):.3f}×", flush=True)
        files.write(path, json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def table(results: Json) -> str:
    versions = results["versions"]
    lines = [
        f"{results['device']}, with PyTorch {versions['torch'].split('+')[0]}, CUDA {versions['cuda']} "
        f"and Triton {versions['triton']}:\n",
        "| Suite | Products | Cases | Geometric mean | Worst | Which is |",
        "| --- | --- | ---: | ---: | ---: | --- |",
    ]
    for name, suite in results["suites"].items():
        ratios = speedups(suite)
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        lines.append(
            f"| {name} | {suite['about']} | {len(ratios)} | {mean:.2f}× | {ratios[worst]:.2f}× | `{worst}` |"
        )
    return "\n".join(lines)


def draw(results: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.32 * len(results["suites"]) + 1), layout="constrained")
    axes, suites = figure.subplots(), [list(speedups(suite).values()) for suite in results["suites"].values()]
    for row, ratios in enumerate(suites):
        axes.hlines(row, min(ratios), max(ratios), "C0", linewidth=1)
        axes.scatter(ratios, [row] * len(ratios), 50, "C0", marker="|", linewidths=0.8)
    axes.scatter([statistics.geometric_mean(ratios) for ratios in suites], range(len(suites)), 40, "C0")
    ticks = [0.8, 1, 1.25, 1.5, 2, 3, 4, 6]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(suites)), list(results["suites"]))
    axes.set(title=f"Speed-up over PyTorch: each case and the geometric mean, {results['device']}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def publish(results: Json) -> None:
    between_marks = r"(?s)(?<=<!-- suites -->\n).*(?=\n<!-- /suites -->)"
    files.write(MANUAL, re.sub(between_marks, lambda _: table(results), MANUAL.read_text(encoding="utf-8")))
    draw(results, MANUAL.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SUITE")
    parser.add_argument("--suites", type=Path, default=HERE / "suites.toml", help="the cases")
    parser.add_argument("--results", type=Path, default=HERE / "results" / "suites.json")
    parser.add_argument("--warm", type=int, metavar="N", help="only compile, in N processes")
    parser.add_argument("--publish", action="store_true", help="only write the manual's table and plot")
    args = parser.parse_args()
    known = tomllib.loads(args.suites.read_text(encoding="utf-8"))
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no suite {unknown[0]!r}; use {', '.join(known)}")
    suites = {name: known[name] for name in args.names or known}
    if args.publish:
        publish(json.loads(args.results.read_text(encoding="utf-8")))
    elif args.warm:
        warm([line for suite in suites.values() for line in suite["cases"]], args.warm)
    else:
        measure(suites, args.results)


if __name__ == "__main__":
    main()
