"""Checks and times gemmery's own kernels on this machine's GPU, for a report that its owner can send in."""

import datetime
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gemmery import planner
from gemmery.bench.cases import Case, parse_shape
from gemmery.bench.jobs import check_room
from gemmery.bench.results import Results, Row, case_json, tflops, time_json, versus_json
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.options import current_options
from gemmery.planner import policy, stored
from gemmery.runtime import device as devices
from gemmery.runtime import files
from gemmery.runtime.messages import cause
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.values.gpu import Gpu

DTYPES = ("int8", "float16", "float32")
LAYOUTS = ("nn", "nt")  # B plain and transposed


def _gpu(device: torch.device) -> Gpu:
    gpu = gpu_for(device, current_options().backend)
    if gpu is None:
        raise ValueError(
            "verify needs a GPU, and `gemmery doctor` tells why PyTorch sees none; "
            "`gemmery inspect` compiles for one that is not here"
            if devices.default().type == "cpu"
            else "verify needs a GPU, not the CPU"
        )
    return gpu


def _plans(case: Case, gpu: Gpu) -> list[planner.Plan]:
    """The default plan, then the model's best of each other family and size of AMD's instructions."""
    default = policy.untuned(case.problem, gpu, "own")
    if default.family == planner.VENDOR:
        raise ValueError(f"gemmery has no kernel for {case} on {gpu.name}: {default.reason}")
    kinds: dict[tuple[str, int], planner.Plan] = {}
    for plan in (default, *planner.ranking(case.problem, gpu)):
        kinds.setdefault((plan.family, plan.config.get("instruction", 0)), plan)
    return list(kinds.values())


def _complaint(error: Exception) -> str:
    return f"{type(error).__name__}: {cause(error, 2000)}"


@dataclass
class Report(Results):
    """Its file is written again at each step, since a fault on the GPU can end the process."""

    path: Path = Path()
    trials: list[tuple[Case, planner.Plan]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def start(cls, device: torch.device, shape: str, path: Path | None) -> "Report":
        """Raises ValueError, before anything runs, if the arguments are invalid."""
        sizes, gpu = parse_shape(shape), _gpu(device)
        path = path or Path(f"gemmery-{gpu.arch}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
        files.check_writable(path)
        files.check_distinct([path], stored.paths())
        if os.path.lexists(path):
            raise ValueError(f"{path} exists; give --file a new name")
        report = cls(device, path=path)
        for case in (Case("matmul", name, layout, *sizes) for name in DTYPES for layout in LAYOUTS):
            check_room(case, device)
            for i, plan in enumerate(_plans(case, gpu)):
                report.trials.append((case, plan))
                report.rows.append(case_json(case) | plan.as_json() | {"default": i == 0, "check": "not run"})
        if gpu is devices.INTERPRETER:
            report.warn("The kernels ran in Triton's interpreter, which says nothing about any GPU.")
        return report

    @property
    def passed(self) -> bool:
        return all(row["check"] == "passed" for row in self.rows)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"command": "verify", "passed": self.passed, "rows": self.rows}

    def save(self) -> None:
        files.write(self.path, json.dumps(self.as_json(), indent=1) + "\n")

    def run(self, index: int) -> None:
        """Fills in one row. Whatever goes wrong is part of the report, and the other rows go on."""
        row = self.rows[index]
        row["check"] = "started"
        self.save()
        try:
            self._fill(row, *self.trials[index])
        except Exception as error:
            if row["check"] == "passed":
                self.warn(f"{self.trials[index][0]} could not be timed. {_complaint(error)}")
            else:
                row |= {"check": "failed", "failure": _complaint(error)}
        self.save()

    def _fill(self, row: Row, case: Case, plan: planner.Plan) -> None:
        operands, calls = case.draw(self.device), {"gemmery": case.pinned(plan)}
        exact = case.exact([x.cpu() for x in operands])  # on the CPU, so that no GPU library is trusted
        result = calls["gemmery"](*operands).cpu()
        case.check(result, exact, self.kernel(plan))
        row |= {"check": "passed", "error": case.error(result, exact)}

        try:
            case.check(case.vendor(*operands).cpu(), exact, self.vendor)
            calls["vendor"] = case.vendor
        except (RuntimeError, ValueError, ArithmeticError) as error:
            self.note(f"{self.vendor} gives no baseline for {case}. {_complaint(error)[:200]}")
        times = Stopwatch(operands, self.device).measure(calls, **effort(None))
        ours, theirs = times["gemmery"], times.get("vendor")
        self.audit(case, plan, ours)
        row |= time_json(ours) | versus_json(ours, theirs)
        row |= {"tflops": tflops(case, ours), "vendor": theirs and time_json(theirs)}
