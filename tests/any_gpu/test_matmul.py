import pytest
import torch
from helpers import (
    DEVICE,
    FLOATS,
    HALVES,
    assert_product,
    assert_rounded_once,
    exact_product,
    following,
    plans_for,
    random,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmery

# On a GPU each new pattern of strides is a kernel to compile.
EXAMPLES = 15 if DEVICE == "cuda" else 150


@st.composite
def views(draw, shape, dtype, writable=False):
    """A tensor of this shape amid NaN, with its dimensions in any order, padded, stepped or broadcast."""
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in order:
        if writable or draw(st.integers(0, 9)):
            strides[dim] = reach
            reach = reach * max(shape[dim], 1) + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    memory = torch.full((offset + reach + 8,), torch.nan, dtype=dtype, device=DEVICE)
    distinct = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    memory.as_strided(distinct, strides, offset).copy_(random(*distinct, dtype=dtype))
    return memory.as_strided(shape, strides, offset)


@st.composite
def factors(draw):
    m, n, k = (draw(st.sampled_from([0, 1, 2, 8, 17, 40, 64, 137])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    dtype = draw(st.sampled_from(FLOATS))

    def shape(matrix):
        kept = batch[draw(st.integers(0, len(batch))) :]
        return (
            [k]
            if draw(st.integers(0, 7)) == 7
            else [*(draw(st.sampled_from([size, size, 1])) for size in kept), *matrix]
        )

    return draw(views(shape([m, k]), dtype)), draw(views(shape([k, n]), dtype))


@pytest.mark.parametrize("backend", ["own", "vendor"])
@settings(max_examples=EXAMPLES)
@given(factors())
def test_any_shapes_and_strides(backend, pair):
    with gemmery.options(backend=backend):
        result = gemmery.matmul(*pair)
    assert result.is_contiguous() and result.dtype == pair[0].dtype
    assert_product(result, *pair)


@settings(max_examples=EXAMPLES // 2)
@given(factors(), st.data())
def test_any_out_is_filled_and_nothing_around_it(pair, data):
    exact, magnitude = exact_product(*pair)
    out = data.draw(views(list(exact.shape), pair[0].dtype, writable=True)).fill_(torch.nan)
    assert gemmery.matmul(*pair, out=out) is out
    assert_rounded_once(out, exact, magnitude)
    memory = torch.empty(0, dtype=out.dtype, device=DEVICE).set_(out.untyped_storage())
    assert int((~memory.isnan()).sum()) == out.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize(("m", "transposed"), [(1, False), (1, True), (40, True)])
def test_every_portable_tile(m, transposed, dtype):
    a, b = random(m, 520, dtype=dtype), random(520, 72, dtype=dtype, transposed=transposed)
    plans = [plan for plan in plans_for(lambda: gemmery.matmul(a, b)) if plan.family == "portable"]
    tiles = {
        (plan.precision, *list(plan.config.values())[:3]): plan
        for plan in plans
        if m > 1 or plan.config["tile_m"] == 1
    }
    assert len(tiles) >= 4
    for plan in tiles.values():
        with following(plan):
            assert_product(gemmery.matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8])
@pytest.mark.parametrize("m", [1, 5])
def test_split_k_rounds_once_and_repeats_its_bits(m, dtype):
    a, b = random(2, m, 2100, dtype=dtype), random(2, 2100, 24, dtype=dtype)
    plans = plans_for(lambda: gemmery.matmul(a, b))
    plan = next(p for p in plans if p.family == "portable" and (p.config["tile_m"] == 1) == (m == 1))
    with following(type(plan)(plan.family, "", {**plan.config, "splits": 3}, plan.precision)):
        first = gemmery.matmul(a, b)
        assert torch.equal(first, gemmery.matmul(a, b))
    assert_product(first, a, b)


@pytest.mark.parametrize("backend", ["own", "vendor"])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_float32_output_keeps_the_sums(dtype, backend):
    a, b = random(40, 72, dtype=dtype), random(72, 56, dtype=dtype)
    with gemmery.options(backend=backend):
        result = gemmery.matmul(a, b, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_product(result, a, b)


def test_out_may_be_a_factor():
    a, b = random(200, 200), random(200, 200)
    gemmery.matmul(a, b, out=torch.empty_like(a))  # the same call, prepared without an overlap
    exact = exact_product(a, b)
    assert_rounded_once(gemmery.matmul(a, b, out=a), *exact)


def test_writing_to_out_is_seen_by_autograd():
    out, weight = random(8, 8), random(8, 8).requires_grad_()
    loss = (out * weight).sum()
    gemmery.matmul(random(8, 8), random(8, 8), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_negated_view_keeps_its_sign():
    a, b = torch.complex(random(8, 8), random(8, 8)).conj().imag, random(8, 8)
    assert a.is_neg()
    assert_product(gemmery.matmul(a, b), a, b)


@pytest.mark.parametrize("backend", ["own", "vendor"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_batch_invariance(dtype, backend):
    x, weight, bias = random(70, 520, dtype=dtype), random(40, 520, dtype=dtype), random(40, dtype=dtype)
    with gemmery.options(backend=backend, batch_invariant=True):
        whole = gemmery.linear(x, weight, bias)
        for rows in (0, slice(0, 1), slice(3, 20), slice(1, 70, 2)):
            assert torch.equal(gemmery.linear(x[rows], weight, bias), whole[rows])
        assert torch.equal(gemmery.linear(x.view(2, 35, -1), weight, bias).view(70, -1), whole)
    exact, magnitude = exact_product(x, weight.T)
    assert_rounded_once(whole, exact + bias.double(), magnitude)
