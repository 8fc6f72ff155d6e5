"""A roofline from this device's own measurements: its fastest large GEMM, and its memory's bandwidth."""

from typing import Any

import torch

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.results import Results, if_out_of_memory, tflops, time_json
from gemmery.runtime.adapters import adapter_of
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.values import dtypes
from gemmery.values.measurement import Measurement
from gemmery.values.problem import Problem

_STREAM_BYTES = 1 << 30  # far more than any cache
_LOAD_S = 2.5  # an H200's clock takes over a second to settle


def _fastest_stream(device: torch.device) -> tuple[int, Measurement]:
    """Reading, or copying from one half to the other: both move all the bytes once."""
    halves = torch.rand(2, min(_STREAM_BYTES, adapter_of(device).room_bytes() // 8) // 8, device=device)
    streams = {"read": lambda x: x.sum(), "copy": lambda x: x[1].copy_(x[0])}
    times = Stopwatch((halves,), device, "warm").measure(streams, warmup=1, **effort(8))
    return halves.nbytes, min(times.values(), key=lambda time: time.median_us)


def _fastest_gemm(cube: Case, results: Results) -> tuple[str, Measurement, Measurement]:
    """The faster of PyTorch's kernel and gemmery's, with its burst and sustained times."""
    operands, vendor = cube.draw(results.device), planner.Plan(planner.VENDOR, "")
    calls = {results.vendor: results.vendor_call(cube, operands) or cube.pinned(vendor)}
    if results.gpu and (own := planner.own_plan(cube.problem, results.gpu)):
        calls[results.kernel(own)] = cube.pinned(own)
    stopwatch = Stopwatch(operands, results.device, "warm")
    bursts = stopwatch.measure(calls, **effort())
    kernel = min(bursts, key=lambda name: bursts[name].mean_us)
    return kernel, bursts[kernel], stopwatch.sustained(calls[kernel], _LOAD_S)


def measure(like: Case, results: Results) -> dict[str, Any]:
    """For the dtype and precision of `like`."""
    size = 1024 if results.gpu is None else 8192 if dtypes.BYTES[like.dtype] <= 2 else 4096
    cube = Case("matmul", like.dtype, "nt", 1, size, size, size, like.precision)
    with if_out_of_memory(f"--roofline needs about 1 GiB of free memory on {results.device}"):
        kernel, burst, sustained = _fastest_gemm(cube, results)
        stream_bytes, stream = _fastest_stream(results.device)
    return {
        "product": str(cube),
        "peak_tflops": max(tflops(cube, burst), tflops(cube, sustained)),
        "burst_tflops": tflops(cube, burst),
        "sustained_tflops": tflops(cube, sustained),
        "gb_per_s": stream_bytes / stream.median_us / 1e3,
        "kernel": kernel,
        "stream_bytes": stream_bytes,
        "stream": time_json(stream),
        "burst": time_json(burst),
        "sustained": time_json(sustained),
    }


def place(roof: dict[str, Any], problem: Problem, time: Measurement) -> dict[str, Any]:
    """Where a result lies under the roof, if each operand crosses the memory bus once."""
    floor_us, bottleneck = max(
        (problem.flops / roof["peak_tflops"] / 1e6, "arithmetic"),
        (problem.total_bytes / roof["gb_per_s"] / 1e3, "memory"),
    )
    intensity = problem.flops / problem.total_bytes
    return {"flops_per_byte": intensity, "bottleneck": bottleneck, "roof_share": floor_us / time.mean_us}
