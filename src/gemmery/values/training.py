"""A layer with an activation or a gate, in training. `pre` is a pre-activation, as large as the output."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gemmery.values.operand import Operand
from gemmery.values.problem import GatedGemm, Problem


@dataclass(frozen=True, kw_only=True)
class TrainingGemm(Problem):
    ROLES: ClassVar[tuple[str, ...]]  # that it may have, in a launch's order
    OUTPUTS: ClassVar[tuple[str, ...]]

    pre: Operand
    pre2: Operand | None = None  # what a gate multiplies the activation by

    @cached_property
    def operands(self) -> dict[str, Operand]:
        found = {role: getattr(self.epilogue if role == "bias" else self, role, None) for role in self.ROLES}
        return {role: x for role, x in found.items() if x}

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(role for role in self.OUTPUTS if role in self.operands)


@dataclass(frozen=True, kw_only=True)
class KeepingGemm(TrainingGemm):
    """activation(pre), where pre = a @ b + bias is written too."""

    op = "keeping"
    ROLES, OUTPUTS = ("a", "b", "out", "b2", "bias", "pre", "pre2"), ("out", "pre", "pre2")


@dataclass(frozen=True, kw_only=True)
class KeepingGatedGemm(KeepingGemm, GatedGemm):
    """activation(pre) * pre2, where pre = a @ b and pre2 = a @ b2 are written too."""

    op = "keeping_gated"


@dataclass(frozen=True, kw_only=True)
class BackpropagatingGemm(TrainingGemm):
    """The gradients of `pre` and of any `pre2`, if a @ b is that of the layer's output."""

    op = "backpropagating"
    ROLES, OUTPUTS = ("a", "b", "out", "pre", "pre2", "out2"), ("out", "out2")

    out2: Operand | None = None
