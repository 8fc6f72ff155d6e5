"""What `accelerate` tells its caller: who will run each layer's GEMM, and which GEMMs it misses."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.integration import classes
from gemmery.integration.checks import is_by_columns
from gemmery.integration.fusion import Step
from gemmery.integration.modules import Projection
from gemmery.ops import dispatch
from gemmery.ops.operation import Operation, Settings
from gemmery.planner import VENDOR

_ROWS = (1, 16, 256, 4096)
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_BY_PYTORCH = "but PyTorch runs its GEMM"
_ELSEWHERE = "gemmery.enable() reaches its GEMMs"
_UNCALLED = "its parent multiplies its weight without calling it; " + _ELSEWHERE
# These have parameters of two or more dimensions, but no GEMM that gemmery could take.
_OTHER_WORK = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm, nn.RMSNorm, Projection)


def _any_of(parts: Sequence[str]) -> str:
    """One name, or several indices as a shell would write them."""
    if len(set(parts)) == 1:
        return parts[0]
    first, *_, last = indices = sorted({*map(int, parts)})
    return f"{{{first}..{last}}}" if last - first < len(indices) else f"{{{','.join(map(str, indices))}}}"


@dataclass(frozen=True)
class Change:
    """What `accelerate` did with the modules `names`, which differ only in indices. `name` is the first."""

    name: str
    changed: bool
    reason: str
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = zip(*(name.split(".") for name in self.names or [self.name]), strict=True)
        pattern = ".".join(map(_any_of, parts)) or "(the model)"
        count = f" ({len(self.names)} modules)" if len(self.names) > 1 else ""
        return f"{pattern}{count}: {'changed' if self.changed else 'left alone'}, {self.reason}"


class Summary(Change):
    """The last that a report is given. It has no `names`."""

    def __str__(self) -> str:
        return self.reason


def is_sharded(x: Tensor) -> bool:
    return type(x).__name__ == "DTensor"


def _who_runs(
    n: int, k: int, by_columns: bool, dtype: torch.dtype, device: torch.device, biased: bool
) -> str:
    if device.type == "meta":
        return "its weight is not loaded, so who runs its GEMM is decided at each call"
    blank, plans = functools.partial(torch.empty, dtype=dtype, device="meta"), {}
    for rows in _ROWS:
        weight, bias = blank(k, n).t() if by_columns else blank(n, k), blank(n) if biased else None
        call = Operation.of(Settings("linear"), (blank(rows, k), weight, None, None, None, None, bias))
        call.device = device
        plans[rows] = dispatch.choose(call).plan
    ours = [str(rows) for rows, plan in plans.items() if plan.family != VENDOR or plan.if_eager]
    if len(ours) == len(plans):
        return "its GEMM runs through gemmery"
    if not ours:
        return f"{_BY_PYTORCH}: {plans[_ROWS[-1]].reason}"
    theirs = [str(rows) for rows in plans if str(rows) not in ours]
    return f"gemmery runs its GEMM at M = {', '.join(ours)}, and PyTorch at M = {', '.join(theirs)}"


class Reporter:
    def __init__(self, model: nn.Module, report: Callable[[Change], Any] | None) -> None:
        self._model, self._report, self._who_runs = model, report, functools.cache(_who_runs)
        self._groups: dict[tuple[str, bool, str], list[str]] = {}

    def _parent(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def tell(self, name: str, changed: bool, reason: str) -> None:
        if self._report:
            self._groups.setdefault((_INDEX.sub("*", name), changed, reason), []).append(name)

    def finish(self) -> None:
        if self._report is None:
            return
        changes = [
            Change(x[0], changed, reason, tuple(x)) for (_, changed, reason), x in self._groups.items()
        ]
        changed = {name for x in changes if x.changed for name in x.names}
        left = {name for x in changes for name in x.names} - changed
        summary = f"Modules changed: {len(changed)}. Left alone: {len(left)}."
        if idle := sum(len(x.names) for x in changes if x.reason.startswith(_BY_PYTORCH)):
            summary += f" PyTorch still runs the GEMMs of {idle} of the changed ones."
        for change in (*changes, Summary("", bool(changed), summary)):
            self._report(change)

    def tried(self, name: str, obstacle: str | None, change: str) -> None:
        self.tell(name, obstacle is None, obstacle or change)

    def changed(self, name: str, layer: Any) -> None:
        if self._report is None:  # planning its GEMM takes time
            return
        weight = layer.weight
        n, k = weight.shape[::-1] if is_by_columns(layer) else weight.shape
        reason = self._who_runs(
            n, k, is_by_columns(layer), weight.dtype, weight.device, layer.bias is not None
        )
        if is_sharded(weight):
            reason += ", while its weight is gathered"
        if isinstance(self._parent(name), nn.TransformerEncoderLayer):
            reason += "; its parent's fast path for inference does not call it"
        self.tell(name, True, reason)

    def left_alone(self, name: str, obstacle: str) -> None:
        self.tell(
            name, False, _UNCALLED if isinstance(self._parent(name), nn.MultiheadAttention) else obstacle
        )

    def passed_over(self, name: str, module: nn.Module) -> None:
        if self._report is None or issubclass(classes.kind_of(module), _OTHER_WORK):
            return
        own = module.named_parameters(recurse=False)
        if names := " and ".join(key for key, x in own if x.ndim > 1 and min(x.shape) > 1):
            self.tell(name, False, f"it is no linear layer, and may multiply by its {names}; {_ELSEWHERE}")

    def fused(self, name: str, steps: Sequence[Step]) -> None:
        calls = (f"{x.activation}({x.child})" + (f" * {x.up}" if x.up else "") for x in steps if x.activation)
        self.tell(name, True, f"it fuses {' and '.join(calls)}")
