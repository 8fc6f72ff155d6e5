"""A call of any operation in one form, and the checks that it must pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.front.options import check_choice
from gemmery.values import formats
from gemmery.values.problem import ACTIVATIONS, ROLES, Op

INPUTS = tuple(role for role in ROLES if role != "out")
FACTORS = ("a", "b", "b2")
ADDENDS = ("c", "bias", "residual")


class Signature(NamedTuple):
    op: Op
    names: dict[str, str]  # what the function calls each role, where that differs
    transposes_b: bool = False
    vector: str | None = None  # the factor that must be one

    def orient(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inputs, with the factors turned so that the product is a @ b."""
        if not self.transposes_b:
            return inputs
        return {role: x.mT if role in FACTORS[1:] and x.ndim > 1 else x for role, x in inputs.items()}


SIGNATURES = {
    "matmul": Signature("product", {}),
    "gemm": Signature("product", {}),
    "linear": Signature("product", {"a": "x", "b": "weight"}, transposes_b=True),
    "gated_linear": Signature("gated", {"a": "x", "b": "gate_weight", "b2": "up_weight"}, transposes_b=True),
    "gemv": Signature("product", {"b": "x", "c": "y"}, vector="b"),
    "gesummv": Signature("sum", {"a": "x", "b": "a", "b2": "b"}, transposes_b=True, vector="a"),
    "axpy": Signature("axpy", {"a": "x", "b": "y"}),
    # Each op on operands that are already oriented.
    **{op: Signature(op, {}) for op in ("product", "gated", "sum")},
}


class Settings(NamedTuple):
    """The arguments of a call that are neither tensors nor free to change without a new plan."""

    function: str
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    activation: str | None = None
    has_alpha: bool = False


def by_role(inputs: Sequence[Any]) -> dict[str, Tensor]:
    """From inputs in the order of INPUTS, those that were given."""
    return {role: x for role, x in zip(INPUTS, inputs, strict=False) if x is not None}


def format_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size not in (1, result[i]):
                return None
    return tuple(result)


@dataclass(frozen=True)
class Request:
    """Raises TypeError or ValueError, in the caller's own terms, unless the call is sound."""

    settings: Settings
    inputs: dict[str, Tensor]  # by role
    out: Tensor | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.settings.precision, formats.PRECISIONS)
        check_choice("activation", self.settings.activation, ACTIVATIONS)
        self._check_tensors()
        self._check_formats()
        self._check_epilogue_shapes()
        self._check_out()

    @classmethod
    def of(cls, settings: Settings, inputs: Sequence[Any], out: Any = None) -> "Request":
        """From inputs in the order of INPUTS, with None for those not given."""
        required = FACTORS[: 3 if SIGNATURES[settings.function].op in ("gated", "sum") else 2]
        given = {
            role: x for role, x in zip(INPUTS, inputs, strict=False) if x is not None or role in required
        }
        return cls(settings, given, out)

    def hollow(self) -> "Request":
        """The same shapes and formats, with no hold on the caller's memory."""
        inputs = {role: torch.empty(x.shape, dtype=x.dtype, device="meta") for role, x in self.inputs.items()}
        return Request(self.settings, inputs)

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.settings.function]

    @cached_property
    def oriented(self) -> dict[str, Tensor]:
        return self.signature.orient(self.inputs)

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.settings.out_dtype or getattr(torch, formats.outputs(format_of(self.inputs["a"]))[0])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        a, b = self.oriented["a"], self.oriented["b"]
        if self.signature.op == "axpy":
            shape = _broadcast(a.shape, b.shape)
            if shape is None:
                raise self._error(f"{self._show('a', 'b')} do not broadcast")
            return shape
        if not (a.ndim and b.ndim):
            raise self._error(f"{self._show('a', 'b')} must each have at least one dimension")
        if self.signature.vector and self.inputs[self.signature.vector].ndim != 1:
            raise self._error(f"{self._show(self.signature.vector)} must be a vector")
        if "b2" in self.inputs and self.oriented["b2"].shape != b.shape:
            raise self._error(f"{self._show('b', 'b2')} must have the same shape")
        depth = b.shape[-2:][0]
        if a.shape[-1] != depth:
            sizes = f"their inner sizes are {a.shape[-1]} and {depth}"
            raise self._error(f"{self._show('a', 'b')} cannot be multiplied: {sizes}")
        batch = _broadcast(a.shape[:-2], b.shape[:-2])
        if batch is None:
            raise self._error(f"the batch dimensions of {self._show('a', 'b')} do not broadcast")
        return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The result's, with the dimensions that a vector factor drops put back."""
        a, b = self.oriented["a"], self.oriented["b"]
        batch = self.shape[: len(self.shape) - (a.ndim > 1) - (b.ndim > 1)]
        return (*batch, a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1)

    @staticmethod
    def as_matrix(role: str, factor: Tensor) -> Tensor:
        """An oriented factor, with a vector made a row of `a` or a column of `b`."""
        return factor if factor.ndim > 1 else factor.unsqueeze(0 if role == "a" else 1)

    def as_matrices(self, role: str, tensor: Tensor) -> Tensor:
        """An oriented input or the output, as a view with all of the batch dimensions and two more."""
        *batch, m, n = self.matrix_shape
        if role in FACTORS:
            matrix = self.as_matrix(role, tensor)
            return matrix.expand(*batch, *matrix.shape[-2:])
        if role in ("scale_a", "scale_b"):
            return (tensor.reshape(()) if tensor.numel() == 1 else tensor).expand(*batch, m, n)
        view = tensor.expand(self.shape)
        view = view if self.oriented["b"].ndim > 1 else view.unsqueeze(-1)
        return view if self.oriented["a"].ndim > 1 else view.unsqueeze(-2)

    def _name(self, role: str) -> str:
        return self.signature.names.get(role, role)

    def _show(self, *roles: str) -> str:
        return " and ".join(f"{self._name(role)} {tuple(self.inputs[role].shape)}" for role in roles)

    def _error(self, message: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"gemmery.{self.settings.function}: {message}")

    def _check_tensors(self) -> None:
        for role, x in (self.inputs if self.out is None else self.inputs | {"out": self.out}).items():
            if not isinstance(x, Tensor):
                raise self._error(f"{self._name(role)} must be a tensor, not {type(x).__name__}", TypeError)
            if x.layout != torch.strided or x.is_nested:
                raise self._error(
                    f"{self._name(role)} must be a dense tensor, not sparse or nested", TypeError
                )
            if x.device != (device := self.inputs["a"].device):
                raise self._error(f"{self._name('a')} is on {device} but {self._name(role)} is on {x.device}")

    def _check_formats(self) -> None:
        found = {role: format_of(x) for role, x in self.inputs.items()}
        factor = found["a"]

        def require(name: str, dtype: str, allowed: tuple[str, ...]) -> None:
            if dtype not in allowed:
                context = "" if name == self._name("a") else f"with {self._name('a')} in {factor}, "
                raise self._error(
                    f"{context}{name} must be {' or '.join(dict.fromkeys(allowed))}, not {dtype}", TypeError
                )

        require(
            self._name("a"), factor, formats.FACTORS if self.signature.op == "product" else formats.FLOATS
        )
        for role in found.keys() & FACTORS[1:]:
            require(
                self._name(role), found[role], formats.FLOAT8S if factor in formats.FLOAT8S else (factor,)
            )
        if not isinstance(self.dtype, torch.dtype):
            raise self._error(f"out_dtype must be a torch.dtype, not {self.dtype!r}", TypeError)
        require("out_dtype", str(self.dtype).removeprefix("torch."), formats.outputs(factor))
        if factor == "int8" and (len(found) > 2 or self.settings.has_alpha or self.settings.activation):
            raise self._error(
                "int8 products are exact in int32, and take no scale, alpha, addend or activation", TypeError
            )
        for role in found.keys() - FACTORS:
            require(
                self._name(role), found[role], formats.outputs(factor) if role in ADDENDS else ("float32",)
            )
        if self.settings.precision and factor != "float32":
            raise self._error(f"precision {self.settings.precision!r} is for float32 factors, not {factor}")

    def _check_epilogue_shapes(self) -> None:
        shape = self.shape
        for role, x in self.inputs.items():
            if role in ADDENDS and _broadcast(x.shape, shape) != shape:
                raise self._error(f"{self._show(role)} does not broadcast to the result {shape}")
            if role in ("scale_a", "scale_b") and x.numel() != 1:
                *batch, m, n = self.matrix_shape
                wanted = (m, 1) if role == "scale_a" else (1, n)
                # Under vmap, one number is a batch of 1 x 1 matrices.
                if x.shape[-2:] not in (wanted, (1, 1)) or _broadcast(x.shape[:-2], tuple(batch)) != tuple(
                    batch
                ):
                    raise self._error(f"{self._show(role)} must be one number or have the shape {wanted}")

    def _check_out(self) -> None:
        out = self.out
        if out is None:
            return
        if out.shape != self.shape:
            raise self._error(f"out has the shape {tuple(out.shape)} but the result has {self.shape}")
        if out.dtype != self.dtype:
            raise self._error(f"out is {out.dtype} but the result is {self.dtype}", TypeError)
        reach = 0
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride <= reach and out.numel():
                raise self._error(
                    f"elements of out overlap: its shape is {self.shape} and its strides {out.stride()}"
                )
            reach += (size - 1) * stride
