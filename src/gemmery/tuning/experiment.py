"""What `gemmery search` does: whole searches of named kernels, and each winner timed against the vendor."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.bench.cases import Case, benchmarks, parse_shape
from gemmery.bench.jobs import check_room
from gemmery.bench.results import Results, case_json, check_files
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import check_choice, current_options
from gemmery.planner import VENDOR, Plan, own_plan, stored
from gemmery.runtime import files
from gemmery.runtime.messages import file_name
from gemmery.runtime.timer import Stopwatch
from gemmery.search.result import Result
from gemmery.search.rules import ALGORITHMS, Rules, read_settings
from gemmery.tuning import tuner
from gemmery.tuning.tuner import Outcome
from gemmery.tuning.workers import SearchFailed
from gemmery.values import dtypes
from gemmery.values.measurement import Measurement

__all__ = ["ALGORITHMS", "Rules"]  # for the command, which may not import `search`

_WARMUPS, _RUNS = 4, 40
_REPLAY_EVALUATIONS = 100
# BLAS's prefixes, and similar ones for the dtypes that BLAS lacks.
_LETTERS = {"float32": "S", "float64": "D", "float16": "H", "bfloat16": "B", "int8": "I"}
_LETTERS |= {"float8_e4m3fn": "E4", "float8_e5m2": "E5"}


class Kernel(NamedTuple):
    op: str
    dims: str  # the sizes that it has, as its name shows them
    shape: str
    cpu_shape: str  # small enough for the interpreter


# The default set, under BLAS's names. Every name in `bench --op` is a kernel too.
KERNELS = {
    "axpy": Kernel("axpy", "n", "67108864", "4096"),
    "matvec": Kernel("gemv", "mk", "8192x8192", "32x64"),
    "gesummv": Kernel("gesummv", "mk", "8192x8192", "32x64"),
    "gemm": Kernel("matmul", "mnk", "256x256x32", "32x16x8"),
    "fused_mm": Kernel("linear", "mnk", "1024x1024x1024", "32x16x8"),
    "batch_mm": Kernel("matmul", "bmnk", "512x32x32x64", "2x16x16x8"),
}


def kernels() -> dict[str, Kernel]:
    others = (op for op in benchmarks() if op not in KERNELS)
    return KERNELS | {op: Kernel(op, "bmnk", "1024x1024x1024", "32x32x32") for op in others}


def rules_from(config: Path | None, replaying: bool, **flags: Any) -> Rules:
    """Flags override the file. Whoever sets a number of evaluations, or wants them all, gets no timeout."""
    given = (read_settings(config) if config else {}) | {k: v for k, v in flags.items() if v is not None}
    limited = "max_evaluations" in given or given.get("algorithm") == "exhaustive"
    if replaying and not limited and "timeout" not in given:
        given["max_evaluations"], limited = _REPLAY_EVALUATIONS, True
    if limited:
        given.setdefault("timeout", math.inf)
    return Rules(**given)


def _sizes(name: str, shape: str) -> dict[str, int]:
    """From as many numbers as the kernel has sizes, from one for all, or from MxNxK."""
    dims, words = kernels()[name].dims, re.split("[xX×]", shape)
    if len(words) == 2 == len(dims):
        return dict(zip(dims, (parse_shape(word)[1] for word in words), strict=True))
    sizes = dict(zip("bmnk", parse_shape(shape), strict=True))
    if sizes["b"] > 1 and "b" not in dims:
        raise ValueError(f"{name} has no batch, but the shape {shape} does; batch_mm takes BxMxNxK")
    if name == "axpy" and len(words) > 1:
        sizes["n"] *= sizes["m"]
    return {dim: sizes[dim] for dim in dims}


def _ns(time: Measurement) -> dict[str, Any]:
    return {
        "mean_ns": time.mean_us * 1e3,
        "interval_ns": [time_us * 1e3 for time_us in time.interval_us],
        "runtimes_ns": [time_us * 1e3 for time_us in time.samples_us],
        "method": time.method,
    }


def in_ns(time: Measurement | None) -> str:
    return f"{time.mean_us * 1e3:.0f} ± {(time.interval_us[1] - time.mean_us) * 1e3:.0f}" if time else "none"


@dataclass(frozen=True)
class Round:
    name: str
    iteration: int
    case: Case
    winner: Plan
    outcome: Outcome | None  # None where there was nothing to search
    time: Measurement
    reference: Measurement | None  # None where PyTorch has no such GEMM

    @property
    def speedup(self) -> float:
        return self.reference.mean_us / self.time.mean_us if self.reference else math.nan

    def as_json(self) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "name": self.name,
            "iteration": self.iteration,
            **case_json(self.case),
            "plan": self.winner.as_json(),
            **_ns(self.time),
            "reference": _ns(self.reference) if self.reference else None,
            "speedup": self.speedup if self.reference else None,
            "verdict": self.time.against(self.reference) if self.reference else None,
            "search": outcome.result.summary()
            | {"replaced": outcome.replaced, "elapsed_s": outcome.elapsed_s}
            if outcome
            else None,
        }

    def save(self, folder: Path) -> None:
        runtimes = ", ".join(f"{time_us * 1e3:.0f}" for time_us in self.time.samples_us)
        ours, theirs = (f"{in_ns(time)} ns" if time else "none" for time in (self.time, self.reference))
        path = _result_file(folder, self.name, self.iteration)
        files.make_folder(path.parent)
        files.write(
            path,
            f"runtimes: [{runtimes}]\n"
            f"{self.name}: {ours}, reference: {theirs}, speedup: {self.speedup:.2f}\n",
        )


def _result_file(folder: Path, name: str, iteration: int) -> Path:
    return folder / name / str(iteration) / "benchmark.txt"


def check_outputs(
    rules: Rules,
    inputs: Sequence[Path | None],
    picture: Path | None,
    folder: Path | None = None,
    runs: Sequence[tuple[str, int]] = (),
) -> None:
    """Raises now what would otherwise cost a result or a file. `runs` has each name and iteration."""
    results = [_result_file(folder, *run) for run in runs] if folder else []
    outputs = filter(None, (rules.event_log, picture, *results))
    files.check_distinct(outputs, [*filter(None, inputs), *stored.paths()])
    if folder:
        files.check_writable(files.make_folder(folder) / "benchmark.txt")
    if picture:
        files.make_folder(picture.parent)
        check_files([picture])


def draw(path: Path, title: str, searches: Mapping[str, Sequence[Result]]) -> str:
    """Returns a note for the user."""
    from gemmery.tuning.convergence import picture

    if not any(searches.values()):
        return "There was no search to plot."
    files.write(path, picture(title, {name: results for name, results in searches.items() if results}))
    return f"The plot is in {file_name(path)}."


@dataclass
class Experiment(Results):
    rules: Rules = field(default_factory=Rules)
    seed: int = 0
    folder: Path | None = None
    rounds: list[Round] = field(default_factory=list)
    failed: bool = False

    def cases(
        self, names: Sequence[str], shape: str | None, dtype: str | None, layout: str, precision: str | None
    ) -> dict[str, Case]:
        """By name. Raises ValueError, before anything runs, if the flags are invalid."""
        found, dtype = {}, dtypes.parse(dtype or "float32")
        for name in [word.strip().lower() for words in names for word in words.split(",")] or KERNELS:
            check_choice("kernel", name, tuple(kernels()))
            kernel = kernels()[name]
            usual = kernel.cpu_shape if self.device.type == "cpu" else kernel.shape
            sizes = _sizes(name, usual if shape is None else shape)
            arithmetic = precision.lower() if precision and name != "axpy" else None
            batch, m, n, k = (sizes.get(dim, 1) for dim in "bmnk")
            case = Case(kernel.op, dtype, layout.lower(), batch, m, n, k, arithmetic)
            case.check_dtypes(name)
            check_room(case, self.device)
            found["_".join((_LETTERS.get(dtype, f"{dtype}_") + name, *map(str, sizes.values())))] = case
        return found

    def _search(self, case: Case, seed: int) -> Outcome | None:
        gpu = gpu_for(self.device, current_options().backend)
        if gpu is None:
            self.note(
                "Without a GPU gemmery runs PyTorch's kernels, so there was nothing to search. Try --replay, "
                "or set GEMMERY_BACKEND=own to search gemmery's kernels in Triton's interpreter."
            )
        elif own_plan(case.problem, gpu) is None:
            self.note(f"None of gemmery's kernels can run {case} here; `gemmery doctor` may say why.")
        else:
            if self.device.type == "cpu":
                self.note("These are times of Triton's interpreter, which say nothing about any GPU.")
            return tuner.search(case.problem, self.device, self.rules, seed=seed)
        return None

    def run(self, name: str, case: Case, iteration: int) -> None:
        """Each search starts afresh, with a seed of its own, whatever the store holds."""
        try:
            outcome = self._search(case, self.seed + iteration)
        except SearchFailed as error:
            self.warn(f"The search for {name} failed: {error}")
            self.failed = True
            return
        for failure in {trial.failure for trial in outcome.result.trials} - {None} if outcome else ():
            self.warn(f"A plan for {name} was rejected: {failure}")
        winner = outcome.found if outcome else Plan(VENDOR, "")
        operands, calls = case.draw(self.device), {"winner": case.pinned(winner)}
        if vendor := self.vendor_call(case, operands):
            calls["reference"] = vendor
        stopwatch = Stopwatch(operands, self.device, "warm" if self.device.type == "cpu" else "cold")
        times = stopwatch.measure(calls, _WARMUPS, _RUNS, watch=True)
        self.audit(case, winner, times["winner"])
        self.rounds.append(
            Round(name, iteration, case, winner, outcome, times["winner"], times.get("reference"))
        )
        if self.folder:
            self.rounds[-1].save(self.folder)

    def as_json(self) -> dict[str, Any]:
        rows = [one.as_json() for one in self.rounds]
        return super().as_json() | {"command": "search", "algorithm": self.rules.algorithm, "rows": rows}
