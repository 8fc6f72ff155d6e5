"""The throughput of `nn.Linear` against its dimensions, for PyTorch and for gemmery."""

import functools
import importlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmery.bench import cliffs
from gemmery.bench.cases import Case
from gemmery.bench.provenance import installed
from gemmery.bench.results import Results, case_json, time_json
from gemmery.integration import modules
from gemmery.ops.options import current_options, overridden
from gemmery.planner import VENDOR, Plan, ahead
from gemmery.runtime import background
from gemmery.runtime.adapters import Clock, adapter_of, out_of_memory
from gemmery.runtime.timer import Cache, Stopwatch, effort
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.values import dtypes
from gemmery.values.measurement import Measurement

LAYERS = {"pytorch": nn.Linear, "gemmery": modules.Linear}
HELD_SIZE = 4096  # of a dimension that neither varies nor is given
_MOST_SIZES = 10_000
_ALIGNMENT_BYTES = 16  # what the widest loads need of a row
_CHECKED = 32  # rows and columns of each result


def dims(first: int, last: int, step: int) -> range:
    if first > last:
        raise ValueError(f"--min-dim {first} is above --max-dim {last}")
    if (count := (last - first) // step + 1) > _MOST_SIZES:
        raise ValueError(f"that is {count:,} sizes, and the most is {_MOST_SIZES:,}; raise --step")
    return range(first, last + 1, step)


def held_sizes(vary: str | None, given: dict[str, int | None]) -> dict[str, int]:
    """The dimensions that stay fixed."""
    held = {name: size for name, size in given.items() if size}
    varied = set(vary.lower()) - set(", ") if vary is not None else given.keys() - held.keys()
    if not varied or not varied <= given.keys():
        advice = f"bad --vary {vary!r}; use m, n, k or several"
        raise ValueError("-m, -n and -k leave nothing to vary" if vary is None else advice)
    if both := sorted(varied & held.keys()):
        raise ValueError(f"-{both[0]} holds a dimension that --vary varies")
    return {name: held.get(name, HELD_SIZE) for name in given if name not in varied}


def _flat(case: Case) -> Case:
    """As it runs: one weight serves the whole batch."""
    return replace(case, batch=1, m=case.batch * case.m)


class Row(NamedTuple):
    dim: int
    case: Case
    contender: str
    kernel: str | None = None
    time: Measurement | None = None  # None if it did not fit in memory

    @property
    def flops(self) -> int:
        """Without a bias, each output takes k multiplications and k - 1 additions."""
        return (2 * self.case.k - 1) * self.case.batch * self.case.m * self.case.n

    def as_json(self) -> dict[str, Any]:
        samples = [self.flops / sample_us / 1e6 for sample_us in self.time.samples_us] if self.time else []
        return {
            "dim": self.dim,
            "divisor": math.gcd(self.dim, 16),
            "contender": self.contender,
            "mean_tflops": self.time and self.flops / self.time.mean_us / 1e6,
            "std_tflops": self.time and (statistics.stdev(samples) if len(samples) > 1 else 0.0),
            "out_of_memory": not self.time,
            **case_json(self.case),
            "flops": self.flops,
            "kernel": self.kernel,
            **(time_json(self.time) if self.time else {}),
        }


@dataclass(kw_only=True)
class Sweep(Results):
    held: dict[str, int]
    batch: int
    dtype: str
    warmups: int
    samples: int
    flush_bytes: int | None  # None leaves the cache warm
    with_events: bool
    optimize_xpu: bool
    rows: list[Row] = field(default_factory=list)
    probes: list[Row] = field(default_factory=list)  # sizes outside the range, tried as ways round a cliff

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = dtypes.parse(self.dtype)
        if self.dtype not in dtypes.FLOATS:
            raise ValueError(f"nn.Linear does not take {self.dtype}; `gemmery bench --dtype` times it")
        self.adapter, self.optimized = adapter_of(self.device), self._optimizer()
        self.clock: Clock = self.adapter.clocks[-1] if self.with_events else "host"
        if self.with_events and self.clock == "host":
            self.warn("A CPU has no events, so the host's clock timed this.")
        # Triton's interpreter is for checking kernels, and not worth timing.
        self.backend = current_options().backend if self.gpu else VENDOR

    def _optimizer(self) -> Callable[[nn.Module], Any]:
        """What Intel advises for PyTorch's layer. This has never run on real hardware."""
        if self.optimize_xpu and self.device.type != "xpu":
            self.warn(f"--optimize-xpu did nothing: it needs an Intel GPU, and the device is {self.device}.")
        elif self.optimize_xpu and installed("intel_extension_for_pytorch"):
            self.note("PyTorch's layer went through ipex.optimize.")
            return importlib.import_module("intel_extension_for_pytorch").optimize
        elif self.optimize_xpu:
            self.warn(
                "intel_extension_for_pytorch is not installed. Intel has retired it in favour of PyTorch's "
                "own support, so PyTorch's layer went through torch.compile instead."
            )
            return functools.partial(torch.compile, dynamic=True)
        return lambda layer: layer

    def case(self, dim: int) -> Case:
        tf32 = self.dtype == "float32" and self.device.type == "cuda" and tf32_allowed()
        m, n, k = (self.held.get(name, dim) for name in "mnk")
        return Case("matmul", self.dtype, "nt", self.batch, m, n, k, "tf32" if tf32 else None)

    def _padded(self, dim: int) -> int:
        """The next size at which every row is aligned. M is the length of no row."""
        multiple = 1 if {"n", "k"} <= self.held.keys() else _ALIGNMENT_BYTES // dtypes.BYTES[self.dtype]
        return dim + -dim % multiple

    def schedule(self, wanted: range) -> list[int]:
        """The wanted sizes, and the probes among them."""
        return sorted({*wanted, *map(self._padded, wanted)})

    def _may_fit(self, case: Case) -> bool:
        elements = case.batch * case.m * (case.k + 2 * case.n) + case.n * case.k
        return elements * dtypes.BYTES[case.dtype] + 2 * (self.flush_bytes or 0) <= self.adapter.room_bytes()

    def compile(self, sizes: Sequence[int]) -> None:
        """All at once and beforehand, so that no compiler disturbs the host's clock."""
        if self.gpu:
            cases = filter(self._may_fit, map(self.case, sizes))
            ahead.compile_soon((_flat(case).problem for case in cases), self.gpu, self.backend)
            background.wait()

    def measure(self, dim: int, probe: bool = False) -> None:
        case, found = self.case(dim), None
        if self._may_fit(case):
            try:
                with overridden(backend=self.backend):
                    found = list(self._rows(dim, case))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            self.adapter.release()
        (self.probes if probe else self.rows).extend(found or [Row(dim, case, name) for name in LAYERS])

    def _rows(self, dim: int, case: Case) -> Iterator[Row]:
        flat = _flat(case)
        x, b = flat.draw(self.device)
        operands = x.view(case.batch, case.m, case.k), b.mT
        cache: Cache = "cold" if self.flush_bytes else "warm"
        stopwatch = Stopwatch(operands, self.device, cache, clock=self.clock, flush_bytes=self.flush_bytes)
        calls = {name: self._layers(name, [weight for _, weight in stopwatch.sets]) for name in LAYERS}

        # A grid that takes in the edges: all of it in float64 would run out of memory before the layer did.
        rows, cols = (torch.arange(_CHECKED) * (size - 1) // (_CHECKED - 1) for size in (flat.m, flat.n))
        exact = flat.exact([x[rows].cpu(), b[:, cols].cpu()])
        for name, call in calls.items():
            flat.check(call(*operands).view(flat.m, flat.n)[rows[:, None], cols].cpu(), exact, name)

        plans = {"pytorch": Plan(VENDOR, ""), "gemmery": current_options().plan(flat.problem, self.gpu)}
        background.wait()
        for name, time in stopwatch.measure(calls, self.warmups, **effort(self.samples)).items():
            self.audit(flat, plans[name], time)
            yield Row(dim, case, name, self.kernel(plans[name]), time)

    def _layers(self, contender: str, weights: Sequence[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        """A function of an input and a weight, which calls the layer that holds this weight."""

        def holding(weight: Tensor) -> Any:
            layer = LAYERS[contender](weight.shape[1], weight.shape[0], bias=False, device="meta").eval()
            layer.weight = nn.Parameter(weight, requires_grad=False)
            return self.optimized(layer) if contender == "pytorch" else layer

        layers = {id(weight): holding(weight) for weight in weights}
        return lambda x, weight: layers[id(weight)](x)

    def cliffs(self, contender: str) -> list[cliffs.Cliff]:
        timed = {
            row.dim: cliffs.Timed(row.flops, row.time)
            for row in self.rows + self.probes
            if row.contender == contender and row.time
        }
        return cliffs.find({row.dim for row in self.rows}, timed)

    @property
    def subject(self) -> str:
        varied = " = ".join(name.upper() for name in "mnk" if name not in self.held)
        fixed = [f"{name.upper()} = {size}" for name, size in self.held.items()]
        batch = [f"batch {self.batch}"] * (self.batch > 1)
        return ", ".join((f"nn.Linear in {self.dtype}", f"{varied} = dim", *fixed, *batch))

    def as_json(self) -> dict[str, Any]:
        settings = ("warmups", "samples", "flush_bytes", "optimize_xpu")
        return super().as_json() | {
            "command": "sweep",
            "subject": self.subject,
            "settings": {key: getattr(self, key) for key in settings},
            "cliffs": [{"contender": name, **x._asdict()} for name in LAYERS for x in self.cliffs(name)],
            "rows": [row.as_json() for row in self.rows],
            "probes": [row.as_json() for row in self.probes],
        }
