import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    assert_product,
    assert_rounded_once,
    exact_product,
    following,
    no_vendor_product,
    random,
)
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gemmery
from gemmery.ops import operator
from gemmery.planner import VENDOR, Plan

COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"
CALLS = {
    "broadcast": (gemmery.matmul, [(2, 1, 3, 4), (2, 4, 2)]),
    "shared b": (gemmery.matmul, [(2, 3, 4), (4, 2)]),
    "dot": (gemmery.matmul, [(4,), (4,)]),
    "vector a": (gemmery.matmul, [(4,), (2, 4, 3)]),
    "vector b": (gemmery.matmul, [(2, 3, 4), (4,)]),
    "addends": (
        lambda a, b, c, d: gemmery.gemm(a, b, c, alpha=0.5, beta=2, bias=d),
        [(3, 4), (4, 2), (3, 1), (2,)],
    ),
    **{
        name: (
            lambda x, w, b, r, name=name: gemmery.linear(x, w, b, activation=name, residual=r),
            [(2, 3, 4), (2, 4), (2,), (3, 2)],
        )
        for name in ("relu", "sigmoid", "silu", "gelu", "gelu_tanh")
    },
    "layer": (lambda x, w, b, r: gemmery.linear(x, w, b, residual=r), [(2, 3, 4), (2, 4), (2,), (3, 1)]),
    "gated": (gemmery.gated_linear, [(3, 4), (2, 4), (2, 4)]),
    "axpy": (lambda x, y: gemmery.axpy(0.3, x, y), [(3, 1), (2,)]),
    "gemv": (lambda a, x, y: gemmery.gemv(a, x, y, alpha=2, beta=3), [(3, 4), (4,), (3,)]),
    "gesummv": (lambda a, b, x: gemmery.gesummv(a, b, x, alpha=3, beta=4), [(3, 4), (3, 4), (4,)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    function, shapes = CALLS[name]
    operands = [random(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@pytest.mark.parametrize("scale_shapes", [[(), (1,)], [(5, 1), (1, 6)]])
def test_derivatives_of_scales(scale_shapes):
    operands = [random(*shape).requires_grad_() for shape in [(2, 5, 8), (8, 6), (6,), *scale_shapes]]
    a, b, c, s, t = operands
    ours = gemmery.gemm(a, b, c, alpha=0.5, beta=3, scale_a=s, scale_b=t, activation="silu")
    plain = F.silu(0.5 * (s * a) @ (t * b) + 3 * c)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), operands) for y in (ours, plain)), rtol=1e-4, atol=1e-4
    )


def test_the_backward_pass_runs_own_kernels_under_the_forward_pass_options():
    x, weight = (random(40, 24, dtype=torch.float16).requires_grad_() for _ in range(2))
    with no_vendor_product():
        loss = gemmery.linear(x, weight).sum()
        with gemmery.options(backend="vendor"):
            loss.backward()
    assert_product(x.grad, torch.ones(40, 40, device=DEVICE), weight.detach())
    assert weight.grad.is_contiguous()


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("name", ["shared b", "layer", "gelu", "gated"])
def test_the_gradient_of_a_weight_has_its_layout(name, by_columns):
    function, shapes = CALLS[name]
    x, weight, *rest = (random(*shape) for shape in shapes)
    (expected,) = torch.autograd.grad(function(x, weight.requires_grad_(), *rest).square().sum(), weight)
    weight = weight.mT.contiguous().mT if by_columns else weight
    (found,) = torch.autograd.grad(function(x, weight, *rest).square().sum(), weight)
    assert found.stride() == weight.stride()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("watched", [False, True])
def test_a_result_that_pytorch_computed_can_be_changed_in_place(name, watched):
    function, shapes = CALLS[name]
    operands = [random(*shape).requires_grad_() for shape in shapes]
    expected = torch.autograd.grad(2 * function(*operands).sum(), operands)
    watcher = gemmery.record() if watched else contextlib.nullcontext()
    with following(Plan(VENDOR, "it is faster here")), watcher:
        result = function(*operands).mul_(2)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), operands), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_eager_training_bypasses_the_operator_but_keeps_its_name_in_a_trace(autocast, monkeypatch):
    monkeypatch.delitem(operator._operators, "run")
    operands = [random(*shape).requires_grad_() for shape in ((2, 5, 8), (6, 8), (6,))]
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
        ) as seen:
            ours = gemmery.linear(*operands)
        plain = F.linear(*operands)
    found, expected = (torch.autograd.grad(y.float().square().sum(), operands) for y in (ours, plain))
    torch.testing.assert_close(found, expected, **({"rtol": 0.01, "atol": 0.1} if autocast else {}))
    assert "gemmery::run" in {event.key for event in seen.key_averages()}


def test_derivatives_of_tensors_that_are_more_than_their_memory():
    x, weight, grads = random(3, 4).requires_grad_(), random(2, 4), random(5, 3, 2)
    result = gemmery.linear(torch._neg_view(x), weight)
    torch.testing.assert_close(result, -x @ weight.T)
    torch.testing.assert_close(
        torch.autograd.grad(result, x, grads, is_grads_batched=True)[0], -grads @ weight
    )
    with pytest.raises(TypeError, match="weight must be a dense tensor"):
        gemmery.linear(x, weight.to_sparse())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, gate, up = (random(8, 16).requires_grad_() for _ in range(3))
    expected = torch.autograd.grad(gemmery.gated_linear(x, gate, up).sum(), (x, gate, up))
    checkpoint(gemmery.gated_linear, x, gate, up, use_reentrant=reentrant).sum().backward()
    assert all(map(torch.equal, (x.grad, gate.grad, up.grad), expected))


def test_the_operator_passes_opcheck():
    a, b, bias = (random(*shape).requires_grad_() for shape in ((2, 3, 8), (4, 8), (4,)))
    arguments = a, b, None, None, None, None, bias, None, 1.0, 1.0, "linear", None, None, "gelu", False
    assert set(torch.library.opcheck(torch.ops.gemmery.run.default, arguments).values()) == {"SUCCESS"}


def test_compiles_once_for_all_numbers_of_rows_with_its_backward_pass():
    def function(x, w, b):
        return gemmery.gemm(gemmery.linear(x * 2, w, b, activation="gelu"), w, x, alpha=0.5, beta=2)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=COMPILER)
    weight, bias = random(24, 40).requires_grad_(), random(24)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (8, 19):
            x = random(rows, 40)
            results = [f(x, weight, bias) for f in (compiled, function)]
            torch.testing.assert_close(*results)
            torch.testing.assert_close(
                *(torch.autograd.grad(y.sum(), weight) for y in results), rtol=1e-4, atol=1e-3
            )


@pytest.mark.parametrize("backend", ["own", "vendor"])
def test_autocast(backend):
    x, weight, bias, residual = random(8, 40), random(24, 40).requires_grad_(), random(24), random(8, 24)
    with torch.autocast(DEVICE, torch.bfloat16), gemmery.options(backend=backend):
        plain, summed = gemmery.linear(x, weight), gemmery.linear(x, weight, bias, residual=residual)
        assert gemmery.matmul(x.double(), x.T.double()).dtype == torch.float64
        with pytest.raises(TypeError, match="a must be a tensor"):
            gemmery.matmul(None, x)
    exact, magnitude = exact_product(x.bfloat16(), weight.T.bfloat16())
    assert (plain.dtype, summed.dtype) == (torch.bfloat16, torch.float32)
    assert_rounded_once(plain, exact, magnitude)
    assert_rounded_once(summed, exact + bias.bfloat16().double() + residual.double(), magnitude)
    assert torch.autograd.grad(summed.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("relu", "sigmoid", "silu", "gelu_tanh")]
)
def test_vmap_over_each_operand_and_over_all(name):
    function, shapes = CALLS[name]
    count = len(shapes)
    for dims in [(-1,) * count, *(tuple(-1 if i == j else None for j in range(count)) for i in range(count))]:
        operands = [
            random(*shape, *[2] * bool(dim), dtype=torch.float64)
            for shape, dim in zip(shapes, dims, strict=True)
        ]
        each = [
            function(*(x[..., i] if dim else x for x, dim in zip(operands, dims, strict=True)))
            for i in range(2)
        ]
        torch.testing.assert_close(torch.vmap(function, dims)(*operands), torch.stack(each))


def test_function_transforms_and_forward_mode():
    a, b, tangent = random(3, 4), random(4, 2), random(3, 4)
    torch.testing.assert_close(
        torch.func.grad(lambda a: gemmery.matmul(a, b).sum())(a), b.sum(1).expand(3, 4)
    )
    with forward_ad.dual_level():
        result = gemmery.matmul(forward_ad.make_dual(a, tangent), b)
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, tangent @ b)


def test_meta_fake_and_traced_tensors():
    assert gemmery.matmul(torch.empty(2, 3, 4, device="meta"), torch.empty(4, device="meta")).shape == (2, 3)
    with FakeTensorMode():
        fake = gemmery.matmul(*(torch.empty(8, 8, dtype=torch.int8, device=DEVICE) for _ in range(2)))
    assert (fake.shape, fake.dtype, fake.device.type) == ((8, 8), torch.int32, DEVICE)
    traced, a = make_fx(lambda a: gemmery.matmul(a, a))(random(8, 8)), random(8, 8)
    assert_product(traced(a), a, a)


def test_inference_mode():
    a, weight = random(8, 8), random(8, 8).requires_grad_()
    with torch.inference_mode():
        result = gemmery.linear(a, weight)
        gemmery.matmul(a, a, out=result)
    assert result.is_inference()
    with pytest.raises(ValueError, match="inference"):
        gemmery.matmul(a, a, out=result)
    assert_product(result, a, a)


def test_a_float32_residual_keeps_its_dtype_under_autocast_to_float32():
    x, weight = (random(16, 16, dtype=torch.float8_e4m3fn) for _ in range(2))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.set_autocast_dtype(DEVICE, torch.float32)  # on a CPU the block itself would refuse this
        assert gemmery.linear(x, weight, residual=random(16, 16)).dtype == torch.float32
