import itertools

import pytest
import torch
from helpers import DEVICE, assert_product, assert_rounded_once, following, no_vendor_product, plans_for

import gemmery
from gemmery.bench.cases import Case
from gemmery.runtime.strides import twin
from gemmery.values.problem import Problem

M, N, K = (200, 136, 328) if DEVICE == "cuda" else (9, 6, 11)
COMPLEX = [torch.complex64, torch.complex128]


def random(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def viewed(how, *shape, dtype=torch.complex64):
    """n is row-major, t transposed, s every other element, and a capital a conjugate view."""
    *batch, rows, cols = shape
    x = {
        "n": lambda: random(*shape, dtype=dtype),
        "t": lambda: random(*batch, cols, rows, dtype=dtype).mT,
        "s": lambda: random(*batch, 2 * rows, 2 * cols + 1, dtype=dtype)[..., ::2, 1::2],
    }[how.lower()]()
    return x.conj() if how.isupper() else x


@pytest.mark.parametrize("layout", ["nn", "Nt", "nT", "TN", "tt", "sS"])
def test_every_layout_and_conjugation_under_every_plan(layout):
    a, b = viewed(layout[0], M, K), viewed(layout[1], K, N)
    plans = plans_for(lambda: gemmery.matmul(a, b))
    assert {plan.precision for plan in plans} == {"bf16x6", "ieee"}
    for plan in plans:
        with following(plan), no_vendor_product():
            result = gemmery.matmul(a, b)
        assert_product(result, a, b)


def test_a_call_that_was_seen_before_notices_a_conjugate_view():
    a, b = random(M, K), random(K, N)
    for x, y in itertools.product((a, a.conj()), (b, b.conj())):
        assert_product(gemmery.matmul(x, y), x, y)


@pytest.mark.parametrize(
    "shapes", [((3, 5, 7), (3, 7, 4)), ((2, 5, 7), (7, 4)), ((5, 7), (2, 7, 4)), ((7,), (7, 4)), ((7,), (7,))]
)
def test_batches_and_vectors(shapes):
    a, b = (random(*shape, dtype=torch.complex128) for shape in shapes)
    assert_product(gemmery.matmul(a, b.conj()), a, b.conj())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 4, 0), (1, 5, 1), (5, 1, 1)])
def test_degenerate_sizes(m, n, k):
    a, b = random(m, k), random(k, n)
    assert_product(gemmery.matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize(("alpha", "beta"), [(-1, 0.5), (1 - 2j, 0.25j), (2 + 0j, 1 + 1j)])
def test_the_epilogue(dtype, alpha, beta):
    a, b, c, bias = (random(*shape, dtype=dtype) for shape in ((M, K), (K, N), (M, N), (N,)))
    result = gemmery.gemm(a, b, c.conj(), alpha=alpha, beta=beta, bias=bias)
    a, b, c, bias = (x.cdouble() for x in (a, b, c, bias))
    assert result.dtype == dtype
    assert_rounded_once(
        result, alpha * (a @ b) + beta * c.conj() + bias, 3 * (a.abs() @ b.abs() + c.abs()) + bias.abs()
    )


def test_gemv_of_an_adjoint_in_place():
    a, x, y = random(K, M).mH, random(K), random(M)
    exact = 1j * (a.cdouble() @ x.cdouble()) + (2 - 1j) * y.cdouble()
    magnitude = a.abs() @ x.abs() + 3 * y.abs()
    assert gemmery.gemv(a, x, y, alpha=1j, beta=2 - 1j, out=y) is y
    assert_rounded_once(y, exact, magnitude)


@pytest.mark.parametrize("how", ["t", "N", "s"])
def test_any_out_is_written_and_nothing_around_it(how):
    a, b, out = random(M, K), random(K, N), viewed(how, M, N)
    memory = out._base.fill_(7)
    gemmery.gemm(a, b, random(M, 1) * 0, out=out)
    assert_product(out, a, b)
    assert (memory == 7).sum() == memory.numel() - out.numel()


def test_the_identity_keeps_every_bit_of_both_parts():
    a = random(M, K)
    a.imag *= 2.0**-70
    assert torch.equal(gemmery.matmul(a, torch.eye(K, dtype=a.dtype, device=DEVICE)), a)


def test_huge_elements_and_nan_stay_in_their_rows():
    a, b = random(M, K), random(N, K).mH
    a[1, 2], a[3, 4] = 1e36j, torch.nan
    result, others = gemmery.matmul(a, b), torch.arange(M, device=DEVICE) != 3
    assert result[3].isnan().all()
    assert_product(result[others], a[others], b)


@pytest.mark.parametrize(
    "function", [gemmery.linear, lambda a, b, c: gemmery.gemm(a, b.mH, c, alpha=2j, beta=1j)]
)
def test_gradients_follow_pytorchs_convention(function):
    inputs = [random(*shape, dtype=torch.complex128).requires_grad_() for shape in ((3, 4), (2, 4), (2,))]
    grad = random(3, 2, dtype=torch.complex128)
    ours = torch.autograd.grad(function(*inputs), inputs, grad)
    with gemmery.options(backend="vendor"):  # which leaves them to autograd
        theirs = torch.autograd.grad(function(*inputs), inputs, grad)
    torch.testing.assert_close(ours, theirs)


def test_enable_reaches_them_and_their_gradients():
    a, b = random(M, K).requires_grad_(), random(N, K)
    with gemmery.enable():
        result = a @ b.mH
        result.backward(result.detach())
    assert torch.equal(result, gemmery.matmul(a.detach(), b.mH))
    assert torch.equal(a.grad, gemmery.matmul(result.detach(), b))
    assert_product(result.detach(), a.detach(), b.mH)


def test_the_operator_sees_conjugate_views():
    a, b = random(2, M, K), random(N, K)
    assert_product(torch.vmap(gemmery.matmul, (0, None))(a.conj(), b.mH), a.conj(), b.mH)


def test_the_timers_copy_of_a_conjugate_view_is_one():
    copy = twin(view := random(3, 4).mH)
    assert copy.is_conj() and copy.stride() == view.stride() and torch.equal(copy, view)


def test_a_stored_problem_keeps_its_conjugates():
    problem = Case.parse("matmul c64 nn 8x8x8").problem
    conjugated = problem.of(1, 8, 8, 8, problem.operands | {"b": problem.b._replace(conjugate=True)})
    assert Problem.from_json(conjugated.as_json()) == conjugated != problem


@pytest.mark.parametrize("line", ["gemm complex64 nt 9x8x16", "matmul complex128/ozaki nn 4x8x16"])
def test_the_tools_can_tell_right_from_wrong(line):
    case = Case.parse(line)
    assert str(case) == line
    operands = case.draw(DEVICE)
    result, exact = case.ours(*operands), case.exact(operands)
    case.check(result, exact, "gemmery")
    with pytest.raises(ArithmeticError):
        case.check(result.conj().resolve_conj(), exact, "its conjugate")


def test_what_complex_numbers_lack_is_refused():
    a, real = random(4, 4), torch.ones(4, 4, device=DEVICE)
    with pytest.raises(TypeError, match="take no activation"):
        gemmery.linear(a, a, activation="relu")
    with pytest.raises(TypeError, match="b must be complex64, not float32"):
        gemmery.matmul(a, real)
    with pytest.raises(TypeError, match="c must be complex64, not float32"):
        gemmery.gemm(a, a, real, beta=1j)
    with pytest.raises(TypeError, match="alpha must be a real number, not complex"):
        gemmery.gemm(real, real, alpha=1j)
    with pytest.raises(ValueError, match="is for float64 and complex128 operands, not complex64"):
        gemmery.matmul(a, a, precision="ozaki")
