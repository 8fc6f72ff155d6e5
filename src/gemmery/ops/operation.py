"""What an operation tells the rest of gemmery: the call path, autograd, the compiler and every tool.

An operation is a subclass of `Operation`, in a module of its own. An instance is one checked call of it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from gemmery.ops.options import Options, check_choice
from gemmery.ops.product import OPERATIONS, Product
from gemmery.runtime.torch_private import tf32_allowed
from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.operand import Operand
from gemmery.values.problem import SWAPPED_ROLES, Problem

Inputs = Sequence[Any]  # in the order of the operation's INPUTS, with None for those not given
Shape = tuple[int, ...]
Run = Callable[..., Any]  # takes settings, inputs, out, alpha and beta

BY_FUNCTION: dict[str, type["Operation"]] = {}


class Settings(NamedTuple):
    """The arguments of a call that are neither tensors nor free to change without a new plan."""

    function: str
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    activation: str | None = None
    has_alpha: bool = False


def unpack(args: tuple[Any, ...]) -> tuple[Settings, Inputs, tuple[float, ...]]:
    """An operator's arguments, as settings, inputs and scalars."""
    settings = Settings(*args[-len(Settings._fields) :])
    tensors = len(BY_FUNCTION[settings.function].INPUTS)
    return settings, args[:tensors], args[tensors : -len(settings)]


class Backward(NamedTuple):
    """A call whose gradients are asked for."""

    settings: Settings
    inputs: dict[str, Tensor]  # those that `Operation.saved` named
    scalars: tuple[float, ...]
    grad: Any  # of the result, or of each
    wanted: Collection[str]  # roles


class Signature(NamedTuple):
    """How a function presents an operation."""

    names: dict[str, str] = {}  # noqa: RUF012  (what it calls each role, where that differs)
    transposes_b: bool = False  # it takes weights, with a row for each output
    vector: str | None = None  # the operand that must be one


class Description(NamedTuple):
    problem: Problem
    transposed: bool = False  # the problem is outᵀ = bᵀ @ aᵀ
    scattered: frozenset[str] = frozenset()  # operands to copy first: no single stride reaches their batches

    @property
    def roles(self) -> list[str]:
        """The problem's, in the order of the call's tensors: see `Operation.INPUTS`."""
        if not self.transposed:
            return list(self.problem.operands)
        return [SWAPPED_ROLES.get(role, role) for role in self.problem.transposed().operands]

    def products(self) -> list[Product]:
        """Those of the call, as its caller sees them."""
        problem = self.problem.transposed() if self.transposed else self.problem
        found = OPERATIONS[problem.op].products(problem) or [Product.of(problem)]
        # Scattered batches are copied first.
        copied = self.scattered & {"a", *problem.B_ROLES}
        return [x._replace(strides=None, layout="nn") for x in found] if copied else found


class Fallback(NamedTuple):
    """PyTorch's way to a result."""

    compute: Callable[..., Any]  # takes the inputs and the scalars
    direct: bool = True  # PyTorch has a kernel for the GEMM, so that nothing is widened first
    into: Callable[[Inputs, Tensor], object] | None = None  # the same without a temporary result
    # What tools time against, if `compute` pays for promises that PyTorch's own call does not make.
    unguarded: Callable[[Inputs, float, float], Any] | None = None

    @property
    def rival(self) -> Callable[[Inputs, float, float], Any]:
        return self.unguarded or self.compute


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def operand_of(tensor: Tensor, batch_stride: int, row_stride: int, col_stride: int) -> Operand:
    strides, alignment_bytes = (batch_stride, row_stride, col_stride), math.gcd(tensor.data_ptr(), 16)
    return Operand(dtype_name(tensor.dtype), *strides, alignment_bytes, conjugate=tensor.is_conj())


def matrix_of(tensor: Tensor) -> Operand:
    """Of up to three dimensions. A vector is a row."""
    steps = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return operand_of(tensor, *[0, 0, 0, *steps][-3:])


def real_number(function: str, name: str, value: object) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"gemmery.{function}: {name} must be a real number, not {type(value).__name__}")
    return float(value)


def broadcast(*shapes: Shape) -> Shape | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size not in (1, result[i]):
                return None
    return tuple(result)


class Operation(ABC):
    """Making one raises TypeError or ValueError, in the caller's own terms, unless the call is sound."""

    PROBLEM: ClassVar[type[Problem]]
    FUNCTIONS: ClassVar[dict[str, Signature]] = {}  # `PROBLEM.op` is one more, on the problem's own operands
    # A launch takes the first two, the result, those of the rest that are given, and any further results.
    INPUTS: ClassVar[tuple[str, ...]] = ("a", "b", "b2", "scale_a", "scale_b", "c", "bias", "residual")
    SCALARS: ClassVar[tuple[str, ...]] = ("alpha", "beta")  # the numbers that may change without a new plan
    ALIASES: ClassVar[tuple[str, ...]] = ()  # further names for its settings, which tools do not show
    OPERATOR: ClassVar[str] = "run"  # its name in torch.ops.gemmery
    SEVERAL: ClassVar[bool] = False  # whether it gives a tuple of results
    # The results' roles, if `saved` may name them. Their gradients may then be None.
    RESULTS: ClassVar[tuple[str, ...]] = ()
    DTYPES: ClassVar[tuple[str, ...]] = dtypes.FLOATS  # of `a`
    EPILOGUE: ClassVar[tuple[str, ...]] = ()  # the words that a `Product` of this kind may have
    BENCHMARKS: ClassVar[dict[str, Callable[[Product], Product]]] = {}  # by their names in `--op`
    INNER_ROUNDINGS: ClassVar[int] = 0  # how often a value is rounded on its way to the result's sum
    IS_PRODUCT: ClassVar[bool] = True  # so that it belongs in a workload, and follows autocast

    def __init__(self, settings: Settings, inputs: dict[str, Tensor], out: Tensor | None = None) -> None:
        self.settings, self.inputs, self.out = settings, inputs, out
        self.signature = self.FUNCTIONS.get(settings.function, Signature())
        check_choice("precision", settings.precision, dtypes.PRECISIONS)
        self.check_activation()
        self._check_tensors()
        self._check_dtypes()
        self.check()
        if out is not None:
            self._check_out(out)

    @staticmethod
    def of(settings: Settings, inputs: Inputs, out: Any = None) -> "Operation":
        kind = BY_FUNCTION[settings.function]
        required = ("a", *kind.PROBLEM.B_ROLES)
        pairs = zip(kind.INPUTS, inputs, strict=False)
        return kind(settings, {role: x for role, x in pairs if x is not None or role in required}, out)

    @classmethod
    def by_role(cls, inputs: Inputs) -> dict[str, Tensor]:
        return {role: x for role, x in zip(cls.INPUTS, inputs, strict=False) if x is not None}

    @classmethod
    def in_order(cls, inputs: dict[str, Tensor]) -> Inputs:
        return [inputs.get(role) for role in cls.INPUTS]

    def meta_copy(self) -> Self:
        """The same call, with no hold on the caller's memory."""
        inputs = {role: torch.empty(x.shape, dtype=x.dtype, device="meta") for role, x in self.inputs.items()}
        return type(self)(self.settings, inputs)

    @cached_property
    def device(self) -> torch.device:
        """It may be set, for a call on meta tensors that stands for a real one."""
        return self.inputs["a"].device

    @cached_property
    def dtype(self) -> torch.dtype:
        """The result's."""
        usual = dtypes.outputs(dtype_name(self.inputs["a"].dtype))[0]
        return self.settings.out_dtype or getattr(torch, usual)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return (self.dtype,) * len(self.shapes)

    def precision(self, options: Options) -> str | None:
        """What float32 operands are to be multiplied in, unless the planner may choose."""
        dtype = dtype_name(self.inputs["a"].dtype)
        if dtypes.real(dtype) != "float32":
            return None
        allowed = "tf32" if self.device.type == "cuda" and tf32_allowed() else None
        asked = self.settings.precision or options.precision
        return asked if dtypes.takes(dtype, asked) else allowed

    def problem(self, options: Options, sizes: Shape, views: dict[str, Tensor], **fields: Any) -> Problem:
        """For `describe`, from batch, m, n and k, and the inputs as `matrix_of` is to read them."""
        operands = {role: matrix_of(x) for role, x in (views | {"out": self.out_or_stand_in()}).items()}
        fields.update(precision=self.precision(options), batch_invariant=options.batch_invariant)
        return self.PROBLEM.of(*sizes, operands, **fields)  # type: ignore[call-arg,arg-type]

    @cached_property
    def aliased(self) -> bool:
        """Whether `a` and `b` start at one address. It may be set, as `device` may."""
        a, b = self.inputs["a"], self.inputs["b"]
        return not a.is_meta and a.data_ptr() == b.data_ptr()

    def special_case(self, problem: Problem) -> tuple[Problem, str] | None:
        """A cheaper problem than `describe`'s, if this call has one that no file could store, and why."""
        return None

    # What each operation provides.

    @abstractmethod
    def check(self) -> None:
        """The checks that are its own."""

    @property
    @abstractmethod
    def shapes(self) -> tuple[Shape, ...]:
        """Of the results."""

    @abstractmethod
    def describe(self, options: Options) -> Description:
        """Nothing is read from any tensor."""

    def gathered(self, role: str, x: Tensor) -> Tensor:
        """A copy of an operand that `describe` found scattered."""
        return x.expand(self.shapes[0]).contiguous()

    @abstractmethod
    def reference(self, alpha: float, beta: float) -> Any:
        """The result in float64."""

    @abstractmethod
    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        """The best that a user of PyTorch would write. It keeps none of this call's tensors.

        A `traced` one also works under autograd, function transforms and tensor subclasses.
        """

    @classmethod
    def in_training(cls, settings: Settings, inputs: Inputs) -> Tensor | None:
        """An eager call's result by way of another operation, if that spares its backward pass some work."""
        return None

    @classmethod
    def saved(cls, settings: Settings, roles: Collection[str], wanted: Collection[str]) -> list[str]:
        """The inputs that `gradients` must be given."""
        return list(roles)

    @classmethod
    def blanks(cls, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Empty tensors that `gradients` is given for inputs that were not saved."""
        return {}

    @classmethod
    def gradients(cls, backward: Backward) -> dict[str, Tensor]:
        """Of at least each wanted input, by way of `operator.run`, so that they have gradients too.

        Autograd sums each to its input's shape, and casts it.
        """
        raise NotImplementedError(f"gemmery.{backward.settings.function} has no gradient")

    def vmapped(self, stacks: dict[str, Tensor], size: int) -> dict[str, Tensor] | None:
        """The inputs of one call that stands for `size` like this one. None makes `vmap` loop.

        Each of `stacks` has the mapped dimension in front, of size 1 if it is not mapped.
        """
        return None

    @classmethod
    @abstractmethod
    def example(cls, product: Product) -> Self:
        """A call that has this GEMM, on the meta device."""

    @classmethod
    def of_problem(cls, problem: Problem, tensors: dict[str, Tensor]) -> Self:
        """The call that has this problem. Each tensor has three dimensions, of size 1 if broadcast."""
        shaped = {}
        # As a caller would give them, which decides PyTorch's choice of kernel.
        for role, x in tensors.items():
            x = x.expand(problem.shape(role)) if role == "a" or cls.multiplies(role) else x
            x = x[0] if len(x) == 1 else x
            shaped[role] = x[0] if role.startswith("bias") and x.shape[:-1] == (1,) else x
        epilogue, out_dtype = problem.epilogue, getattr(torch, problem.out.dtype)
        settings = Settings(problem.op, out_dtype, problem.precision, epilogue.activation, epilogue.has_alpha)
        return cls(settings, shaped)

    @classmethod
    def products(cls, problem: Problem) -> list[Product] | None:
        """The reverse of `example`, unless that is `Product.of`."""
        return None

    @classmethod
    def multiplies(cls, role: str) -> bool:
        """Whether this input is a B."""
        return role in cls.PROBLEM.B_ROLES

    @classmethod
    def function_for(cls, product: Product) -> str:
        """The simplest of its functions that computes the GEMM."""
        return next(iter(cls.FUNCTIONS), cls.PROBLEM.op)

    @classmethod
    def takes_scales(cls, product: Product) -> bool:
        """Whether `example` can make the GEMM's quantized weights or block scales."""
        return False

    @classmethod
    def flops(cls, product: Product) -> int:
        terms = len(cls.PROBLEM.B_ROLES) * product.batch * product.m * product.n * product.k
        return dtypes.flops_per_term(product.dtype) * terms

    @classmethod
    def randomize(cls, problem: Problem, role: str, x: Tensor) -> None:
        """Fills an input so that accumulators come to about `typical_sum`, and no result overflows."""
        if x.dtype == torch.int8:
            x.random_(-128, 128)
            return
        values = torch.empty(x.shape, dtype=x.dtype if x.itemsize > 1 else torch.float16, device=x.device)
        if role.startswith("scale"):
            values.uniform_(0.5, 1)
        else:
            weight = cls.multiplies(role) and problem.k
            values.normal_(0, cls.typical_sum(problem) / math.sqrt(problem.k) if weight else 1)
        x.copy_(values)

    @staticmethod
    def typical_sum(problem: Problem) -> float:
        return math.sqrt(problem.k) if problem.a.element_bits <= 8 else 1

    @classmethod
    def follows_autocast(cls, role: str) -> bool:
        return not role.startswith("scale")

    # The checks that all share.

    def check_activation(self) -> None:
        check_choice("activation", self.settings.activation, tuple(ACTIVATIONS))

    def name(self, role: str) -> str:
        return self.signature.names.get(role, role)

    def show(self, *roles: str) -> str:
        return " and ".join(f"{self.name(role)} {tuple(self.inputs[role].shape)}" for role in roles)

    def error(self, message: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"gemmery.{self.settings.function}: {message}")

    def require(self, name: str, dtype: torch.dtype, allowed: tuple[str, ...]) -> None:
        if dtype_name(dtype) not in allowed:
            first = self.name("a")
            context = "" if name == first else f"with {first} in {dtype_name(self.inputs['a'].dtype)}, "
            choices = " or ".join(dict.fromkeys(allowed))
            raise self.error(f"{context}{name} must be {choices}, not {dtype_name(dtype)}", TypeError)

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        """Of an input other than `a`, whose dtype is `first`."""
        if self.multiplies(role):
            return dtypes.FLOAT8S if first in dtypes.FLOAT8S else (first,)
        return ("float32",) if role.startswith("scale") else dtypes.outputs(first)

    def _check_tensors(self) -> None:
        for role, x in (self.inputs if self.out is None else self.inputs | {"out": self.out}).items():
            if not isinstance(x, Tensor):
                raise self.error(f"{self.name(role)} must be a tensor, not {type(x).__name__}", TypeError)
            if x.layout != torch.strided or x.is_nested:
                raise self.error(f"{self.name(role)} must be a dense tensor, not sparse or nested", TypeError)
            if x.device != self.device:
                raise self.error(
                    f"{self.name('a')} is on {self.device} but {self.name(role)} is on {x.device}"
                )

    def _check_dtypes(self) -> None:
        first = dtype_name(self.inputs["a"].dtype)
        self.require(self.name("a"), self.inputs["a"].dtype, self.DTYPES)
        extras = self.inputs.keys() - {"a", *self.PROBLEM.B_ROLES}
        if first == "int8" and (extras or self.settings.has_alpha or self.settings.activation):
            message = "int8 products are exact in int32, and take no scale, alpha, addend or activation"
            raise self.error(message, TypeError)
        for role, x in self.inputs.items():
            if role != "a":
                self.require(self.name(role), x.dtype, self.allowed_dtypes(role, first))
        if not isinstance(self.dtype, torch.dtype):
            raise self.error(f"out_dtype must be a torch.dtype, not {self.dtype!r}", TypeError)
        self.require("out_dtype", self.dtype, dtypes.outputs(first))
        if (precision := self.settings.precision) and not dtypes.takes(first, precision):
            raise self.error(dtypes.mismatch(first, precision))

    def _check_out(self, out: Tensor) -> None:
        (shape,) = self.shapes
        if out.shape != shape:
            raise self.error(f"out has the shape {tuple(out.shape)} but the result has {shape}")
        if out.dtype != self.dtype:
            raise self.error(f"out is {out.dtype} but the result is {self.dtype}", TypeError)
        reach = 0
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride <= reach and out.numel():
                raise self.error(
                    f"elements of out overlap: its shape is {shape} and its strides {out.stride()}"
                )
            reach += (size - 1) * stride

    def out_or_stand_in(self) -> Tensor:
        """What has the result's strides and alignment."""
        return torch.empty(self.shapes[0], dtype=self.dtype, device="meta") if self.out is None else self.out
