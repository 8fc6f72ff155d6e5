"""The default search from a cold start, against exhaustive search, on this machine's GPU.

python benchmarks/search.py [--json FILE] ["matmul bf16 nt 1024x1024x1024" ...]

Each search gets an empty kernel cache, an empty store and new worker processes. Exhaustive search then
times every plan, which also tests every bound. Last, the two winners run a duel of their own.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import current_options
from gemmery.runtime import device as devices
from gemmery.runtime.timer import Stopwatch
from gemmery.search.rules import Rules
from gemmery.tuning import tuner, workers

CASES = (
    "matmul bf16 nt 1280x1280x1280",
    "matmul fp32 nn 512x32x32x64",
    "matmul bf16 nt 16x6144x4096",
    "matmul fp16 nn 4096x4096x4096",
    "matmul bf16 nt 1023x1023x1023",
    "matmul bf16 tn 256x384x32768",
    "gated_linear bf16 nt 200x14336x4096",
    "scaled fp8 nt 2048x5120x1024",
    "linear fp32 nt 1536x3072x768",
    "gemv fp32 nt 8192x1x4096",
)


def measure(case: Case) -> dict[str, Any]:
    device = devices.default()
    moments_s, start_s = [], time.monotonic()
    quick = tuner.search(case.problem, device, watch=lambda _: moments_s.append(time.monotonic() - start_s))
    whole = tuner.search(case.problem, device, Rules("exhaustive", float("inf")), keep=False)
    pick = planner.own_plan(case.problem, gpu_for(device, current_options().backend))

    stopwatch = Stopwatch(case.draw(device), device)

    def behind(plan: planner.Plan) -> float:
        if plan.choice == whole.found.choice:
            return 0
        times = stopwatch.measure({"it": case.pinned(plan), "best": case.pinned(whole.found)}, samples=30)
        return times["it"].median_us / times["best"].median_us - 1

    result, bounds_us = quick.result, whole.result.candidates.bounds_us
    return {
        "case": str(case),
        "seconds": quick.elapsed_s,
        "first_trial_s": moments_s[0],
        "last_trial_s": moments_s[-1],
        **result.summary(),
        "kernels": quick.kernels,
        "all_kernels": whole.kernels,
        "exhaustive_s": whole.elapsed_s,
        "time_us": quick.record.time_us,
        "vendor_us": quick.record.vendor_us,
        "behind_exhaustive": behind(quick.plan),
        "untuned_behind_exhaustive": behind(pick),
        "tightest_bound": max(bounds_us[trial.row] / trial.time_us for trial in whole.result.trials),
        "failures": sorted({trial.failure for trial in whole.result.trials if trial.failure}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--json", type=Path)
    flags, rows = parser.parse_args(), []
    name = gpu_for(devices.default(), current_options().backend).name
    print(
        name, "| Problem | Plans | Timed | Pruned | Seconds | Behind | Untuned | Tightest bound |", sep="\n"
    )
    for line in flags.cases:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"XDG_CACHE_HOME": folder, "GEMMERY_STORE": f"{folder}/plans.db"}
            rows.append(row := measure(Case.parse(line)))
            workers.shut_down()
        print(
            f"| `{line}` | {row['size']} | {row['evaluations']} | {row['pruned'] / row['size']:.0%} "
            f"| {row['seconds']:.1f} | {row['behind_exhaustive']:.1%} "
            f"| {row['untuned_behind_exhaustive']:.1%} | {row['tightest_bound']:.2f} |",
            flush=True,
        )
        if flags.json:
            flags.json.write_text(json.dumps({"version": 1, "device": name, "rows": rows}, indent=1) + "\n")
    if any(row["tightest_bound"] > 1 or row["failures"] for row in rows):
        raise SystemExit("a plan failed, or beat its bound")


if __name__ == "__main__":
    main()
