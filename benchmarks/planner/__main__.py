"""Calibrates the planner and checks it.

python benchmarks/planner measure   # on the GPU: replaces this GPU's shipped measurements
python benchmarks/planner fit       # anywhere: rewrites the calibration from them
python benchmarks/planner adapt     # anywhere: the last step of that alone, for GPUs other than the H200
python benchmarks/planner check     # on the GPU: the planner's picks against whole spaces
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import fit
import measure
import records
import shapes
import torch
from rich.progress import track

from gemmery import planner
from gemmery.families import FAMILIES
from gemmery.planner.calibration import FOLDER, shipped
from gemmery.values.gpu import known_gpus

CALIBRATION, MEASUREMENTS = FOLDER / "calibration.json", FOLDER / "measurements.jsonl.gz"
REFERENCE_GPU = "NVIDIA H200"  # its measurements cover every model, and give the weights


def run(arguments: argparse.Namespace) -> list[records.Record]:
    gpu = known_gpus()[arguments.gpu]
    if arguments.step == "measure":
        work = [
            (case, measure.sample(case, gpu)) for case in shapes.cases(shapes.CALIBRATION_MIX, arguments.seed)
        ]
    else:
        work = [
            (case, planner.ranking(case.problem, gpu))
            for case in shapes.cases(shapes.CHECK_MIX, f"check {arguments.seed}")
        ]
    measure.compile_all(work, gpu)
    if torch.cuda.get_device_name() != gpu.name:
        raise SystemExit(f"this GPU is {torch.cuda.get_device_name()}, not {gpu.name}; name it with --gpu")
    return [measure.measure(case, plans, gpu) for case, plans in track(work, "Timing", transient=True)]


def by_gpu(found: list[records.Record]) -> dict[str, list[records.Record]]:
    own = defaultdict(list)
    for record in found:
        own[record.gpu].append(record)
    return dict(own)


def ship(calibration: dict[str, Any]) -> None:
    CALIBRATION.write_text(json.dumps(calibration) + "\n")
    shipped.cache_clear()


def report(found: list[records.Record]) -> None:
    regrets = [fit.regret(record, shipped().models_of(record.gpu)) for record in found]
    worst = found[regrets.index(max(regrets))].case
    print(f"{found[0].gpu}: {len(found)} problems, {sum(len(record.timed) for record in found)} plans")
    print(f"The pick is slower than the best by {statistics.mean(regrets):.1%} on average")
    print(f"and by {max(regrets):.1%} at worst, for {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=("measure", "fit", "adapt", "check"))
    parser.add_argument("--gpu", choices=known_gpus(), default=next(iter(known_gpus())))
    parser.add_argument("--seed", default="0")
    parser.add_argument("--file", type=Path, help="for the measurements, in place of the shipped one")
    parser.add_argument("--family", choices=FAMILIES, help="fit this one alone")
    arguments = parser.parse_args()

    if arguments.step in ("fit", "adapt"):
        found = records.read(arguments.file or MEASUREMENTS)
        others = by_gpu(found)
        if not (reference := others.pop(REFERENCE_GPU, [])):
            raise SystemExit(f"none of these measurements is from an {REFERENCE_GPU}")
        before = json.loads(CALIBRATION.read_text())["adapted"] if arguments.family else {}
        if arguments.step == "fit":
            # The model scales with a GPU's rates, so it serves every GPU with the same processor.
            processors = {(gpu.arch, gpu.sms) for gpu in (known_gpus()[record.gpu] for record in found)}
            gpus = [gpu.name for gpu in known_gpus().values() if (gpu.arch, gpu.sms) in processors]
            ship(fit.fit(reference, gpus, arguments.family))
        adapted = {
            name: before.get(name, {}) | fit.adapt(own, reference, arguments.family)
            for name, own in others.items()
        }
        ship(json.loads(CALIBRATION.read_text()) | {"adapted": adapted})
    else:
        found = run(arguments)
        if arguments.file:
            records.write(arguments.file, found)
        elif arguments.step == "measure":
            kept = [record for record in records.read(MEASUREMENTS) if record.gpu != arguments.gpu]
            records.write(MEASUREMENTS, kept + found)
    for own in by_gpu(found).values():
        report(own)


if __name__ == "__main__":
    main()
