"""Spends a budget of time on a workload: first on timing its GEMMs, then where the most can be won."""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn

from gemmery.bench.cases import Case
from gemmery.bench.display import progress_bar
from gemmery.ops.options import BACKENDS, check_choice, current_options
from gemmery.ops.product import Product
from gemmery.planner import VENDOR, lockfile, policy, stored
from gemmery.planner.lockfile import Entry
from gemmery.planner.records import Record
from gemmery.tuning import cluster
from gemmery.tuning.executor import Job, LocalExecutor
from gemmery.tuning.report import Line, Report
from gemmery.values.gpu import Gpu
from gemmery.workloads.workload import Workload

Executor = LocalExecutor | cluster.Cluster

_LEAST_SEARCH_S = 3.0  # a shorter one would be spent on compiling and the final comparison
_TIMING_S, _TIMING_CALLS = 1.0, 20  # what timing a GEMM takes, at least
_SURVEY_SHARE = 2 / 3  # of the time left, for timing GEMMs before any of them is searched
_EVEN_SHARE = 2 / 3  # of the searches' time, in equal minimum shares; the rest is shared by headroom
_EXPECTED = 64  # GEMMs whose kernels compile ahead
_MOST_UNTIMED = 1000  # GEMMs in a lockfile; each takes milliseconds to plan
_UNITS_S = {"h": 3600, "m": 60, "s": 1}


def parse_budget(text: str) -> float:
    """Seconds, from such as `90`, `90s`, `5m` or `1h30m`."""
    part = r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?|$) ?"
    clean = text.strip().lower()
    parts = re.findall(part, clean) if re.fullmatch(f"(?:{part}){{1,3}}", clean) else []
    if not (seconds := sum(float(number) * _UNITS_S[unit[:1] or "s"] for number, unit in parts)):
        raise ValueError(f"bad budget {text!r}; write a time above 0, such as 90s, 5m or 1h30m")
    return seconds


def _rough_us(product: Product, gpu: Gpu | None) -> float:
    """Only to order GEMMs before they are timed, and to keep clear of those that would take too long."""
    if gpu is None or gpu.arch == "interpreter":
        return (product.flops + 10 * product.size_bytes) / (1e2 if gpu else 1e4)
    arithmetic = {"float32": "float32", "float64": "float64"}.get(product.dtype, "float16")
    return 2 + product.flops / gpu.flops_per_us(arithmetic) + product.size_bytes / gpu.dram_bytes_per_us


def allot(headrooms_us: list[float], left_s: float, workers: int) -> float:
    """Seconds for the first search, given each GEMM's headroom, largest first. Unused time rolls over."""
    least_s, total_s = _LEAST_SEARCH_S + _TIMING_S, left_s * workers
    served = headrooms_us[: max(1, int(_EVEN_SHARE * total_s / least_s))]
    share = served[0] / sum(served) if sum(served) else 1 / len(served)
    return max(_LEAST_SEARCH_S, min(least_s + share * (total_s - len(served) * least_s), left_s) - _TIMING_S)


class _Campaign:
    def __init__(
        self, report: Report, executor: Executor, deadline_s: float, show: Callable[[str], None]
    ) -> None:
        self._report, self._executor, self._deadline_s, self._show = report, executor, deadline_s, show
        self._gpu, self._doing = report.site.gpu, ""
        self._lines = {line.product: line for line in report.rows}
        self._untimed = sorted(report.rows, key=lambda x: x.calls * _rough_us(x.product, self._gpu))
        self._searched: set[Product] = set()

    @property
    def _left_s(self) -> float:
        return self._deadline_s - time.monotonic()

    def _job(self, line: Line, search_s: float) -> Job:
        self._doing = f"{'Searching' if search_s else 'Timing'} {line.product.shape}"
        self._show(self._doing)
        records = stored.near(Case.of(line.product).problem, self._gpu) if self._gpu else {}
        return Job(line.product, search_s, records)

    def _timings(self) -> Iterator[Job]:
        until_s, first = time.monotonic() + _SURVEY_SHARE * self._left_s, True
        while self._untimed and (first or time.monotonic() < until_s):
            line = self._untimed.pop()
            if _TIMING_CALLS * _rough_us(line.product, self._gpu) / 1e6 < max(self._left_s, _TIMING_S):
                first = False
                yield self._job(line, 0)
            else:
                line.trouble = "timing it would take longer than the budget"

    def _searches(self, again: bool) -> Iterator[Job]:
        waiting = [x for x in self._report.rows if x.headroom_us is not None and (again or not x.record)]
        waiting = [line for line in waiting if line.product not in self._searched]
        waiting.sort(key=lambda line: -(line.headroom_us or 0))
        # However small the budget, each run gets one search further.
        while waiting and (self._left_s >= _LEAST_SEARCH_S + _TIMING_S or not self._searched):
            search_s = allot([line.headroom_us or 0 for line in waiting], self._left_s, self._executor.size)
            self._searched.add(waiting[0].product)
            yield self._job(waiting.pop(0), search_s)

    def _do(self, jobs: Iterator[Job]) -> None:
        for job, found in self._executor.run(jobs, lambda: self._show(self._doing)):
            line = self._lines[job.product]
            if isinstance(found, str):
                line.trouble = found
                continue
            line.finding = found
            if self._gpu and found.record and job.search_s and found.record != job.records.get(found.problem):
                line.searched = True
                # A cluster's worker has a store of its own.
                stored.keep(found.problem, self._gpu, found.record)

    def run(self, again: bool) -> None:
        self._executor.expect(line.product for line in self._untimed[::-1][:_EXPECTED])
        while True:
            self._do(self._timings())
            self._do(self._searches(again))
            if not self._untimed or self._left_s < _TIMING_S:
                return


def _entries(report: Report, gpu: Gpu) -> Iterator[Entry]:
    """GEMMs that had no search, or no timing, are locked too, so that `precompile` covers them."""
    untimed = [line for line in report.rows if not (line.finding or line.trouble)]
    for line in [line for line in report.rows if line.finding] + untimed[:_MOST_UNTIMED]:
        found, problem = line.finding, Case.of(line.product).problem
        record = stored.find(problem, gpu)
        record = None if record and record.obstacle(problem, gpu) else record
        if not record and (plan := policy.choose(problem, gpu, current_options().backend)).family != VENDOR:
            time_us = found.tuned.mean_us if found else plan.estimate_us or 1
            vendor_us = found.vendor.mean_us if found and found.vendor else None
            source = stored.fingerprint(plan.family)
            record = Record(plan.family, plan.precision, plan.config, source, time_us, vendor_us, False)
        if record:
            yield Entry(gpu.name, problem, record)


@contextlib.contextmanager
def _progress_bar(start_s: float, budget_s: float) -> Iterator[Callable[[str], None]]:
    with progress_bar("{task.completed:.0f} of {task.total:.0f} s", BarColumn(), "{task.description}") as bar:
        task = bar.add_task("Starting", total=budget_s)
        yield lambda doing: bar.update(
            task, description=doing, completed=time.monotonic() - start_s, refresh=True
        )


def _executor(device: str | None, ray: bool | str) -> contextlib.AbstractContextManager[Executor]:
    if not ray:
        return contextlib.nullcontext(LocalExecutor(device, current_options()))
    if device is not None:
        raise ValueError("give a device or Ray, not both: Ray uses all of its GPUs")
    return cluster.connected(None if ray is True else str(ray), current_options())


def tune(
    workload: Workload,
    budget_s: float,
    lock: str | os.PathLike[str] | None = None,
    ray: bool | str = False,
    device: str | None = None,
    again: bool = False,
) -> Report:
    """After Ctrl-C, the report has what was finished and says that it was interrupted."""
    start_s = time.monotonic()
    check_choice("GEMMERY_BACKEND", current_options().backend, BACKENDS)
    if isinstance(budget_s, bool) or not isinstance(budget_s, (int, float)) or not 0 < budget_s < math.inf:
        raise ValueError(f"budget_s must be a number of seconds above 0, not {budget_s!r}")
    if not workload:
        raise ValueError(" ".join(("the workload has no GEMMs.", *workload.omissions[:3])))
    if stored.locked():
        raise ValueError(
            "GEMMERY_LOCK would hide whatever the searches find; unset it, and give --lock instead"
        )
    if lock is not None:
        workload.check_outputs(lock)
        lockfile.check(lock)

    with _progress_bar(start_s, budget_s) as show, _executor(device, ray) as executor:
        report = Report(workload.timeable(), executor.site(), budget_s, executor.size, lock)
        gpu = report.site.gpu
        if lock is not None and gpu:
            stored.restore(lock, gpu)
        try:
            _Campaign(report, executor, start_s + budget_s, show).run(again)
        except KeyboardInterrupt:
            report.interrupted = True
        report.remarks += executor.remarks
    if lock is not None:
        report.remarks += lockfile.update(lock, gpu, _entries(report, gpu) if gpu else ())
    report.elapsed_s = time.monotonic() - start_s
    return report
