"""The portable kernels at the ends of 32 bits, and on operands that are not finite."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, H100, following, needs_cuda, plans_for, random

import gemmery
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families import portable
from gemmery.families.portable import kernels
from gemmery.families.portable.kernels import tile_coordinate
from gemmery.families.portable.tiling import Tiling
from gemmery.ops.dispatch import gpu_for
from gemmery.runtime import replay
from gemmery.runtime.triton_kernel import size_types
from gemmery.values.gpu import known_gpus

DEEP = [2**30 - 1, 2**30, 2_120_000_000, 2**31 - 8]


def portable_plans(call):
    return [plan for plan in plans_for(call) if plan.family == "portable"]


@pytest.mark.parametrize("k", DEEP)
def test_every_partial_of_a_deep_product_is_added(k):
    problem, gpu = Case.parse(f"matmul bf16 nt 1x1x{k}").problem, gpu_for(torch.device(DEVICE), "own")
    config = {**portable.space(problem, H100)[0], "splits": 64}
    product, adder = (step.call for step in portable.build(problem, gpu, config))
    assert all(
        size < 2**30
        for size, (name, _) in zip(product.sizes, size_types(product), strict=True)
        if name == "i32"
    )
    out = torch.zeros(1, dtype=torch.bfloat16, device=DEVICE)
    replay.bind([adder.on(*range(4))], range(4), gpu)((out, out, out, torch.ones(64, device=DEVICE)), 1, 0)
    assert out.item() == 64


@needs_cuda
@pytest.mark.parametrize("k", DEEP)
def test_a_deep_product_has_its_first_and_last_terms(k):
    x = torch.zeros(k, dtype=torch.bfloat16, device=DEVICE)
    x[:4] = x[-3:] = 1
    plans = portable_plans(lambda: gemmery.matmul(x, x))
    with following(plans[0]):
        assert gemmery.matmul(x, x).item() == 7


@triton.jit
def coordinate(out, index, m, n, form: tl.constexpr):
    _, row, col = tile_coordinate(index, (m, n), form)
    tl.store(out, row)
    tl.store(out + 1, col)


@pytest.mark.parametrize("n", [2**28 + 1, 2**29, 2**30 - 1])
def test_a_raster_group_of_very_many_tiles(n):
    problem = Case.parse(f"matmul bf16 nt 1x{n}x8").problem
    config = next(x for x in portable.space(problem, H100) if x["tile_n"] == 1)
    out = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    coordinate[(1,)](out, n - 1, 1, n, portable.build(problem, H100, config)[0].call.form)
    assert out.tolist() == [0, n - 1]


def test_no_launch_on_amd_has_more_threads_than_hip_can_count():
    problem, gpu = Case.parse(f"matmul bf16 nt 1x{2**28}x8").problem, known_gpus()["AMD Instinct MI300X"]
    tiling = Tiling(problem, gpu, portable.space(problem, gpu).columns)
    assert 2**28 <= (tiling.tiles * tiling.warps * 64).max() < 2**32 and planner.own_plan(problem, gpu)


@pytest.mark.parametrize("precision", ["bf16x6", "fp16x3"])
def test_nan_and_infinities_are_ieees_without_summing_term_by_term(precision, monkeypatch):
    a, b = random(40, 70), random(70, 24)
    a[0, 3], a[1, 69], a[2, 5], a[2, 6], b[9, 4], b[3, 7] = (
        torch.inf,
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
        0,
    )
    b[3, 8] = 1e-44  # a subnormal is no zero
    exact = a.cpu().double()[:, :, None].mul(b.cpu().double()).sum(1).float()
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "_sum_by_fma", None)
    for plan in portable_plans(lambda: gemmery.matmul(a, b, precision=precision))[:2]:
        with following(plan):
            result = gemmery.matmul(a, b, precision=precision).cpu()
        torch.testing.assert_close(result, exact, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_planes_that_overflow_are_summed_again_beside_a_nan():
    a, b = random(20, 20), torch.eye(20, device=DEVICE)
    a[0, 0], a[0, 1], a[1, 1] = 3.4e38, 1e-40, torch.nan
    with following(portable_plans(lambda: gemmery.matmul(a, b, precision="bf16x6"))[0]):
        result = gemmery.matmul(a, b, precision="bf16x6")
    assert result[1].isnan().all() and torch.equal(result[0], a[0]) and torch.equal(result[2:], a[2:])
