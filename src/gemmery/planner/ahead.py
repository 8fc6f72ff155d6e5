"""Compiles a layer's kernels before its calls need them. A layer is a problem with any number of rows."""

import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence

from gemmery.planner import VENDOR, Plan, Ranking, ranges, stored, tables
from gemmery.planner.plans import binaries
from gemmery.planner.ranges import rows_of, with_rows
from gemmery.runtime import background, encoding, interpreter
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.problem import Problem

# Where plans are sampled, the commonest first: powers of two, and sizes just past a tile's edge.
_MS: tuple[int, ...] = (1, 4096, 64, 512, 16, 2048, 128, 1024, 256, 2, 4, 8, 17, 32, 33, 48, 65, 96, 129, 160)
_MS += (193, 257, 320, 385, 449, 513, 641, 769, 897, 1153, 1281, 1537, 1793, 2305, 2817, 3329, 6145, 8192)
_MS += (16384, 65536)
# A plan that is this close to the best at a sampled M may be the best at an M between two samples.
_MOST_BEHIND = 1.15
_MOST_LAYERS = 256  # that a process compiles ahead for
_MOST_GAP = 8
GROWTH = 8  # a later batch may have this many times the rows of the first, or that many times fewer

_first_ms: dict[tuple[Problem, Gpu], int] = {}  # by layer
_expected: dict[tuple[Problem, Gpu, str, bool], None] = {}  # with their backends and rivals, in order
_hurried_ms: set[int] = set()
_expects_every_layer = False


def is_layer(problem: Problem) -> bool:
    """Not attention's batches, whose N and K vary."""
    batched = problem.a.batch_stride > 0
    has_rows = problem.a.col_stride == 1 or ranges.is_weight_gradient(problem)
    return has_rows and not (batched or problem.SYMMETRIC or problem.empty or problem.k <= 1)


def layers_of(problems: Iterable[Problem]) -> list[Problem]:
    """Each once, as its problem for two rows: a single row has no strides to keep."""
    return list(dict.fromkeys(with_rows(problem, 2) for problem in problems if is_layer(problem)))


def _candidates(layers: Sequence[Problem], gpu: Gpu) -> Iterator[tuple[int, Plan, Problem]]:
    """With each layer's index: first what is picked at the sampled M, then what comes close."""
    rankings = []
    for m, (index, layer) in itertools.product(_MS, enumerate(layers)):
        if ranges.is_weight_gradient(layer):
            m = max(2, ranges.planned_k(m))
        rankings.append((index, ranking := Ranking(with_rows(layer, m), gpu)))
        searched = stored.searched(ranking)
        yield from (
            (index, plan, ranking.problem) for plan in (searched and searched[0], ranking.best) if plan
        )
    for index, ranking in rankings:
        yield from ((index, plan, ranking.problem) for plan in ranking.near_best(_MOST_BEHIND))


def plans(layers: Sequence[Problem], gpu: Gpu) -> Iterator[tuple[Plan, Problem]]:
    """A plan for each kernel that these layers can need, the likeliest first. This needs no GPU."""
    seen: set[Hashable] = set()
    for index, plan, problem in _candidates(layers, gpu):
        # Choices are cheaper to compare than kernels. M = 1 has other strides, and so maybe other kernels.
        if (choice := (index, problem.m == 1, plan.choice, *(x.choice for x in plan.children))) not in seen:
            kernel = index, problem.m == 1, plan.kernels(problem, gpu)
            if kernel not in seen:
                yield plan, problem
            seen |= {choice, kernel}


def _own(problems: Iterable[Problem], gpu: Gpu, backend: str) -> Iterator[tuple[Plan, Problem]]:
    for problem in problems:
        plan = ranges.choose(problem, gpu, backend)
        if (plan := plan.if_eager or plan).family != VENDOR:
            yield plan, problem


def _compile(plan: Plan, problem: Problem, gpu: Gpu) -> None:
    if isinstance(plan.steps, encoding.Prebuilt):  # building its steps would hold the GIL for milliseconds
        for source, _ in plan.steps.encoded.kernels.values():
            source.cubin()
    else:
        plan.compile(problem, gpu)


def _submit(found: Iterable[tuple[Plan, Problem]], gpu: Gpu, urgent: bool = False) -> None:
    background.submit((functools.partial(_compile, plan, problem, gpu) for plan, problem in found), urgent)


def compiles_in_background(gpu: Gpu) -> bool:
    """Other GPUs' kernels are compiled at their launch, into Triton's own cache."""
    return gpu.arch.startswith("sm_") and not interpreter.active()


def speculates(gpu: Gpu, backend: str) -> bool:
    """Whether to compile kernels that may never be needed."""
    wanted = os.environ.get("GEMMERY_COMPILE_AHEAD", "").strip() != "0"
    return wanted and backend != VENDOR and compiles_in_background(gpu)


def compile_now(steps: Steps, gpu: Gpu) -> None:
    """Compiles their kernels side by side, and waits for all."""
    if compiles_in_background(gpu):
        distinct = {step.kernel: step for step in steps}.values()
        background.submit(jobs := [functools.partial(binaries, step, gpu) for step in distinct], urgent=True)
        for job in jobs:
            job()


def compile_soon(problems: Iterable[Problem], gpu: Gpu, backend: str) -> None:
    """Starts on the kernels of exactly these problems."""
    if compiles_in_background(gpu):
        _submit(_own(list(problems), gpu, backend), gpu, urgent=True)


def expect_more_rows(problems: Iterable[Problem], gpu: Gpu, backend: str, urgent: bool) -> None:
    """Starts on the plans and kernels of these problems' layers, for as many rows as they have and more."""
    if speculates(gpu, backend):
        more = {with_rows(x, 2): range(ranges.planned_k(rows_of(x)), ranges.MOST_M) for x in problems}
        parts = [(layer, ms) for layer, rows in more.items() for ms in tables.parts(layer, rows)]
        background.submit(
            (functools.partial(tables.load, *x, gpu, backend, True, urgent) for x in parts), urgent
        )


def expect(
    problems: Iterable[Problem], gpu: Gpu, backend: str, rival: bool = True, rows: range | None = None
) -> None:
    """Starts on the plans and kernels of these problems' layers.

    `rows` are those that a training loop may have, which makes it urgent.
    """
    if not speculates(gpu, backend):
        return
    room = _MOST_LAYERS - len(_expected)
    new = [x for x in layers_of(problems) if (x, gpu, backend, rival) not in _expected][:room]
    _expected.update(dict.fromkeys((layer, gpu, backend, rival) for layer in new))
    if new:
        parts = sorted(
            ((ms, x) for x in new for ms in tables.parts(x, rows or tables.ANY_ROWS)),
            key=lambda part: part[0][0],
        )
        jobs = (functools.partial(tables.load, x, ms, gpu, backend, rival, bool(rows)) for ms, x in parts)
        background.submit(jobs, bool(rows))
    if new and stored.knows(gpu):  # no table has what a search has found
        _submit(_own((with_rows(x, m) for m in _MS for x in new), gpu, backend), gpu)


def expect_every_layer() -> None:
    """From now on, a layer's first call starts its compilation: the model may yet be moved or cast."""
    global _expects_every_layer
    _expects_every_layer = True


def notice(problem: Problem, gpu: Gpu, backend: str, rival: bool = True) -> bool:
    """Takes note of a call that is being prepared. A second M shows that a layer's M varies.

    Returns whether the layer has nothing more to start, unless kernels are being compiled.
    """
    # Where A's rows lie far apart, that stride is likely to change with M, and make each call another layer.
    if not (is_layer(problem) and problem.a.row_stride <= _MOST_GAP * problem.k and speculates(gpu, backend)):
        return True
    m = rows_of(problem)
    if background.is_compiling() and m not in _hurried_ms:
        # A model's other layers are about to see this M, and their kernels may be far down the queue.
        _hurried_ms.add(m)
        others = [layer for layer, *where, _ in list(_expected) if where == [gpu, backend]]
        _submit(_own((with_rows(x, m) for x in others), gpu, backend), gpu, urgent=True)
    # A slice's stride may follow the length, and would start a layer that is never seen again.
    layer, dense = with_rows(problem, 2), problem.a.row_stride <= problem.k
    if len(_first_ms) >= _MOST_LAYERS:
        _first_ms.clear()
    if varies := _first_ms.setdefault((layer, gpu), m) != m or (_expects_every_layer and dense):
        expect([layer], gpu, backend, rival)
    return varies
