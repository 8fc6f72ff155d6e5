"""A gate of block-scaled float8 GEMMs, whose epilogue rounds its result for the next such GEMM."""

from typing import Self

import torch
from torch import Tensor

from gemmery.ops import block_scaled
from gemmery.ops.block_scaled import BlockScaledOperation
from gemmery.ops.operation import Description, Fallback, Inputs, Operation, Settings, Shape, matrix_of
from gemmery.ops.operator import register
from gemmery.ops.options import Options
from gemmery.ops.pointwise import ACTIVATE
from gemmery.ops.product import Product
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.float8 import Float8Gate
from gemmery.values.operand import Operand
from gemmery.values.problem import Gemm, Problem
from gemmery.values.quantized import BLOCK

_SIDE = Settings(block_scaled.FUNCTION, torch.float32)


def _sides(inputs: Inputs) -> list[Inputs]:
    a, gate, up, scale_a, gate_scales, up_scales = inputs
    return [(a, gate, None, scale_a, gate_scales), (a, up, None, scale_a, up_scales)]


@register
class Float8GateOperation(Operation):
    """Its results are codes and their scales. Only compiled graphs call it."""

    PROBLEM, OPERATOR, SEVERAL = Float8Gate, Float8Gate.op, True
    INPUTS = ("a", "b", "b2", "scale_a", "scale_b", "scale_b2")
    DTYPES, EPILOGUE = ("float8_e4m3fn",), ("block_scales", *ACTIVATIONS)

    def check(self) -> None:
        self._gemms = [Operation.of(_SIDE, side) for side in _sides(self.in_order(self.inputs))]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        m, n = self._gemms[0].shapes[0]
        return (m, n), (m, n // BLOCK)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return torch.float8_e4m3fn, torch.float32

    def describe(self, options: Options) -> Description:
        operands = {role: matrix_of(x) for role, x in self.inputs.items()}
        (m, n), k = self.shapes[0], self.inputs["a"].shape[1]
        operands |= {
            "out": Operand("float8_e4m3fn", 0, n, 1),
            "scale_out": Operand("float32", 0, n // BLOCK, 1),
        }
        blocks = {"scale_a_block": (1, BLOCK), "scale_b_block": (BLOCK, BLOCK)}
        fields: dict = {"activation": self.settings.activation, "batch_invariant": options.batch_invariant}
        return Description(Float8Gate.of(1, m, n, k, operands, **blocks, **fields))

    def reference(self, alpha: float, beta: float) -> tuple[Tensor, Tensor]:
        gate, up = (x.reference(1, 1) for x in self._gemms)
        return block_scaled.quantize_rows(ACTIVATE[self.settings.activation](gate) * up)

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        gemms, activate = (
            [x.pytorch(options, traced) for x in self._gemms],
            ACTIVATE[self.settings.activation],
        )

        def compute(inputs: Inputs, *_: float) -> tuple[Tensor, Tensor]:
            gate, up = (x.compute(side, 1, 1) for x, side in zip(gemms, _sides(inputs), strict=True))
            return block_scaled.quantize_rows(activate(gate) * up)

        return Fallback(compute, direct=False)

    @classmethod
    def products(cls, problem: Problem) -> list[Product]:
        """Tools cannot check a result in float8, so they see the two GEMMs."""
        return [Product.of(problem)._replace(kind=Gemm.op, out_dtype=None)] * 2

    @classmethod
    def example(cls, product: Product) -> Self:
        x = BlockScaledOperation.example(product._replace(kind=Gemm.op)).inputs
        inputs = cls.in_order(x | {"b2": x["b"], "scale_b2": x["scale_b"]})
        return cls(Settings(Float8Gate.op, activation=product.activation), cls.by_role(inputs))
