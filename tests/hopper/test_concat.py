"""Sums of two or three products in one launch."""

import pytest
import torch
from helpers import assert_rounded_once, exact_product, following, random, varied_plans

from gemmery.ops import dispatch, operator
from gemmery.ops.operation import Settings

CONCAT = Settings("concat")


def pairs(m, n, depths, layout="nn", dtype=torch.bfloat16):
    shapes = ((shape, letter) for k in depths for shape, letter in zip(((m, k), (k, n)), layout, strict=True))
    return [random(*shape, dtype=dtype, transposed=letter == "t") for shape, letter in shapes]


@pytest.mark.parametrize(
    ("m", "n", "depths", "layout", "dtype"),
    [
        (2900, 2056, (1088, 64, 320), "nn", torch.bfloat16),
        (77, 520, (64, 2112), "nt", torch.float16),  # K is split, across the seam
        (1000, 1096, (192, 192, 576), "tn", torch.bfloat16),
    ],
)
def test_every_kind_of_plan(m, n, depths, layout, dtype):
    inputs = pairs(m, n, depths, layout, dtype)
    exact = exact_product(torch.cat(inputs[::2], 1), torch.cat(inputs[1::2]))
    plans = varied_plans(lambda: operator.run(CONCAT, inputs))
    assert len(plans) > 3
    for plan in plans:
        with following(plan):
            result = operator.run(CONCAT, inputs)
        assert_rounded_once(result, *exact)
        result.fill_(torch.nan)  # the next plan's result may get this memory


def test_pairs_that_one_kernel_cannot_read_are_refused():
    assert dispatch.runs_own(CONCAT, pairs(256, 256, (64, 128)))
    assert not dispatch.runs_own(CONCAT, pairs(256, 256, (72, 128)))
    assert not dispatch.runs_own(CONCAT, pairs(256, 256, (64,)) + pairs(256, 256, (64,), "nt"))
    assert not dispatch.runs_own(CONCAT, pairs(256, 256, (64,)) + pairs(256, 256, (64,), "tn"))
