"""A matrix times its own transpose."""

from dataclasses import dataclass, fields

from gemmery.values.problem import Gemm, Problem


@dataclass(frozen=True)
class Gram(Gemm):
    """a @ aᵀ: a GEMM whose `b` is the same memory as `a`, so that one triangle gives the other.

    Only a call's addresses can show that. So no file stores such a problem, and tools see the plain GEMM.
    """

    SYMMETRIC, BENCHMARKED_AS = True, None
    TRANSPOSABLE = TOKENS_ALONG_K = False

    @classmethod
    def like(cls, problem: Problem) -> "Gram | None":
        """What the problem is if its operands start at one address."""
        mirrored = problem.m == problem.n and problem.b == problem.a.transposed()
        if type(problem) is not Gemm or problem.fused or not mirrored:
            return None
        return cls(**{field.name: getattr(problem, field.name) for field in fields(problem)})

    @property
    def flops(self) -> int:
        return self.batch * self.m * (self.m + 1) * self.k
