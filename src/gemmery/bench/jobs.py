"""From the flags of `bench` to the GEMMs that it times."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gemmery.bench.cases import Case, parse_shape
from gemmery.bench.results import Results
from gemmery.ops.options import BACKENDS, check_choice, current_options
from gemmery.runtime.adapters import adapter_of
from gemmery.values import dtypes
from gemmery.workloads import models
from gemmery.workloads.workload import GROUPED, Row, timing_note

_DEFAULT_SIZES = {"gpu": "256,1024,4096,16x4096x4096,4095", "cpu": "64,256,512"}
_DEFAULT_TOKENS = 4096
_CPU_TOKENS = 32  # the most that a CPU gets unless the number of samples is given


@dataclass(frozen=True)
class Job:
    name: str  # empty unless the case comes from a model
    calls: int
    case: Case


def jobs_from(
    report: Results,
    *,
    sizes: str | None,
    model: str | None,
    tokens: int | None,
    op: str,
    dtype: str | None,
    layout: str,
    precision: str | None,
    samples: int | None,
) -> list[Job]:
    """What the command's flags ask for. Raises ValueError, before anything runs, if the flags are invalid."""
    check_choice("GEMMERY_BACKEND", current_options().backend, BACKENDS)
    device = report.device
    if sizes is not None and model is not None:
        raise ValueError("give --sizes or --model, not both")
    if tokens is not None and model is None:
        raise ValueError("--tokens goes with --model")
    if model is not None:
        tokens = tokens or _DEFAULT_TOKENS
        if device.type == "cpu" and samples is None and tokens > _CPU_TOKENS:
            report.note(
                f"These are {_CPU_TOKENS} tokens: a CPU takes many minutes over {tokens}. "
                "To time those, give --iters."
            )
            tokens = _CPU_TOKENS
    # Many processors have no fast 16-bit arithmetic.
    name = (
        dtypes.implied(precision, "float32" if device.type == "cpu" else "bfloat16")
        if dtype is None
        else dtypes.parse(dtype)
    )

    def case(batch: int, m: int, n: int, k: int) -> Case:
        return Case(op.lower(), name, layout.lower(), batch, m, n, k, precision and precision.lower())

    if model is not None and tokens is not None:
        rows, workload = models.merged_rows(model, tokens, dtype and name)
        found = [_job(row, case, report) for row in rows]
        report.inputs += workload.files
        for note in (*workload.omissions, *workload.notes):
            report.note(note)
    else:
        sizes = _DEFAULT_SIZES["cpu" if device.type == "cpu" else "gpu"] if sizes is None else sizes
        found = [Job("", 1, case(*parse_shape(size))) for size in sizes.split(",")]
    for job in found:
        check_room(job.case, device)
    return found


def _job(row: Row, case: Callable[..., Case], report: Results) -> Job:
    """A model's row as the flags ask. It stays grouped and quantized if they ask for a plain GEMM."""
    asked = case(1, *row.product[2:5])
    own = row.product._replace(dtype=asked.dtype, layout=asked.layout, precision=asked.precision, epilogue=())
    plain = asked.op == "matmul" and asked.dtype in own.operation.DTYPES and asked.layout[0] == "n"
    timed = own.stand_in() if plain else own.unquantized()
    if note := timing_note(own, timed):
        report.note(note)
    if plain and (timed.weights or timed.kind == GROUPED):
        return Job(row.name, row.calls, Case.of(timed.canonical()))
    row = models.ungrouped(row) if own.kind == GROUPED else row
    return Job(row.name, row.calls * row.product.sides, case(*row.product[1:5]))


def check_room(case: Case, device: torch.device) -> None:
    memory_bytes = adapter_of(device).room_bytes()
    if case.needed_bytes > memory_bytes:
        raise ValueError(
            f"{case.shape} needs about {case.needed_bytes / 2**30:,.0f} GiB, "
            f"and {device} has {memory_bytes / 2**30:.0f}"
        )
    case.check_dtypes()
