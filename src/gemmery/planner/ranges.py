"""Ranges of M, each of which has one plan and one launch list: those of its largest M.

Real batches seldom repeat a length, and planning takes milliseconds. A range depends on nothing but M, so no
result depends on which calls came before. A weight's gradient has its tokens along K, and ranges of that.
"""

import bisect
import functools
from collections.abc import Hashable
from dataclasses import replace

from gemmery.families import FAMILIES
from gemmery.planner import VENDOR, Plan, policy, stored
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import next_power_of_two, round_up

LEAST_M, MOST_M = 17, 2**24  # any other has a plan of its own
_PER_ROW = ("a", "c", "residual", "experts", "scale")  # beside the outputs, these have a row for each of M
# A weight's gradient has the plan for the largest of these that its K reaches. Tiles hardly depend on K.
PLANNED_KS = tuple(factor << power for power in range(7, 23) for factor in (2, 3))

# From `tables.py`: by layer, GPU, backend, rival and `state`, and then by a range's last M.
planned_ahead: dict[Hashable, dict[int, Plan]] = {}


def range_of(m: int) -> range:
    """There are 16 from one power of two to the next, and more from 4096 on. None is narrower than 8.

    Tiles are multiples of 8 wide. By the cost model, rounding up to a range's end costs 0.2% on average.
    """
    power = next_power_of_two(m)
    width = max(8, min(power // 32, 128), power // 128)
    top = round_up(m, width)
    return range(top - width + 1, top + 1)


def applies(problem: Problem) -> bool:
    """Whether it could be a layer's, whose rows are its tokens."""
    along_rows = problem.a.col_stride == problem.out.col_stride == 1
    unbatched = problem.batch == 1 or problem.ROUTES_ROWS
    return along_rows and unbatched and LEAST_M <= problem.m <= MOST_M and not problem.block_scaled


def is_weight_gradient(problem: Problem) -> bool:
    """Whether it could be one: both operands have a row for each of K."""
    a, b = problem.a, problem.b
    along_k = a.row_stride == b.col_stride == 1 and min(a.col_stride, b.row_stride) > 1
    return along_k and problem.batch == 1 and problem.TOKENS_ALONG_K and not problem.block_scaled


def planned_k(k: int) -> int:
    return PLANNED_KS[bisect.bisect(PLANNED_KS, k) - 1] if k > PLANNED_KS[0] else k


def rows_of(problem: Problem) -> int:
    """How many rows its layer's input has."""
    return problem.k if is_weight_gradient(problem) else problem.m


def with_rows(problem: Problem, m: int) -> Problem:
    """The same layer's problem for `m` rows."""
    if is_weight_gradient(problem):
        return replace(problem, k=m)
    sized = replace(problem, m=m)

    def resized(role: str, x: Operand) -> Operand:
        if x.scales and role == "a":
            x = x._replace(scales=x.scales._replace(values=resized("scale_a", x.scales.values)))
        if m == 1:
            return x._replace(row_stride=0)
        return x._replace(row_stride=sized.shape(role)[2] * x.col_stride) if problem.m == 1 else x

    per_row = (*_PER_ROW, *problem.outputs)
    changed = {role: resized(role, x) for role, x in problem.operands.items() if role in per_row}
    return sized.with_operands(changed)


def state() -> Hashable:
    """Changes whenever plans may."""
    return stored.generation, stored.sources()


def table_of(problem: Problem, gpu: Gpu, backend: str, rival: bool) -> dict[int, Plan]:
    """Its layer's. One that is not empty grows as its parts arrive."""
    return planned_ahead.get((replace(problem, m=2), gpu, backend, rival, state()), {})


def choose(problem: Problem, gpu: Gpu | None, backend: str, rival: bool = True) -> Plan:
    """As `policy.choose`, but for the whole range, unless this very M has been searched or cannot share."""
    if gpu and backend != VENDOR and applies(problem) and not stored.has(problem, gpu):
        plan = _for_range(replace(problem, m=range_of(problem.m)[-1]), gpu, backend, rival, state())
        if problem.m in plan.ms:
            return plan
    if (
        gpu
        and is_weight_gradient(problem)
        and (k := planned_k(problem.k)) < problem.k
        and not stored.has(problem, gpu)
    ):
        plan = _exactly(replace(problem, k=k), gpu, backend, rival, state())
        if (own := plan.if_eager or plan).family == VENDOR:
            return plan
        if not own.children and FAMILIES[own.family].accepts(own.applied_to(problem), gpu):
            return replace(plan, estimate_us=plan.estimate_us and plan.estimate_us * problem.k / k)
    return _exactly(problem, gpu, backend, rival, state())


@functools.lru_cache(8192)
def _exactly(problem: Problem, gpu: Gpu | None, backend: str, rival: bool, state: object) -> Plan:
    return policy.choose(problem, gpu, backend, rival)


@functools.lru_cache(8192)
def _for_range(top: Problem, gpu: Gpu, backend: str, rival: bool, state: object) -> Plan:
    ready = table_of(top, gpu, backend, rival).get(top.m)
    if ready and not stored.has_similar(top, gpu):
        return ready
    return spanning(_exactly(top, gpu, backend, rival, state), top, gpu)


def spanning(plan: Plan, top: Problem, gpu: Gpu) -> Plan:
    """The plan of a range's last M, with its launch list and as much of the range as that serves."""
    if plan.if_eager:
        own = spanning(plan.if_eager, top, gpu)
        return replace(plan, ms=own.ms, if_eager=own)
    if plan.family == VENDOR:
        return replace(plan, ms=range_of(top.m))
    steps = plan.launches(top, gpu)
    return replace(plan, ms=range_of(top.m)[-1 - min(step.spare_rows for step in steps) :], steps=steps)
