"""Benchmarks gemmery against PyTorch's own kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.jobs import Job
from gemmery.bench.results import Results, case_json, solved, time_json
from gemmery.bench.roofline import Roofline
from gemmery.ops.options import current_options
from gemmery.planner import policy
from gemmery.runtime import device as devices
from gemmery.runtime.adapters import out_of_memory
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.values.measurement import Measurement


@dataclass(frozen=True)
class Row:
    job: Job
    contender: str  # "pytorch", "portable", "gemmery" or "tuned"
    kernel: str
    time: Measurement
    baseline: Measurement | None  # PyTorch's time, where it has such a GEMM
    peak_tflops: float | None
    sustained: Measurement | None

    def tflops_of(self, time: Measurement) -> float:
        return self.job.case.problem.flops / time.mean_us / 1e6

    @property
    def tflops(self) -> float:
        return self.tflops_of(self.time)

    @property
    def speedup(self) -> float | None:
        return self.baseline.mean_us / self.time.mean_us if self.baseline else None

    @property
    def verdict(self) -> str | None:
        return self.time.against(self.baseline) if self.baseline and self.contender != "pytorch" else None

    @property
    def peak_share(self) -> float | None:
        return self.tflops / self.peak_tflops if self.peak_tflops else None

    def as_json(self, roofline: Roofline | None) -> dict[str, Any]:
        figures = ("contender", "kernel", "tflops", "speedup", "verdict", "peak_share")
        sustained = self.sustained and {"tflops": self.tflops_of(self.sustained), **time_json(self.sustained)}
        return {
            "name": self.job.name,
            "count": self.job.calls,
            **case_json(self.job.case),
            **{key: getattr(self, key) for key in figures},
            **(roofline.place(self.job.case.problem, self.time)._asdict() if roofline else {}),
            **time_json(self.time),
            "sustained": sustained,
        }


@dataclass
class Report(Results):
    rows: list[Row] = field(default_factory=list)
    roofline: Roofline | None = None

    def total_ms(self, contender: str) -> float | None:
        """All jobs, each as often as it is called; None if the contender missed one."""
        rows = [row for row in self.rows if row.contender == contender]
        complete = len(rows) == sum(row.contender == "gemmery" for row in self.rows) and not self.interrupted
        return sum(row.job.calls * row.time.mean_us for row in rows) / 1e3 if complete else None

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "command": "bench",
            "roofline": self.roofline and self.roofline.as_json(),
            "rows": [row.as_json(self.roofline) for row in self.rows],
        }


def _plans(case: Case, report: Report, tuned: bool) -> Iterator[tuple[str, planner.Plan]]:
    gpu, backend = report.gpu, current_options().backend
    yield "pytorch", planner.Plan(planner.VENDOR, "")
    if gpu and (portable := planner.own_plan(case.problem, gpu, only="portable")):
        yield "portable", portable
    pick = policy.untuned(case.problem, gpu, backend)
    if pick.family == planner.VENDOR:
        no_gpu = "there is no GPU" if devices.default().type == "cpu" else "the device is the CPU"
        where, why = (f" for {case.shape}", pick.reason) if gpu else ("", no_gpu)
        report.note(f"gemmery ran PyTorch's kernels{where}, not its own, because {why}.")
    yield "gemmery", pick
    if tuned:
        yield "tuned", policy.choose(case.problem, gpu, backend)


def _check(case: Case, calls: dict[str, Callable[..., Any]], operands: list[torch.Tensor]) -> None:
    exact = case.exact(operands)
    for name, call in calls.items():
        case.check(call(*operands), exact, name)


def run(
    job: Job, report: Report, warmup: int, samples: int | None, tuned: bool = False, sustain_s: float = 0
) -> None:
    """Checks each contender's result, then times them, and adds their rows to the report."""
    try:
        report.rows += list(_rows(job, report, warmup, samples, tuned, sustain_s))
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise ValueError(f"{job.case.shape} does not fit in the free memory of {report.device}") from None


def _rows(
    job: Job, report: Report, warmup: int, samples: int | None, tuned: bool, sustain_s: float
) -> Iterator[Row]:
    case, gpu = job.case, report.gpu
    plans, operands = dict(_plans(case, report, tuned)), case.draw(report.device)
    calls: dict[str, Callable[..., Any]] = {
        name: call
        for name, plan in plans.items()
        if (call := report.vendor_call(case, operands) if name == "pytorch" else case.pinned(plan))
    }
    _check(case, calls, operands)
    stopwatch = Stopwatch(operands, report.device)

    # Two at a time, since one contender's heat slows the next. PyTorch's row is from its pair with gemmery.
    baseline = {"pytorch": calls["pytorch"]} if "pytorch" in calls else {}
    pairs = {
        name: stopwatch.measure(baseline | {name: calls[name]}, warmup, **effort(samples))
        for name in sorted(calls.keys() - baseline.keys())
    }
    for contender, call in calls.items():
        pair, plan = pairs.get(contender, pairs["gemmery"]), plans[contender]
        problem = solved(case, plan)
        peak_tflops = gpu.peak_tflops[problem.mma.unit] / problem.mma.passes if gpu and gpu.known else None
        report.audit(case, plan, pair[contender])
        sustained = stopwatch.sustained(call, sustain_s) if sustain_s else None
        yield Row(
            job, contender, report.kernel(plan), pair[contender], pair.get("pytorch"), peak_tflops, sustained
        )
