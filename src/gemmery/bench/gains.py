"""What a program gained under `gemmery run`, measured after it has ended, and what would help it most."""

import gc
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gemmery.bench.cases import Case
from gemmery.integration.ledger import Entry, Ledger, Origin
from gemmery.integration.script import INTERRUPTED
from gemmery.ops.options import Options, Using
from gemmery.planner import VENDOR
from gemmery.runtime import guards
from gemmery.runtime.adapters import adapter_of, out_of_memory
from gemmery.runtime.timer import Stopwatch

_BUDGET_S = 3.0
_LONGEST_US = 50_000  # timing a longer GEMM, and PyTorch's slower one, would overrun the budget
_LEAST_METERED_S = 2.0  # NVML averages over up to a second
_HOST_BOUND = 0.5  # of the time, with the GPU busy


def _saved_us(origin: Origin) -> float:
    """By one call, on random operands."""
    case, adapter = Case.of(origin.product), adapter_of(origin.device)
    # gemmery is still enabled, for the program's other threads, and must not take PyTorch's side too.
    with Using(Options(VENDOR)), warnings.catch_warnings(action="ignore"):
        adapter.release()
        contenders = {"pytorch": case.vendor, "gemmery": case.under(**origin.options._asdict())}
        stopwatch = Stopwatch(case.draw(origin.device), origin.device)
        times = stopwatch.measure(contenders, warmup=1, samples=5, sample_us=1000, patience_s=0.2, rest=True)
    return times["pytorch"].median_us - times["gemmery"].median_us


@dataclass
class Gains:
    entries: list[Entry]
    wall_s: float = 0.0
    metered_s: float = 0.0  # from the first GEMM on a GPU to the end; 0 if there was none
    gpu_busy: float | None = None  # during that time
    saved_s: float | None = None
    timed_calls: float = 0.0  # the share of gemmery's calls that `saved_s` covers
    timed_flops: float = 0.0  # and of their arithmetic
    obstacle: str | None = None  # to timing more of them

    @classmethod
    def of(cls, status: int, ledger: Ledger, start_s: float) -> "Gains":
        """Raises nothing, since the exit status is the program's."""
        gains = cls(ledger.entries, time.perf_counter() - start_s)
        if (meter := ledger.meter) is None:
            gains.obstacle = "no GEMM ran on a GPU"
            return gains
        try:
            # After a failure the GPU may wait for ever, as for another rank.
            if sound := status in (0, INTERRUPTED):
                adapter_of(meter.device).synchronize()
            end_s = time.perf_counter()
            gains.wall_s, gains.metered_s = end_s - start_s, end_s - ledger.metered_from_s
            gains.gpu_busy = meter.stop()
            if sound:
                gains._time_heaviest(meter.device)
            else:
                gains.obstacle = "the program failed"
        except (Exception, KeyboardInterrupt) as error:
            gains._note(error)
        return gains

    def _note(self, error: BaseException) -> None:
        first_line = str(error).partition("\n")[0] or type(error).__name__
        self.obstacle = "memory was short" if out_of_memory(error) else f"timing stopped ({first_line})"

    def _time_heaviest(self, device: torch.device) -> None:
        ours = [(x, x.origin) for x in self.entries if x.runner == "gemmery" and x.origin]
        ours = [(x, origin) for x, origin in ours if origin.device.type == device.type]
        if not ours:
            self.saved_s, self.timed_calls, self.timed_flops = 0.0, 1.0, 1.0
            return
        calls, flops = sum(x.calls for x, _ in ours), sum(x.flops for x, _ in ours)
        gc.collect()  # the program's tensors
        deadline_s = time.perf_counter() + _BUDGET_S
        for entry, origin in ours:
            if time.perf_counter() > deadline_s or (origin.plan.estimate_us or 0) > _LONGEST_US:
                self.obstacle = f"timing is limited to about {_BUDGET_S:g} s"
            elif origin.product.stand_in() != origin.product:
                self.obstacle = "some quantized operands cannot be made again"
            else:
                try:
                    self.saved_s = (self.saved_s or 0) + entry.calls * _saved_us(origin) / 1e6
                except Exception as error:  # the next may be smaller
                    self._note(error)
                else:
                    self.timed_calls += entry.calls / calls
                    self.timed_flops += entry.flops / flops

    def share(self, holds: Callable[[Entry], object]) -> float:
        """Of all the arithmetic."""
        return sum(x.flops for x in self.entries if holds(x)) / (sum(x.flops for x in self.entries) or 1)

    def _mostly_in(self, dtype: str, *precisions: str | None) -> bool:
        wanted = {(dtype, precision) for precision in precisions}
        return (
            self.share(lambda x: x.origin and (x.origin.product.dtype, x.origin.product.precision) in wanted)
            > 0.5
        )

    @property
    def advice(self) -> str | None:
        """The first that applies: a GPU that waits gains nothing from faster GEMMs."""
        if not self.entries:
            return None
        if self.share(lambda x: x.origin and x.origin.device.type == "cpu") > 0.5:
            return "move the GEMMs to a GPU, since most of their arithmetic ran on the CPU"
        if self.metered_s >= _LEAST_METERED_S and self.gpu_busy is not None and self.gpu_busy < _HOST_BOUND:
            if not guards.extension:
                return "build the native launcher, since the GPU mostly waited; `gemmery doctor` says how"
            return (
                "use larger batches, or CUDA graphs as in torch.compile(mode='reduce-overhead'), "
                "since the GPU mostly waited for the host"
            )
        if self.share(lambda x: x.origin and x.origin.plan.uncalibrated) > 0.5:
            return "run `gemmery calibrate`, since PyTorch kept most GEMMs for want of measurements"
        if self.share(lambda x: x.origin and x.origin.options.backend == VENDOR) > 0.5:
            return "use the backend 'auto', since 'vendor' leaves every GEMM to PyTorch"
        if (self.saved_s or 0) >= 0 and self._mostly_in("float32", None, "ieee"):
            return (
                "use bfloat16, as with torch.autocast, if its accuracy is enough; most GEMMs are in float32"
            )
        if self._mostly_in("float64", None):
            return "try --precision ozaki, which computes large float64 GEMMs on int8 tensor cores"
        return (
            "search for faster plans: record the GEMMs with gemmery.record(), and run `gemmery tune` on them"
        )

    def lines(self) -> list[str]:
        if self.gpu_busy is not None:
            busy = f"{self.gpu_busy:.0%} of the {self.metered_s:.1f} s since its first GEMM"
            busy += " (rough, in so short a time)" if self.metered_s < _LEAST_METERED_S else ""
        else:
            busy = f"unknown, since {'NVML does not report it here' if self.metered_s else self.obstacle}"
        if self.saved_s is None:
            saved = f"unknown, since {self.obstacle}"
        else:
            saved = f"{self.saved_s:.3g} s against PyTorch's kernels, on {self.timed_calls:.0%} of gemmery's "
            saved += f"calls and {self.timed_flops:.0%} of their arithmetic"
            saved += f"; {self.obstacle}" if self.obstacle else ""
        found = [f"Wall time: {self.wall_s:.2f} s.", f"GPU busy: {busy}.", f"GPU time saved: {saved}."]
        return [*found, f"To gain most, {self.advice}."] if self.advice else found
