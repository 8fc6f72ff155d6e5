"""Searches one problem's plans, compares the best with the current plan, and stores the result."""

import contextlib
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from gemmery import planner
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import current_options
from gemmery.planner import VENDOR, Plan, policy, stored
from gemmery.planner.candidates import candidates
from gemmery.planner.records import Record, bucket_of
from gemmery.runtime.sandbox import Failure
from gemmery.search.result import Result, Trial, Watch
from gemmery.search.rules import Rules
from gemmery.tuning import workers
from gemmery.tuning.evaluator import Evaluator
from gemmery.tuning.workers import SearchFailed
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

_FINALISTS, _FINAL_MARGIN = 8, 1.08  # a trial is three short samples, and may be off by this much
_CLOSING_S = 1.2  # of the timeout, for the final comparisons, plus the time of `_CLOSING_CALLS` calls
_CLOSING_CALLS = 100
_given_up: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Outcome:
    record: Record
    found: Plan  # the best of this search
    replaced: bool  # whether that beat the plan that was in force
    result: Result
    elapsed_s: float


def _compare(evaluator: Evaluator, *plans: Plan) -> list[Measurement]:
    return evaluator.measure(plans, samples=20, sample_us=3000, patience_s=0.3)


def _passes(evaluator: Evaluator, plan: Plan) -> bool:
    try:
        return evaluator.trial(plan) > 0
    except Failure:
        return False


def _final(evaluator: Evaluator, plans: Sequence[Plan], result: Result) -> Plan:
    """The minimum of many noisy times is biased low, so the fastest are checked and timed again."""
    near: list[Trial] = []
    for trial in result.fastest:
        if len(near) == _FINALISTS or (near and trial.time_us > _FINAL_MARGIN * near[0].time_us):
            break
        if _passes(evaluator, plans[trial.row]):
            near.append(trial)
    if not near:
        first = result.trials[0].failure or "it failed its second check"
        raise SearchFailed(f"all {result.evaluations} plans that were tried failed; the first: {first}")
    finalists = [plans[trial.row] for trial in near]
    with contextlib.suppress(Failure):
        if len(finalists) > 1:
            times = evaluator.measure(
                finalists, samples=10, sample_us=2000, expected_us=result.best_us, patience_s=0.3
            )
            return min(zip(finalists, times, strict=True), key=lambda pair: pair[1].median_us)[0]
    return finalists[0]


def _better_of(
    evaluator: Evaluator, found: Plan, current: Plan, failed: Sequence[Plan]
) -> tuple[Plan, Measurement]:
    """The plan to keep, and its time. The current plan is dropped if it fails its check."""
    if current.choice in {plan.choice for plan in (found, *failed)} or not _passes(evaluator, current):
        return found, _compare(evaluator, found)[0]
    new, old = _compare(evaluator, found, current)
    return (found, new) if new.against(old) == "faster" else (current, old)


def _against_vendor(
    evaluator: Evaluator, plan: Plan, prefers_vendor: bool
) -> tuple[bool, Measurement | None]:
    """Whether "auto" should take the vendor's kernel: as before, unless the difference is clear."""
    try:
        ours, theirs = _compare(evaluator, plan, Plan(VENDOR, ""))
    except Failure:
        return prefers_vendor, None
    return theirs.against(ours) == "faster" or (prefers_vendor and ours.against(theirs) != "faster"), theirs


def start(device: torch.device) -> None:
    """Starts the workers in the background, for a search that is to come."""
    if gpu_for(device, current_options().backend):
        with contextlib.suppress(SearchFailed), workers.pool_in_use():
            pass


def _searchable(problem: Problem, device: torch.device, backend: str) -> Gpu | None:
    gpu = gpu_for(device, backend)
    return gpu if gpu and not problem.empty and planner.own_plan(problem, gpu) else None


def search(
    problem: Problem,
    device: torch.device,
    rules: Rules = Rules(),  # noqa: B008
    *,
    seed: int = 0,
    watch: Watch | None = None,
) -> Outcome:
    """The timeout covers everything, but at least one plan is always tried."""
    start_s, gpu = time.monotonic(), _searchable(problem, device, current_options().backend)
    if gpu is None:
        raise ValueError(f"there is nothing to search: none of gemmery's kernels runs {problem} on {device}")
    with workers.pool_in_use() as pool:
        from gemmery.search import loop  # SciPy loads while the workers' server does

        plans, table = candidates(problem, gpu)
        current = policy.choose(problem, gpu, "own")
        sources = {plan.family: stored.fingerprint(plan.family) for plan in plans}
        subject = {"problem": problem.as_json(), "gpu": gpu.name, "sources": sources}
        closing_s = min(rules.timeout / 4, _CLOSING_S + _CLOSING_CALLS * (current.estimate_us or 0) / 1e6)

        evaluator = Evaluator(pool, problem, device, gpu, plans)
        spent_s = time.monotonic() - start_s + closing_s
        result = loop.search(table, evaluator.evaluate, rules, seed, subject, spent_s, watch)
        found = _final(evaluator, plans, result)
        failed = [plans[trial.row] for trial in result.trials if trial.failure]
        plan, own = _better_of(evaluator, found, current, failed)
        prefers_vendor, vendor = False, None
        if not problem.batch_invariant and device.type != "cpu":  # the interpreter is not worth comparing
            so_far = policy.choose(problem, gpu, "auto").family == VENDOR
            prefers_vendor, vendor = _against_vendor(evaluator, plan, so_far)
        evaluator.close()

        record = Record(
            plan.family,
            plan.precision,
            dict(plan.config),
            sources[plan.family],
            own.mean_us,
            vendor.mean_us if vendor else None,
            prefers_vendor,
            result.evaluations,
            result.bound.time_us,
        )
        stored.keep(problem, gpu, record)
    replaced, elapsed_s = plan.choice != current.choice, time.monotonic() - start_s
    return Outcome(record, found, replaced, result, elapsed_s)


def on_first_sight(problem: Problem, device: torch.device, backend: str) -> None:
    """Searches, unless this problem or a similar one has had its search. A failure is only a warning."""
    gpu = None if backend == VENDOR or stored.locked() else gpu_for(device, backend)
    if gpu is None or stored.covers(problem, gpu) or not _searchable(problem, device, backend):
        return
    with workers.lock:
        key = gpu.name, bucket_of(problem)
        if key in _given_up or stored.covers(problem, gpu):  # another thread may have got there first
            return
        try:
            search(problem, device)
        except SearchFailed as error:
            warnings.warn(f"gemmery: the search for {problem} failed: {error}", RuntimeWarning, stacklevel=1)
        if not stored.covers(problem, gpu):
            _given_up.add(key)


def search_all(problems: Iterable[Problem], device: torch.device) -> None:
    """`on_first_sight` for each. Then the workers end, or they would share the GPU with what follows."""
    for problem in problems:
        on_first_sight(problem, device, current_options().backend)
    workers.shut_down()
