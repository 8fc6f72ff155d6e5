"""Counts a program's GEMMs, with who ran each and why, for `gemmery run`."""

import threading
from dataclasses import dataclass
from typing import Any

from gemmery.ops import dispatch
from gemmery.ops.operation import Inputs, dtype_name
from gemmery.ops.product import Product
from gemmery.planner import VENDOR
from gemmery.values.problem import shape_text


@dataclass
class Entry:
    shape: str
    manner: str
    runner: str  # "gemmery" or "PyTorch"
    reason: str
    flops_each: int
    calls: int = 0

    @property
    def flops(self) -> int:
        return self.calls * self.flops_each


class Ledger:
    """Sees the calls that are prepared from now on. It does not see a CUDA graph's replays."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, ...], Entry] = {}
        self._lock = threading.Lock()
        dispatch.observer = self

    @property
    def entries(self) -> list[Entry]:
        """The most arithmetic first."""
        return sorted((x for x in list(self._entries.values()) if x.calls), key=lambda x: -x.flops)

    def _counting(self, entries: list[Entry], call: dispatch.Call) -> dispatch.Call:
        shared = [self._entries.setdefault((x.shape, x.manner, x.runner, x.reason), x) for x in entries]

        def counted(*args: Any) -> Any:
            with self._lock:
                for entry in shared:
                    entry.calls += 1
            return call(*args)

        return counted

    def chosen(self, choice: dispatch.Choice, call: dispatch.Call) -> dispatch.Call:
        runner = "PyTorch" if choice.plan.family == VENDOR else "gemmery"
        products = Product.all_of(choice.description) if choice.operation.IS_PRODUCT else []
        named = (x.canonical() for x in products if x.flops)
        entries = [Entry(x.shape, x.manner, runner, choice.plan.reason, x.flops) for x in named]
        return self._counting(entries, call)

    def refused(self, inputs: Inputs, refusal: Exception, call: dispatch.Call) -> dispatch.Call:
        a, b = inputs[:2]
        batch, m, k = (1, 1, *a.shape)[-3:]
        n = b.shape[-1] if b.ndim > 1 else 1
        reason = str(refusal).partition(": ")[2]
        shape, flops = shape_text(batch, m, n, k), 2 * batch * m * n * k
        return self._counting([Entry(shape, dtype_name(a.dtype), "PyTorch", reason, flops)], call)
