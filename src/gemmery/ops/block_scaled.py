"""`gemm` of float8 matrices with a scale for each 128 terms: 1x128 of `a`, and 128x128 or 128x1 of `b`."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops import vendor_gemm
from gemmery.ops.dense import SCALES
from gemmery.ops.operation import (
    BY_FUNCTION,
    Backward,
    Description,
    Fallback,
    Inputs,
    Operation,
    Settings,
    Shape,
    Signature,
    operand_of,
)
from gemmery.ops.operator import run
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.runtime import torch_private
from gemmery.values import dtypes
from gemmery.values.operand import Scales
from gemmery.values.problem import Gemm, Problem
from gemmery.values.quantized import BLOCK, E4M3_MAX, LEAST_SCALE
from gemmery.values.space import ceil_div

FUNCTION = "block_scaled_gemm"
_FLOAT8S = frozenset(getattr(torch, name) for name in dtypes.FLOAT8S)


def applies(a: Any, b: Any, scale_a: Any, scale_b: Any) -> bool:
    """Whether `gemm`'s scales are meant for blocks. With one block of K and of N, either reading is right."""
    if not (isinstance(scale_a, Tensor) and isinstance(scale_b, Tensor) and isinstance(a, Tensor)):
        return False
    if not (isinstance(b, Tensor) and scale_a.ndim == scale_b.ndim == b.ndim == 2 and a.dtype in _FLOAT8S):
        return False
    if b.shape[0] > BLOCK:
        return scale_a.shape[1] > 1 or scale_b.shape[0] > 1
    return 1 < scale_b.shape[1] < b.shape[1]


def spread(scales: Tensor, block: tuple[int, int], shape: Shape) -> Tensor:
    """Each block's scale at each of its elements, for matrices of this shape."""
    (rows, cols), (height, width) = shape[-2:], block
    return scales.repeat_interleave(height, -2)[..., :rows, :].repeat_interleave(width, -1)[..., :cols]


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix as e4m3 codes and their scales, by PyTorch."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(2, True) * (1 / E4M3_MAX)).clamp(min=LEAST_SCALE)
    codes = (blocks * scales.reciprocal()).flatten(1)[:, : x.shape[1]].to(torch.float8_e4m3fn)
    return codes, scales[..., 0]


class BlockScaledOperation(Operation):
    """It shares its type of problem and its operator with the other dense GEMMs."""

    PROBLEM = Gemm
    FUNCTIONS: ClassVar = {FUNCTION: Signature()}
    DTYPES = dtypes.FLOAT8S

    def error(self, message: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"gemmery.gemm: {message}")

    def _gemm(self, inputs: dict[str, Tensor], out_dtype: Any, out: Tensor | None = None) -> Operation:
        settings = self.settings._replace(function="gemm", out_dtype=out_dtype)
        return BY_FUNCTION["gemm"](settings, {x: inputs[x] for x in inputs if x not in SCALES}, out)

    def check(self) -> None:
        if self.inputs["a"].ndim != 2 or self.inputs["b"].ndim != 2:
            raise self.error(f"with block scales, {self.show('a', 'b')} must be matrices")
        self._unscaled = self._gemm(self.inputs, self.settings.out_dtype, self.out)
        (m, n), blocks = self.shapes[0], ceil_div(self.inputs["a"].shape[1], BLOCK)
        by_blocks, by_columns = (blocks, ceil_div(n, BLOCK)), (blocks, n)
        shape_a, shape_b = (self.inputs[role].shape for role in SCALES)
        if shape_a != (m, blocks) or shape_b not in (by_blocks, by_columns):
            raise self.error(
                f"{self.show(*SCALES)} must have the shapes {(m, 1)} and {(1, n)}, "
                f"or for blocks of {BLOCK}, {(m, blocks)} and {by_blocks} or {by_columns}"
            )
        self._block_n = BLOCK if shape_b == by_blocks else 1

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self._unscaled.shapes

    def describe(self, options: Options) -> Description:
        problem, transposed, _ = self._unscaled.describe(options)
        assert isinstance(problem, Gemm)
        problem = problem.transposed() if transposed else problem

        def scales(x: Tensor, block_mn: int) -> Scales:
            strides = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
            return Scales(operand_of(x, 0, *strides), block_mn, BLOCK)

        a = problem.a._replace(scales=scales(self.inputs["scale_a"], 1))
        b = problem.b._replace(scales=scales(self.inputs["scale_b"], self._block_n))
        return Description(replace(problem, a=a, b=b))

    def _widened(self, inputs: dict[str, Tensor], dtype: torch.dtype) -> Operation:
        """The same GEMM, of operands that have been multiplied by their scales."""
        wide = {role: x.to(dtype) for role, x in inputs.items()}
        for role, block in ("a", (1, BLOCK)), ("b", (BLOCK, self._block_n)):
            wide[role] = wide[role] * spread(wide[f"scale_{role}"], block, wide[role].shape)
        return self._gemm(wide, None)

    def reference(self, alpha: float, beta: float) -> Tensor:
        return self._widened(self.inputs, torch.float64).reference(alpha, beta)

    def _suits_scaled_mm(self) -> bool:
        """cuBLAS has block scales on Hopper alone, in one layout."""
        a, b, scale_a, scale_b = (self.inputs[role] for role in ("a", "b", *SCALES))
        (m, k), n, version = a.shape, b.shape[1], torch.version.cuda
        return bool(
            a.is_cuda
            and version
            and tuple(map(int, version.split("."))) >= (12, 9)
            and torch.cuda.get_device_capability(a.device) == (9, 0)
            and a.dtype == b.dtype == torch.float8_e4m3fn
            and self._block_n == BLOCK
            and min(m, n, k) > 0
            and not (m % 4 or n % BLOCK or k % (4 * BLOCK))
            and not any(x.data_ptr() % 16 for x in self.inputs.values())
            and (a.stride(), b.stride()) == ((k, 1), (1, k))
            and (scale_a.stride(), scale_b.stride()) == ((1, m), (1, k // BLOCK))
        )

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        call = self if traced else self.meta_copy()
        direct = not (traced or options.batch_invariant) and self._suits_scaled_mm()

        def compute(inputs: Inputs, alpha: float, beta: float) -> Tensor:
            x = call.by_role(inputs)
            if not direct:
                wide = call._widened(x, torch.float32)
                fallback = wide.pytorch(options._replace(precision="ieee"), traced)
                return fallback.compute(call.in_order(wide.inputs), alpha, beta).to(call.dtype)
            scale_a, scale_b = map(x.pop, SCALES)
            y = torch_private.scaled_mm(x["a"], x["b"], scale_a, scale_b, out_dtype=call.dtype)
            alpha = alpha if call.settings.has_alpha else 1
            return vendor_gemm.epilogue(y, x, alpha, beta, call.settings.activation).to(call.dtype)

        return Fallback(compute, direct)

    @classmethod
    def gradients(cls, backward: Backward) -> dict[str, Tensor]:
        """Those of the widened GEMM."""
        settings, inputs, scalars, grad, wanted = backward
        call, again = cls(settings, inputs), torch.is_grad_enabled()
        with torch.enable_grad():
            leaves = {role: x.float().view_as(x) for role, x in inputs.items()}  # one may depend on another
            wide = call._widened(leaves, torch.float32)
            y = run(wide.settings, cls.in_order(wide.inputs), None, *scalars)
            sources = [leaves[role] for role in wanted]
            found = torch.autograd.grad(y, sources, grad.float(), create_graph=again)
        return dict(zip(wanted, found, strict=True))

    @classmethod
    def of_problem(cls, problem: Problem, tensors: dict[str, Tensor]) -> Self:
        inputs = {role: x.expand(problem.shape(role))[0] for role, x in tensors.items()}
        epilogue, out_dtype = problem.epilogue, getattr(torch, problem.out.dtype)
        return cls(Settings(FUNCTION, out_dtype, None, epilogue.activation, epilogue.has_alpha), inputs)

    @classmethod
    def example(cls, product: Product) -> Self:
        plain = BY_FUNCTION["gemm"].example(product._replace(scale_block=None, epilogue=product.epilogue[1:]))
        block_n, blocks = (product.scale_block or (BLOCK,))[0], ceil_div(product.k, BLOCK)
        scale_a, scale_b = (
            torch.empty(shape, dtype=torch.float32, device="meta").mT
            for shape in ((blocks, product.m), (ceil_div(product.n, block_n), blocks))
        )
        inputs = plain.inputs | {"scale_a": scale_a, "scale_b": scale_b}
        return cls(plain.settings._replace(function=FUNCTION), cls.by_role(cls.in_order(inputs)))


BY_FUNCTION[FUNCTION] = BlockScaledOperation
