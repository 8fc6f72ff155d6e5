"""Benchmark cases: a GEMM on random operands, as gemmery runs it and as a PyTorch user would."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops import operator, tolerance
from gemmery.ops.operation import Operation
from gemmery.ops.options import Options, check_choice, overridden
from gemmery.ops.product import OPERATIONS, Product
from gemmery.planner import VENDOR, Plan
from gemmery.runtime.strides import span
from gemmery.values import dtypes
from gemmery.values.problem import LAYOUTS, Problem, shape_text

ALPHA, BETA = 0.5, 2.0  # a plan depends on whether they are there, and not on their values


def benchmarks() -> dict[str, Callable[[Product], Product]]:
    """Every operation's, by their names in `--op`."""
    return {name: make for kind in OPERATIONS.values() for name, make in kind.BENCHMARKS.items()}


def parse_shape(text: str) -> tuple[int, int, int, int]:
    """batch, m, n and k from `N` (a cube), `MxNxK` or `BxMxNxK`."""
    words = re.split(r"\s*[xX×]\s*", text.strip())
    if len(words) not in (1, 3, 4) or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", word) for word in words):
        raise ValueError(f"bad size {text!r}; write positive whole numbers as N, MxNxK or BxMxNxK")
    batch, m, n, k = [1, *map(int, words * 3 if len(words) == 1 else words)][-4:]
    return batch, m, n, k


def as_one(result: Tensor | Sequence[Tensor]) -> Tensor:
    """Several results side by side."""
    return result if isinstance(result, Tensor) else torch.cat(tuple(result), -1)


@dataclass(frozen=True)
class Case:
    """A GEMM under the name and the sizes that results give it. `op` is a key of `benchmarks()`."""

    op: str
    dtype: str
    layout: str
    batch: int
    m: int
    n: int
    k: int
    precision: str | None = None
    given: Product | None = field(default=None, repr=False)  # by a workload, which has checked it

    def __post_init__(self) -> None:
        if self.given is None:
            check_choice("operation", self.op, tuple(benchmarks()))
            check_choice("layout", self.layout, LAYOUTS)
            check_choice("precision", self.precision, dtypes.PRECISIONS)
            if self.precision and not dtypes.takes(self.dtype, self.precision):
                raise ValueError(dtypes.mismatch(self.dtype, self.precision))
            self.product  # noqa: B018  (it refuses sizes that the operation does not have)

    @classmethod
    def of(cls, p: Product) -> "Case":
        return cls(p.op, p.dtype, p.layout, p.batch, p.m, p.n, p.k, p.precision, p)

    @classmethod
    def parse(cls, line: str) -> "Case":
        """From the words of `str(case)`, such as `matmul bf16 nt 4096x4096x4096`."""
        op, name, layout, shape = line.split()
        dtype, precision = dtypes.parse_label(name)
        return cls(op, dtype, layout, *parse_shape(shape), precision)

    def __str__(self) -> str:
        return f"{self.op} {self.dtype_label} {self.layout} {self.shape}"

    @property
    def dtype_label(self) -> str:
        return dtypes.label(self.dtype, self.precision)

    @property
    def shape(self) -> str:
        return shape_text(self.batch, self.m, self.n, self.k)

    @functools.cached_property
    def product(self) -> Product:
        plain = Product(self.dtype, self.batch, self.m, self.n, self.k, self.layout, precision=self.precision)
        return self.given or benchmarks()[self.op](plain)

    @functools.cached_property
    def example(self) -> Operation:
        return self.product.operation.example(self.product)

    @functools.cached_property
    def problem(self) -> Problem:
        """As the planner sees it."""
        return self.example.describe(Options("auto")).problem

    def check_dtypes(self, name: str | None = None) -> None:
        """Raises ValueError if the operation, which the user knows by `name`, does not take the dtype."""
        try:
            self.example  # noqa: B018
        except TypeError as error:
            raise ValueError(f"{name or f'--op {self.op}'} does not take {self.dtype}: {error}") from None

    def draw(self, device: torch.device | str) -> list[Tensor]:
        operands = []
        for role, blank in self.example.inputs.items():
            memory = torch.zeros(span(blank), dtype=blank.dtype, device=device)
            x = memory.as_strided(blank.shape, blank.stride())
            distinct = x[tuple(slice(None if stride else 1) for stride in x.stride())]
            self.example.randomize(self.problem, role, distinct)
            operands.append(x)
        return operands

    @property
    def needed_bytes(self) -> int:
        """Roughly, to draw the operands, copy them for the timer and check the result in float64."""
        p = self.product
        return p.size_bytes * (2 + 8 // dtypes.BYTES[p.dtype]) + 32 * p.batch * p.m * p.n

    def _call(self, operands: Sequence[Tensor]) -> Operation:
        inputs = dict(zip(self.example.inputs, operands, strict=True))
        return type(self.example)(self.example.settings, inputs)

    def _inputs(self, operands: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return self.example.in_order(dict(zip(self.example.inputs, operands, strict=True)))

    def ours(self, *operands: Tensor) -> Any:
        return operator.run(self.example.settings, self._inputs(operands), None, ALPHA, BETA)

    def pinned(self, plan: Plan) -> Callable[..., Tensor]:
        """gemmery's function, following `plan`."""
        backend = {"backend": VENDOR} if plan.family == VENDOR else {}
        return self.under(planner=lambda *_: plan, **backend)

    def under(self, **options: Any) -> Callable[..., Tensor]:
        """gemmery's function, with these fields of `Options`."""

        def call(*operands: Tensor) -> Tensor:
            with overridden(**options), self._tf32_as_asked(operands[0]):
                return self.ours(*operands)

        return call

    @functools.cached_property
    def vendor(self) -> Callable[..., Tensor]:
        """What a PyTorch user would write, with none of gemmery's host time."""
        rivals: dict[torch.device, Any] = {}

        def call(*operands: Tensor) -> Tensor:
            with self._tf32_as_asked(first := operands[0]):
                if first.device not in rivals:
                    rivals[first.device] = self._call(operands).pytorch(Options(VENDOR)).rival
                return rivals[first.device](self._inputs(operands), ALPHA, BETA)

        return call

    @contextlib.contextmanager
    def _tf32_as_asked(self, first: Tensor) -> Iterator[None]:
        if not (first.is_cuda and first.dtype in (torch.float32, torch.complex64)):
            yield
            return
        switch = torch.backends.cuda.matmul
        before, switch.fp32_precision = switch.fp32_precision, "tf32" if self.precision == "tf32" else "ieee"
        try:
            yield
        finally:
            switch.fp32_precision = before

    def exact(self, operands: Sequence[Tensor]) -> Tensor:
        return as_one(self._call(operands).reference(ALPHA, BETA))

    def error(self, result: Tensor, exact: Tensor) -> float:
        """The worst row's distance from the exact one, relative to a typical row's length."""
        difference = torch.linalg.vector_norm(as_one(result).to(exact.dtype) - exact, dim=-1)
        return (difference.max() / torch.linalg.vector_norm(exact, dim=-1).square().mean().sqrt()).item()

    def check(self, result: Tensor, exact: Tensor, who: str) -> None:
        """Raises unless the result is as near as its dtype and precision allow, whoever computed it."""
        limits = tolerance.limits(self.problem, exact, rounded_once=False)
        if wrong := tolerance.count_wrong(as_one(result), *limits):
            raise ArithmeticError(
                f"{who} is wrong for {self}: {wrong} of {exact.numel()} elements are, "
                f"and it is off by {self.error(result, exact):.1e}"
            )


class CaseFlags(NamedTuple):
    """What the command's flags say of a GEMM, apart from its sizes."""

    op: str
    dtype: str | None
    layout: str
    precision: str | None
    default_dtype: str = "bfloat16"

    def case(self, batch: int, m: int, n: int, k: int) -> Case:
        precision = self.precision and self.precision.lower()
        implied = dtypes.implied(precision, self.default_dtype)
        dtype = implied if self.dtype is None else dtypes.parse(self.dtype)
        return Case(self.op.lower(), dtype, self.layout.lower(), batch, m, n, k, precision)
