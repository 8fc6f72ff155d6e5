"""The products of a layer that trains with its activation or gate in their epilogues. All take matrices."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from gemmery.ops import dispatch, operator
from gemmery.ops.activations import ACTIVATE, pre_gradients
from gemmery.ops.concat import sum_of_products
from gemmery.ops.dense import laid_out_like
from gemmery.ops.operation import Description, Operation, Run, Settings, Shape, Way, matrix_of
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.runtime import torch_private
from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.operand import Operand
from gemmery.values.problem import GatedGemm, Gemm, Problem
from gemmery.values.training import BackpropagatingGemm, KeepingGatedGemm, KeepingGemm

_GEMM = Settings("gemm")
_HALVES = (torch.float16, torch.bfloat16)
_KNOWN_BY_OUTPUT = ("relu", "sigmoid")  # PyTorch keeps no pre-activation for these, and so less memory


class _Training(Operation):
    SEVERAL, DTYPES, EPILOGUE = True, dtypes.HALVES, ("bias", *ACTIVATIONS)
    FUNCTIONS: ClassVar = {}

    @staticmethod
    @abstractmethod
    def formula(activation: str | None, x: dict[str, Tensor]) -> list[Tensor]:
        """The RESULTS. A gate has all of them, and an activation alone lacks the last."""

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        return (first,)

    def check(self) -> None:
        a, b = self.inputs["a"], self.inputs["b"]
        if not (a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and self.settings.activation):
            raise self.error(f"{self.show('a', 'b')} must be matrices to multiply, with an activation")
        for role, x in self.inputs.items():
            wanted = {"a": a.shape, "b": b.shape, "b2": b.shape, "bias": b.shape[1:]}.get(
                role, self.shapes[0]
            )
            if x.shape != wanted:
                raise self.error(f"{self.show(role)} must have the shape {tuple(wanted)}")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        gated = "b2" in self.inputs or "pre2" in self.inputs
        return ((self.inputs["a"].shape[0], self.inputs["b"].shape[1]),) * (len(self.RESULTS) - (not gated))

    def describe(self, options: Options) -> Description:
        (m, n), operands = self.shapes[0], {role: matrix_of(x) for role, x in self.inputs.items()}
        result = Operand(operands["a"].dtype, 0, n * (m > 1), int(n > 1))
        operands |= dict.fromkeys(self.RESULTS[: len(self.shapes)], result)
        settings = {"activation": self.settings.activation, "batch_invariant": options.batch_invariant}
        return Description(self.PROBLEM.of(1, m, n, self.inputs["a"].shape[1], operands, **settings))

    def reference(self, alpha: float, beta: float) -> list[Tensor]:
        return self.formula(self.settings.activation, {role: x.double() for role, x in self.inputs.items()})

    def pytorch(self, options: Options, traced: bool = False) -> Way:
        kind, activation = type(self), self.settings.activation
        return Way(lambda inputs, *_: kind.formula(activation, kind.by_role(inputs)))

    @classmethod
    def example(cls, product: Product) -> Self:
        a, b = product.blank_operands()
        extras = {"b2": b, "pre": a.new_empty(product.m, product.n)}
        inputs = {"a": a, "b": b} | {role: x for role, x in extras.items() if role in cls.INPUTS}
        if "bias" in product.epilogue:
            inputs["bias"] = a.new_empty(product.n)
        return cls(Settings(cls.PROBLEM.op, activation=product.activation), inputs)

    @classmethod
    def products(cls, problem: Problem) -> list[Product]:
        """A workload knows them as the products of inference."""
        product = Product.of(problem)._replace(kind=GatedGemm.op if len(problem.B_ROLES) == 2 else Gemm.op)
        return [product if isinstance(problem, KeepingGemm) else product._replace(epilogue=())]


@operator.register
class KeepingOperation(_Training):
    PROBLEM: ClassVar[type[Problem]] = KeepingGemm
    INPUTS: ClassVar[tuple[str, ...]] = ("a", "b", "bias")
    OPERATOR, RESULTS = "keeping", KeepingGemm.OUTPUTS

    @staticmethod
    def formula(activation: str | None, x: dict[str, Tensor]) -> list[Tensor]:
        pre = torch.addmm(x["bias"], x["a"], x["b"]) if "bias" in x else x["a"] @ x["b"]
        if "b2" not in x:
            return [ACTIVATE[activation](pre), pre]
        return [ACTIVATE[activation](pre) * (pre2 := x["a"] @ x["b2"]), pre, pre2]

    @classmethod
    def saved(cls, settings: Settings, roles: Collection[str], wanted: Collection[str]) -> list[str]:
        learning = "b" in wanted or "b2" in wanted
        return [role for role in roles if role not in ("bias", "out") and (role != "a" or learning)]

    @classmethod
    def gradients(
        cls,
        settings: Settings,
        inputs: dict[str, Tensor],
        scalars: tuple[float, float],
        grad: Any,
        wanted: Collection[str],
        run: Run,
    ) -> dict[str, Tensor]:
        """The next layer's backward product may have made the pre-activations' gradients already."""
        out_grad, *grads = grad
        if out_grad is not None:
            parts = pre_gradients(settings.activation, out_grad, inputs["pre"], inputs.get("pre2"))
            grads = [part if x is None else part + x for part, x in zip(parts, grads, strict=True)]
        grads = [torch.zeros_like(inputs["pre"]) if x is None else x for x in grads]
        found, by_role = {"bias": grads[0]}, dict(zip(cls.PROBLEM.B_ROLES, grads, strict=True))
        if "a" in wanted:
            found["a"] = sum_of_products(run, [(part, inputs[role].mT) for role, part in by_role.items()])
        for role in (role for role in by_role if role in wanted):
            rows = inputs["a"], by_role[role]
            found[role] = laid_out_like(inputs[role].stride(-1), *rows, lambda *pair: run(_GEMM, pair))
        return found


@operator.register
class KeepingGatedOperation(KeepingOperation):
    PROBLEM, INPUTS, OPERATOR = KeepingGatedGemm, ("a", "b", "b2"), "keeping_gated"


@operator.register
class BackpropagatingOperation(_Training):
    PROBLEM, INPUTS, OPERATOR = BackpropagatingGemm, ("a", "b", "pre", "pre2"), "backpropagating"
    RESULTS = BackpropagatingGemm.OUTPUTS

    @staticmethod
    def formula(activation: str | None, x: dict[str, Tensor]) -> list[Tensor]:
        return pre_gradients(activation, x["a"] @ x["b"], x["pre"], x.get("pre2"))

    @classmethod
    def gradients(
        cls,
        settings: Settings,
        inputs: dict[str, Tensor],
        scalars: tuple[float, float],
        grad: Any,
        wanted: Collection[str],
        run: Run,
    ) -> dict[str, Tensor]:
        raise NotImplementedError(f"gemmery.{settings.function} is itself a step of a backward pass")


class Kept(NamedTuple):
    """A layer's output as a matrix, and what its gradient needs."""

    activation: str
    output: Tensor
    pres: Sequence[Tensor]

    def shaped_like(self, x: Tensor) -> Tensor:
        return self.output.view(*x.shape[:-1], self.output.shape[1])


def keep(activation: str, x: Tensor, b: Tensor, third: Tensor | None, gated: bool) -> Kept | None:
    """activation(x @ b + third), or activation(x @ b) * (x @ third), if one kernel of gemmery's is to do it.

    A checkpoint's two passes must save the same tensors, whatever their options, so it gets None.
    """
    if x.dtype not in _HALVES or x.ndim < 2 or not x.is_contiguous() or not x.numel():
        return None
    if operator.watched() or torch_private.saved_tensors_are_hooked():
        return None
    if not gated and activation in _KNOWN_BY_OUTPUT:
        return None
    settings = Settings((KeepingGatedGemm if gated else KeepingGemm).op, activation=activation)
    if not dispatch.runs_own(settings, inputs := (x.flatten(0, -2), b, third)):
        return None
    output, *pres = operator.run(settings, inputs)
    return Kept(activation, output, pres)


def backpropagated(activation: str, grad: Tensor, b: Tensor, pres: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients of a layer's pre-activations, if that of its output is grad @ b."""
    settings, inputs = Settings(BackpropagatingGemm.op, activation=activation), (grad, b, *pres)
    if torch.is_grad_enabled() or operator.watched() or not dispatch.runs_own(settings, inputs):
        return pre_gradients(activation, operator.run(_GEMM, (grad, b)), *pres)
    return operator.run(settings, inputs)
