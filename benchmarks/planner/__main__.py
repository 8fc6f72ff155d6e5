"""Calibrates the planner and checks it.

python benchmarks/planner measure   # on the GPU: times many plans, in place of this GPU's measurements
python benchmarks/planner fit       # anywhere: rewrites the families' calibrations from those
python benchmarks/planner check     # on the GPU: the planner's picks against whole spaces
python benchmarks/planner race      # on the GPU: its picks against PyTorch, for `auto`
python benchmarks/planner judge     # anywhere: its picks and `auto`'s choices, by the shipped measurements
python benchmarks/planner stranger  # on the GPU: `gemmery calibrate` as if with the portable family alone
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import fit
import judge
import measure
import records
import stranger
from rich.progress import track

from gemmery import planner
from gemmery.bench import shapes
from gemmery.bench.calibration import Calibrator, compiled, picks
from gemmery.planner import calibration, speedups
from gemmery.runtime import device as devices
from gemmery.runtime import files
from gemmery.values.gpu import known_gpus

MEASUREMENTS = calibration.FOLDER / "measurements.jsonl.gz"
REFERENCE_GPU = "NVIDIA H200"  # its measurements cover every main loop, and give the weights

MEASURE_MIX = {
    ("matmul", "bf16", True): 800,
    ("matmul", "bf16", False): 70,
    ("linear", "bf16", True): 16,
    ("linear", "bf16", False): 5,
    ("gemm", "bf16", True): 12,
    ("gated_linear", "bf16", True): 20,
    ("matmul", "int8", True): 45,
    ("matmul", "int8", False): 6,
    ("matmul", "fp8", True): 30,
    ("scaled", "fp8", True): 25,
    ("block_scaled", "fp8", True): 300,
    ("matmul", "fp32", True): 70,
    ("matmul", "fp32", False): 10,
    ("linear", "fp32", True): 8,
    ("linear", "fp32", False): 3,
    ("matmul", "fp16x3", True): 25,
    ("matmul", "ieee", True): 12,
    ("matmul", "tf32", True): 20,
    ("matmul", "fp64", True): 20,
    ("gemv", "fp32", True): 30,
    ("gemv", "bf16", True): 16,
    ("gesummv", "fp32", True): 12,
    ("axpy", "fp32", True): 12,
}
CHECK_MIX = {("matmul", "bf16", True): 36, ("matmul", "bf16", False): 4}
RACE_MIX = {
    ("matmul", "bf16", True): 500,
    ("matmul", "bf16", False): 80,
    ("linear", "bf16", True): 100,
    ("gated_linear", "bf16", True): 100,
    ("matmul", "fp8", True): 80,
    ("scaled", "fp8", True): 120,
    ("matmul", "tf32", True): 160,
    ("matmul", "tf32", False): 90,
    ("linear", "tf32", True): 40,
    ("matmul", "fp32", True): 160,
    ("matmul", "fp32", False): 80,
    ("addmm", "fp32", True): 160,
    ("addmm", "fp32", False): 80,
    ("addmm", "bf16", False): 80,
    ("linear", "fp32", True): 20,
    ("matmul", "int8", True): 40,
    ("matmul", "fp64", True): 20,
    ("linear", "fp64", True): 20,
    ("gesummv", "fp32", True): 12,
}


def time_plans(arguments: argparse.Namespace) -> None:
    gpu = Calibrator.on(devices.default()).gpu
    if arguments.step == "measure":
        work = [(case, measure.sample(case, gpu)) for case in shapes.cases(MEASURE_MIX, arguments.seed)]
    else:
        cases = shapes.cases(CHECK_MIX, f"check {arguments.seed}")
        work = [(case, planner.ranking(case.problem, gpu)) for case in cases]
    for _ in compiled([(case, plan) for case, plans in work for plan in plans], gpu, time.monotonic() + 3600):
        pass
    found = [measure.measure(case, plans, gpu) for case, plans in track(work, "Timing", transient=True)]
    if arguments.file:
        records.write(arguments.file, found)
    elif arguments.step == "measure":
        records.write(MEASUREMENTS, [x for x in records.read(MEASUREMENTS) if x.gpu != gpu.name] + found)
    report_regrets(found)


def fit_families(arguments: argparse.Namespace) -> None:
    found = records.read(arguments.file or MEASUREMENTS)
    for family in (
        [arguments.family] if arguments.family else sorted({p.family for x in found for p, _ in x.timed})
    ):
        files.write(calibration.path_of(family), json.dumps(fit.fit(family, found, REFERENCE_GPU)) + "\n")
    calibration.of_family.cache_clear()
    report_regrets(found)


def race(arguments: argparse.Namespace) -> None:
    calibrator, cases = Calibrator.on(devices.default()), shapes.cases(RACE_MIX, f"race {arguments.seed}")
    if arguments.compile_only:
        count = sum(
            1
            for _ in compiled(
                picks(cases, calibrator.gpu),
                calibrator.gpu,
                time.monotonic() + arguments.seconds,
            )
        )
        print(f"{count} of {len(cases)} are compiled")
        return
    for _ in calibrator.run(cases, arguments.seconds):
        pass
    calibrator.write(
        arguments.file
        or speedups.SHIPPED / f"{speedups.local_path(calibrator.gpu).stem}-{arguments.seed}.json"
    )
    for row in calibrator.summary()["kinds"]:
        print("{kind:36} {races:4} races, {won:4} won, median {median_speedup:.2f}×".format(**row))
    print(*calibrator.warnings, sep="\n")
    if calibrator.failures:
        raise SystemExit("\n".join(calibrator.failures.values()))


def report_regrets(found: list[records.Record]) -> None:
    for gpu in dict.fromkeys(record.gpu for record in found):
        own = [record for record in found if record.gpu == gpu]
        regrets = list(map(judge.regret, own))
        print(f"{gpu}: {len(own)} problems, {sum(len(record.timed) for record in own)} plans")
        print(f"The pick is slower than the best by {statistics.mean(regrets):.1%} on average")
        print(f"and by {max(regrets):.1%} at worst, for {own[regrets.index(max(regrets))].case}")


def report(arguments: argparse.Namespace) -> None:
    kinds = defaultdict(list)
    examples = {str(speedups.Kind.of(x.problem)): x.problem for x in shapes.cases(RACE_MIX, "race 0")}
    for data in speedups.shipped():
        for kind, rows in data.kinds.items():
            if kind in examples:
                rows = map(speedups.Unfused.of(examples[kind], known_gpus()[data.gpu]).counted_in, rows)
            kinds[data.gpu, data.sms, kind] += rows
    print(f"{'':60} races  losses  kept  kept losses  speed-up  if all were kept")
    for (gpu, sms, kind), rows in sorted(kinds.items()):
        if len(rows) > 1:
            print(
                "{:24} {:35} {:5} {:7} {:5} {:12} {:8.2f}× {:16.2f}×".format(
                    gpu, kind, *judge.leave_one_out(rows, sms)
                )
            )
    report_regrets(records.read(arguments.file or MEASUREMENTS))


def main() -> None:
    steps = {
        "measure": time_plans,
        "fit": fit_families,
        "check": time_plans,
        "race": race,
        "judge": report,
        "stranger": lambda arguments: stranger.show(arguments.seconds),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=steps)
    parser.add_argument("--seed", default="0")
    parser.add_argument(
        "--file", type=Path, help="for the measurements or races, in place of the shipped one"
    )
    parser.add_argument("--family", help="fit this one alone")
    parser.add_argument("--seconds", type=float, default=150, help="stop racing after this long")
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache for `race`")
    arguments = parser.parse_args()
    steps[arguments.step](arguments)


if __name__ == "__main__":
    main()
