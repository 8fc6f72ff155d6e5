"""Counts a program's GEMMs, with who ran each and why, for `gemmery run`."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gemmery.ops import dispatch
from gemmery.ops.operation import Description, Inputs, dtype_name
from gemmery.ops.options import Options, current_options
from gemmery.ops.product import OPERATIONS, Product
from gemmery.planner import VENDOR, Plan
from gemmery.runtime.sensors import BusyMeter
from gemmery.values.problem import shape_text


class Origin(NamedTuple):
    """What it takes to make a call again."""

    product: Product
    device: torch.device
    options: Options
    plan: Plan


@dataclass
class Entry:
    shape: str
    manner: str
    runner: str  # "gemmery" or "PyTorch"
    reason: str
    flops_each: int
    origin: Origin | None = None  # None if gemmery has no such GEMM
    calls: int = 0

    @property
    def flops(self) -> int:
        return self.calls * self.flops_each


class Ledger:
    """Sees the calls that are prepared from now on. It does not see a CUDA graph's replays."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], Entry] = {}
        self._lock = threading.Lock()
        self.meter: BusyMeter | None = None  # of the first GPU to run a GEMM, from then on
        self.metered_from_s = 0.0
        dispatch.observer = self

    @property
    def entries(self) -> list[Entry]:
        """Copies, the most arithmetic first."""
        return sorted((replace(x) for x in list(self._entries.values()) if x.calls), key=lambda x: -x.flops)

    def _counting(self, entries: list[Entry], device: torch.device, call: dispatch.Call) -> dispatch.Call:
        shared = [
            self._entries.setdefault((x.shape, x.manner, x.runner, x.reason, device), x) for x in entries
        ]
        with self._lock:
            if self.meter is None and device.type in ("cuda", "xpu"):
                self.meter, self.metered_from_s = BusyMeter(device), time.perf_counter()

        def counted(*args: Any) -> Any:
            with self._lock:
                for entry in shared:
                    entry.calls += 1
            return call(*args)

        return counted

    def chosen(self, choice: dispatch.Choice, call: dispatch.Call) -> dispatch.Call:
        return self.planned(choice.description, choice.operation.device, choice.plan, call)

    def planned(
        self, description: Description, device: torch.device, plan: Plan, call: dispatch.Call
    ) -> dispatch.Call:
        if not OPERATIONS[description.problem.op].IS_PRODUCT:
            return call
        runner, entries = "PyTorch" if plan.family == VENDOR else "gemmery", []
        for x in (x.canonical() for x in description.products() if x.flops):
            origin = Origin(x, device, current_options(), plan)
            entries.append(Entry(x.shape, x.manner, runner, plan.reason, x.flops, origin))
        return self._counting(entries, device, call)

    def refused(self, inputs: Inputs, refusal: Exception, call: dispatch.Call) -> dispatch.Call:
        a, b = inputs[:2]
        batch, m, k = (1, 1, *a.shape)[-3:]
        n = b.shape[-1] if b.ndim > 1 else 1
        reason = str(refusal).partition(": ")[2]
        shape, flops = shape_text(batch, m, n, k), 2 * batch * m * n * k
        return self._counting([Entry(shape, dtype_name(a.dtype), "PyTorch", reason, flops)], a.device, call)
