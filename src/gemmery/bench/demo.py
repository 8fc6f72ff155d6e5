"""A first run: the GEMMs of a language model's layers, for decoding and prompts, in 16 bits and in 4."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gemmery.bench.cases import Case
from gemmery.bench.contenders import Report
from gemmery.bench.jobs import Job
from gemmery.ops.options import current_options
from gemmery.planner import Plan, ahead
from gemmery.values.target import example_gpu
from gemmery.workloads import models

MODEL, SCHEME = "llama-3.1-8b", "int4"
REFERENCE_GPU = example_gpu("sm_90")  # whose limits stand in for times where there is no GPU
_TOKENS = {"Decode, batch 1": 1, "Decode, batch 16": 16, "Prompt of 256": 256, "Prompt of 2048": 2048}


class Step(NamedTuple):
    """One forward pass, without the head, which a prompt runs for its last token alone."""

    name: str
    plain: list[Job]
    quantized: list[Job]

    @classmethod
    def of(cls, name: str, tokens: int) -> "Step":
        rows = [row for row in models.merged_rows(MODEL, tokens)[0] if row.name != "head"]

        def jobs(op: str) -> list[Job]:
            return [Job(row.name, row.calls, Case(op, "bfloat16", "nt", *row.product[1:5])) for row in rows]

        return cls(name, jobs("matmul"), jobs(SCHEME))


def _limit(jobs: Sequence[Job]) -> dict[str, Any]:
    """The least time at the reference GPU's rated peaks, and which of them sets it."""
    size_bytes = sum(job.calls * job.case.problem.total_bytes for job in jobs)
    flops = sum(job.calls * job.case.problem.flops for job in jobs)
    time_us, bottleneck = max(
        (size_bytes / REFERENCE_GPU.dram_bytes_per_us, "memory"),
        (flops / REFERENCE_GPU.flops_per_us("float16"), "tensor cores"),
    )
    return {"time_ms": time_us / 1e3, "bottleneck": bottleneck}


@dataclass(kw_only=True)
class Demo(Report):
    """`bench`, with PyTorch's 16-bit GEMM as the only baseline."""

    warmup: int = 3
    samples: int | None = 10
    tuned: bool = False
    sustain_s: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.steps = [Step.of(*entry) for entry in _TOKENS.items()]

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def start(self) -> list[Job]:
        """The jobs to run, whose kernels compile meanwhile. A CPU gets none: PyTorch would race itself."""
        if not self.on_gpu:
            return []
        jobs = [job for step in self.steps for job in step.plain + step.quantized]
        if self.gpu:
            ahead.compile_soon([job.case.problem for job in jobs], self.gpu, current_options().backend)
        return jobs

    def _plans(self, case: Case) -> Iterator[tuple[str, Plan]]:
        return ((name, plan) for name, plan in super()._plans(case) if name != "portable")

    def vendor_call(self, case: Case, operands: Sequence[Tensor]) -> Callable[..., Any] | None:
        return None if case.product.weights else super().vendor_call(case, operands)

    def _total_ms(self, jobs: Sequence[Job], contender: str) -> float | None:
        times = [rows.get(contender) for job, rows in self.timed if job in jobs]
        found = [row["count"] * row["median_ms"] for row in times if row]
        return sum(found) if len(found) == len(jobs) else None

    def as_json(self) -> dict[str, Any]:
        steps = [
            {
                "name": name,
                "vendor_ms": self._total_ms(plain, "pytorch"),
                "gemmery_ms": self._total_ms(plain, "gemmery"),
                "quantized_ms": self._total_ms(quantized, "gemmery"),
                "limit": _limit(plain),
                "quantized_limit": _limit(quantized),
            }
            for name, plain, quantized in self.steps
        ]
        about = {"model": MODEL, "weights": SCHEME, "limits_of": REFERENCE_GPU.name}
        return super().as_json() | {"command": "demo", **about, "steps": steps}
