"""A layer's plans and launch lists for every range of M, which workers make once and the cache keeps.

A table holds just what `ranges.choose` would find without it, so it changes no result. The cache may be
shared, so an entry is plain JSON, and no pickle.
"""

import functools
import hashlib
import json
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.families.cuda.source import Source
from gemmery.families.hopper import counters
from gemmery.planner import VENDOR, Plan, policy, ranges
from gemmery.runtime import background, cache, encoding, interpreter, nvrtc, triton_compiler
from gemmery.runtime.triton_driver import Compiled, for_driver
from gemmery.values.gpu import Gpu
from gemmery.values.launches import CudaStep, Steps
from gemmery.values.problem import Problem

_MS = sorted(
    {*range(1, ranges.LEAST_M), *(ranges.range_of(m)[-1] for m in range(24, 16385, 8)), 2**15, 2**16}
)
# Each is an entry of its own, so that several workers share a layer.
PARTS = [tuple(_MS[first : first + 32]) for first in range(0, len(_MS), 32)]
ANY_ROWS = range(ranges.MOST_M)
_KS = (*range(16, ranges.PLANNED_KS[0], 16), *(k for k in ranges.PLANNED_KS if k <= 2**17))


def parts(layer: Problem, rows: range = ANY_ROWS) -> list[tuple[int, ...]]:
    """A weight's gradient has a new launch list for each K, so its table names only its kernels."""
    whole = [_KS] if ranges.is_weight_gradient(layer) else PARTS
    return [part for ms in whole if (part := tuple(m for m in ms if m in rows))]


@functools.cache
def _fingerprint() -> str:
    """Of every file that planning reads or runs."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in ("planner", "families", "runtime", "search", "values"):
        for file in sorted((root / package).rglob("*")):
            if file.suffix in (".py", ".cu", ".cuh", ".json", ".toml"):
                digest.update(file.read_bytes())
    return digest.hexdigest()


def _premises(gpu: Gpu) -> str:
    return repr(
        (_fingerprint(), np.__version__, nvrtc.version(), triton_compiler.builds(), policy.premises(gpu))
    )


def _as_json(plan: Plan, sources: list[Any]) -> dict[str, Any]:
    encoded = plan.steps and encoding.encoded(plan.steps)
    return vars(plan) | {
        "children": [_as_json(child, sources) for child in plan.children],
        "if_eager": plan.if_eager and _as_json(plan.if_eager, sources),
        "ms": (plan.ms.start, plan.ms.stop),
        "steps": encoded and encoded.as_json(len(plan.ms), sources),
    }


def _from_json(data: dict[str, Any], layer: Problem, gpu: Gpu, sources: list[Any]) -> Plan:
    def build() -> Steps:
        return for_driver(replace(plan, steps=None).launches(replace(layer, m=plan.ms[-1]), gpu), gpu)

    data["children"] = tuple(_from_json(child, layer, gpu, sources) for child in data["children"])
    data["if_eager"] = data["if_eager"] and _from_json(data["if_eager"], layer, gpu, sources)
    data["ms"] = range(*data["ms"])
    if data["steps"]:
        data["steps"] = encoding.Prebuilt(
            encoding.Encoded.from_json(data["steps"], sources, counters.for_stream), build
        )
    plan = Plan(**data)
    return plan


def _plans(problem: Problem, gpu: Gpu, backend: str, rival: bool) -> Iterator[tuple[Plan, Problem]]:
    """Its range's plan, and that of the range's first M if the two differ."""
    plan = policy.untuned(problem, gpu, backend, rival=rival)
    plan = ranges.spanning(plan, problem, gpu) if ranges.applies(problem) else plan
    # Triton's steps beside a CUDA GEMM are few and small, so the table holds their machine code.
    if plan.steps and any(isinstance(step, CudaStep) for step in plan.steps) and not interpreter.active():
        plan = replace(plan, steps=for_driver(plan.steps, gpu))
    yield plan, problem
    if ranges.is_weight_gradient(problem):
        return
    if problem.m >= ranges.LEAST_M and (m := ranges.range_of(problem.m)[0]) not in plan.ms:
        first = ranges.with_rows(problem, m)
        yield policy.untuned(first, gpu, backend, rival=rival), first


def _entry(layer: Problem, ms: tuple[int, ...], gpu: Gpu, backend: str, rival: bool, premises: str) -> bytes:
    if premises != _premises(gpu):  # a worker has not loaded PyTorch's libraries, and may find others
        raise RuntimeError("this process would choose other plans than the one that asks")
    found = [pair for m in ms for pair in _plans(ranges.with_rows(layer, m), gpu, backend, rival)]
    sources: dict[Any, None] = {}
    triton_ms: dict[Hashable, int] = {}  # an M that needs each of Triton's kernels
    for plan, problem in found:
        own = plan.if_eager or plan
        for step in own.launches(problem, gpu) if own.family != VENDOR else ():
            if not isinstance(step, CudaStep):
                triton_ms.setdefault(step.kernel, ranges.rows_of(problem))
                continue
            sources[step.source] = None
            if step.placement and step.streamed:
                sources[step.placement.prefetcher.source] = None
    fields = [x.code.hex() if isinstance(x, Compiled) else astuple(x) for x in sources]
    plans = [(problem.m, _as_json(plan, list(sources))) for plan, problem in found if plan.ms]
    return zlib.compress(json.dumps((fields, sorted({*triton_ms.values()}), plans)).encode())


def load(
    layer: Problem, ms: tuple[int, ...], gpu: Gpu, backend: str, rival: bool, urgent: bool = False
) -> None:
    """A background job, which hands one of a layer's `parts` to `ranges` and starts on its kernels."""
    state, request = ranges.state(), (layer, ms, gpu, backend, rival, _premises(gpu))
    entry = cache.fetch(request, functools.partial(_entry, *request), kind="tables")
    fields, triton_ms, plans = json.loads(zlib.decompress(entry))
    sources: list[Any] = [Compiled(bytes.fromhex(x)) if isinstance(x, str) else Source(*x) for x in fields]

    def compile_for(m: int) -> None:
        plan = ranges.choose(problem := ranges.with_rows(layer, m), gpu, backend, rival)
        (plan.if_eager or plan).compile(problem, gpu)

    table = ranges.planned_ahead.setdefault((layer, gpu, backend, rival, state), {})
    table |= {m: _from_json(data, layer, gpu, sources) for m, data in plans}
    jobs = [*(x.cubin for x in sources), *(functools.partial(compile_for, m) for m in triton_ms)]
    background.submit(jobs, urgent)
