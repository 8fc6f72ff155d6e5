"""Layers whose input is rounded to 8 bits too."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near, assert_rounded_once, exact_product, random, random_packed

import gemmery
from gemmery.families.portable import float8 as family
from gemmery.ops.block_scaled import quantize_rows
from gemmery.ops.quantized.linear import _lacks_float8

pytestmark = pytest.mark.skipif(_lacks_float8(torch.device(DEVICE)), reason="its inputs stay in 16 bits")
BF16 = torch.bfloat16
KINDS = [("float8", -1, "float8"), ("int8", None, "int8"), ("int4", None, "float8"), ("int4", 16, "float8")]


def layer(scheme, group_size, activations, n, k):
    sizes = torch.logspace(-3, 1, n, device=DEVICE)[:, None] * torch.linspace(0.2, 2, k, device=DEVICE)
    values = (random(n, k) * sizes).to(BF16)
    return gemmery.quantize(values, scheme, group_size=group_size, activations=activations)


def rounded_rows(x, activations):
    scales = (x.float().abs().amax(1, True) * (1 / (127 if activations == "int8" else 448))).clamp(
        min=2**-100
    )
    codes = x.float() * scales.reciprocal()
    return (codes.round() if activations == "int8" else codes.to(torch.float8_e4m3fn)).double() * scales


def rounded_weight(w):
    """A power of two changes no rounding, as long as the values stay in e4m3's normal range."""
    values = w.dequantize(torch.float64)
    if w.scheme != "int4":
        return values
    powers = (values.abs().amax(1, True) / 128).log2().floor().exp2()
    return (values / powers).to(torch.float8_e4m3fn).double() * powers


@pytest.mark.parametrize("backend", ["own", "vendor"])
def test_float8_blocks_round_blocks_of_the_input_where_rows_are_many(backend):
    w = gemmery.Quantized(replace(random_packed("float8", 130, 320, dtype=BF16), activations="float8"))
    x, values = random(67, 320, dtype=BF16), w.dequantize(torch.float64).T
    x[1], x[2, :128], x[3, 5] = 0, x[2, :128] * 1e-20, 1e4
    codes, scales = quantize_rows(x)
    rounded = codes.double() * scales.repeat_interleave(128, 1)[:, :320]
    with gemmery.options(backend=backend):
        y = gemmery.linear(x, w)
        assert_rounded_once(y, *exact_product(rounded, values), summing=2**-10)
        assert_near(gemmery.linear(x[4:8], w), x[4:8].double() @ values, 0.015)
    assert_near(y[4:], x[4:].double() @ values, 0.2)


@pytest.mark.parametrize("backend", ["own", "vendor"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_token_is_scaled_by_itself(kind, backend):
    w, x = layer(*kind, 70, 328), random(67, 328) * torch.logspace(-8, 8, 67, device=DEVICE)[:, None]
    x[1], x[2, 5], x[3, 7] = 0, torch.nan, torch.inf
    x, finite = x.to(BF16), [0, 1, *range(4, 67)]
    with gemmery.options(backend=backend):
        y, few = gemmery.linear(x, w), gemmery.linear(x[4:8], w)
        assert torch.equal(few, gemmery.linear(x[4:8], gemmery.Quantized(w.packed.with_activations(None))))
    exact = exact_product(rounded_rows(x[finite], kind[2]), rounded_weight(w).T)
    assert_rounded_once(y[finite], *exact, summing=2**-10)
    assert not y[2:4].isfinite().any()


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_an_epilogue_follows_the_scales_of_rows_longer_than_a_strip(kind, monkeypatch):
    monkeypatch.setattr(family, "_WIDEST_ROW", 128)
    w, x = layer(*kind, 24, 300), random(2, 35, 300, dtype=BF16)
    bias, residual = random(24, dtype=BF16), random(2, 35, 24, dtype=BF16)
    with gemmery.options(backend="own"):
        y = gemmery.linear(x, w, bias, activation="gelu", residual=residual)
    product = rounded_rows(x.view(70, 300), kind[2]) @ rounded_weight(w).T
    assert_near(y, F.gelu(product + bias).view_as(y) + residual, 0.015)


@pytest.mark.parametrize("kind", KINDS[1:3], ids=str)
def test_under_batch_invariance_a_few_rows_are_rounded_too(kind):
    w, x = layer(*kind, 24, 256), random(70, 256, dtype=BF16)
    with gemmery.options(backend="own", batch_invariant=True):
        assert torch.equal(gemmery.linear(x[:3], w), gemmery.linear(x, w)[:3])


def test_activations_must_suit_the_weights():
    values = random(2, 8, 32)
    with pytest.raises(ValueError, match="activations='int8' needs 'int8' weights, not 'int4'"):
        gemmery.quantize(values[0], "int4", activations="int8")
    with pytest.raises(
        ValueError, match="activations='float8' needs 'int4' or 'float8' weights, not 'nvfp4'"
    ):
        gemmery.quantize(values[0], "nvfp4", activations="float8")
    with pytest.raises(ValueError, match="-1 for whole rows; not 64"):
        gemmery.quantize(values[0], "float8", group_size=64)
    assert gemmery.quantize(values, "float8", activations="float8").activations is None  # experts
