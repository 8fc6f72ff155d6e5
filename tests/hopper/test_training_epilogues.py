"""The epilogues that keep pre-activations, and that take their gradients."""

import pytest
import torch
from helpers import assert_rounded_once, exact_product, following, plans_for, random

import gemmery
from gemmery.ops import operator
from gemmery.ops.activations import pre_gradients
from gemmery.ops.operation import Settings
from gemmery.values.activations import ACTIVATIONS

# Many tiles for each block; fewer stages than the epilogue has steps; and one ragged tile.
SHAPES = [(2900, 3336, 1096), (5000, 2056, 72), (129, 8, 8)]


def results_of_each_plan(settings, inputs):
    plans = plans_for(lambda: operator.run(settings, inputs))
    assert plans
    for plan in plans:
        with following(plan):
            results = operator.run(settings, inputs)
        yield results
        for x in results:
            x.fill_(torch.nan)  # the next plan's results may get this memory


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize(("gated", "dtype"), [(False, torch.float16), (True, torch.bfloat16)])
def test_keeping(m, n, k, gated, dtype):
    x, weight = random(m, k, dtype=dtype), random(n, k, dtype=dtype) / k**0.5
    third = random(n, k, dtype=dtype).mT if gated else random(n, dtype=dtype)
    settings = Settings("keeping_gated" if gated else "keeping", activation="silu" if gated else "gelu")
    exact, magnitude = exact_product(x, weight.mT)
    with gemmery.options(batch_invariant=True):  # so that K is not split
        if gated:
            inference = gemmery.gated_linear(x, weight, third.mT)
        else:
            inference = gemmery.linear(x, weight, third, activation="gelu")
    for output, pre, *rest in results_of_each_plan(settings, (x, weight.mT, third)):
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
def test_backpropagating(shape, activation, gated):
    (m, n, k), dtype = shape, torch.bfloat16 if gated else torch.float16
    # Small whole numbers make the product exact, though it is rounded before the derivative meets it.
    grad, weight = (torch.randint(-1, 2, size, device="cuda").to(dtype) for size in ((m, k), (k, n)))
    pres = [3 * random(m, n + 8, dtype=dtype)[:, :n] for _ in range(1 + gated)]
    product = grad.double() @ weight.double()
    exact = pre_gradients(activation, product, *(x.double() for x in pres))
    magnitude = product.abs() * (1 + pres[-1].double().abs())
    for results in results_of_each_plan(
        Settings("backpropagating", activation=activation), (grad, weight, *pres)
    ):
        for ours, theirs in zip(results, exact, strict=True):
            assert_rounded_once(ours, theirs, magnitude, summing=2.0**-18)
