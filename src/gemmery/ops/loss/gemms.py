"""The operations for the three GEMMs in `values/loss.py`, which have kernels only on Hopper."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops.gemm import matmul
from gemmery.ops.loss.call import logits_pitch
from gemmery.ops.operation import Description, Fallback, Inputs, Operation, Settings, Shape, operand_of
from gemmery.ops.operator import register
from gemmery.ops.options import Options, Using
from gemmery.ops.product import Product
from gemmery.values import loss
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

Matmul = Callable[[Tensor, Tensor], Tensor]  # whose result is not rounded to the operands' dtype

NUMERATORS, INPUT_GRADIENT, HEAD_GRADIENT = loss.ExponentialGemm.op, loss.DeviceMGemm.op, loss.DeviceKGemm.op
_MOST_SUM = 2**32  # as in exponentials.cuh
_DTYPES = {"counts": "int32", "row_targets": "int32", "sums": "float32", "scale_a": "float32", "c": "float32"}


def _blank(role: str, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, _DTYPES[role]), device="meta")


class LossGemm(Operation):
    """The loss makes every operand but the head, and has checked that. Vectors run along the rows."""

    INPUTS = ("a", "b", "counts", "b2", "row_targets", "sums", "scale_a", "c")
    OPERATOR = "loss_gemm"
    DTYPES = ("bfloat16",)
    compute: Callable[..., Tensor]  # takes a `Matmul`, alpha, beta and the inputs by role

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        return (_DTYPES.get(role, first),)

    def check(self) -> None:
        if self.inputs["a"].shape[1:] != self.inputs["b"].shape[:-1]:
            raise self.error(f"{self.show('a', 'b')} cannot be multiplied")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((self.inputs["a"].shape[0], self.inputs["b"].shape[1]),)

    def describe(self, options: Options) -> Description:
        tensors = self.inputs | {"out": self.out_or_stand_in()}
        operands = {role: operand_of(x, 0, *(*x.stride(), 0, 0)[:2]) for role, x in tensors.items()}
        (m, k), n = tensors["a"].shape, tensors["b"].shape[1]
        return Description(self.PROBLEM.of(1, m, n, k, operands))

    def reference(self, alpha: float, beta: float) -> Tensor:
        return self.compute(lambda a, b: a.double() @ b.double(), alpha, beta, **self.inputs)

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        kind, dtype = type(self), self.dtype

        def compute(inputs: Inputs, alpha: float, beta: float) -> Tensor:
            with Using(options._replace(backend="vendor", planner=None)):
                given = kind.by_role(inputs)
                found = kind.compute(lambda a, b: matmul(a, b, out_dtype=torch.float32), alpha, beta, **given)
            return found.to(dtype)

        return Fallback(compute, direct=False)

    @classmethod
    def example(cls, product: Product) -> Self:
        (a, b), m, n = product.unbatched(product.op).blank_operands(), product.m, product.n
        settings, out = Settings(product.op, getattr(torch, product.result_dtype)), None
        inputs = {"a": a, "b": b, "counts": _blank("counts", m + 1)}
        inputs |= dict.fromkeys(cls.PROBLEM.B_ROLES, b)
        if cls.PROBLEM is loss.ExponentialGemm:
            inputs["row_targets"] = _blank("row_targets", m, 2)
            inputs["sums"] = _blank("sums", m, 2 * ceil_div(n, loss.SUMMED_CLASSES))
            out = a.new_empty(m, logits_pitch(n), dtype=settings.out_dtype)[:, :n]
        for word in product.epilogue:
            role = "c" if word == "c" else "scale_a"
            inputs[role] = _blank(role, *{"a_scale": (), "row_scales": (m,), "c": (m, n)}[word])
        return cls(settings, inputs, out)

    @classmethod
    def flops(cls, product: Product) -> int:
        return 2 * product.m * product.n * product.k

    @classmethod
    def randomize(cls, problem: Problem, role: str, x: Tensor) -> None:
        """No token is ignored, and the targets are spread evenly over the classes."""
        if role == "counts":
            tokens = problem.k if problem.LEAST_DEVICE_K else problem.m
            first_classes = torch.arange(-1, x.numel() - 1) * loss.SEGMENT_CLASSES
            counts = (tokens - tokens * first_classes // problem.m).clamp(min=0)
            counts[0] = max(tokens, loss.LEAST_COUNT)
            x.copy_(counts.view(x.shape))
        elif role in ("b2", "row_targets"):  # which tokens get their `b2` depends on the kernel's tiles
            x.zero_()
        else:
            super().randomize(problem, role, x)


@register
class Numerators(LossGemm):
    PROBLEM = loss.ExponentialGemm

    @staticmethod
    def compute(mm: Matmul, alpha: float, _: float, **x: Tensor) -> Tensor:
        logits, (offset, target) = mm(x["a"], x["b"]), x["row_targets"].split(1, 1)
        classes, offset = logits.shape[1], offset.view(torch.float32)[..., None]
        logits = F.pad(logits, (0, -classes % loss.SUMMED_CLASSES), value=-torch.inf)
        logits.scatter_(1, target.long().clamp(min=0), -torch.inf)
        tiles = logits.unflatten(1, (-1, loss.SUMMED_CLASSES))
        fits = ((tiles - offset) * alpha).exp2_().sum(2, True) <= _MOST_SUM
        offsets = offset.where(fits, tiles.amax(2, True))
        tiles.sub_(offsets).mul_(alpha).exp2_()
        x["sums"].copy_(torch.cat((tiles.sum(2, True), offsets), 2).flatten(1))
        return logits[:, :classes]


@register
class InputGradient(LossGemm):
    PROBLEM = loss.DeviceMGemm
    EPILOGUE = ("row_scales",)

    @staticmethod
    def compute(mm: Matmul, *_: float, **x: Tensor) -> Tensor:
        return mm(x["a"], x["b"]) * (x["scale_a"].view(-1, 1) if "scale_a" in x else 1)


@register
class HeadGradient(LossGemm):
    PROBLEM = loss.DeviceKGemm
    EPILOGUE = ("a_scale", "c")

    @staticmethod
    def compute(mm: Matmul, _: float, beta: float, **x: Tensor) -> Tensor:
        """What lies beyond the counts may never have been written."""
        tokens, counts = torch.arange(len(x["b"]), device=x["b"].device), x["counts"].flatten()
        a, b2 = x["a"].where(tokens < counts[0], 0), x["b2"].where(tokens[:, None] < counts[1], 0)
        return (mm(a, x["b"]) + mm(a, b2)) * x.get("scale_a", 1) + beta * x.get("c", 0)
