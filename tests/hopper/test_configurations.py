"""Each way through the Hopper kernels."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_product,
    assert_rounded_once,
    exact_product,
    following,
    plans_for,
    random,
    varied,
    varied_plans,
)

import gemmery


def check_plans(call, exact, magnitude, each=1, summing=None):
    for plan in varied_plans(call, each):
        with following(plan):
            result = call()
            assert_rounded_once(result, exact, magnitude, summing)
            assert torch.equal(result, call()), plan
        result.fill_(-1)  # the next plan's output may get this memory


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1000, 2056),
        (21, 520, 2056),
        (70, 264, 4104),
        (520, 776, 328),
        (2100, 4360, 72),
        (3, 200, 136, 1032),
        (255, 257, 515),
    ],
)
def test_shapes(shape):
    *batch, m, n, k = shape
    a, b = (
        random(*batch, m, k, dtype=torch.bfloat16),
        random(*batch, k, n, dtype=torch.bfloat16, transposed=True),
    )
    check_plans(lambda: gemmery.matmul(a, b), *exact_product(a, b), each=3)


@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (True, False), (True, True)])
def test_layouts(a_transposed, b_transposed):
    a, b = (
        random(392, 1096, dtype=torch.float16, transposed=a_transposed),
        random(2, 1096, 328, dtype=torch.float16, transposed=b_transposed),
    )
    check_plans(lambda: gemmery.matmul(a, b), *exact_product(a, b))


@pytest.mark.parametrize(
    ("dtype", "precision", "summing"),
    [
        (torch.int8, None, None),
        (torch.float8_e4m3fn, None, 2**-12),
        (torch.float32, "bf16x6", None),
        (torch.float32, "fp16x3", None),
        (torch.float32, "tf32", 2**-11),
        (torch.float64, None, None),
    ],
)
@pytest.mark.parametrize(("m", "n", "k", "transposed"), [(200, 272, 2064, True), (201, 275, 1037, False)])
def test_dtypes(m, n, k, transposed, dtype, precision, summing):
    a, b = (
        random(2, m, k, dtype=dtype, transposed=not transposed),
        random(2, k, n, dtype=dtype, transposed=transposed),
    )
    check_plans(lambda: gemmery.matmul(a, b, precision=precision), *exact_product(a, b), summing=summing)


@pytest.mark.parametrize("n", [264, 265])
def test_epilogue(n):
    x, weight, bias, residual = (
        random(*shape, dtype=torch.bfloat16) for shape in ((200, 1096), (n, 1096), (n,), (200, n))
    )
    exact, magnitude = exact_product(x, weight.T)
    exact = F.gelu(exact + bias.double()) + residual.double()
    check_plans(
        lambda: gemmery.linear(x, weight, bias, activation="gelu", residual=residual), exact, magnitude
    )


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, None), (torch.float32, "bf16x6"), (torch.float32, "fp16x3")]
)
def test_gate(dtype, precision):
    x, gate, up = (random(*shape, dtype=dtype) for shape in ((290, 1096), (328, 1096), (328, 1096)))
    (g, g_size), (u, u_size) = exact_product(x, gate.T), exact_product(x, up.T)
    with gemmery.options(precision=precision):
        check_plans(
            lambda: gemmery.gated_linear(x, gate, up), F.silu(g) * u, g_size * u.abs() + u_size * g.abs()
        )


@pytest.mark.parametrize(
    ("m", "widths", "biased", "transposed"),
    [
        (3, (520, 72, 136), (False, False, False), False),
        (200, (264, 8, 77), (True, False, True), False),
        (2100, (2056, 520), (False, True), True),
    ],
)
def test_several_weights(m, widths, biased, transposed):
    x = random(m, 1096, dtype=torch.bfloat16)
    weights = [random(n, 1096, dtype=torch.bfloat16, transposed=transposed) for n in widths]
    biases = [random(n, dtype=torch.bfloat16) if has else None for n, has in zip(widths, biased, strict=True)]
    exact, magnitude = exact_product(x, torch.cat(weights).T)
    exact += torch.cat([x.new_zeros(n) if b is None else b for n, b in zip(widths, biases, strict=True)])
    check_plans(lambda: torch.cat(gemmery.multi_linear(x, weights, biases), 1), exact, magnitude, each=2)


@pytest.mark.parametrize(
    "window",
    [(slice(0, 199), slice(0, 256)), (slice(0, 199), slice(0, 251)), (slice(1, 200), slice(3, 515, 2))],
)
def test_nothing_around_out_is_written(window):
    memory = torch.full((264, 520), 7.0, dtype=torch.bfloat16, device="cuda")
    out = memory[window]
    a, b = (
        random(len(out), 1096, dtype=torch.bfloat16),
        random(1096, out.shape[1], dtype=torch.bfloat16, transposed=True),
    )
    for plan in varied_plans(lambda: gemmery.matmul(a, b, out=out)):
        with following(plan):
            assert_product(gemmery.matmul(a, b, out=out.fill_(7)), a, b)
        out.fill_(7)
        assert (memory == 7).all(), plan


def test_all_plans_of_a_batch_invariant_product_give_the_same_bits():
    a, b = random(392, 2056, dtype=torch.bfloat16), random(2056, 328, dtype=torch.bfloat16, transposed=True)
    with gemmery.options(batch_invariant=True):
        first = gemmery.matmul(a, b)
        for plan in varied_plans(lambda: gemmery.matmul(a, b), each=4):
            with following(plan):
                assert torch.equal(gemmery.matmul(a, b), first), plan


@pytest.mark.parametrize(("m", "n"), [(1304, 4104), (1301, 4099)])
def test_row_scales_in_the_widest_float8_tile(m, n):
    """Aligned rows of scales and biases are preloaded. With the operands swapped, those are A's scales."""
    a, b = (
        random(m, 400, dtype=torch.float8_e4m3fn),
        random(400, n, dtype=torch.float8_e4m3fn, transposed=True),
    )
    scale_a, scale_b, bias = random(m, 1), random(1, n), random(n, dtype=torch.bfloat16)
    exact, magnitude = exact_product(a.double() * scale_a, b.double() * scale_b)

    def call():
        return gemmery.gemm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias)

    plans = [plan for plan in plans_for(call) if plan.config.get("width") == 256]
    assert plans
    for plan in plans:
        with following(plan):
            assert_rounded_once(call(), exact + bias, magnitude + bias.abs(), 2**-11)


def check_block_scales(m, n, k, transposed, chosen):
    a, b = random(m, k, dtype=torch.float8_e4m3fn), random(k, n, dtype=torch.float8_e4m3fn, transposed=True)
    blocks = -(-k // 128)
    scale_a, scale_b = (random(*x, transposed=transposed) for x in ((m, blocks), (blocks, -(-n // 128))))
    wide_a = a.double() * scale_a.repeat_interleave(128, 1)[:, :k]
    wide_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    exact, magnitude = exact_product(wide_a, wide_b)

    def call():
        return gemmery.gemm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.bfloat16)

    plans = chosen([plan for plan in plans_for(call) if plan.family == "hopper"])
    assert plans
    for plan in plans:
        with following(plan):
            result = call()
        assert_rounded_once(result, exact, magnitude, 2**-10)
        result.fill_(torch.nan)


@pytest.mark.parametrize(("m", "n", "k"), [(2501, 4360, 656), (1100, 4288, 3200), (300, 1301, 1040)])
@pytest.mark.parametrize("transposed", [False, True])
def test_block_scales_in_the_widest_float8_tile(m, n, k, transposed):
    """With many rows and little K, a tile's chunks are stored at once."""
    check_block_scales(m, n, k, transposed, lambda plans: [x for x in plans if x.config["width"] == 256])


@pytest.mark.parametrize(("m", "n", "k"), [(100, 1000, 4112), (401, 2200, 1040), (1500, 3000, 1424)])
def test_block_scales_under_every_kind_of_plan(m, n, k):
    """A tile lies in up to three blocks of B, depending on its width."""

    def chosen(plans):
        return [*varied(plans), *{(x.config["warpgroups"], x.config["width"]): x for x in plans}.values()]

    check_block_scales(m, n, k, m % 2 == 0, chosen)
