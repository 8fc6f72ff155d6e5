"""Tries plans in a worker process that has the GPU, while the background pool compiles the next ones."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gemmery.planner import Plan
from gemmery.runtime import background, interpreter
from gemmery.runtime.sandbox import Failure, Worker, cores
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.search.result import Trial
from gemmery.tuning import harness
from gemmery.tuning.workers import SearchFailed, WorkerPool
from gemmery.values.gpu import Gpu
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

SLOW_S = 120.0  # the limit for starting CUDA and for loading a plan, which may compile it
HANG_S = 5.0  # the limit for running a compiled plan, plus 200 times its estimate
_MOST_COMPILING, _POLL_S = 16, 0.005
_AHEAD = 256  # how far down a strategy's list a compiler looks for work


class Evaluator:
    """Compiles, checks and times one problem's plans in the pool's workers."""

    def __init__(
        self, pool: WorkerPool, problem: Problem, device: torch.device, gpu: Gpu, plans: Sequence[Plan]
    ) -> None:
        self._pool, self._problem, self._device, self._gpu, self._plans = pool, problem, device, gpu, plans
        # Compiling for Intel needs the device, so there the runner does it.
        self._ahead_of_time = gpu.arch.startswith(("sm_", "gfx")) and not interpreter.active()
        self._kernel = functools.cache(lambda row: plans[row].kernels(problem, gpu))
        self.compilations: dict[Hashable, background.Task] = {}  # by kernel
        self._set_up()

    def _set_up(self) -> Worker:
        runner = self._pool.runner
        runner = self._pool.runner = runner if runner and runner.alive else self._pool.sandbox.fork()
        runner.submit(SLOW_S, harness.set_up, self._problem, self._device, self._gpu, tf32_allowed())
        runner.devices.add(self._device)
        self._runner = runner
        return runner

    def _run(self, limit_s: float, function: Callable[..., Any], *args: Any) -> Any:
        runner = self._runner if self._runner.alive else self._set_up()
        try:
            if runner.busy:  # with `harness.set_up`
                runner.result()
        except Failure as failure:
            raise SearchFailed(f"its operands could not be made: {failure}") from None
        try:
            return runner.call(limit_s, function, *args)
        except Failure:
            runner.kill()  # its context or its operands may be corrupt
            raise

    def _limit_s(self, plans: Sequence[Plan]) -> float:
        expected_s = sum(plan.estimate_us or 0 for plan in plans) / 1e6
        # Elsewhere a first launch builds Triton's launcher, or is interpreted.
        return (HANG_S if self._gpu.arch.startswith("sm_") else SLOW_S) + 200 * expected_s

    def _compile(self, rows: Sequence[int]) -> None:
        """Starts on as many missing kernels as there are cores. The rest may yet be pruned."""
        running = sum(not task.done for task in self.compilations.values())
        for row in rows:
            if running >= min(max(cores() - 1, 1), _MOST_COMPILING):
                break
            if (kernel := self._kernel(row)) not in self.compilations:
                job = functools.partial(self._plans[row].compile, self._problem, self._gpu)
                self.compilations[kernel] = background.Task(job)
                running += 1

    def _first_ready(self, rows: Sequence[int], deadline_s: float) -> int | None:
        while True:
            self._compile(rows)
            starting = self._runner.alive and self._runner.busy and not self._runner.done
            ready = (row for row in rows if (task := self.compilations.get(self._kernel(row))) and task.done)
            if not starting and (row := next(ready, None)) is not None:
                return row
            if time.monotonic() >= deadline_s:
                return None
            time.sleep(_POLL_S)

    def evaluate(self, wanted: np.ndarray, deadline_s: float) -> Trial | None:
        rows = wanted[:_AHEAD].tolist()
        row = self._first_ready(rows, deadline_s) if self._ahead_of_time else rows[0]
        if row is None:
            return None
        try:
            if self._ahead_of_time and (error := self.compilations[self._kernel(row)].error):
                raise Failure(f"it did not compile: {error}")
            return Trial(row, self.trial(self._plans[row]))
        except Failure as failure:
            return Trial(row, math.inf, str(failure))

    def trial(self, plan: Plan) -> float:
        """Raises Failure unless the plan runs and gives the right result."""
        self._run(SLOW_S, harness.load, plan)
        return self._run(self._limit_s([plan]), harness.trial, plan)

    def measure(self, plans: Sequence[Plan], **how: Any) -> list[Measurement]:
        return self._run(self._limit_s(plans) + SLOW_S / 4, harness.measure, plans, {"warmup": 1} | how)

    def close(self) -> None:
        if self._runner.alive:
            with contextlib.suppress(Failure):
                self._run(SLOW_S, harness.tear_down)
