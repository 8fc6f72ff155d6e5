"""The launch lists of a LoRA adapter: two kernels forward, and three backward.

They are bound by memory and have no choices, and so no plan. One list serves any number of tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Rows, Steps, TritonStep
from gemmery.values.operand import Operand
from gemmery.values.space import ceil_div, next_power_of_two, round_up

MOST_TOKENS, MOST_RANK = 2**29, 256

_MODULE = "gemmery.families.lora.kernels"
_STRIP_COLUMNS, _MOST_PARTS = 512, 8  # rows are cut into strips, since their blocks alone leave SMs idle
_TOKENS = Rows(MOST_TOKENS)
_PARTIALS = Operand("float32", 0, 0, 1)
_WARPS = 4


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    rows: int
    cols: int
    rank: int
    stages: int
    overlaps: bool
    drops: bool
    adds: bool
    most_parts: int = _MOST_PARTS


def padded_rank(rank: int) -> int:
    return max(16, next_power_of_two(rank))


def _strip(width: int) -> int:
    return max(_STRIP_COLUMNS, round_up(ceil_div(width, _MOST_PARTS), 256))


def parts(width: int) -> int:
    """How many partial sums a token of this width has."""
    return ceil_div(width, _strip(width))


def _by_rows(
    name: str, tensors: tuple[Operand, ...], sizes: tuple[int, ...], form: Form, strips: int
) -> Call:
    grid = Rows(MOST_TOKENS, lambda tokens: ceil_div(tokens, form.rows)), strips, 1
    return Call(_MODULE, name, tensors, (_TOKENS, *sizes), form, grid, _WARPS, form.stages)


class Adapter(NamedTuple):
    """y + scalar * (x * mask) @ down.T @ up.T. Its tensors are contiguous, and have these roles:

    x, x_grad            (tokens, inputs), in 16 bits
    mask                 like x, in bytes
    base_grad            like x, and added to its gradient
    y, out, grad         (tokens, outputs), likewise
    down, down_grad      (rank, inputs)
    up, up_grad          (outputs, rank)
    hidden, hidden_grad  (tokens, 2, padded rank): planes of scalar * x @ down.T, and of scalar * grad @ up
    partials             (tokens, parts, padded rank), in float32
    """

    gpu: Gpu
    inputs: int
    outputs: int
    rank: int
    activations: Operand
    weights: Operand
    mask: Operand | None

    def forward(self) -> Steps:
        return self._down("x", "down"), self._up("hidden", "up", "y", "out")

    def backward(self, wants_x: bool, has_base_grad: bool) -> Steps:
        rank = padded_rank(self.rank)
        form = self._form(min(64, 4096 // rank), 64, 6, drops=bool(self.mask))
        mask, mask_role = self._mask(form)
        half = self.activations, self.activations, self.weights
        tensors, sizes = (half[0], mask, *half[1:], *half), (_TOKENS, self.inputs, self.outputs, self.rank)
        grid = ceil_div(self.inputs, form.cols) + ceil_div(self.outputs, form.cols), 1, 1
        call = Call(_MODULE, "weight_gradients", tensors, sizes, form, grid, _WARPS, form.stages)
        return (
            self._down("grad", "up"),
            self._up(
                "hidden_grad", "down", "base_grad" if has_base_grad else None, "x_grad" if wants_x else None
            ),
            call.on("x", mask_role, "hidden_grad", "down_grad", "grad", "hidden", "up_grad"),
        )

    def every_step(self) -> Steps:
        """Of both passes, whichever gradients they have, and without dropout too, as in evaluation."""
        backward = (
            step for flags in ((False, False), (True, False), (True, True)) for step in self.backward(*flags)
        )
        return [*self.forward(), *backward, *self._replace(mask=None).forward()]

    def _form(self, rows: int, cols: int, most_stages: int, drops: bool, adds: bool = False) -> Form:
        """With as many stages as leave shared memory for a second block."""
        rank = padded_rank(self.rank)
        stage_bytes = (2 + drops) * rows * cols + 4 * rank * max(rows, cols)
        stages = max(2, min(most_stages, self.gpu.shared_bytes // 2 // stage_bytes))
        return Form(rows, cols, rank, stages, overlaps(self.gpu), drops, adds)

    def _mask(self, form: Form) -> tuple[Operand, str]:
        """Its operand and role, or stand-ins that are not read."""
        return (self.mask, "mask") if self.mask and form.drops else (self.activations, "x")

    def _matrix(self, role: str) -> tuple[int, int, int]:
        """A weight's width, and its strides along that and along the rank."""
        return (self.inputs, 1, self.inputs) if role == "down" else (self.outputs, self.rank, 1)

    def _down(self, x: str, weight: str) -> TritonStep:
        (width, *strides), rank = self._matrix(weight), padded_rank(self.rank)
        form = self._form(min(64, 4096 // rank), min(64, 4096 // rank), 4, bool(self.mask) and x == "x")
        mask, mask_role = self._mask(form)
        tensors = self.activations, mask, self.weights, _PARTIALS
        call = _by_rows(
            "project_down", tensors, (width, _strip(width), self.rank, *strides), form, parts(width)
        )
        return call.on(x, mask_role, weight, "partials")

    def _up(self, hidden: str, weight: str, addend: str | None, out: str | None) -> TritonStep:
        """Without `out` it writes only `hidden`."""
        (width, *strides), rank = self._matrix(weight), padded_rank(self.rank)
        drops = bool(self.mask) and out == "x_grad"
        form = self._form(min(64, 4096 // rank), max(16, 2048 // rank), 3, drops, adds=bool(addend))
        mask, mask_role = self._mask(form)
        summed = Varying(parts(self.outputs if weight == "down" else self.inputs))
        sizes = width, _strip(width) if out else 0, self.rank, *strides, summed
        tensors = _PARTIALS, self.activations, self.weights, mask, self.activations, self.activations
        call = _by_rows("project_up", tensors, sizes, form, parts(width) if out else 1)
        return call.on("partials", hidden, weight, mask_role, addend or hidden, out or hidden)
