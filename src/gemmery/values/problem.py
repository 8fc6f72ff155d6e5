"""A problem: everything about a call that decides which kernel is right for it.

Each kind of GEMM has its own type. A family of kernels names the types that it accepts.
"""

from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from gemmery.values import dtypes, formula
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.formula import ACC, ACC2, ALPHA, BETA, Formula
from gemmery.values.operand import Operand, Scales
from gemmery.values.space import ceil_div

LAYOUTS = ("nn", "nt", "tn", "tt")  # a letter for A and one for B: n is row-major, and t transposed
SWAPPED_ROLES = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}
_ADDENDS = ("c", "bias", "residual")


def shape_text(batch: int, m: int, n: int, k: int) -> str:
    """MxNxK, or BxMxNxK."""
    return "x".join(map(str, (m, n, k) if batch == 1 else (batch, m, n, k)))


class Epilogue(NamedTuple):
    """The arguments of `formula.named`: an epilogue as the API, tools and files name it."""

    has_alpha: bool = False
    c: Operand | None = None
    bias: Operand | None = None
    activation: str | None = None
    residual: Operand | None = None

    @property
    def operands(self) -> dict[str, Operand]:
        return {role: x for role in _ADDENDS if (x := getattr(self, role))}


class Mma(NamedTuple):
    """How the hardware multiplies a problem's operands."""

    unit: str  # a key of `Gpu.peak_tflops`
    planes: int = 1  # into how many 16-bit terms each float32 is split
    moduli: int = 1  # into how many int8 residues each float64 is

    @property
    def passes(self) -> int:
        """Hardware products for each GEMM asked for."""
        return self.planes * (self.planes + 1) // 2 * self.moduli


@dataclass(frozen=True)
class Problem:
    """`batch` times (m, k) @ (k, n). A subclass's own fields are operands, whole numbers or text."""

    op: ClassVar[str]  # its name in stored files
    A_ROLES: ClassVar[tuple[str, ...]] = ("a",)  # the left operands, each (m, k)
    B_ROLES: ClassVar[tuple[str, ...]] = ("b",)  # the right ones, each (k, n)
    TRANSPOSABLE: ClassVar[bool] = False  # a kernel may exchange A and B, and write the output's transpose
    SYMMETRIC: ClassVar[bool] = False  # one triangle of the output gives the other
    LEAST_DEVICE_K: ClassVar[int] = 0  # if only the GPU knows how much of K counts, the least that it can be
    HAND_WRITTEN_EPILOGUE: ClassVar[str | None] = None  # the name of one that no formula describes
    TILE_COLUMNS: ClassVar[int] = 0  # if that epilogue needs tiles of one width
    BENCHMARKED_AS: ClassVar[str | None] = None  # the kind of calibration data that speaks for it, if any
    RIVALLED: ClassVar[bool] = True  # unless PyTorch's way is many times slower on any GPU
    AUXILIARY: ClassVar[bool] = False  # a step between GEMMs, which stays with PyTorch where all of those do
    ROUTES_ROWS: ClassVar[bool] = False  # `batch` counts experts, and their GEMMs need not know M exactly
    TOKENS_ALONG_K: ClassVar[bool] = False  # it can be a weight's gradient, whose K varies between calls
    TYPES: ClassVar[dict[str, type["Problem"]]] = {}

    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out: Operand
    _: KW_ONLY
    epilogue: Epilogue = Epilogue()  # noqa: RUF009  (it is immutable)
    precision: str | None = None  # of float32 or float64 parts; None leaves the choice to the planner
    batch_invariant: bool = False

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            cls.TYPES[cls.op] = cls

    @classmethod
    def of(cls, batch: int, m: int, n: int, k: int, operands: dict[str, Operand], **settings: Any) -> Self:
        """From operands by role. The epilogue's other fields are among the settings."""
        parts: dict[str, Any] = operands | settings
        for role in "ab":
            if values := parts.pop(f"scale_{role}", None):
                blocks = parts.pop(f"scale_{role}_block", ())
                parts[role] = parts[role]._replace(scales=Scales(values, *blocks))
        for role in parts.pop("conjugate", "").split():
            parts[role] = parts[role]._replace(conjugate=True)
        epilogue = Epilogue(**{name: parts.pop(name) for name in Epilogue._fields if name in parts})
        return cls(batch, m, n, k, epilogue=epilogue, **parts)

    def with_operands(self, operands: dict[str, Operand]) -> Self:
        """The same, with these operands and addends in place of its own."""
        addends: dict[str, Any] = {role: x for role, x in operands.items() if role in _ADDENDS}
        own: dict[str, Any] = {role: x for role, x in operands.items() if role not in _ADDENDS}
        return replace(self, epilogue=self.epilogue._replace(**addends), **own)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        """By role, in the order in which a launch takes their tensors."""
        own = {f.name: x for f in fields(self) if isinstance(x := getattr(self, f.name), Operand)}
        scales = {f"scale_{role}": x.scales.values for role, x in own.items() if x.scales}
        return own | scales | self.epilogue.operands

    @property
    def outputs(self) -> tuple[str, ...]:
        """The roles that are written."""
        return ("out",)

    @property
    def scalars(self) -> int:
        """How many numbers a launch takes after its tensors. The usual two are alpha and beta."""
        return 2

    @cached_property
    def formula(self) -> Formula:
        """What the epilogue computes. Scales for blocks are the main loop's to apply."""
        roles = self.epilogue.operands if self.block_scaled else self.operands
        return formula.named(roles, self.epilogue.activation, self.epilogue.has_alpha)

    @cached_property
    def tile_operands(self) -> tuple[str, ...]:
        """The roles of the formula's operands that are as large as the output."""
        broadcast = (role for role in self.formula.operands if role not in ("c", "residual"))
        vectors = {role for role in broadcast if not ((x := self.operands.get(role)) and all(x.strides[1:]))}
        return tuple(role for role in self.formula.operands if role not in vectors)

    @property
    def b_tiles(self) -> int:
        """How many products of one tile of A meet in the epilogue."""
        return self.formula.accumulators // len(self.A_ROLES)

    @property
    def by_output(self) -> "dict[str, Problem]":
        """The GEMMs whose columns lie side by side, by the suffix of their roles."""
        return {"": self}

    @property
    def by_depth(self) -> "dict[str, Problem]":
        """The GEMMs whose sum it is, by the suffix of their roles."""
        return {"": self}

    @property
    def signs(self) -> tuple[int, ...]:
        """Of each 2x2 block's elements, if B is a complex matrix read as a real one."""
        return ()

    def transposed(self) -> "Problem":
        """The same as outᵀ = bᵀ @ aᵀ, if it is TRANSPOSABLE."""
        raise NotImplementedError

    @property
    def fused(self) -> bool:
        """Whether it is more than a plain GEMM."""
        return len(self.operands) > 3 or self.epilogue != Epilogue()

    @property
    def block_scaled(self) -> bool:
        """Whether any scale is not simply a row's or a column's."""
        return any(x.scales and x.scales != Scales(x.scales.values) for x in (self.a, self.b))

    def scaled_in_blocks_of(self, size: int) -> bool:
        """Whether A's scales are for blocks of 1 x size, and B's for size x 1 or size x size."""
        a, b = (x.scales and (x.scales.block_mn, x.scales.block_k) for x in (self.a, self.b))
        return a == (1, size) and b in ((1, size), (size, size))

    @cached_property
    def mma(self) -> Mma:
        planes = dtypes.PLANES.get(self.precision or "", 1)
        if self.a.dtype in dtypes.HALVES or planes > 1:
            return Mma("float16", planes)
        if self.a.dtype in dtypes.FLOAT8S:
            return Mma("float8")
        if self.precision == "ozaki":
            return Mma("int8", moduli=len(dtypes.OZAKI_MODULI))
        return Mma("tf32" if self.precision == "tf32" else dtypes.real(self.a.dtype))

    @property
    def precisions(self) -> tuple[str | None, ...]:
        """Those that a plan may use."""
        free = dtypes.real(self.a.dtype) == "float32" and self.precision is None
        return dtypes.FULL_RANGE_PRECISIONS if free else (self.precision,)

    @property
    def empty(self) -> bool:
        return 0 in (self.batch, self.m, self.n)

    @property
    def flops(self) -> int:
        return dtypes.flops_per_term(self.a.dtype) * len(self.B_ROLES) * self.batch * self.m * self.n * self.k

    @property
    def reuse(self) -> float:
        """The terms of one GEMM for each element of its operands and output: a third of a cube's side."""
        return self.m * self.n * self.k / max(1, (self.m + self.n) * self.k + self.m * self.n)

    def shape(self, role: str) -> tuple[int, int, int]:
        """An operand's batches, rows and columns, broadcast ones included."""
        if role in self.A_ROLES:
            return self.batch, self.m, self.k
        if role in self.B_ROLES:
            return self.batch, self.k, self.n
        if role.startswith("scale_") and (scales := self.operands[role[-1]].scales) and scales.block_k:
            blocks_k = ceil_div(self.k, scales.block_k)
            if role == "scale_a":
                return self.batch, ceil_div(self.m, scales.block_mn), blocks_k
            return self.batch, blocks_k, ceil_div(self.n, scales.block_mn)
        return self.batch, self.m, self.n

    def size_bytes(self, role: str) -> int:
        """What an operand takes up, counting a broadcast element once."""
        operand = self.operands[role]
        size_bits = operand.element_bits
        for count, stride in zip(self.shape(role), operand.strides, strict=True):
            size_bits *= count if stride else min(count, 1)
        return ceil_div(size_bits, 8)

    def span_bytes(self, role: str) -> int:
        """From an operand's first byte to its last."""
        operand, shape = self.operands[role], self.shape(role)
        last = sum((count - 1) * stride for count, stride in zip(shape, operand.strides, strict=True))
        return ceil_div((last + 1) * operand.element_bits, 8) if all(shape) else 0

    @cached_property
    def total_bytes(self) -> int:
        return sum(map(self.size_bytes, self.operands))

    def as_json(self) -> dict[str, Any]:
        """One flat object, of what differs from its default. An operand is a list."""
        data: dict[str, Any] = {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}
        for role, x in self.operands.items():
            data[role] = [x.dtype, *x.strides, x.alignment_bytes]
            if x.scales and self.block_scaled:
                data[f"scale_{role}_block"] = [x.scales.block_mn, x.scales.block_k]
        named = {"op": self.op != Gemm.op and self.op, **self.epilogue._asdict()}
        named["conjugate"] = " ".join(role for role, x in self.operands.items() if x.conjugate)
        named |= {f.name: getattr(self, f.name) for f in fields(self) if f.name != "epilogue"}
        return data | {name: value for name, value in named.items() if value and name not in data}

    @staticmethod
    def from_json(data: Any) -> "Problem":
        try:
            settings = dict(data)
            sizes = [settings.pop(name) for name in ("batch", "m", "n", "k")]
            roles = [name for name, x in settings.items() if isinstance(x, list) and isinstance(x[0], str)]
            operands = {role: Operand(*settings.pop(role)) for role in roles}
            problem = Problem.TYPES[settings.pop("op", Gemm.op)].of(*sizes, operands, **settings)  # type: ignore[call-arg]
            numbers = [
                *sizes,
                *(number for x in operands.values() for number in (*x.strides, x.alignment_bytes)),
            ]
            sound = (
                all(type(number) is int and number >= 0 for number in numbers)
                and all(x.dtype in dtypes.BITS and x.scales is None for x in operands.values())
                and problem.operands.keys() == operands.keys() >= {"a", "out", *problem.B_ROLES}
                and problem.epilogue.activation in (None, *ACTIVATIONS)
                and problem.precision in (None, *dtypes.PRECISIONS)
                and type(problem.epilogue.has_alpha) is type(problem.batch_invariant) is bool
            )
        except (TypeError, ValueError, LookupError, AttributeError):
            sound = False
        if not sound:
            raise ValueError(f"not a problem: {data!r:.200}")
        return problem

    def __str__(self) -> str:
        shape = shape_text(self.batch, self.m, self.n, self.k)
        layout = "".join("t" if x.row_stride == 1 and x.col_stride != 1 else "n" for x in (self.a, self.b))
        extras = [role for role in self.operands if role.startswith("scale_") or role in _ADDENDS]
        extras += [word for word in (self.epilogue.activation, self.precision) if word]
        return " ".join((self.op, self.a.dtype, layout, shape, *extras))


@dataclass(frozen=True)
class Gemm(Problem):
    """epilogue(a @ b)"""

    op = "product"
    BENCHMARKED_AS: ClassVar[str | None] = op
    TRANSPOSABLE = TOKENS_ALONG_K = True

    def transposed(self) -> "Gemm":
        """The same GEMM as outᵀ = bᵀ @ aᵀ."""
        addends: dict[str, Any] = {role: x.transposed() for role, x in self.epilogue.operands.items()}
        a, b, out = self.b.transposed(), self.a.transposed(), self.out.transposed()
        epilogue = self.epilogue._replace(**addends)
        return replace(self, m=self.n, n=self.m, a=a, b=b, out=out, epilogue=epilogue)


@dataclass(frozen=True)
class DualGemm(Problem):
    """Two GEMMs that share `a`, and meet in the epilogue."""

    B_ROLES = ("b", "b2")
    b2: Operand


@dataclass(frozen=True)
class GatedGemm(DualGemm):
    """activation(a @ b) * (a @ b2)"""

    op = BENCHMARKED_AS = "gated"
    TRANSPOSABLE = True

    @cached_property
    def formula(self) -> Formula:
        return formula.named((), self.epilogue.activation, gated=True)

    def transposed(self) -> "SwappedGate":
        operands = (x.transposed() for x in (self.b, self.a, self.out, self.b2))
        return SwappedGate(self.batch, self.n, self.m, self.k, *operands, epilogue=self.epilogue)


@dataclass(frozen=True)
class SwappedGate(Problem):
    """activation(a @ b) * (a2 @ b): the transpose of a `GatedGemm`."""

    A_ROLES = ("a", "a2")
    TRANSPOSABLE = True

    a2: Operand

    @cached_property
    def formula(self) -> Formula:
        return formula.named((), self.epilogue.activation, gated=True)


@dataclass(frozen=True)
class SummedGemm(DualGemm):
    """alpha * (a @ b) + beta * (a @ b2)"""

    op = BENCHMARKED_AS = "sum"
    FORMULA: ClassVar = Formula.of(ACC * ALPHA + ACC2 * BETA)

    @cached_property
    def formula(self) -> Formula:
        return self.FORMULA


@dataclass(frozen=True, kw_only=True)
class MultiGemm(Problem):
    """a @ b + bias for two or three weights, each with an output of its own. `n` is all of their columns."""

    op = BENCHMARKED_AS = "multi"
    SUFFIXES: ClassVar = ("", "2", "3")  # of each weight's roles

    n2: int
    n3: int = 0
    b2: Operand
    b3: Operand | None = None
    bias2: Operand | None = None
    bias3: Operand | None = None
    out2: Operand
    out3: Operand | None = None

    @cached_property
    def operands(self) -> dict[str, Operand]:
        roles = ("a", "b", "out", "b2", "b3", "bias", "bias2", "bias3", "out2", "out3")
        return {role: x for role in roles if (x := getattr(self.epilogue if role == "bias" else self, role))}

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(role for role in self.operands if role.startswith("out"))

    @cached_property
    def formula(self) -> Formula:
        """An output without a bias reads zeros."""
        return formula.named({role.rstrip("23") for role in self.operands})

    @cached_property
    def by_output(self) -> dict[str, Problem]:
        def part(suffix: str, n: int) -> Gemm:
            own = {role: x for role in ("b", "out", "bias") if (x := self.operands.get(role + suffix))}
            shared = {"precision": self.precision, "batch_invariant": self.batch_invariant}
            return Gemm.of(self.batch, self.m, n, self.k, {"a": self.a} | own, **shared)

        widths = self.n - self.n2 - self.n3, self.n2, self.n3
        return {x: part(x, n) for x, n in zip(self.SUFFIXES[: len(self.outputs)], widths, strict=False)}

    def shape(self, role: str) -> tuple[int, int, int]:
        name = role.rstrip("23")
        return self.by_output[role[len(name) :]].shape(name)


@dataclass(frozen=True)
class Axpy(Problem):
    """alpha * a + b, where both have the output's shape and k is 1."""

    op = "axpy"

    @property
    def precisions(self) -> tuple[str | None, ...]:
        return (None,)

    def shape(self, role: str) -> tuple[int, int, int]:
        return self.batch, self.m, self.n
