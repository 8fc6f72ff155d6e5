"""A GEMM as tools and files describe it: enough to make the same call again, and so to find its plan."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.problem import LAYOUTS, Gemm, Problem, shape_text

OPERATIONS: dict[str, Any] = {}  # the subclasses of `Operation`, by the name of their problem's type
LARGEST = 10**15  # of any size, stride or count
# What may follow a GEMM, in the order in which it is applied.
EPILOGUE = ("a_scale", "scales", "row_scales", "block_scales", "alpha", "c", "bias", *ACTIVATIONS, "residual")


class Skip(Exception):
    """An entry of a file that gives no GEMM. The message says why, and is the same for entries alike."""


def is_whole(value: Any, least: int = 0) -> bool:
    return type(value) is int and least <= value <= LARGEST


def kind_of(op: str) -> str:
    """The type of problem that one of gemmery's functions has."""
    kinds = {name: kind for kind, x in OPERATIONS.items() if x.IS_PRODUCT for name in x.FUNCTIONS or [kind]}
    if op not in kinds:
        raise Skip(f"the operation {op!r} is not one of {', '.join(kinds)}")
    return kinds[op]


class Product(NamedTuple):
    """`batch` times (m, k) @ (k, n). The layout has a letter for A and one for B: `nt` is nn.Linear's."""

    dtype: str
    batch: int
    m: int
    n: int
    k: int
    layout: str = "nt"
    epilogue: tuple[str, ...] = ()
    kind: str = Gemm.op
    b_dtype: str | None = None  # unless it is `dtype`
    out_dtype: str | None = None  # unless it is the usual one
    precision: str | None = None
    strides: tuple[int, ...] | None = None  # batch, row and column of a, then of b, unless both are dense
    weights: str | None = None  # the scheme of a quantized b, such as int4. `dtype` is then that of a.
    scale_block: tuple[int, int] | None = None  # the n and k that share a scale, in those or in block_scales
    details: str | None = None  # what only its operation reads, such as `top=8 scale=float32`

    @classmethod
    def of(cls, problem: Problem) -> "Product":
        scales = [x.scales.values for x in (problem.a, problem.b) if x.scales]
        words = [*problem.operands, problem.epilogue.activation, problem.epilogue.has_alpha and "alpha"]
        blocks = problem.b.scales if problem.b.scales and problem.b.scales.block_k else None
        if blocks:
            words.append("block_scales")
        elif any(any(x.strides) for x in scales):
            words.append("row_scales")
        elif scales:
            words.append("scales" if problem.b.scales else "a_scale")
        return cls(
            problem.a.dtype,
            *(problem.batch, problem.m, problem.n, problem.k),
            epilogue=tuple(word for word in EPILOGUE if word in words),
            kind=problem.op,
            b_dtype=problem.b.dtype,
            out_dtype=problem.out.dtype,
            precision=problem.precision,
            strides=problem.a.strides + problem.b.strides,
            scale_block=(blocks.block_mn, blocks.block_k) if blocks else None,
        )

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Product":
        given = {name: row[name] for name in cls._fields if row.get(name) is not None}
        lists: dict[str, Any] = {
            name: tuple(given[name]) for name in ("epilogue", "strides", "scale_block") if name in given
        }
        return cls(**given | lists)._replace(kind=kind_of(row["op"]))

    def as_json(self) -> dict[str, Any]:
        return {"op": self.op} | {name: value for name, value in self._asdict().items() if name != "kind"}

    @property
    def op(self) -> str:
        """The simplest of gemmery's functions that computes it."""
        return self.operation.function_for(self)

    @property
    def operation(self) -> Any:
        return OPERATIONS[self.kind]

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or dtypes.outputs(self.dtype)[0]

    @property
    def activation(self) -> str | None:
        return next((word for word in self.epilogue if word in ACTIVATIONS), None)

    @property
    def named_details(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\w+)", self.details or ""))

    @property
    def sides(self) -> int:
        return len(self.operation.PROBLEM.B_ROLES)

    @property
    def flops(self) -> int:
        return self.operation.flops(self)

    @property
    def size_bytes(self) -> int:
        elements = self.m * self.k + self.sides * self.k * self.n + self.m * self.n
        return self.batch * elements * dtypes.BYTES[self.dtype]

    @property
    def shape(self) -> str:
        return shape_text(self.batch, self.m, self.n, self.k)

    @property
    def manner(self) -> str:
        """All but the shape, such as `bfloat16 nt bias gelu`."""
        words = (
            "×".join(filter(None, (dtypes.label(self.dtype, self.precision), self.b_dtype))),
            self.out_dtype and f"to {self.out_dtype}",
            self.layout,
            self.strides and "strided",
            self.kind != Gemm.op and self.kind,
            *self.epilogue,
            self.weights and f"{self.weights} weights",
            self.scale_block and "x".join(map(str, self.scale_block)),
            self.details,
        )
        return " ".join(word for word in words if isinstance(word, str))

    def __str__(self) -> str:
        return f"{self.shape} {self.manner}"

    def factor_strides(self) -> tuple[int, ...]:
        """As `strides`, for dense operands too. A dimension of size 1 has the stride 0."""
        batch, m, n, k = self.batch, self.m, self.n, self.k
        strides = self.strides or (
            *((m * k, k, 1) if self.layout[0] == "n" else (m * k, 1, m)),
            *((k * n, n, 1) if self.layout[1] == "n" else (k * n, 1, k)),
        )
        sizes = (batch, m, k, batch, k, n)
        return tuple(stride if size > 1 else 0 for stride, size in zip(strides, sizes, strict=True))

    def blank_operands(self) -> tuple[Tensor, Tensor]:
        """A and B on the meta device."""
        batch, m, n, k, strides = self.batch, self.m, self.n, self.k, self.factor_strides()

        def blank(shape: tuple[int, ...], steps: tuple[int, ...], dtype: str) -> Tensor:
            span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            # PyTorch wants a stride for a dimension of size 1 too: the one that it would have if dense.
            steps = tuple(step if size > 1 else span for size, step in zip(shape, steps, strict=True))
            first = int(batch == 1)
            return torch.empty_strided(
                shape[first:], steps[first:], dtype=getattr(torch, dtype), device="meta"
            )

        a = blank((batch, m, k), strides[:3], self.dtype)
        return a, blank((batch, k, n), strides[3:], self.b_dtype or self.dtype)

    def unbatched(self, name: str) -> "Product":
        if self.batch > 1:
            raise ValueError(f"{name} is timed without a batch; write its size as MxNxK")
        return self

    def stand_in(self) -> "Product":
        """What is timed in its place: itself, if its operation takes such weights and scales."""
        return self if self.operation.takes_scales(self) else self.unquantized()

    def unquantized(self) -> "Product":
        """With weights of its own dtype, and row scales for block scales."""
        epilogue = tuple("row_scales" if word == "block_scales" else word for word in self.epilogue)
        return self._replace(epilogue=epilogue, weights=None, scale_block=None)

    def canonical(self) -> "Product":
        """The one spelling of the nearest GEMM that gemmery runs. Raises Skip if there is none."""
        self._check()
        strides = self.factor_strides()
        _, a_row, a_col, _, b_row, b_col = strides
        layout = ("t" if a_row == 1 and a_col > 1 else "n") + ("n" if b_col == 1 and b_row > 1 else "t")
        outputs = dtypes.outputs(self.dtype)
        allowed = self.operation.EPILOGUE
        dense = self._replace(
            layout=layout,
            epilogue=tuple(word for word in allowed if word in self.epilogue and self.dtype != "int8"),
            b_dtype=None if self.b_dtype == self.dtype else self.b_dtype,
            out_dtype=self.out_dtype if self.out_dtype in outputs[1:] else None,
            precision=self.precision if dtypes.takes(self.dtype, self.precision) else None,
            strides=None,
        )
        return dense if dense.factor_strides() == strides else dense._replace(strides=strides)

    def _check(self) -> None:
        sizes = (self.batch, self.m, self.n, self.k)
        if not all(map(is_whole, sizes)):
            raise Skip(f"a size is not a whole number from 0 to {LARGEST:.0e}")
        if 0 in sizes:
            raise Skip("the product is empty")
        if self.strides is not None and (len(self.strides) != 6 or not all(map(is_whole, self.strides))):
            raise Skip("its strides are not valid")
        if self.scale_block is not None and [is_whole(x, 1) for x in self.scale_block] != [True, True]:
            raise Skip("its scale block is not two whole numbers")
        if self.weights is not None and not re.fullmatch(r"[\w-]{1,40}", self.weights):
            raise Skip("its weights' scheme is not one word")
        if self.dtype not in self.operation.DTYPES:
            raise Skip(f"gemmery has no {self.op if self.kind != Gemm.op else 'kernel'} for {self.dtype}")
        if self.b_dtype not in (None, self.dtype) and not {self.dtype, self.b_dtype} <= {*dtypes.FLOAT8S}:
            raise Skip(f"gemmery has no kernel for {self.dtype} times {self.b_dtype}")
        for name, value, choices in (
            ("layout", self.layout, LAYOUTS),
            ("precision", self.precision or dtypes.PRECISIONS[0], dtypes.PRECISIONS),
            *(("epilogue", word, EPILOGUE) for word in self.epilogue),
        ):
            if value not in choices:
                raise Skip(f"the {name} {value!r} is not one of {', '.join(choices)}")
        if self.details is not None or not self.flops:
            self._check_details()

    def _check_details(self) -> None:
        try:
            if not re.fullmatch(r"(\w+=\w{1,20} ?){1,8}", self.details or "", re.ASCII):
                raise ValueError(self.details)
            self.operation.example(self)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
            raise Skip("its details are not valid") from None
