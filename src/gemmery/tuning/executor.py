"""The work that needs the device: timing a GEMM, and searching it. A cluster has an executor per GPU."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.provenance import provenance
from gemmery.bench.results import Results, parse_device
from gemmery.families import FAMILIES
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import Options, Using
from gemmery.ops.product import Product
from gemmery.planner import VENDOR, Plan, ahead, candidates, policy, stored
from gemmery.planner.records import Record
from gemmery.runtime.adapters import adapter_of
from gemmery.runtime.messages import cause
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.search.rules import Rules
from gemmery.tuning import tuner
from gemmery.tuning.workers import SearchFailed
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

# The final timing may take this share of its search's time, so the rows that weigh most get the most samples.
_TIMING_SHARE, _LEAST_PATIENCE_S, _MOST_PATIENCE_S = 1 / 12, 0.8, 4
# At the power limit, short runs would share one clock rate, which favours the kernel that draws more.
_TURN_US = 100_000
Tick = Callable[[], None]


class Site(NamedTuple):
    """Where the work is done. Results from one site can be added up."""

    gpu: Gpu | None  # None where gemmery's kernels do not run
    vendor: str
    sources: tuple[str, ...]
    provenance: dict[str, Any]


class Job(NamedTuple):
    product: Product
    search_s: float  # 0 to time it only
    records: dict[Problem, Record]  # what the campaign's store has for the GEMM and its shape bucket


class Finding(NamedTuple):
    problem: Problem
    vendor: Measurement | None  # None if PyTorch cannot run the GEMM
    untuned: Measurement
    tuned: Measurement
    plan: Plan  # the tuned one
    bound_us: float | None  # None if there is nothing to search
    record: Record | None  # of a search with today's kernels, in this run or an earlier one
    notes: list[str]
    warnings: list[str]


Done = tuple[Job, Finding | str]  # or why there is none


def sources() -> tuple[str, ...]:
    return tuple(map(stored.fingerprint, FAMILIES))


class LocalExecutor:
    """Runs jobs on one device of this machine. It asks for a job only when it can start one."""

    size = 1  # how many jobs it does at once
    remarks: tuple[str, ...] = ()

    def __init__(self, device: str | None, options: Options) -> None:
        self._device, self._options = parse_device(device), options
        self._gpu = None if options.backend == VENDOR else gpu_for(self._device, options.backend)

    def site(self) -> Site:
        """Also starts the search's workers, which takes seconds, in the background."""
        if self._gpu:
            with Using(self._options):
                tuner.start(self._device)
        return Site(self._gpu, Results(self._device).vendor, sources(), provenance(self._device))

    def expect(self, products: Iterable[Product]) -> None:
        """Compiles their kernels in the background."""
        if self._gpu:
            problems = (Case.of(p).problem for p in products if self._fits(p))
            ahead.compile_soon(problems, self._gpu, self._options.backend)

    def _fits(self, product: Product) -> bool:
        return 3 * product.size_bytes <= adapter_of(self._device).room_bytes()

    def run(self, jobs: Iterable[Job], tick: Tick) -> Iterator[Done]:
        return ((job, self.work(job, tick)) for job in jobs)

    def work(self, job: Job, tick: Tick = lambda: None) -> Finding | str:
        if not self._fits(job.product):
            return "it does not fit in the device's memory"
        try:
            with Using(self._options), torch.no_grad():
                return self._work(job, tick)
        except torch.OutOfMemoryError:
            return "it does not fit in the device's free memory"
        except RuntimeError as error:  # one GEMM's failure must not cost the others their report
            return f"it failed ({cause(error)})"
        finally:
            adapter_of(self._device).release()  # the search runs in another process, and needs the room

    def _work(self, job: Job, tick: Tick) -> Finding:
        case, gpu, remarks = Case.of(job.product), self._gpu, Results(self._device)
        problem, backend = case.problem, self._options.backend
        for other, record in job.records.items():
            if gpu and stored.find(other, gpu) != record:
                stored.keep(other, gpu, record)
        if job.search_s:
            try:
                tuner.search(problem, self._device, Rules(timeout=job.search_s), watch=lambda _: tick())
            except SearchFailed as error:
                remarks.warn(f"The search for {job.product} failed: {error}")

        # Timed again, since the measurement that chose the winner is biased low.
        plans = policy.untuned(problem, gpu, backend), policy.choose(problem, gpu, backend)
        patience_s = min(max(_TIMING_SHARE * job.search_s, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)
        vendor, untuned, tuned = self._measure(case, plans, patience_s, remarks)
        bound_us = candidates.bound(problem, gpu).time_us if gpu and planner.own_plan(problem, gpu) else None
        found = stored.find(problem, gpu) if gpu else None
        found = found if found and found.current else None
        return Finding(
            problem, vendor, untuned, tuned, plans[1], bound_us, found, remarks.notes, remarks.warnings
        )

    def _measure(
        self, case: Case, plans: tuple[Plan, Plan], patience_s: float, remarks: Results
    ) -> tuple[Measurement | None, Measurement, Measurement]:
        """The vendor's time and each plan's. What runs the same kernel is timed once."""
        operands, calls = case.draw(self._device), dict[Hashable, Callable[..., Any]]()
        if vendor := remarks.vendor_call(case, operands):
            calls[VENDOR] = vendor
        names = [VENDOR if calls and plan.family == VENDOR else plan.choice for plan in plans]
        calls = {name: case.pinned(plan) for name, plan in zip(names, plans, strict=True)} | calls
        # As in a model: no idle time, long runs, and other work between two calls.
        how: dict[str, Any] = effort() | {"rest": False, "patience_s": patience_s}
        if self._device.type != "cpu":
            how["sample_us"] = _TURN_US
        times = Stopwatch(operands, self._device, apart=True).measure(calls, warmup=1, **how)
        remarks.audit(case, plans[1], times[names[1]])
        return times.get(VENDOR), times[names[0]], times[names[1]]
