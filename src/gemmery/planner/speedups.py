"""Calibration data: measured speed-ups of the planner's picks over PyTorch, and forecasts from them.

Some data ships with gemmery, and `gemmery calibrate` adds that of the GPU at hand.
"""

import bisect
import functools
import itertools
import json
import math
import re
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemmery.families import FAMILIES
from gemmery.planner import Plan, stored
from gemmery.planner.calibration import FOLDER
from gemmery.planner.records import fingerprint
from gemmery.runtime import files
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu, known_gpus
from gemmery.values.problem import Gemm, Mma, Problem

VERSION = 1
SHIPPED = FOLDER / "speedups"
_LONGEST_FILE = 4 << 20  # characters; a calibration takes under 100,000

# `python benchmarks/planner judge` shows what these cost and prevent.
_NEIGHBOURS = 10
_LAYOUT_DISTANCE = 0.7  # a transposed operand is as far off as one of twice the size
_RISK = 0.1  # the share of the neighbours, by weight, that may be worse than the forecast
_LAUNCH_US = 2
# By epilogue, PyTorch's further launches and its passes over the results of the GEMMs
_UNFUSED = {"fused": (1, 2), "gated": (2, 1.5)}
_K_MAJOR_ONLY = ("tf32", "int8", "float8")  # tensor cores take these in one layout alone


class Kind(NamedTuple):
    """Benchmarks are filed by kind. Within one, only shape and layout affect the speed-up."""

    operands: str
    epilogue: str = "plain"

    @classmethod
    def of(cls, problem: Problem) -> "Kind":
        a, b, epilogue = problem.a, problem.b, problem.epilogue
        if not problem.BENCHMARKED_AS or len(problem.formula.outputs) > 1:
            return cls(problem.op)
        if a.dtype in dtypes.PARTS:
            return cls(dtypes.label(a.dtype, problem.precision))
        if problem.block_scaled or a.element_bits != b.element_bits:
            return cls(f"quantized {a.dtype} {b.dtype}")
        unit = problem.precision or ("default" if a.dtype == "float32" else problem.mma.unit)
        *inputs, out = (x.along_rows().rows_aligned_to(16) for x in (a, b, problem.out))
        # A vocabulary of odd size misaligns only the output, which costs gemmery no packing.
        operands = f"{unit} {'misaligned' if not all(inputs) else 'aligned' if out else 'misaligned output'}"
        if unit in _K_MAJOR_ONLY and (a.col_stride > 1 or b.row_stride > 1):
            operands += " transposing"
        if Gemm.op != problem.BENCHMARKED_AS:
            return cls(operands, problem.BENCHMARKED_AS)
        if a.scales or b.scales:
            by_rows = any(x.scales and any(x.scales.values.strides) for x in (a, b))
            return cls(operands, "scaled" if by_rows else "plain")
        # PyTorch's kernels add a bias, and apply the others after it, without another pass.
        free = epilogue.activation in (None, *(("relu", "gelu_tanh") if epilogue.bias else ()))
        if not free or epilogue.residual:
            return cls(operands, "fused")
        # For a bias it calls cuBLASLt, whose small float32 kernels take up to three times as long.
        return cls(operands, "biased" if epilogue.bias else "plain")

    def __str__(self) -> str:
        return f"{self.operands} {self.epilogue}"


def _roofline_us(flops: float, size_bytes: float, mma: Mma, gpu: Gpu) -> float:
    """Rounded at the ridge, where no kernel hides all of its traffic behind its arithmetic."""
    arithmetic_us = flops * mma.passes / gpu.flops_per_us(mma.unit)
    return _LAUNCH_US + math.hypot(arithmetic_us, size_bytes / gpu.dram_bytes_per_us)


class Benchmark(NamedTuple):
    batch: int
    m: int
    n: int  # of all the Bs together
    k: int
    a_transposed: int
    b_transposed: int
    efficiency: float  # the roofline's time over the model's estimate for the plan
    speedup: float

    @classmethod
    def of(cls, problem: Problem, gpu: Gpu, plan: Plan, speedup: float = 1) -> "Benchmark":
        roofline_us = _roofline_us(problem.flops, problem.total_bytes, problem.mma, gpu)
        return cls(
            *(problem.batch, problem.m, problem.n * len(problem.B_ROLES), max(problem.k, 1)),
            *(int(problem.a.col_stride > 1), int(problem.b.row_stride <= 1)),
            float(f"{roofline_us / (plan.estimate_us or roofline_us):.3g}"),
            float(f"{speedup:.4g}"),
        )

    @property
    def place(self) -> list[float]:
        return [
            *map(math.log, self[:4]),
            _LAYOUT_DISTANCE * self.a_transposed,
            _LAYOUT_DISTANCE * self.b_transposed,
        ]

    @property
    def merit(self) -> float:
        """The logarithm of PyTorch's time over the roofline's."""
        return math.log(self.speedup / self.efficiency)


class Unfused(NamedTuple):
    """What PyTorch needs for a kind beyond one plain GEMM, at the least."""

    kind: Kind
    launches: int
    output_bytes: float  # that it moves for each accumulator
    input_bytes: float  # of an element
    mma: Mma
    gpu: Gpu

    @classmethod
    def of(cls, problem: Problem, gpu: Gpu) -> "Unfused":
        kind = Kind.of(problem)
        launches, passes = _UNFUSED.get(kind.epilogue, (len(problem.by_output) - 1, 0))
        output_bytes = passes * problem.out.element_bytes
        return cls(kind, launches, output_bytes, problem.a.element_bytes, problem.mma, gpu)

    def time_us(self, x: Benchmark) -> float:
        moved_bytes = self.output_bytes * x.batch * x.m * x.n
        return self.launches * _LAUNCH_US + moved_bytes / self.gpu.dram_bytes_per_us

    def counted_in(self, x: Benchmark) -> Benchmark:
        """With this time in its roofline. Its share falls with K, so neighbours compare only that way."""
        size_bytes = x.batch * self.input_bytes * (x.k * (x.m + x.n) + x.m * x.n)
        gemm_us = _roofline_us(2 * math.prod(x[:4]), size_bytes, self.mma, self.gpu)
        return x._replace(efficiency=x.efficiency * (1 + self.time_us(x) / gemm_us))


@dataclass(frozen=True)
class CalibrationData:
    """One run on one GPU. A kind in `failures` gave a wrong result or an error, and is never used."""

    gpu: str
    sms: int
    pytorch: str
    kernels: dict[str, str]  # the fingerprint of each family that ran
    kinds: dict[str, list[Benchmark]]
    failures: dict[str, str]

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def read(cls, file: Path) -> "CalibrationData":
        try:
            data = json.loads(files.read_text(file, _LONGEST_FILE))
            if (version := data.pop("version")) != VERSION:
                raise ValueError(f"it has version {version!r}, not {VERSION}")
            kinds = {kind: [Benchmark(*row) for row in rows] for kind, rows in data.pop("kinds").items()}
            for row in itertools.chain(*kinds.values()):
                if not (all(0 < x < math.inf for x in (*row[:4], *row[6:])) and {*row[4:6]} <= {0, 1}):
                    raise ValueError(f"{row} is out of range")
            kernels, failures = dict(data["kernels"]), dict(data["failures"])
            return cls(data["gpu"], data["sms"], data["pytorch"], kernels, kinds, failures)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"{file} is not a calibration that this gemmery can read: {error}") from None

    @property
    def outdated(self) -> bool:
        """Whether a kernel has changed since."""
        return any(x not in FAMILIES or source != fingerprint(x) for x, source in self.kernels.items())


def local_path(gpu: Gpu) -> Path:
    """Beside the plan store."""
    name = re.sub(r"\W+", "-", f"{gpu.name} {gpu.arch} {gpu.sms}").strip("-")
    return Path(f"{stored.path()}.races", f"{name}.json")


@functools.cache
def local(gpu: Gpu) -> CalibrationData | None:
    """What `gemmery calibrate` has stored. A damaged file costs a warning."""
    try:
        return CalibrationData.read(local_path(gpu)) if local_path(gpu).exists() else None
    except (RuntimeError, OSError):  # the user has no home folder, or may not look into it
        return None
    except ValueError as error:
        warnings.warn(f"{error}; run `gemmery calibrate` again", stacklevel=1)
        return None


@functools.cache
def shipped() -> tuple[CalibrationData, ...]:
    return tuple(map(CalibrationData.read, sorted(SHIPPED.glob("*.json"))))


def _of_similar_gpus(gpu: Gpu, arithmetic: str = "float16") -> list[CalibrationData]:
    """The shipped data from GPUs with this SM, if the families that were measured can run here."""
    return [
        data
        for data in shipped()
        if gpu.resembles(known_gpus()[data.gpu], arithmetic)
        and all(name in FAMILIES and not FAMILIES[name].missing(gpu) for name in data.kernels)
    ]


@functools.cache
def shipped_for(gpu: Gpu) -> bool:
    """Whether gemmery was released with measurements from this GPU, or from one with its SM."""
    return bool(_of_similar_gpus(gpu))


def exist_for(gpu: Gpu) -> bool:
    return shipped_for(gpu) or local(gpu) is not None


class Neighbourhood(NamedTuple):
    """The benchmarks of one kind, with a row for each."""

    places: np.ndarray
    norms: np.ndarray  # their squares, with which one matmul gives every distance
    merits: np.ndarray
    sms: int
    borrowed: bool = False  # from another model of GPU
    plain: bool = False  # these are plain GEMMs, used for a fused kind that has no benchmarks

    @classmethod
    def of(cls, rows: list[Benchmark], sms: int) -> "Neighbourhood":
        places, merits = np.array([x.place for x in rows]), np.array([x.merit for x in rows])
        return cls(places, np.square(places).sum(axis=1), merits, sms)

    def forecast(self, query: Benchmark, sms: int) -> tuple[float, float]:
        """The likely speed-up, and a cautious one that few of the neighbours fell short of."""
        place = query.place
        # With fewer SMs, a GEMM has as many waves as a larger one had on the measured GPU.
        place[1 if query.m > query.n else 2] += math.log(self.sms / sms)
        squares = self.norms + self.places @ [-2 * x for x in place]
        nearest = squares.argpartition(min(_NEIGHBOURS, len(squares)) - 1)[:_NEIGHBOURS]
        norm = math.hypot(*place) ** 2
        closeness = [(abs(x + norm) ** 0.5 + 0.05) ** -2 for x in squares[nearest].tolist()]
        by_merit = sorted(zip(self.merits[nearest].tolist(), closeness, strict=True))
        merits, weights = zip(*by_merit, strict=True)
        totals = list(itertools.accumulate(weights))
        likely, cautious = (merits[bisect.bisect_left(totals, share * totals[-1])] for share in (0.5, _RISK))
        return query.efficiency * math.exp(likely), query.efficiency * math.exp(cautious)


@functools.cache
def _neighbourhood(unfused: Unfused) -> Neighbourhood | None:
    """From the best source that has any: this machine, this model of GPU, then another with its SM.

    A kind without benchmarks takes those of the plain GEMM.
    """
    gpu, kind = unfused.gpu, unfused.kind
    similar, here = _of_similar_gpus(gpu, unfused.mma.unit), local(gpu)
    sources = [here] if here else [], [data for data in similar if data.gpu == gpu.name], similar
    for name, runs in itertools.product(map(str, (kind, Kind(kind.operands))), sources):
        if rows := [row for data in runs for row in data.kinds.get(name, ())]:
            plain = name != str(kind)
            found = Neighbourhood.of(rows if plain else [*map(unfused.counted_in, rows)], runs[0].sms)
            return found._replace(borrowed=runs is similar, plain=plain)
    return None


def forget() -> None:
    """After the data on disk has changed."""
    for cached in (local, shipped, shipped_for, _neighbourhood):
        cached.cache_clear()


def failed(problem: Problem, gpu: Gpu) -> bool:
    """Whether `gemmery calibrate` saw a wrong result or an error in this kind."""
    kind, here = Kind.of(problem), local(gpu)
    return bool(here and here.failures.keys() & {str(kind), str(Kind(kind.operands))})


def forecast(problem: Problem, gpu: Gpu, plan: Plan) -> tuple[float, float, float, bool] | None:
    """The likely and the cautious speed-up, what fusing adds to both, and whether the data is borrowed."""
    unfused = Unfused.of(problem, gpu)
    if (neighbours := _neighbourhood(unfused)) is None:
        return None
    query, saving = Benchmark.of(problem, gpu, plan), 0.0
    if not neighbours.plain:
        query = unfused.counted_in(query)
    elif plan.estimate_us and not plan.children:
        saving = unfused.time_us(query) / plan.estimate_us
    return *neighbours.forecast(query, gpu.sms), saving, neighbours.borrowed
