"""From the flags of `bench` to the GEMMs that it times."""

from typing import NamedTuple

import torch

from gemmery.bench.cases import Case, CaseFlags, parse_shape
from gemmery.bench.results import Results
from gemmery.runtime.adapters import adapter_of
from gemmery.values import dtypes
from gemmery.workloads import models
from gemmery.workloads.workload import GROUPED, Row, timing_note

_DEFAULT_SIZES = {"gpu": "256,1024,4096,16x4096x4096,4095", "cpu": "64,256,512"}
_DEFAULT_TOKENS = 4096
_CPU_TOKENS = 32  # the most that a CPU gets unless the number of samples is given


class Job(NamedTuple):
    name: str  # empty unless the case comes from a model
    calls: int
    case: Case


def jobs_from(
    report: Results,
    flags: CaseFlags,
    sizes: str | None,
    model: str | None,
    tokens: int | None,
    iters: int | None,
) -> list[Job]:
    """What the command's flags ask for. Raises ValueError, before anything runs, if the flags are invalid."""
    if sizes is not None and model is not None:
        raise ValueError("give --sizes or --model, not both")
    if tokens is not None and model is None:
        raise ValueError("--tokens goes with --model")
    if on_cpu := report.device.type == "cpu":  # many have no fast 16-bit arithmetic
        flags = flags._replace(default_dtype="float32")
    if model is None:
        sizes = _DEFAULT_SIZES["cpu" if on_cpu else "gpu"] if sizes is None else sizes
        found = [Job("", 1, flags.case(*parse_shape(size))) for size in sizes.split(",")]
    else:
        tokens = tokens or _DEFAULT_TOKENS
        if on_cpu and iters is None and tokens > _CPU_TOKENS:
            report.note(
                f"These are {_CPU_TOKENS} tokens: a CPU takes many minutes over {tokens}. "
                "To time those, give --iters."
            )
            tokens = _CPU_TOKENS
        rows, workload = models.merged_rows(model, tokens, flags.dtype and dtypes.parse(flags.dtype))
        found = [_job(row, flags, report) for row in rows]
        report.inputs += workload.files
        report.note(*workload.omissions, *workload.notes)
    for job in found:
        check_room(job.case, report.device)
    return found


def _job(row: Row, flags: CaseFlags, report: Results) -> Job:
    """A model's row as the flags ask. It stays grouped and quantized if they ask for a plain GEMM."""
    asked = flags.case(1, *row.product[2:5])
    own = row.product._replace(dtype=asked.dtype, layout=asked.layout, precision=asked.precision, epilogue=())
    plain = asked.op == "matmul" and asked.dtype in own.operation.DTYPES and asked.layout[0] == "n"
    timed = own.stand_in() if plain else own.unquantized()
    if note := timing_note(own, timed):
        report.note(note)
    if plain and (timed.weights or timed.kind == GROUPED):
        return Job(row.name, row.calls, Case.of(timed.canonical()))
    row = models.ungrouped(row) if own.kind == GROUPED else row
    return Job(row.name, row.calls * row.product.sides, flags.case(*row.product[1:5]))


def check_room(case: Case, device: torch.device) -> None:
    memory_bytes = adapter_of(device).room_bytes()
    if case.needed_bytes > memory_bytes:
        raise ValueError(
            f"{case.shape} needs about {case.needed_bytes / 2**30:,.0f} GiB, "
            f"and {device} has {memory_bytes / 2**30:.0f}"
        )
    case.check_dtypes()
