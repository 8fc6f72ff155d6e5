"""Problems whose rows come in groups of sizes that only the device knows."""

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gemmery.values import formula
from gemmery.values.activations import activated
from gemmery.values.expression import Expr
from gemmery.values.formula import ACC, ACC2, Formula
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.quantized import QuantizedGemm
from gemmery.values.space import ceil_div

# For each axis that may be cut into groups, the operand that has a matrix for each group.
STACKED = {"m": "b", "n": "a", "k": "out"}
_GATE, _UP, _SCALE = map(Expr, ("gate", "up", "scale"))
_STORED = "b", "scales", "scales_n", "bias"  # of each expert
_INDICES = Operand("int32", 0, 0, 1)


@functools.cache
def weighted_gate(activation: str | None) -> Formula:
    """An expert's hidden row, times the router's weight for it."""
    return Formula.of(activated(activation, _GATE, _UP) * _SCALE)


@functools.cache
def weighted_gate_gradients(activation: str | None) -> Formula:
    """From `grad`: the gradients of the gate and up, and the terms whose row sums are the scale's."""
    return Formula(formula.gradients(*weighted_gate(activation).outputs, Expr("grad"), _GATE, _UP, _SCALE))


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Problem):
    """a @ b + bias in `batch` groups, which split the axis `jagged`. Its size counts all of them.

    A group ends at the largest of `offs` up to its own, kept within the axis, so any offsets are safe.
    """

    op = "grouped"

    jagged: str
    offs: Operand

    def __post_init__(self) -> None:
        if self.jagged not in STACKED:
            raise ValueError(f"unknown axis {self.jagged!r}")

    @property
    def total(self) -> int:
        return getattr(self, self.jagged)

    @property
    def mean_sizes(self) -> tuple[int, int, int]:
        """m, n and k of an average group."""
        sizes = {"m": self.m, "n": self.n, "k": self.k, self.jagged: ceil_div(self.total, self.batch or 1)}
        return sizes["m"], sizes["n"], sizes["k"]

    @property
    def busy_groups(self) -> float:
        """How many groups are expected not to be empty."""
        return self.batch * -math.expm1(-self.total / self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def shape(self, role: str) -> tuple[int, int, int]:
        if role == "offs":
            return 1, 1, self.batch
        if role == "bias":
            return self.batch, self.m, self.n
        return self.batch if role == STACKED[self.jagged] else 1, *super().shape(role)[1:]

    def size_bytes(self, role: str) -> int:
        """The least that is touched: if one group has every row, the others' weights are not read."""
        whole = super().size_bytes(role)
        unread = role == STACKED[self.jagged] != "out" and self.operands[role].batch_stride
        return whole // max(self.batch, 1) if unread else whole

    @property
    def expected_bytes(self) -> float:
        """The memory traffic if the groups are about even."""
        stacked = STACKED[self.jagged]
        further = self.busy_groups - 1 if stacked != "out" and self.operands[stacked].batch_stride else 0
        return self.total_bytes + further * self.size_bytes(stacked)

    @cached_property
    def by_rows(self) -> "GroupedGemm":
        """Itself, or outᵀ = bᵀ @ aᵀ if the groups split N. Kernels then need only know M and K."""
        if self.jagged != "n":
            return self
        bias = self.epilogue.bias and self.epilogue.bias.transposed()
        a, b, out = self.b.transposed(), self.a.transposed(), self.out.transposed()
        epilogue = self.epilogue._replace(bias=bias)
        return replace(self, m=self.n, n=self.m, a=a, b=b, out=out, epilogue=epilogue, jagged="m")


@dataclass(frozen=True, kw_only=True)
class RoutedGemm(GroupedGemm):
    """activation(rows @ gate) * (rows @ up), where `b` and the bias hold `n` columns of each, the gate first.

    Row i is row `order[i] // top` of `a`. Unlike the offsets, the order is trusted.
    """

    op = "routed"

    jagged: str = "m"
    top: int
    order: Operand

    @cached_property
    def formula(self) -> Formula:
        """`bias2` is the second half of the bias."""
        biases = ("bias", "bias2") if self.epilogue.bias else ()
        return formula.named(biases, self.epilogue.activation, gated=True)

    @property
    def flops(self) -> int:
        return 2 * super().flops

    def shape(self, role: str) -> tuple[int, int, int]:
        batch, rows, cols = super().shape(role)
        own = {"a": (1, rows // self.top, cols), "order": (1, 1, self.m)}
        return (batch, rows, 2 * cols) if role in ("b", "bias") else own.get(role, (batch, rows, cols))


@dataclass(frozen=True, kw_only=True)
class RoutingStep(Problem):
    """A step of `ops/experts/routing.py`, for `m` tokens with `top` rows of `n`. `batch` counts experts."""

    op = "routing"
    RIVALLED, AUXILIARY = False, True

    step: str
    top: int = 0
    places: Operand | None = None
    experts: Operand | None = None  # in place of those, where each expert has a row for every token
    scale: Operand | None = None
    grad: Operand | None = None
    out2: Operand | None = None
    out3: Operand | None = None

    @property
    def precisions(self) -> tuple[str | None, ...]:
        return (None,)


@dataclass(frozen=True, kw_only=True)
class ExpertLayer(Problem):
    """`m` tokens of `k` features, each of which goes through `top` of `batch` experts of width `n`.

    `b` is every expert's gate and up projections, and `b2` its down projection. `experts` and `scale` are
    contiguous, with an element for each pair of a token and one of its experts.
    """

    op = "moe"
    B_ROLES = ("b", "b2")

    top: int = 0
    b2: Operand
    experts: Operand
    scale: Operand
    bias2: Operand | None = None

    @property
    def pairs(self) -> int:
        return self.m * self.top

    @property
    def flops(self) -> int:
        return 6 * self.pairs * self.n * self.k

    def shape(self, role: str) -> tuple[int, int, int]:
        if role in ("a", "out", "experts", "scale"):
            return 1, self.m, self.k if role in ("a", "out") else self.top
        rows = {"b": self.k, "b2": self.n}.get(role, 1)
        return self.batch, rows, 2 * self.n if role in ("b", "bias") else self.k

    def size_bytes(self, role: str) -> int:
        """The least that is touched: every pair may name the same expert."""
        whole = super().size_bytes(role)
        return whole // max(self.batch, 1) if self.operands[role].batch_stride else whole

    @cached_property
    def products(self) -> tuple[Problem, Problem]:
        """Its two GEMMs, on pairs that have been sorted by expert."""
        hidden, results = (Operand(self.a.dtype, 0, width, 1) for width in (self.n, self.k))
        shared: dict[str, Any] = {"precision": self.precision, "batch_invariant": self.batch_invariant}
        up = {"a": self.a, "b": self.b, "out": hidden, "offs": _INDICES, "order": _INDICES}
        down = {"a": hidden, "b": self.b2, "out": results, "offs": _INDICES}
        groups, rows, epilogue = self.batch, self.pairs, self.epilogue._asdict()
        return (
            RoutedGemm.of(groups, rows, self.n, self.k, up, top=self.top, **epilogue, **shared),
            GroupedGemm.of(groups, rows, self.k, self.n, down, jagged="m", bias=self.bias2, **shared),
        )

    @property
    def routing(self) -> tuple[RoutingStep, RoutingStep]:
        """The steps before and after those."""
        sort = {"a": self.experts} | dict.fromkeys(("b", "out", "out2", "out3"), _INDICES)
        collect = {"a": self.products[1].out, "b": _INDICES, "out": self.out, "places": _INDICES}
        return (
            RoutingStep.of(self.batch, self.m, self.top, 1, sort, step="sort", top=self.top),
            RoutingStep.of(1, self.m, self.k, 1, collect, step="collect", top=self.top, scale=self.scale),
        )


@dataclass(frozen=True, kw_only=True)
class QuantizedExpertLayer(ExpertLayer):
    """Its weights are described as a `QuantizedGemm`'s are, and the suffix 2 marks the down projection's."""

    op = "quantized_moe"
    RIVALLED, ROUTES_ROWS = False, True

    scheme: str
    scheme2: str
    group_size: int = 0
    group_size2: int = 0
    text: str = ""  # of a formula of the gate and up, as acc and acc2, that takes the activation's place
    interleaved: bool = False  # the gate has the even rows of `b`, and not the first half
    scales: Operand | None = None
    scales_n: Operand | None = None
    scales2: Operand | None = None
    scales_n2: Operand | None = None

    def projection(self, suffix: str) -> QuantizedGemm:
        """The plain GEMM of one of its weights with the sorted rows."""
        n, k = (self.k, self.n) if suffix else (2 * self.n, self.k)
        rows = {role: Operand(self.a.dtype, 0, width, 1) for role, width in (("a", k), ("out", n))}
        stored = {name: x for name in _STORED if (x := self.operands.get(name + suffix))}
        fields = {name: getattr(self, name + suffix) for name in ("scheme", "group_size")}
        operands = rows | stored | {"offs": _INDICES}
        return QuantizedGemm.of(
            self.batch, self.pairs, n, k, operands, **fields, batch_invariant=self.batch_invariant
        )

    def shape(self, role: str) -> tuple[int, int, int]:
        name = role.removesuffix("2")
        return self.projection(role[len(name) :]).shape(name) if name in _STORED else super().shape(role)

    @cached_property
    def up_offsets_bytes(self) -> dict[str, int]:
        """By role, how far up's part of a tensor lies from the gate's."""
        whole = self.projection("")
        found = {name: x for name in _STORED if (x := whole.operands.get(name))}
        if self.interleaved:
            return {"bias": x.col_stride * x.element_bytes} if (x := found.get("bias")) else {}
        rows = {"b": self.n, "scales": self.n // whole.scale_rows}
        steps = {
            name: rows[name] * x.row_stride if name in rows else self.n * x.col_stride
            for name, x in found.items()
        }
        return {name: steps[name] * x.element_bytes for name, x in found.items()}

    @cached_property
    def products(self) -> tuple[QuantizedGemm, QuantizedGemm]:
        whole, down = self.projection(""), self.projection("2")
        halves = {"out": down.a}
        for name, offset_bytes in self.up_offsets_bytes.items():
            x = whole.operands[name]
            if self.interleaved:
                x = halves[name] = x._replace(col_stride=2 * x.col_stride)
            halves[f"{name}2"] = x._replace(alignment_bytes=math.gcd(x.alignment_bytes, offset_bytes))
        text = self.text
        if text and self.epilogue.bias:
            text = Formula.parse(text).replaced({ACC: ACC + Expr("bias"), ACC2: ACC2 + Expr("bias2")}).text
        epilogue = whole.epilogue._replace(activation=self.epilogue.activation)
        up = replace(whole, n=self.n, gated=True, interleaved=self.interleaved, text=text, epilogue=epilogue)
        return up.with_operands(halves), down

    @property
    def spreading(self) -> RoutingStep:
        """The step that copies each token to its sorted rows."""
        operands = {"a": self.a, "b": _INDICES, "out": self.products[0].a, "places": _INDICES}
        return RoutingStep.of(1, self.m, self.k, 1, operands, step="spread", top=self.top)

    @cached_property
    def unsorted(self) -> tuple[QuantizedGemm, QuantizedGemm, RoutingStep]:
        """The GEMMs and the sum, if each chosen expert multiplies every token."""
        up, down = (
            replace(x, m=self.m, offs=None, experts=self.experts, top=self.top) for x in self.products
        )
        hidden, results = (x.out._replace(batch_stride=self.m * x.n) for x in (up, down))
        collect = replace(self.routing[1], batch=self.batch, places=None, experts=self.experts)
        return replace(up, a=self.a, out=hidden), replace(down, a=hidden, out=results), collect
