import pytest
import torch
from helpers import (
    DEVICE,
    FLOAT8S,
    FLOATS,
    assert_near,
    assert_product,
    assert_rounded_once,
    exact_product,
    following,
    needs_cuda,
    plans_for,
    random,
    relative_error,
)

import gemmery
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import current_options
from gemmery.runtime import torch_private

M, N, K = (136, 200, 1040) if DEVICE == "cuda" else (20, 24, 80)
FLOAT32_GRADE = ["ieee", "bf16x6", "fp16x3"]


def by_each_family(call):
    """The results of each family's best plan, and of its best that splits K."""
    firsts = {}
    for plan in plans_for(call):
        splits = [plan.config.get(name, 1) > 1 for name in ("splits", "cluster_k")] + [
            plan.config.get("sliced")
        ]
        firsts.setdefault((plan.family, plan.precision, *splits), plan)
    results = []
    for plan in firsts.values():
        with following(plan):
            results.append(call())
    assert results
    return results


@pytest.mark.parametrize("precision", FLOAT32_GRADE)
@pytest.mark.parametrize(
    ("a_scale", "b_scale"), [(1, 1), (1e-30, 1), (1e30, 1), (1e30, 1e-30), (1e-43, 1e30)]
)
def test_float32_grade_over_the_whole_range(a_scale, b_scale, precision):
    a, b = (random(M, K).double() * a_scale).float(), random(K, N) * b_scale
    for result in by_each_family(lambda: gemmery.matmul(a, b, precision=precision)):
        exact = exact_product(a, b)[0]
        assert relative_error(result, exact) < 1e-6
        assert_near(result, exact, 6e-6)


def test_fp16x3_scales_each_row_and_column_alone():
    a = random(M, K) * torch.logspace(-15, 15, M, device=DEVICE)[:, None]
    b = random(K, N) * torch.logspace(15, -15, N, device=DEVICE)
    for result in by_each_family(lambda: gemmery.matmul(a, b, precision="fp16x3")):
        assert_product(result, a, b)


def test_the_default_returns_every_float32_from_a_product_with_the_identity():
    bits = torch.randint(0, 0x7F800000, (M, K), dtype=torch.int32, device=DEVICE)
    bits[0] %= 1 << 23  # subnormals
    bits[1, :2] = torch.tensor([1, 0x7F7FFFFF])  # the least and the greatest
    a, identity = bits.view(torch.float32) * random(M, K).sign(), torch.eye(K, device=DEVICE)
    for result in by_each_family(lambda: gemmery.matmul(a, identity)):
        assert torch.equal(result, a)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [*((dtype, None) for dtype in FLOATS), (torch.float32, "fp16x3"), (torch.float32, "tf32")],
)
def test_nan_and_infinity_reach_only_what_ieee_gives_them(dtype, precision):
    a, b = random(M, K, dtype=dtype), random(K, N, dtype=dtype)
    a[2, 3], a[5, K - 1], b[K - 1, 4], b[7, 9] = torch.nan, torch.inf, 0, -torch.inf
    exact = exact_product(a, b)[0]
    for result in by_each_family(lambda: gemmery.matmul(a, b, precision=precision)):
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(kind(result), kind(exact))


def test_tf32_rounds_to_nearest():
    a, b = torch.full((M, K), 1 + 0.75 * 2**-10, device=DEVICE), torch.eye(K, device=DEVICE)
    for result in by_each_family(lambda: gemmery.matmul(a, b, precision="tf32")):
        assert (result == 1 + 2**-10).all()


@needs_cuda
@pytest.mark.parametrize(
    ("switch", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_the_default_is_tf32_only_while_pytorch_allows_it(switch, on, off):
    a, b = random(M, K), random(K, N)
    exact = exact_product(a, b)[0]
    setattr(torch.backends.cuda.matmul, switch, on)
    try:
        assert relative_error(gemmery.matmul(a, b), exact) > 1e-5
        for backend in ("own", "vendor"):
            with gemmery.options(backend=backend):
                assert relative_error(gemmery.matmul(a, b, precision="bf16x6"), exact) < 1e-6
    finally:
        setattr(torch.backends.cuda.matmul, switch, off)
    assert relative_error(gemmery.matmul(a, b), exact) < 1e-6


@pytest.mark.parametrize("backend", ["own", "vendor"])
@pytest.mark.parametrize("k", [4099, 4112])
def test_int8_is_exact_beyond_float32(k, backend):
    a = torch.full((24, k), -127, dtype=torch.int8, device=DEVICE)
    with gemmery.options(backend=backend):
        result = gemmery.matmul(a, a.T)
    assert result.dtype == torch.int32 and (result == 127 * 127 * k).all()


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_every_float8_value_is_read_as_it_is(dtype):
    a = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    a[:, 0] = torch.arange(256)
    a, b = a.view(dtype), torch.ones(8, 16, device=DEVICE).to(dtype).T
    for result in by_each_family(lambda: gemmery.matmul(a, b, out_dtype=torch.float32)):
        torch.testing.assert_close(result, a[:, :1].float().expand(256, 8), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["own", "vendor"])
@pytest.mark.parametrize("per_row", [False, True])
def test_mixed_float8_with_scales_and_bias(per_row, backend):
    a, b, bias = (
        random(M, K, dtype=FLOAT8S[0]),
        random(K, N, dtype=FLOAT8S[1]),
        random(N, dtype=torch.bfloat16),
    )
    scale_a, scale_b = (random(*(shape if per_row else ())) for shape in ((M, 1), (1, N)))
    with gemmery.options(backend=backend):
        result = gemmery.gemm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias)
    exact, magnitude = exact_product(a.double() * scale_a, b.double() * scale_b)
    assert result.dtype == torch.bfloat16
    # Hopper's float8 instructions keep about 14 bits while they sum a stage.
    assert_rounded_once(result, exact + bias.double(), magnitude + bias.abs(), summing=2**-12)


def test_nvidias_switch_overrules_pytorchs_tf32(monkeypatch):
    call = Operation.of(Settings("matmul"), (torch.empty(8, 8, device="meta"),) * 2)
    call.device = torch.device("cuda")
    monkeypatch.setattr(torch_private, "_fp32_precision", lambda *_: "tf32")
    assert call.precision(current_options()) == "tf32"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert call.precision(current_options()) is None
