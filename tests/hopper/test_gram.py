"""x @ x.mT from one triangle."""

import pytest
import torch
from helpers import assert_product, assert_rounded_once, exact_product, random

import gemmery
from gemmery import planner
from gemmery.ops import dispatch
from gemmery.ops.operation import Operation, Settings


@pytest.mark.parametrize(
    ("shape", "transposed", "dtype"),
    [
        ((2600, 1096), False, torch.bfloat16),
        ((7, 600, 200), True, torch.float16),
        ((1501, 72), False, torch.bfloat16),
        ((523, 2056), False, torch.float16),
        ((2, 520, 1100), True, torch.bfloat16),
    ],
)
def test_every_way_to_cover_the_triangle(shape, transposed, dtype):
    x = random(*shape, dtype=dtype, transposed=transposed)
    choice, exact = dispatch.choose(Operation.of(Settings("matmul"), (x, x.mT))), exact_product(x, x.mT)
    # The narrowest tiles cross the diagonal most often, and these widths are no whole chunks.
    plans = [
        plan
        for plan in planner.ranking(choice.description.problem, choice.gpu)
        if plan.config["width"] in (104, 184) or (plan.config["warpgroups"], plan.config["width"]) == (3, 192)
    ]
    assert len(plans) > 5
    for plan in plans:
        result = choice._replace(plan=plan).prepare()((x, x.mT), None, 1, 1)
        assert_rounded_once(result, *exact)
        assert torch.equal(result, result.mT), plan
        result.fill_(-1)  # the next plan's output may get this memory


@pytest.mark.parametrize("first", ["same", "other"])
def test_the_same_shapes_with_other_tensors(first):
    x, y = (random(2048, 520, dtype=torch.bfloat16) for _ in range(2))
    assert "symmetric" in gemmery.explain(x, x.T).plan.reason
    assert "symmetric" not in gemmery.explain(x, y.T).plan.reason
    pairs = [(x, x), (x, y), (y, y), (y, x)]
    for a, b in pairs if first == "same" else pairs[::-1]:
        assert_product(gemmery.matmul(a, b.T), a, b.T)
        with gemmery.enable():
            assert_product(a @ b.T, a, b.T)
