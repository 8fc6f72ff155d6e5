"""A roofline from this device's own measurements: its fastest large GEMM, and its memory's bandwidth."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.results import Results, time_json
from gemmery.runtime.adapters import adapter_of, out_of_memory
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.values import dtypes
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

_STREAM_BYTES = 1 << 30  # far more than any cache
_LOAD_S = 2.5  # an H200's clock takes over a second to settle


class Place(NamedTuple):
    flops_per_byte: float  # if each operand crosses the memory bus once
    bottleneck: str  # "memory" or "arithmetic"
    roof_share: float


@dataclass(frozen=True)
class Roofline:
    cube: Case
    kernel: str  # the fastest on it
    burst: Measurement
    sustained: Measurement
    stream_bytes: int
    stream: Measurement

    @property
    def burst_tflops(self) -> float:
        return self.cube.problem.flops / self.burst.mean_us / 1e6

    @property
    def sustained_tflops(self) -> float:
        return self.cube.problem.flops / self.sustained.mean_us / 1e6

    @property
    def peak_tflops(self) -> float:
        return max(self.burst_tflops, self.sustained_tflops)

    @property
    def gb_per_s(self) -> float:
        return self.stream_bytes / self.stream.median_us / 1e3

    def place(self, problem: Problem, time: Measurement) -> Place:
        floor_us, bottleneck = max(
            (problem.flops / self.peak_tflops / 1e6, "arithmetic"),
            (problem.total_bytes / self.gb_per_s / 1e3, "memory"),
        )
        return Place(problem.flops / problem.total_bytes, bottleneck, floor_us / time.mean_us)

    def as_json(self) -> dict[str, Any]:
        figures = ("peak_tflops", "burst_tflops", "sustained_tflops", "gb_per_s", "kernel", "stream_bytes")
        times = {"stream": self.stream, "burst": self.burst, "sustained": self.sustained}
        return {
            "product": str(self.cube),
            **{key: getattr(self, key) for key in figures},
            **{name: time_json(time) for name, time in times.items()},
        }


def _fastest_stream(device: torch.device) -> tuple[int, Measurement]:
    """Reading, or copying from one half to the other: both move all the bytes once."""
    halves = torch.rand(2, min(_STREAM_BYTES, adapter_of(device).room_bytes() // 8) // 8, device=device)
    streams = {"read": lambda x: x.sum(), "copy": lambda x: x[1].copy_(x[0])}
    times = Stopwatch((halves,), device, "warm").measure(streams, warmup=1, **effort(8))
    return halves.nbytes, min(times.values(), key=lambda time: time.median_us)


def _fastest_product(cube: Case, results: Results) -> tuple[str, Measurement, Measurement]:
    """The faster of PyTorch's kernel and gemmery's, with its burst and sustained times."""
    operands, vendor = cube.draw(results.device), planner.Plan(planner.VENDOR, "")
    calls = {results.vendor: results.vendor_call(cube, operands) or cube.pinned(vendor)}
    if results.gpu and (own := planner.own_plan(cube.problem, results.gpu)):
        calls[results.kernel(own)] = cube.pinned(own)
    stopwatch = Stopwatch(operands, results.device, "warm")
    bursts = stopwatch.measure(calls, **effort())
    kernel = min(bursts, key=lambda name: bursts[name].mean_us)
    return kernel, bursts[kernel], stopwatch.sustained(calls[kernel], _LOAD_S)


def measure(like: Case, results: Results) -> Roofline:
    """For the dtype and precision of `like`."""
    size = 1024 if results.gpu is None else 8192 if dtypes.BYTES[like.dtype] <= 2 else 4096
    cube = replace(like, op="matmul", layout="nt", batch=1, m=size, n=size, k=size)
    try:
        return Roofline(cube, *_fastest_product(cube, results), *_fastest_stream(results.device))
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise ValueError(f"--roofline needs about 1 GiB of free memory on {results.device}") from None
