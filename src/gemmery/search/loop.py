"""The search: prune, choose, try, and stop."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped,unused-ignore]

from gemmery.search.candidates import Candidates
from gemmery.search.log import EventLog
from gemmery.search.result import Result, Trial, Watch
from gemmery.search.rules import Rules
from gemmery.search.strategies import STRATEGIES

# Tries one of these rows: the first, or the first that is ready. It may prepare the others meanwhile.
# Returns None if none was ready by the deadline, which is on `time.monotonic`'s clock.
Evaluate = Callable[[np.ndarray, float], Trial | None]


def _reason_to_stop(result: Result, rules: Rules, open_rows: np.ndarray, deadline_s: float) -> str:
    if rules.distance_to_best is not None and 0 < result.gap <= rules.distance_to_best / 100:
        return "distance_to_best"
    if not open_rows.size:
        return "proof"
    if result.evaluations >= (rules.max_evaluations or math.inf):
        return "max_evaluations"
    return "timeout" if result.trials and time.monotonic() >= deadline_s else ""


def _worth_preparing(candidates: Candidates, wanted: np.ndarray) -> np.ndarray:
    """Leaves out rows that the best estimate would prune, unless the strategy's first choice is one."""
    if candidates.estimates_us is None:
        return wanted
    likely = candidates.bounds_us[wanted] < candidates.estimates_us.min()
    return wanted[likely] if likely[0] else wanted


@threadpool_limits.wrap(1, "blas")  # on the surrogate's small matrices, threads only get in the way
def search(
    candidates: Candidates,
    evaluate: Evaluate,
    rules: Rules,
    seed: int,
    subject: Mapping[str, Any],
    spent_s: float = 0,
    watch: Watch | None = None,
) -> Result:
    """`subject` tells this search from the others in an event log. `spent_s` of the timeout is gone."""
    deadline_s = time.monotonic() + rules.timeout - spent_s
    result = Result(candidates)
    strategy = STRATEGIES[rules.algorithm](candidates, np.random.default_rng(seed))
    log = EventLog(rules, {**subject, "algorithm": rules.algorithm, "seed": seed})
    if log.resume(result):
        deadline_s = 0  # the logged search already ran to this timeout

    pruning = rules.algorithm != "exhaustive"
    while True:
        rows = np.flatnonzero(result.unpruned(rules.distance_to_best or 0) if pruning else result.untried)
        result.stopped_by = _reason_to_stop(result, rules, rows, deadline_s)
        if result.stopped_by:
            log.end(result)
            return result
        left = rules.max_evaluations and rules.max_evaluations - result.evaluations
        wanted = _worth_preparing(candidates, strategy(result, rows)[:left])
        if trial := evaluate(wanted, deadline_s if result.trials else math.inf):
            result.add(trial)
            log.trial(result)
            if watch:
                watch(trial)
