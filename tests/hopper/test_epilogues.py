"""Formulas under every kind of plan, and in the two epilogues that overlap the next tile."""

import pytest
import torch
from helpers import HALVES, assert_rounded_once, exact_product, following, plans_for, random, varied_plans

import gemmery
from gemmery.ops import operator
from gemmery.ops.fused.operation import settings_for, training_layer
from gemmery.ops.pointwise import pre_gradients
from gemmery.ops.training import activation_gradient
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.expression import Expr, apply
from gemmery.values.formula import ACC, ACC2, SCALARS, Formula

# Many tiles for each block; fewer stages than the epilogue has steps; and one ragged tile.
SHAPES = [(2900, 3336, 1096), (5000, 2056, 72), (129, 8, 8)]


def run(formula, inputs):
    return operator.run(settings_for(formula), inputs, None, *[0.0] * len(SCALARS))


def results_of_each_plan(formula, inputs):
    plans = [plan for plan in plans_for(lambda: run(formula, inputs)) if plan.family == "hopper"]
    assert plans
    for plan in plans:
        with following(plan):
            results = run(formula, inputs)
        yield results
        for x in results:
            x.fill_(torch.nan)  # the next plan's results may get this memory


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize(("gated", "dtype"), [(False, torch.float16), (True, torch.bfloat16)])
def test_a_layer_and_its_pre_activations(m, n, k, gated, dtype):
    x, weight = random(m, k, dtype=dtype), random(n, k, dtype=dtype) / k**0.5
    third = random(n, k, dtype=dtype).mT if gated else random(n, dtype=dtype)
    formula = training_layer("silu" if gated else "gelu", not gated, gated)
    exact, magnitude = exact_product(x, weight.mT)
    with gemmery.options(batch_invariant=True):  # so that K is not split
        if gated:
            inference = gemmery.gated_linear(x, weight, third.mT)
        else:
            inference = gemmery.linear(x, weight, third, activation="gelu")
    for output, pre, *rest in results_of_each_plan(formula, (x, weight.mT, *[None] * (not gated), third)):
        assert torch.equal(output, inference)
        assert_rounded_once(pre, exact if gated else exact + third, magnitude + 1)
        for pre2 in rest:
            assert_rounded_once(pre2, *exact_product(x, third))


@pytest.mark.parametrize(
    ("shape", "activation", "gated"),
    [
        *((shape, "silu", gated) for shape in SHAPES for gated in (False, True)),
        *((SHAPES[1], name, name == "relu") for name in ACTIVATIONS if name != "silu"),
    ],
)
def test_an_activations_gradient(shape, activation, gated):
    (m, n, k), dtype = shape, torch.bfloat16 if gated else torch.float16
    # Small whole numbers make the product exact, though it is rounded before the derivative meets it.
    grad, weight = (torch.randint(-1, 2, size, device="cuda").to(dtype) for size in ((m, k), (k, n)))
    pres = [3 * random(m, n + 8, dtype=dtype)[:, :n] for _ in range(1 + gated)]
    product = grad.double() @ weight.double()
    exact = pre_gradients(activation, product, *(x.double() for x in pres))
    magnitude = product.abs() * (1 + pres[-1].double().abs())
    for results in results_of_each_plan(activation_gradient(activation, gated), (grad, weight, None, *pres)):
        for ours, theirs in zip(results, exact, strict=True):
            assert_rounded_once(ours, theirs, magnitude, summing=2.0**-18)


@pytest.mark.parametrize(("operands", "outputs"), [(1, 2), (2, 1)])
def test_staged_operands_need_not_match_the_results(operands, outputs):
    (m, n, k), acc = SHAPES[0], Expr("rounded", ACC)
    a, b = (torch.randint(-1, 2, size, device="cuda").half() for size in ((m, k), (k, n)))
    tiles = [random(m, n, dtype=torch.float16) for _ in range(operands)]
    formula = Formula.of(*(acc * Expr("x0") + Expr(f"x{operands - 1}"), acc - Expr("x0"))[:outputs])
    product, first, last = a.double() @ b.double(), tiles[0].double(), tiles[-1].double()
    for results in results_of_each_plan(formula, (a, b, None, *tiles)):
        for ours, exact in zip(results, (product * first + last, product - first), strict=False):
            assert_rounded_once(ours, exact, 8 * product.abs() + 8)


@pytest.mark.parametrize(("m", "n", "k"), [(5, 520, 4096), (300, 1001, 520), (1100, 2056, 264)])
@pytest.mark.parametrize("dual", [False, True])
def test_operands_of_every_shape_under_every_kind_of_plan(m, n, k, dual):
    a, b, b2 = (
        random(m, k, dtype=torch.bfloat16),
        *(random(n, k, dtype=torch.bfloat16).mT / k**0.5 for _ in range(2)),
    )
    row, column, tile = random(n, dtype=torch.bfloat16), random(m, 1), random(m, n, dtype=torch.float16)
    formula = Formula.of(apply("tanh", ACC + Expr("x0")) * Expr("x1") + Expr("x2") * (ACC2 if dual else 2))
    inputs, (product, magnitude) = (a, b, b2 if dual else None, row, column, tile), exact_product(a, b)
    exact = (product + row).tanh() * column + tile * (exact_product(a, b2)[0] if dual else 2)
    for plan in varied_plans(lambda: run(formula, inputs))[::2]:
        with following(plan):
            (result,) = run(formula, inputs)
        assert_rounded_once(result, exact, 16 * magnitude)
        result.fill_(torch.nan)


@pytest.mark.parametrize(("m", "n", "k"), [(2900, 3336, 1160), (4000, 2056, 520), (70, 264, 512)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_preloaded_tile(m, n, k, in_place):
    """With more stages than the steps need, and with fewer."""
    a, b = random(2, m, k, dtype=torch.float16), random(n, k, dtype=torch.float16).mT
    c = random(2, m, n + 8, dtype=torch.float16)[..., :n]
    product, magnitude = exact_product(a, b)
    for plan in varied_plans(lambda: gemmery.gemm(a, b, c), each=2):
        if plan.config["width"] > 128 and plan.config["cluster_k"] == 1:
            copy = c.clone()
            with following(plan):
                result = gemmery.gemm(a, b, copy, out=copy) if in_place else gemmery.gemm(a, b, c)
            assert_rounded_once(result, product + c, magnitude + 8)
            result.fill_(torch.nan)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_rough_tanh_hides_in_a_16_bit_result(dtype):
    """A difference would magnify its error, and gets the exact one."""
    a, b = torch.zeros(2048, 8, dtype=dtype, device="cuda"), torch.zeros(8, 2048, dtype=dtype, device="cuda")
    x = torch.arange(2**22, device="cuda").view(2048, 2048) * 2.0**-18
    for operand in (x, -x * 2.0**-20):
        exact = operand.double().tanh()
        result = gemmery.fused_mm(a, b, lambda acc, x: (acc + x).tanh(), operand)
        assert_rounded_once(result, exact, exact.abs(), summing=2.0**-16)
        result = gemmery.fused_mm(a, b, lambda acc, x: 0.75 - (acc + x).tanh(), operand)
        assert_rounded_once(result, 0.75 - exact, 1)


@pytest.mark.parametrize(("m", "n", "k"), [(2901, 3336, 1160), (3001, 2051, 136), (999, 2051, 520)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_preloaded_vectors(m, n, k, dtype):
    def function(acc, row, column, gate):
        return (acc + row) * column + gate

    a, b = random(m, k, dtype=torch.bfloat16), random(n, k, dtype=torch.bfloat16).mT
    vectors = random(n, dtype=dtype), random(m, 1, dtype=dtype), random(n, dtype=dtype)
    product, magnitude = exact_product(a, b)
    for plan in varied_plans(lambda: gemmery.fused_mm(a, b, function, *vectors)):
        if plan.config["width"] > 128 and plan.config["cluster_k"] == 1:
            with following(plan):
                result = gemmery.fused_mm(a, b, function, *vectors)
            assert_rounded_once(result, function(product, *vectors), 8 * magnitude)
            result.fill_(torch.nan)


@pytest.mark.parametrize(("m", "n", "k"), [(5003, 3336, 128), (2901, 2051, 40)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_a_formula_after_little_k(m, n, k, out_dtype):
    """Its chunks leave one by one, and its vectors have a buffer of their own."""

    def function(acc, column, row):
        return (acc + column).abs() * row

    a, b = random(m, k, dtype=torch.bfloat16), random(n, k, dtype=torch.bfloat16).mT
    vectors = random(m, 1, dtype=torch.bfloat16), random(n, dtype=torch.bfloat16)
    product, magnitude = exact_product(a, b)

    def call():
        return gemmery.fused_mm(a, b, function, *vectors, out_dtype=out_dtype)

    for plan in varied_plans(call):
        if plan.config["width"] > 128:
            with following(plan):
                result = call()
            assert_rounded_once(result, function(product, *vectors), 8 * magnitude + 8)
            result.fill_(torch.nan)
