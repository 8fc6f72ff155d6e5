"""Fills the kernel cache for a lockfile, a model or a workload, for every M. This needs no GPU."""

import functools
import itertools
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmery.bench.cases import Case
from gemmery.bench.inspection import parse_target
from gemmery.families import FAMILIES
from gemmery.families.lora import Adapter
from gemmery.ops.float8 import casts
from gemmery.ops.loss.passes import steps_of_every_length
from gemmery.ops.options import current_options
from gemmery.planner import Plan, Ranking, ahead, lockfile
from gemmery.planner.lockfile import Entry
from gemmery.planner.plans import binaries
from gemmery.planner.ranges import is_weight_gradient
from gemmery.runtime import background, cache, interpreter
from gemmery.runtime import device as devices
from gemmery.runtime.files import File
from gemmery.values.dtypes import HALVES
from gemmery.values.gpu import Gpu, known_gpus
from gemmery.values.launches import Step
from gemmery.values.loss import ExponentialGemm
from gemmery.values.problem import Problem
from gemmery.workloads import reading

_TOKENS = 256  # any number gives the same layers


class Precompiled(NamedTuple):
    plans: int  # whose kernels are in the cache now: the lockfile's, or one for each of a model's GEMMs
    kernels: int  # with those for the other M
    older: int  # of those plans, how many were measured with another version of their kernels
    left_out: list[str]
    cache: str

    def as_json(self) -> dict[str, Any]:
        return {"version": 1, **self._asdict()}


class _Wanted(NamedTuple):
    gpu: Gpu
    problem: Problem
    plan: Plan
    older: bool = False


def _gpu_named(name: str) -> Gpu | None:
    here = devices.gpu_of(devices.default())
    return here if here and here.name == name else known_gpus().get(name)


def _locked(entry: Entry) -> _Wanted | str:
    """Or a sentence on why it cannot be compiled."""
    gpu, record = _gpu_named(entry.gpu), entry.record
    if gpu is None:
        return f"The plan for {entry} was not compiled: that needs the device itself."
    if complaint := entry.complaint(gpu):
        return complaint
    if lacking := FAMILIES[record.family].missing(gpu):
        return f"The plan for {entry} was not compiled: this machine lacks {lacking}."
    plan = Ranking(entry.problem, gpu).find(record.family, record.precision, record.config)
    if plan is None:
        return f"The plan for {entry} no longer applies: it is not among the problem's."
    return _Wanted(gpu, entry.problem, plan, not record.current)


def _of_lockfile(path: File, gpu: str | None) -> list[_Wanted | str]:
    entries, unreadable = lockfile.read(path)
    if gpu is not None:
        names = ", ".join(map(repr, sorted({entry.gpu for entry in entries})))
        entries = [entry for entry in entries if entry.gpu.lower() == gpu.strip().lower()]
        if not entries:
            raise ValueError(f"{path} has no plan for {gpu!r}, only for {names or 'none'}")
    return [*unreadable, *map(_locked, entries)]


def _under_autocast(problems: Sequence[Problem]) -> list[Problem]:
    """Layers that train may add a float32 bias as it is, where a recording shows PyTorch's copy of it."""
    halves = [x for x in problems if x.a.dtype in HALVES] if any(map(is_weight_gradient, problems)) else []
    return [
        x.with_operands({"bias": bias._replace(dtype="float32")}) for x in halves if (bias := x.epilogue.bias)
    ]


def _of_model(
    model: File, target: str | None, dtype: str | None
) -> tuple[list[_Wanted | str], list[tuple[Step, Gpu]]]:
    try:
        workload = reading.read(model, dtype=dtype, default_tokens=_TOKENS)
    except ValueError as error:
        raise ValueError(f"found no lockfile or model configuration: {error}") from None
    gpu, found = parse_target(target, "--gpu"), list[_Wanted | str](workload.omissions)
    problems = {
        x.product: Case.of(x.product).problem if x.product.stand_in() == x.product else None
        for x in workload.rows
    }
    others = [*workload.problems, *_under_autocast([x for x in problems.values() if x])]
    for name, problem in (*problems.items(), *zip(others, others, strict=True)):
        if problem and (plan := Ranking(problem, gpu).best):
            found.append(_Wanted(gpu, problem, plan))
        else:
            found.append(f"No kernel for {gpu.name} takes {name}.")
    steps = [step for each in workload.adapters for step in Adapter(gpu, *each).every_step()]
    steps += (step for cast in workload.casts for step in casts.steps(cast, gpu))
    return found, [(step, gpu) for step in steps]


def _check_cache() -> None:
    if interpreter.active():
        raise ValueError("Triton's interpreter is on, and compiles nothing; unset GEMMERY_BACKEND")
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"cannot write the kernel cache ({error}); XDG_CACHE_HOME names another place"
        ) from None


def _compile(wanted: Sequence[_Wanted], steps: list[tuple[Step, Gpu]]) -> int:
    """Returns the number of kernels."""
    jobs = [functools.partial(x.plan.compile, x.problem, x.gpu) for x in wanted]
    for gpu in dict.fromkeys(x.gpu for x in wanted):
        layers = ahead.layers_of(x.problem for x in wanted if x.gpu == gpu)
        ahead.expect(layers, gpu, current_options().backend)  # their tables
        jobs += [functools.partial(plan.compile, problem, gpu) for plan, problem in ahead.plans(layers, gpu)]
    losses = {(x.gpu, x.problem.n, x.problem.k) for x in wanted if isinstance(x.problem, ExponentialGemm)}
    for (gpu, *head), learns in itertools.product(losses, (False, True)):
        steps += ((step, gpu) for step in steps_of_every_length(gpu, head, (True, learns, False)))
    distinct = {(step.kernel, gpu): (step, gpu) for step, gpu in steps}
    jobs += [functools.partial(binaries, *each) for each in distinct.values()]
    if all(ahead.compiles_in_background(x.gpu) for x in wanted):
        background.submit(jobs, urgent=True)
        background.wait()
    return len({binary.code for job in jobs for binary in job()})  # whatever failed there raises here


def precompile(source: File, gpu: str | None = None, dtype: str | None = None) -> Precompiled:
    """A lockfile may have plans for several GPUs. A GPU that has a record need not be here."""
    if not lockfile.is_one(source):
        found, steps = _of_model(source, gpu, dtype)
    elif dtype is None:
        found, steps = _of_lockfile(source, gpu), []
    else:
        raise ValueError("--dtype is for a model's configuration, not a lockfile")
    if wanted := [x for x in found if isinstance(x, _Wanted)]:
        _check_cache()
    left_out, older = [x for x in found if isinstance(x, str)], sum(x.older for x in wanted)
    return Precompiled(len(wanted), _compile(wanted, steps), older, left_out, str(cache.folder()))
