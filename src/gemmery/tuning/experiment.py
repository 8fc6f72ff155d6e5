"""What `gemmery search` does: whole searches of named kernels, and each winner timed against the vendor."""

import difflib
import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.bench.cases import Case, CaseFlags, benchmarks, parse_shape
from gemmery.bench.jobs import check_room
from gemmery.bench.results import Results, Row, case_json, check_files, versus_json
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import check_choice, current_options
from gemmery.planner import VENDOR, Plan, own_plan, stored
from gemmery.runtime import files
from gemmery.runtime.messages import file_name
from gemmery.runtime.timer import Stopwatch
from gemmery.search.result import Result
from gemmery.search.rules import ALGORITHMS, Rules
from gemmery.tuning import tuner
from gemmery.tuning.tuner import Outcome
from gemmery.tuning.workers import SearchFailed
from gemmery.values import dtypes
from gemmery.values.measurement import Measurement

__all__ = ["ALGORITHMS", "Rules"]  # for the command, which may not import `search`

_WARMUPS, _RUNS = 4, 40
_REPLAY_EVALUATIONS = 100
_LONGEST_SETTINGS = 1 << 20  # characters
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


def read_settings(path: Path) -> dict[str, Any]:
    """The fields of `Rules` that a TOML file sets. A relative `event_log` starts from the file's folder."""
    text, known = files.read_text(path, _LONGEST_SETTINGS), [x.name for x in fields(Rules)]
    try:
        settings = tomllib.loads(text)
        for key in (key for key in settings if key not in known):
            near = difflib.get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {near[0]!r}?" if near else f"use {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {advice}")
        if isinstance(settings.get("algorithm"), str):
            settings["algorithm"] = settings["algorithm"].lower()  # as the flag is
        Rules(**settings)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    if "event_log" in settings:
        settings["event_log"] = path.parent / Path(settings["event_log"]).expanduser()
    return settings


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


def in_ns(time: dict[str, Any] | None, unit: str = "") -> str:
    """A row or its reference: the mean, and half of its 95% interval."""
    return f"{time['mean_ns']:.0f} ± {time['interval_ns'][1] - time['mean_ns']:.0f}{unit}" if time else "none"


def _save(row: Row, folder: Path) -> None:
    runtimes = ", ".join(f"{time_ns:.0f}" for time_ns in row["runtimes_ns"])
    means = f"{row['name']}: {in_ns(row, ' ns')}, reference: {in_ns(row['reference'], ' ns')}"
    path = _result_file(folder, row["name"], row["iteration"])
    files.make_folder(path.parent)
    files.write(path, f"runtimes: [{runtimes}]\n{means}, speedup: {row['speedup'] or math.nan:.2f}\n")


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
    from gemmery.bench.charts import convergence

    if not searches:
        return "There was no search to plot."
    files.write(path, convergence(title, searches))
    return f"The plot is in {file_name(path)}."


@dataclass
class Experiment(Results):
    rules: Rules = field(default_factory=Rules)
    seed: int = 0
    folder: Path | None = None
    rows: list[Row] = field(default_factory=list)
    searches: dict[str, list[Result]] = field(default_factory=dict)  # by name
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
            flags = CaseFlags(kernel.op, dtype, layout, None if name == "axpy" else precision or None)
            case = flags.case(*(sizes.get(dim, 1) for dim in "bmnk"))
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
        winner, search = Plan(VENDOR, ""), None
        if outcome:
            winner, result = outcome.found, outcome.result
            search = result.summary() | {"replaced": outcome.replaced, "elapsed_s": outcome.elapsed_s}
            self.searches.setdefault(name, []).append(result)
            self.warn(*(f"A plan for {name} was rejected: {x.failure}" for x in result.trials if x.failure))
        operands, calls = case.draw(self.device), {"winner": case.pinned(winner)}
        if vendor := self.vendor_call(case, operands):
            calls["reference"] = vendor
        stopwatch = Stopwatch(operands, self.device, "warm" if self.device.type == "cpu" else "cold")
        times = stopwatch.measure(calls, _WARMUPS, _RUNS, watch=True)
        time, reference = times["winner"], times.get("reference")
        self.audit(case, winner, time)
        row = {"name": name, "iteration": iteration, **case_json(case), "plan": winner.as_json()}
        row |= {"kernel": self.kernel(winner), **_ns(time), "reference": reference and _ns(reference)}
        row |= {**versus_json(time, reference), "search": search}
        self.rows.append(row)
        if self.folder:
            _save(row, self.folder)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"command": "search", "algorithm": self.rules.algorithm, "rows": self.rows}
