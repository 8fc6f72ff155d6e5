"""The GEMMs of a fused loss. Its tokens are sorted by falling target, so that the ignored ones come last.

Only the GPU reads `counts`, a vector of int32. Its first element says how many tokens to multiply: at least
LEAST_COUNT, or 0 to leave the output as it is. The rest are segment offsets: element 1 + i is the number of
tokens whose target is at least i * SEGMENT_CLASSES.
"""

from dataclasses import dataclass

from gemmery.values.operand import Operand
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div

LEAST_COUNT, SEGMENT_CLASSES, SUMMED_CLASSES = 512, 64, 256


@dataclass(frozen=True, kw_only=True)
class DeviceMGemm(Problem):
    """epilogue(a @ b), with a row for each token. It writes whole tiles."""

    op = "loss_input_gradient"

    counts: Operand


@dataclass(frozen=True, kw_only=True)
class DeviceKGemm(Problem):
    """epilogue(a @ b), with a term for each token and a row for each class. It reads whole stages.

    `b2` is the rounding error of `b`. It is added back for the large terms, whose target is the row.
    """

    op = "loss_head_gradient"
    B_ROLES = ("b", "b2")
    LEAST_DEVICE_K = LEAST_COUNT

    counts: Operand
    b2: Operand

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True, kw_only=True)
class ExponentialGemm(DeviceMGemm):
    """2 ** (alpha * (a @ b - offset)), and 0 at each row's target.

    A row of `row_targets` has the offset, in float32's bits, and the target. For every SUMMED_CLASSES of a
    row's columns, `sums` gets their sum and their offset. That is their largest logit if the row's own offset
    would make the sum too large.
    """

    op = "loss_numerators"
    HAND_WRITTEN_EPILOGUE, TILE_COLUMNS = "exponentials", SUMMED_CLASSES

    row_targets: Operand
    sums: Operand

    def shape(self, role: str) -> tuple[int, int, int]:
        cols = {"row_targets": 2, "sums": 2 * ceil_div(self.n, SUMMED_CLASSES)}
        return (1, self.m, cols[role]) if role in cols else super().shape(role)
