"""The workspace of a GEMM, and the calls of the kernels that fill and drain it."""

from dataclasses import dataclass

from gemmery.families.ozaki.basis import BASIS, Basis
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.values.children import ResidueGemm
from gemmery.values.gpu import Gpu
from gemmery.values.operand import Operand
from gemmery.values.problem import Gemm, Problem
from gemmery.values.space import ceil_div, round_up

_MODULE = "gemmery.families.ozaki.kernels"
_EXPONENTS = Operand("int32", 0, 0, 1)


@dataclass(frozen=True)
class SplitForm:
    lines: int
    tile_k: int
    loads: int
    k_major: bool
    overlaps: bool
    basis: Basis


@dataclass(frozen=True)
class CombineForm:
    rows: int
    cols: int
    has_alpha: bool
    c: int  # its place among the tensors, or 0
    products: int  # their place
    overlaps: bool
    basis: Basis


def residue_product(problem: Problem, gpu: Gpu) -> Problem:
    """A batch for each modulus. Rows start on lines of L2, and K is padded with zeros.

    Only the Hopper kernel can reduce the sums as it stores them. Elsewhere `combine` does.
    """
    kind, dtype = (ResidueGemm, "int8") if gpu.arch == "sm_90" else (Gemm, "int32")
    m, n, k = problem.m, problem.n, round_up(max(problem.k, 1), 128)
    pitch = round_up(n, 128)
    a, b = Operand("int8", m * k, k, 1), Operand("int8", n * k, 1, k)
    return kind(problem.batch * len(BASIS.moduli), m, n, k, a, b, Operand(dtype, m * pitch, pitch, 1))


def _split_tile(k: int, k_major: bool, gpu: Gpu) -> tuple[int, int, int, int]:
    """Its lines and its depth, the loads that it takes, and the warps."""
    if gpu.arch == "interpreter":  # whose time goes by the number of programs
        return 256, 128, 2, 1
    if not k_major:
        return 16, 256, 8, 8
    # With a deep tile few lines are in flight, so they are still in L2 for the second pass.
    depth = next((x for x in (4096, 2048) if round_up(k, x) <= 1.15 * k), 1024)
    return 1, depth, 4, max(4, depth // 512)


def split(problem: Problem, gpu: Gpu, role: str) -> Call:
    product = residue_product(problem, gpu)
    x, lines = (problem.a, problem.m) if role == "a" else (problem.b.transposed(), problem.n)
    k_major = x.row_stride != 1 or x.col_stride == 1
    height, depth, loads, warps = _split_tile(product.k, k_major, gpu)
    form = SplitForm(height, depth, loads, k_major, overlaps(gpu), BASIS)
    if not k_major:  # wide loads would give a thread two lines, and half of a vector of each
        x = x._replace(alignment_bytes=8)
    sizes = Varying(lines), problem.k, product.k, *x.strides
    grid = problem.batch * ceil_div(lines, form.lines), 1, 1
    return Call(_MODULE, "split", (x, product.a, _EXPONENTS), sizes, form, grid, warps, stages=1)


def combine(problem: Problem, gpu: Gpu) -> Call:
    products, operands = residue_product(problem, gpu).out, problem.operands
    rows, cols = 16 if gpu.arch == "interpreter" else 1, 256
    c = list(operands).index("c") if "c" in operands else 0
    form = CombineForm(rows, cols, problem.epilogue.has_alpha, c, len(operands), overlaps(gpu), BASIS)
    strides = [
        Varying(stride) if role in ("a", "b") else stride
        for role, x in operands.items()
        for stride in x.strides
    ]
    sizes = Varying(problem.m), problem.n, Varying(problem.k), products.row_stride, *strides
    grid = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, cols), 1, 1
    tensors = *operands.values(), products, _EXPONENTS, _EXPONENTS
    return Call(_MODULE, "combine", tensors, sizes, form, grid, warps=1, stages=1)


def workspace_sizes(problem: Problem, gpu: Gpu) -> list[int]:
    """In bytes: of A's and B's residues, of their products, and of A's and B's exponents."""
    product = residue_product(problem, gpu)
    residues = [product.batch * x.batch_stride * x.element_bytes for x in product.operands.values()]
    return [
        *residues,
        *(problem.batch * lines * _EXPONENTS.element_bytes for lines in (problem.m, problem.n)),
    ]
