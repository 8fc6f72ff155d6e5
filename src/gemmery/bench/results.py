"""What the results of `bench` and `sweep` share: their device, their remarks and their saved form."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gemmery.bench.cases import Case
from gemmery.bench.provenance import provenance, require
from gemmery.ops.options import BACKENDS, check_choice, current_options
from gemmery.planner import VENDOR, Plan, stored
from gemmery.runtime import device as devices
from gemmery.runtime import files
from gemmery.runtime.adapters import adapter_of, out_of_memory
from gemmery.runtime.messages import cause
from gemmery.search.bound import lower_bound
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

Row = dict[str, Any]  # as in the JSON
VERSION = 1  # of the JSON
PICTURES = (".png", ".svg")


def parse_device(text: str | None) -> torch.device:
    if text is None:
        return devices.default()
    match = re.fullmatch(r"(cpu)|(cuda|xpu)(?::([0-9]{1,3}))?", text.strip().lower())
    if not match:
        raise ValueError(f"unknown device {text!r}; use cpu, cuda, cuda:N, xpu or xpu:N")
    if match[1]:
        return torch.device("cpu")
    count, index = torch.get_device_module(match[2]).device_count(), int(match[3] or 0)
    if index >= count:
        raise ValueError(f"there is no device {text!r}: PyTorch sees {count} of that type")
    return torch.device(match[2], index)


def solved(case: Case, plan: Plan) -> Problem:
    """The case's problem, in the precision that the plan runs it in."""
    return case.problem if plan.family == VENDOR else plan.applied_to(case.problem)


def case_json(case: Case) -> dict[str, Any]:
    return {key: getattr(case, key) for key in ("op", "batch", "m", "n", "k", "dtype", "layout", "precision")}


def time_json(time: Measurement) -> dict[str, Any]:
    return {
        "mean_ms": time.mean_us / 1e3,
        "std_ms": time.std_us / 1e3,
        "median_ms": time.median_us / 1e3,
        "samples_ms": [sample_us / 1e3 for sample_us in time.samples_us],
        "method": time.method,
        "sm_mhz": time.sm_mhz,
        "throttles": time.throttles,
        "readings": [reading._asdict() for reading in time.readings],
    }


def versus_json(time: Measurement, baseline: Measurement | None) -> dict[str, Any]:
    """`baseline` is PyTorch's time in the same run, where it has such a GEMM."""
    return {
        "speedup": baseline and baseline.mean_us / time.mean_us,
        "verdict": time.against(baseline) if baseline and baseline is not time else None,
    }


def tflops(case: Case, time: Measurement) -> float:
    return case.problem.flops / time.mean_us / 1e6


@contextlib.contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    """Running out of memory leaves this block as a ValueError."""
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise ValueError(message) from None


@dataclass
class Results:
    device: torch.device
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # reasons to distrust the figures
    interrupted: bool = False
    inputs: list[Path] = field(default_factory=list)  # the files that were read

    def __post_init__(self) -> None:
        check_choice("GEMMERY_BACKEND", current_options().backend, BACKENDS)

    @property
    def gpu(self) -> Gpu | None:
        return devices.gpu_of(self.device)

    @property
    def device_name(self) -> str:
        return adapter_of(self.device).name()

    @property
    def vendor(self) -> str:
        return "cuBLAS" if self.device.type == "cuda" and not torch.version.hip else "PyTorch"

    def kernel(self, plan: Plan) -> str:
        return self.vendor if plan.family == VENDOR else " ".join(filter(None, (plan.family, plan.precision)))

    def note(self, *texts: str) -> None:
        self.notes = list(dict.fromkeys((*self.notes, *texts)))

    def warn(self, *texts: str) -> None:
        self.warnings = list(dict.fromkeys((*self.warnings, *texts)))

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C ends only this block."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            self.warn("The run was interrupted, so these are only the rows that had finished.")

    def vendor_call(self, case: Case, operands: Sequence[torch.Tensor]) -> Callable[..., Any] | None:
        """PyTorch's function for the case, or None with a note if it has no kernel for it."""
        try:
            case.vendor(*operands)
        except (RuntimeError, ValueError) as error:
            if out_of_memory(error):
                raise
            self.note(f"PyTorch cannot run {case}: {cause(error)}")
            return None
        if case.product.weights:
            self.note(
                f"{self.vendor}'s time for a quantized weight includes dequantizing it, so that speed-up is "
                "not one over a 16-bit weight."
            )
        return case.vendor

    def audit(self, case: Case, plan: Plan, time: Measurement) -> None:
        """Takes over the timer's warnings, and adds one if the hardware cannot be that fast."""
        self.warn(*time.warnings)
        if time.throttles:
            self.note(f"Some of these times are with the clock held down by {' and '.join(time.throttles)}.")
        bound = lower_bound(solved(case, plan), self.gpu) if self.gpu and self.gpu.known else None
        if bound and time.mean_us < bound.time_us:
            self.warn(
                f"{self.kernel(plan)} exceeds the hardware's peak on {case.shape}: it was timed at "
                f"{time.mean_us:.3g} µs, and its {bound.bottleneck} would need {bound.time_us:.3g}."
            )

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **provenance(self.device),
            "vendor": self.vendor,
            "notes": self.notes,
            "warnings": self.warnings,
            "interrupted": self.interrupted,
        }


def check_files(paths: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Raises now what would otherwise stop `save` after the measuring."""
    files.check_distinct(paths, [*inputs, *stored.paths()])
    for path in paths:
        if path.suffix.lower() not in (".json", ".csv", *PICTURES):
            raise ValueError(f"cannot tell the format of {path}; end its name in .png, .svg, .csv or .json")
        if path.suffix.lower() in PICTURES:
            require("plot", "drawing", "Matplotlib")
        files.check_writable(path)


def save(result: dict[str, Any], path: Path) -> None:
    """In the format that the name ends in. Each format carries the provenance and the raw samples."""
    suffix = path.suffix.lower()
    if suffix in PICTURES:
        from gemmery.bench import charts

        files.write(path, charts.picture(result, suffix[1:]))
    else:
        files.write(path, json.dumps(result) + "\n" if suffix == ".json" else _as_csv(result))


def _as_csv(result: dict[str, Any]) -> str:
    """A CSV file has no place but its rows, so each repeats where it was measured."""
    shared = {key: result[key] for key in ("version", "device", "created", "warnings")}
    shared |= result["machine"] | {f"{name}_version": text for name, text in result["versions"].items()}
    rows = [row | shared for row in result["rows"]]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([row.get(key) for key in columns] for row in rows)
    flat = ([json.dumps(x) if isinstance(x, list | tuple | dict) else x for x in row] for row in cells)
    return files.as_csv([columns, *flat])
