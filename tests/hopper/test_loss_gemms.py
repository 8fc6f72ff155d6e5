"""The loss's GEMMs, which learn on the GPU how many tokens they have."""

import pytest
import torch
from helpers import assert_rounded_once, exact_product, random, varied

from gemmery import planner
from gemmery.ops.operation import Settings
from gemmery.ops.options import Options
from gemmery.ops.product import OPERATIONS
from gemmery.runtime import device
from gemmery.values.loss import SEGMENT_CLASSES, DeviceKGemm, DeviceMGemm


def results_of_varied_plans(kind, **tensors):
    inputs = {role: x for role, x in tensors.items() if role != "out"}
    operation = OPERATIONS[kind.op](Settings(kind.op, torch.float32), inputs, tensors["out"])
    problem, gpu = operation.describe(Options("own")).problem, device.gpu_of(device.default())
    for plan in varied(planner.ranking(problem, gpu)):
        launch = plan.build(problem, gpu)
        for _ in range(2):  # a launch must leave its counter of tiles at zero
            tensors["out"].fill_(torch.nan)
            launch([*tensors.values()], 1, 1)
            yield tensors["out"]


@pytest.mark.parametrize(("m", "n", "count"), [(9000, 2056, 5000), (1500, 136, 513), (1500, 136, 0)])
def test_rows(m, n, count):
    a, b, scales = random(m, 2120, dtype=torch.bfloat16), random(2120, n, dtype=torch.bfloat16), random(m)
    exact, magnitude = (x[:count] * scales[:count, None] for x in exact_product(a, b))
    counts = torch.tensor([count], dtype=torch.int32, device="cuda")
    for out in results_of_varied_plans(
        DeviceMGemm, a=a, b=b, out=random(m, n), counts=counts, scale_a=scales
    ):
        assert_rounded_once(out[:count], exact, magnitude.abs())
        assert out[count + 384 if count else 0 :].isnan().all()


@pytest.mark.parametrize(("tokens", "count"), [(3000, 3000), (3000, 520), (40, 40)])
def test_terms(tokens, count):
    """With one-hot rows, each term is a target's, and so has its remainder."""
    classes, n = 20_008, 520
    targets = torch.rand(count, device="cuda").pow(4).mul(classes).long().sort(descending=True).values
    a = torch.zeros(tokens, classes, dtype=torch.bfloat16, device="cuda")
    a[torch.arange(count), targets] = 1
    b, b2 = (random(tokens, n, dtype=torch.bfloat16) for _ in range(2))
    exact, magnitude = exact_product(torch.cat((a, a)).T, torch.cat((b, b2)))
    a[count + 63 :] = torch.nan
    firsts = torch.arange(0, classes, SEGMENT_CLASSES, device="cuda")
    counts = (targets >= torch.cat((firsts[:1], firsts))[:, None]).sum(1, dtype=torch.int32)
    for out in results_of_varied_plans(DeviceKGemm, a=a.T, b=b, out=random(classes, n), counts=counts, b2=b2):
        assert_rounded_once(out, exact, magnitude)
