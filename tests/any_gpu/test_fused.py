"""`fused_mm`, and what one entry in the table of activations gives."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, FLOATS, assert_near, assert_rounded_once, exact_product, no_vendor_product, random
from torch import nn

import gemmery
from gemmery.ops.fused.lowering import LOWERINGS
from gemmery.values.activations import ACTIVATIONS, Activation
from gemmery.values.expression import where

M, N, K = (300, 264, 136) if DEVICE == "cuda" else (5, 24, 16)
UNARY = "neg abs floor ceil sign square reciprocal sqrt rsqrt "
UNARY += "exp exp2 expm1 log log2 log10 log1p sin cos tanh erf sigmoid"
BINARY = "add sub mul div divide true_divide maximum minimum max min lt le gt ge eq ne logical_and logical_or"
FUNCTIONAL = "relu relu6 silu gelu elu mish softplus softsign hardtanh hardsigmoid leaky_relu"
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in FUNCTIONAL.split()},
    "gelu_tanh": lambda x, y: nn.GELU("tanh")(x),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=2),
    "pow": lambda x, y: x**3 + x.abs() ** -1.5 + 2**y,
    "root": lambda x, y: x**0.5,
    "addcmul": lambda x, y: torch.addcmul(y, x, y, value=0.5),
    "clamp": lambda x, y: x.clamp(-1, 0.5),
    "clip": lambda x, y: x.clip(min=y),
    "clamp_min": lambda x, y: x.clamp_min(0),
    "clamp_max": lambda x, y: x.clamp_max(0),
    "where": lambda x, y: x.where(y > 0, 0.25),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, -math.inf),
    "threshold": lambda x, y: F.threshold(x, 0.5, -2),
    "expit": lambda x, y: torch.special.expit(x),
    "logical_not": lambda x, y: x.logical_not(),
    "bitwise_and": lambda x, y: x * ((x > 0) & (y > 0)),
    "bitwise_or": lambda x, y: ((x > 0) | (y > 0)) + (x > 1),
    "bitwise_not": lambda x, y: 3 / x - ~(x > 0) * 2,
}
VALUES = [
    -math.inf,
    -100,
    -6,
    -1,
    -0.5,
    -0.1,
    -1e-6,
    0,
    1e-20,
    1e-3,
    0.13,
    0.5,
    1,
    2.5,
    6,
    25,
    80,
    math.inf,
    math.nan,
]


def operands(dtype=torch.float32):
    return random(M, K, dtype=dtype), random(K, N, dtype=dtype, transposed=True) * K**-0.5


def exact(function, a, b, *rest):
    return function(a.double() @ b.double(), *(x.double() if x.is_floating_point() else x for x in rest))


def test_every_lowering_is_tried():
    assert LOWERINGS.keys() <= FUNCTIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_at_kinks_and_beyond_the_range(name):
    """The product is A's first column, whose values need no rounding."""
    values = torch.tensor(VALUES, device=DEVICE).bfloat16()
    a, b = F.pad(values[:, None], (0, 7)), F.pad(values.new_ones(1, 8), (0, 0, 0, 7))
    y, function = values.new_tensor([-2, -1, 0, 0.5, 1, 3, 6, 0.13]), FUNCTIONS[name]
    assert gemmery.explain(a, b, epilogue=function, operands=[y]).unfused is None
    ours = gemmery.fused_mm(a, b, function, y, out_dtype=torch.float32)
    expected = function(values.double()[:, None].expand(-1, 8), y.double()).float()
    # exp's error grows with its argument, as if that had been rounded.
    torch.testing.assert_close(
        ours, expected, equal_nan=True, rtol=2e-5, atol=3e-7 if "gelu" in name else 1e-37
    )

    finite = (values.abs() < 30) & (values.abs() > 1e-6) | (values == 0)
    if name.startswith(("clamp", "clip")):  # PyTorch's releases differ on the gradient at a bound
        finite &= ~torch.isin(values, y)
    x, y, one = values[finite, None].double().requires_grad_(), y.double().requires_grad_(), b[:1].double()
    if (expected := function(x.expand(-1, 8), y)).requires_grad and name != "sign":
        with gemmery.options(backend="vendor"):
            grads = torch.autograd.grad(
                gemmery.fused_mm(x, one, function, y).sum(), (x, y), materialize_grads=True
            )
        for pair in zip(
            grads, torch.autograd.grad(expected.sum(), (x, y), materialize_grads=True), strict=True
        ):
            known = pair[1].isfinite() & (x.detach() != 0 if name == "pow" and pair[1].ndim == 2 else True)
            torch.testing.assert_close(pair[0][known], pair[1][known])


def test_the_gradient_passes_at_a_clamps_bounds():
    x = torch.tensor([[-2.0], [-1], [0], [1], [2]], device=DEVICE, requires_grad=True)
    gemmery.fused_mm(x, x.new_ones(1, 1), lambda acc: acc.clamp(-1, 1)).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_operands_of_every_shape_are_rounded_once(dtype):
    def function(acc, row, column, tile, one, mask):
        return torch.where(mask, tile + column * F.silu(acc + row), one * acc)

    (a, b), wide = operands(dtype), torch.promote_types(dtype, torch.float32)
    rest = random(N, dtype=dtype), random(M, 1, dtype=wide), random(M, N, dtype=dtype, transposed=True)
    rest += random(1, dtype=wide)[0], random(M, N) > 0
    with no_vendor_product():
        ours = gemmery.fused_mm(a, b, function, *rest)
    assert ours.dtype == dtype
    assert_rounded_once(ours, exact(function, a, b, *rest), 8 * (1 + exact_product(a, b)[1]))


@pytest.mark.parametrize("shared", [False, True])
def test_batches(shared):
    a, b = random(2, 3, M, K), random(K, N) if shared else random(3, K, N)
    gate, leaves = random(2, 1, 1, N), (a.requires_grad_(), b.requires_grad_())
    ours, theirs = gemmery.fused_mm(a, b, torch.mul, gate), exact(torch.mul, a, b, gate)
    assert_rounded_once(ours, theirs, 4 * exact_product(a, b)[1])
    upstream = random(*ours.shape)
    for pair in zip(*(torch.autograd.grad(y, leaves, upstream) for y in (ours, theirs)), strict=True):
        torch.testing.assert_close(*pair, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_several_results(count):
    def function(acc, bias):
        return ((acc + bias).relu(), acc * 2, acc.tanh(), acc + bias)[:count]

    a, b = operands(torch.bfloat16)
    bias = random(N, dtype=torch.bfloat16)
    for pair in zip(gemmery.fused_mm(a, b, function, bias), exact(function, a, b, bias), strict=True):
        assert_rounded_once(*pair, 4 * (1 + exact_product(a, b)[1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda acc, x: (acc + x).tanh() * x,
        lambda acc, x: (F.gelu(acc + x), acc + x),
        lambda acc, x: (
            acc.sin(),
            acc.cos() * x,
            acc.sigmoid(),
            acc * acc,
        ),  # no room is left for the product
        lambda acc, x: acc.floor() + x,
    ],
)
def test_first_and_second_derivatives(function):
    leaves = [random(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (3, 2), (2,))]

    def call(a, b, x):
        return gemmery.fused_mm(a, b, function, x)

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


def test_float16_gradients_survive_a_product_that_would_overflow():
    a, b = (torch.full(shape, 200.0, dtype=torch.float16, device=DEVICE) for shape in ((8, 8), (8, 8)))
    gemmery.fused_mm(a.requires_grad_(), b, lambda acc: acc.sqrt()).sum().backward()
    torch.testing.assert_close(a.grad, torch.full_like(a, 8 * 200 * 0.5 / 320000**0.5))


def test_numbers_and_tensors_from_outside_may_change_without_a_new_kernel():
    a, b = operands()
    scale, shift = 0.5, random(N)

    def function(acc):
        acc *= scale
        return acc.add_(shift).relu_()

    problems = set()
    for scale, shift in itertools.product((0.5, -3), (random(N), random(N))):  # noqa: B007
        assert_rounded_once(
            gemmery.fused_mm(a, b, function), exact(function, a, b), 8 * (1 + exact_product(a, b)[1])
        )
        problems.add(gemmery.explain(a, b, epilogue=function).problem)
    assert len(problems) == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda acc, x: acc.softmax(-1), "softmax"),
        (lambda acc, x: acc - acc.max(), "max"),
        (lambda acc, x: acc if acc.shape[0] > 1 else x, "more with a tensor"),
        (lambda acc, x: acc.half().float(), "half"),
        (lambda acc, x: acc * torch.arange(N, device=DEVICE), "int64"),
        (lambda acc, x: (acc, x), "does not depend"),
    ],
)
def test_any_other_function_runs_in_pytorch_and_explain_says_why(function, reason):
    (a, b), x = operands(), random(N)
    ours, theirs = gemmery.fused_mm(a, b, function, x), function(gemmery.matmul(a, b), x)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert reason in str(gemmery.explain(a, b, epilogue=function, operands=[x]))


def test_mistakes_are_named():
    a, b = operands()
    with pytest.raises(ValueError, match=rf"fused_mm: operands\[1\] \({N + 1},\) does not broadcast"):
        gemmery.fused_mm(a, b, torch.addcmul, random(N), random(N + 1))
    with pytest.raises(ValueError, match=r"fused_mm: .* cannot be multiplied"):
        gemmery.fused_mm(a, a, torch.relu)
    with pytest.raises(TypeError, match="epilogue must be a function"):
        gemmery.fused_mm(a, b, "relu")
    with pytest.raises(ZeroDivisionError):
        gemmery.fused_mm(a, b, lambda acc: acc * (1 / 0))


def test_autocast_casts_only_the_factors():
    (a, b), shift = operands(), 1 + 2**-12 * random(N)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = gemmery.fused_mm(a, b, lambda acc, x: acc * (x - 1), shift)
    a, b = a.bfloat16(), b.bfloat16()
    assert ours.dtype == torch.bfloat16
    assert_rounded_once(
        ours, exact(lambda acc, x: acc * (x - 1), a, b, shift), 2**-9 * exact_product(a, b)[1]
    )


def test_under_vmap_and_vectors():
    (a, b), shifts = operands(), random(2, N)
    mapped = torch.vmap(lambda x: gemmery.fused_mm(a, b, torch.maximum, x))(shifts)
    torch.testing.assert_close(mapped, torch.maximum(a @ b, shifts[:, None]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gemmery.fused_mm(a[0], b, torch.tanh), (a[0] @ b).tanh(), atol=1e-4, rtol=1e-4)


def test_an_activation_is_one_entry(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "relu2", Activation(lambda x: where(x <= 0, 0, x * x)))
    tokens, width, dtype = (256, 128, torch.bfloat16) if DEVICE == "cuda" else (3, 16, torch.float16)
    x, upstream = (random(tokens, width, dtype=dtype) for _ in range(2))
    gate_up, down = (random(2, rows, width, dtype=dtype) / width**0.5 for rows in (2 * width, width))
    packed = [gemmery.quantize(weight, "int8") for weight in gate_up[0].chunk(2)]
    experts, scales = torch.arange(tokens, device=DEVICE)[:, None] % 2, torch.ones_like(x[:, :1])

    def gated(x, gate, up):
        return F.linear(x, gate.double()).relu().square() * F.linear(x, up.double())

    def by_experts(x):
        each = [
            F.linear(gated(x, *both.chunk(2)), out.double()) for both, out in zip(gate_up, down, strict=True)
        ]
        return torch.where(experts == 0, *each)

    for ours, theirs in (
        (
            lambda x: gemmery.gated_linear(x, *gate_up[0].chunk(2), activation="relu2"),
            lambda x: gated(x, *gate_up[0].chunk(2)),
        ),
        (
            lambda x: gemmery.gated_linear(x, *packed, activation="relu2"),
            lambda x: gated(x, *(weight.dequantize() for weight in packed)),
        ),
        (lambda x: gemmery.moe(x, gate_up, down, experts, scales, activation="relu2"), by_experts),
    ):
        narrow, wide = x.clone().requires_grad_(), x.double().requires_grad_()
        found = ours(x), ours(narrow), *torch.autograd.grad(ours(narrow), narrow, upstream)
        expected = theirs(wide), theirs(wide), *torch.autograd.grad(theirs(wide), wide, upstream.double())
        assert_near(found, expected, 12 * torch.finfo(dtype).eps)
