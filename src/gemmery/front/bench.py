"""Races gemmery against PyTorch's own kernels."""

import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmery import planner
from gemmery.front import models
from gemmery.front.cases import Case, parse_shape
from gemmery.front.options import BACKENDS, check_choice, thread
from gemmery.runtime import device as devices
from gemmery.runtime.timer import Stopwatch
from gemmery.values import formats
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement

VERSION = 1  # of the JSON
_DEFAULT_SIZES = {"gpu": "256,1024,4096,16x4096x4096,4095", "cpu": "64,256,512"}
_DEFAULT_TOKENS = 4096
_CPU_TOKENS = 32  # the most that a CPU gets unless the number of samples is given
_SAMPLES, _PATIENCE_S = 30, 3.0  # unless given: this many samples, or as few as three of slow calls


@dataclass(frozen=True)
class Job:
    name: str  # empty unless the case comes from a model
    calls: int
    case: Case


@dataclass(frozen=True)
class Row:
    job: Job
    contender: str  # "pytorch", "portable" or "gemmery"
    kernel: str
    time: Measurement
    baseline: Measurement | None  # PyTorch's time, where it has such a product
    peak_tflops: float | None

    @property
    def tflops(self) -> float:
        return self.job.case.problem.flops / self.time.mean_us / 1e6

    @property
    def speedup(self) -> float | None:
        return self.baseline.mean_us / self.time.mean_us if self.baseline else None

    @property
    def verdict(self) -> str | None:
        return self.time.against(self.baseline) if self.baseline and self.contender != "pytorch" else None

    @property
    def peak_share(self) -> float | None:
        return self.tflops / self.peak_tflops if self.peak_tflops else None

    def as_json(self) -> dict[str, Any]:
        time = self.time
        return {
            "name": self.job.name,
            "count": self.job.calls,
            **{
                key: getattr(self.job.case, key)
                for key in ("op", "batch", "m", "n", "k", "dtype", "layout", "precision")
            },
            **{
                key: getattr(self, key)
                for key in ("contender", "kernel", "tflops", "speedup", "verdict", "peak_share")
            },
            "mean_ms": time.mean_us / 1e3,
            "std_ms": time.std_us / 1e3,
            "median_ms": time.median_us / 1e3,
            "samples_ms": [sample_us / 1e3 for sample_us in time.samples_us],
            "method": time.method,
        }


@dataclass
class Report:
    device: torch.device
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def gpu(self) -> Gpu | None:
        return devices.gpu_of(self.device)

    @property
    def device_name(self) -> str:
        return self.gpu.name if self.gpu else f"CPU ({platform.machine()})"

    @property
    def vendor(self) -> str:
        return "cuBLAS" if self.device.type == "cuda" and not torch.version.hip else "PyTorch"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def total_ms(self, contender: str) -> float | None:
        """All jobs, each as often as it is called; None if the contender missed one."""
        rows = [row for row in self.rows if row.contender == contender]
        complete = len(rows) == sum(row.contender == "gemmery" for row in self.rows)
        return sum(row.job.calls * row.time.mean_us for row in rows) / 1e3 if complete else None

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "device": self.device_name,
            "versions": {"gemmery": _version(), "torch": str(torch.__version__), "cuda": torch.version.cuda},
            "notes": self.notes,
            "rows": [row.as_json() for row in self.rows],
        }


def _version() -> str | None:
    try:
        return importlib.metadata.version("gemmery")
    except importlib.metadata.PackageNotFoundError:  # run from a source tree
        return None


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


def jobs(
    report: Report,
    *,
    sizes: str | None,
    model: str | None,
    tokens: int | None,
    op: str,
    dtype: str | None,
    layout: str,
    precision: str | None,
    samples: int | None,
) -> list[Job]:
    """What the command's flags ask for. Raises ValueError, before anything runs, if that is unsound."""
    check_choice("GEMMERY_BACKEND", thread.options.backend, BACKENDS)
    device = report.device
    if sizes is not None and model is not None:
        raise ValueError("give --sizes or --model, not both")
    if tokens is not None and model is None:
        raise ValueError("--tokens goes with --model")
    if model is not None:
        tokens = tokens or _DEFAULT_TOKENS
        if device.type == "cpu" and samples is None and tokens > _CPU_TOKENS:
            report.note(
                f"These are {_CPU_TOKENS} tokens: a CPU takes many minutes over {tokens}. "
                "To time those, give --iters."
            )
            tokens = _CPU_TOKENS
        products = models.products(model, tokens)
    else:
        sizes = _DEFAULT_SIZES["cpu" if device.type == "cpu" else "gpu"] if sizes is None else sizes
        products = [models.Product("", parse_shape(size)) for size in sizes.split(",")]
    # Many processors have no fast 16-bit arithmetic.
    name = (
        ("float32" if precision or device.type == "cpu" else "bfloat16")
        if dtype is None
        else formats.parse(dtype)
    )
    found = [
        Job(
            p.name, p.calls, Case(op.lower(), name, layout.lower(), *p.shape, precision and precision.lower())
        )
        for p in products
    ]
    for job in found:
        _check_room(job.case, device)
    return found


def _check_room(case: Case, device: torch.device) -> None:
    if device.type != "cpu":
        memory_bytes = torch.get_device_module(device).get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        memory_bytes = 2**40
    if case.needed_bytes > memory_bytes:
        raise ValueError(
            f"{case.shape} needs about {case.needed_bytes / 2**30:,.0f} GiB, "
            f"and {device} has {memory_bytes / 2**30:.0f}"
        )
    try:
        case.problem  # noqa: B018
    except TypeError as error:
        raise ValueError(f"--op {case.op} does not take {case.dtype}: {error}") from None


def _contenders(
    case: Case, report: Report
) -> Iterator[tuple[str, planner.Plan, Callable[..., torch.Tensor]]]:
    """Each with the plan that it follows."""
    gpu, backend = report.gpu, thread.options.backend
    yield "pytorch", planner.Plan(planner.VENDOR, ""), case.vendor
    problem = case.problem
    if gpu and (portable := planner.own_plan(problem, gpu, only="portable")):
        yield "portable", portable, case.pinned(portable)
    pick = planner.plan(problem, gpu, backend)
    if pick.family == planner.VENDOR:
        why = (
            pick.reason
            if gpu
            else "there is no GPU"
            if devices.default().type == "cpu"
            else "the device is the CPU"
        )
        report.note(
            f"gemmery ran PyTorch's kernels{f' for {case.shape}' if gpu else ''}, not its own, because {why}."
        )
    yield "gemmery", pick, case.pinned(pick)


def run(job: Job, report: Report, warmup: int, samples: int | None) -> None:
    """Checks each contender's result, then races them, and adds their rows to the report."""
    try:
        _run(job, report, warmup, samples)
    except torch.OutOfMemoryError:
        raise ValueError(f"{job.case.shape} does not fit in the free memory of {report.device}") from None


def _run(job: Job, report: Report, warmup: int, samples: int | None) -> None:
    case, gpu = job.case, report.gpu
    operands = case.draw(report.device)
    exact, plans, calls = case.exact(operands), {}, {}
    for contender, plan, call in _contenders(case, report):
        try:
            result = call(*operands)
        except (RuntimeError, ValueError) as error:
            if contender != "pytorch" or isinstance(error, torch.OutOfMemoryError):
                raise
            report.note(f"PyTorch cannot run {case}: {str(error).splitlines()[0]}")
            continue
        case.check(result, exact, contender)
        plans[contender], calls[contender] = plan, call
    del exact, result

    # Duels: with more in the ring, one contender's heat slows the next. gemmery's comes first,
    # and gives PyTorch's row.
    stopwatch, rival = (
        Stopwatch(operands, report.device),
        {"pytorch": calls.pop("pytorch")} if "pytorch" in calls else {},
    )
    patience_s = math.inf if samples else _PATIENCE_S
    duels = {
        name: stopwatch.race(rival | {name: calls[name]}, warmup, samples or _SAMPLES, patience_s=patience_s)
        for name in reversed(calls)
    }

    for contender, plan in plans.items():
        duel = duels.get(contender, duels["gemmery"])
        problem = plan.applied_to(case.problem) if plan.family != planner.VENDOR else case.problem
        peak_tflops = gpu.peak_tflops[problem.arithmetic] / problem.terms if gpu and gpu.known else None
        kernel = (
            report.vendor
            if plan.family == planner.VENDOR
            else " ".join(filter(None, (plan.family, plan.precision)))
        )
        report.rows.append(Row(job, contender, kernel, duel[contender], duel.get("pytorch"), peak_tflops))
