"""Times many plans for each problem, on this machine's GPU."""

import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from records import Record

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.planner import Plan
from gemmery.planner.records import fingerprint
from gemmery.runtime.timer import Stopwatch
from gemmery.values.gpu import Gpu


def sample(case: Case, gpu: Gpu, count: int = 32) -> list[Plan]:
    """The plans that the present model favours, and a random share of those that it does not."""
    plans, rng = planner.ranking(case.problem, gpu, exhaustive=False), random.Random(str(case))
    best_us = plans[0].estimate_us
    count = count if best_us < 100 else count * 2 // 3
    plausible = [plan for plan in plans if plan.estimate_us < 1.6 * best_us]
    chosen = plausible[: count * 5 // 8]
    chosen += rng.sample(plausible[len(chosen) :], min(count, len(plausible)) - len(chosen))
    # Each method needs figures of its own, even where the present model puts it far behind.
    methods = defaultdict(list)
    for plan in plans:
        if plan.estimate_us < 4 * best_us:
            methods[plan.family, plan.precision, plan.config.get("swapped")].append(plan)
    chosen += [plan for own in methods.values() for plan in own[:6] if plan not in chosen]
    return chosen


def measure(case: Case, plans: Sequence[Plan], gpu: Gpu) -> Record:
    """Each plan's result is checked before it is timed."""
    operands = case.draw("cuda")
    exact, contenders = case.exact(operands), [case.pinned(plan) for plan in plans]
    for plan, contender in zip(plans, contenders, strict=True):
        case.check(contender(*operands), exact, str(plan))
    del exact
    stopwatch = Stopwatch(operands, operands[0].device, most_copies=24)
    results = stopwatch.measure(
        dict(enumerate(contenders)), warmup=1, samples=3, sample_us=250, expected_us=plans[0].estimate_us
    )
    times_us = [result.median_us for result in results.values()]
    torch.cuda.empty_cache()
    kernels = {plan.family: fingerprint(plan.family) for plan in plans}
    return Record(gpu.name, case, kernels, list(zip(plans, times_us, strict=True)))
