"""Problems that no call has: complex and `ozaki` plans hand them back to the planner."""

from dataclasses import dataclass

from gemmery.values.problem import Problem


@dataclass(frozen=True)
class EmbeddedGemm(Problem):
    """epilogue(a @ b) in real numbers, where `b` is a complex matrix read as blocks [[re, im], [-im, re]].

    Rows of (re, im, re, im, ...) times such blocks are the complex GEMM's. Sizes and strides count real
    numbers, so a block starts at its first row and column times `b`'s strides, and holds two numbers there.
    """

    op = "embedded"

    @property
    def signs(self) -> tuple[int, ...]:
        """Of a block's elements, row by row. They also stand for the conjugation of either operand."""
        a, b = (-1 if x.conjugate else 1 for x in (self.a, self.b))
        return 1, b, -a * b, a


@dataclass(frozen=True)
class ResidueGemm(Problem):
    """a @ b in int8, as the remainders nearest zero. Batches go round `dtypes.OZAKI_MODULI`.

    Rows of the output are aligned and padded to 16 bytes, and the padding may be written.
    """

    op = HAND_WRITTEN_EPILOGUE = "residues"
    MOST_K = 1 << 14  # sums then stay under 2^29, whose quotients 32-bit arithmetic finds exactly
