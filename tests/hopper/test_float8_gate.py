"""The gate whose epilogue rounds to float8."""

import pytest
import torch
from helpers import random

import gemmery
from gemmery.ops import block_scaled, operator
from gemmery.ops.operation import Settings
from gemmery.ops.pointwise import ACTIVATE


def widened(codes, scales, block):
    return codes.double() * block_scaled.spread(scales, block, codes.shape)


@pytest.mark.parametrize(
    ("m", "n", "k", "activation"),
    [(1, 128, 128, "silu"), (77, 384, 640, "gelu_tanh"), (300, 128, 256, "silu"), (2100, 3200, 1024, "silu")],
)
def test_each_block_of_the_result_is_rounded_by_its_own_scale(m, n, k, activation):
    x = random(m, k) * torch.logspace(-6, 2, m, device="cuda")[:, None]
    x[1:2], x[2:3, 5] = 0, torch.nan
    a, scale_a = block_scaled.quantize_rows(x)
    weights = [random(n, k).to(torch.float8_e4m3fn).T for _ in range(2)]
    scales = [random(k // 128, n // 128, transposed=bool(i)).abs() / k**0.5 for i in range(2)]
    with gemmery.options(backend="own"):
        ours = operator.run(Settings("float8_gate", activation=activation), (a, *weights, scale_a, *scales))
    gate, up = (
        widened(a, scale_a, (1, 128)) @ widened(*w, (128, 128)) for w in zip(weights, scales, strict=True)
    )
    exact = (ACTIVATE[activation](gate) * up).unflatten(1, (-1, 128))
    largest = exact.abs().amax(2, True)
    torch.testing.assert_close(
        ours[1].double(), largest[..., 0] / 448, rtol=0.01, atol=2**-99, equal_nan=True
    )
    error = (widened(*ours, (1, 128)).view_as(exact) - exact).abs()
    assert ((error <= exact.abs() / 16 + largest / 256) | (exact.isnan() & error.isnan())).all()
