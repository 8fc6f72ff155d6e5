"""`precision="float8"`: the casts bit by bit, and layers against the same roundings in float64."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    H100,
    assert_near,
    assert_rounded_once,
    exact_product,
    python,
    random,
    relative_error,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmery
from gemmery.ops.float8 import casts
from gemmery.planner import policy
from gemmery.values.expression import Expr, sigmoid
from gemmery.values.float8 import IDENTITY, Cast, Wanted
from gemmery.values.formula import Formula

BOTH, ON_GPU = Wanted.ROWS | Wanted.COLUMNS, DEVICE == "cuda"
SHAPES = [(1, 1), (37, 200), *[(777, 4096), (1500, 14336), (300, 16400), (40000, 264)] * ON_GPU]


def rounded(x):
    """To e4m3, with the least power of two as a scale that brings each row into its range."""
    x = x.detach().double()
    fractions, exponents = x.abs().amax(1, keepdim=True).cpu().frexp()  # a GPU's powers are not exact
    scales = (exponents - 9 + (fractions > 448 / 512)).clamp(min=-126).double().exp2().to(x.device)
    return (x / scales).float().to(torch.float8_e4m3fn).double() * scales


def uneven(m, n, dtype=torch.bfloat16):
    """Rows and columns over many powers of ten, and one of each with zeros."""
    x = (
        random(m, n)
        * torch.logspace(-9, 1, m, device=DEVICE)[:, None]
        * torch.logspace(2, -5, n, device=DEVICE)
    )
    x[3:4], x[:, 5:6] = 0, 0
    return x.to(dtype)


def assert_holds(cast, x):
    values = cast.codes.double() * cast.scales
    assert torch.equal(values[:, : x.shape[1]], rounded(x)) and not values[:, x.shape[1] :].any()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, False), (torch.float32, True)])
@pytest.mark.parametrize("backend", ["own", "vendor"])
def test_a_cast_rounds_rows_and_columns_by_their_own_scales(shape, dtype, transposed, backend):
    x = uneven(*shape, dtype).T.contiguous().T if transposed else uneven(*shape, dtype)
    with gemmery.options(backend=backend):
        both = casts.cast(x, BOTH)
        later = casts.columns(x, casts.cast(x, Wanted.ROWS | Wanted.COLUMN_SCALES).columns.scales)
    assert_holds(both.rows, x)
    assert_holds(both.columns, x.T)
    assert_holds(later, x.T)


def test_lengths_with_one_padding_share_the_casts_launches_and_the_plans(monkeypatch):
    weight = random(16, 24).requires_grad_()

    def train(m):
        x, grad = uneven(m, 24, torch.float32), uneven(m, 16, torch.float32)
        (found,) = torch.autograd.grad(gemmery.linear(x, weight, precision="float8"), weight, grad)
        assert_rounded_once(found, *exact_product(rounded(grad.T), rounded(x.T).T), 2**-9)

    with gemmery.options(backend="own"):
        train(256)
        monkeypatch.setattr(casts.kernels, "steps", steps := mock.Mock(wraps=casts.kernels.steps))
        train(129)
        assert not steps.called
        monkeypatch.setattr(policy, "choose", choose := mock.Mock(wraps=policy.choose))
        train(257)
    assert all(call.args[0].k != 384 for call in choose.mock_calls)


def test_scales_change_just_above_the_largest_code():
    x = torch.tensor([[448.0], [448.001], [3.4e38], [1e-44]], device=DEVICE)
    assert casts.cast(x, Wanted.ROWS).rows.scales.log2().flatten().tolist() == [0, 1, 120, -126]


@pytest.mark.parametrize("shape", [(20, 70), *[(1000, 3000)] * ON_GPU])
def test_a_formula_is_cast_without_its_values_beyond_the_edges(shape):
    x, y = (random(*shape, dtype=torch.bfloat16) for _ in range(2))
    formula = Formula.of(Expr("x0") * Expr("x1"), sigmoid(Expr("x0") - 20))
    product, small = casts.cast_outputs(formula, [x, y], [BOTH, Wanted.COLUMNS])
    assert_holds(product.rows, x.double() * y)
    assert_holds(product.columns, (x.double() * y).T)
    values = small.columns.codes.double() * small.columns.scales
    assert_near(values[:, : len(x)], (x.double() - 20).sigmoid().T, 2**-4)
    assert small.rows.codes is None and not values[:, len(x) :].any()


def test_the_widest_rows_compile_for_a_gpu_with_little_shared_memory():
    program = """
from gemmery.families.portable import float8
from gemmery.runtime import triton_compiler
from gemmery.values.float8 import Cast
from gemmery.values.gpu import known_gpus
from gemmery.values.operand import Operand
gpu = next(x for x in known_gpus().values() if x.arch == "sm_89")
for step in float8.steps(Cast(999, 16384, (Operand("float32", 0, 16384, 1),), (7,)), gpu):
    print(triton_compiler.binary(step.call, gpu).name)
"""
    done = python("-c", program)
    assert done.stdout.split() == ["scan", "merge", "write"], done.stderr


def test_the_cast_is_a_sound_operator():
    args = [random(5, 9)], None, IDENTITY.text, [int(BOTH)]
    torch.library.opcheck(torch.ops.gemmery.float8_cast, args, test_utils=("test_faketensor",))


@pytest.mark.parametrize(("m", "n", "k"), [(35, 20, 140), *[(1000, 1030, 520), (4096, 2048, 2048)] * ON_GPU])
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_layer_is_three_gemms_of_rounded_operands(m, n, k, dtype, transposed):
    x, weight, bias, grad = (
        uneven(m, k, dtype),
        uneven(n, k, dtype),
        random(n, dtype=dtype),
        uneven(m, n, dtype),
    )
    leaves = [t.requires_grad_() for t in (x, weight.T.contiguous().T if transposed else weight, bias)]
    y = gemmery.linear(*leaves, precision="float8")
    x_grad, weight_grad, bias_grad = torch.autograd.grad(y, leaves, grad)
    exact, magnitude = exact_product(rounded(x), rounded(weight).T)
    assert_rounded_once(y, exact + bias, magnitude + bias.abs(), 2**-9)
    assert_rounded_once(x_grad, *exact_product(rounded(grad), rounded(weight.T).T), 2**-9)
    assert_rounded_once(weight_grad, *exact_product(rounded(grad.T), rounded(x.T).T), 2**-9)
    assert torch.equal(bias_grad, grad.sum(0)) and weight_grad.stride() == leaves[1].stride()


@pytest.mark.parametrize("backend", ["own", "vendor"])
def test_values_that_are_not_finite_reach_just_their_rows_and_columns(backend):
    x, weight, grad = (random(*shape).requires_grad_() for shape in ((6, 9), (7, 9), (6, 7)))
    x.data[1, 2], x.data[2, 3], grad.data[4, 5] = torch.nan, torch.inf, -torch.inf
    with gemmery.options(backend=backend):
        results = [
            (y := gemmery.linear(x, weight, precision="float8")),
            *torch.autograd.grad(y, (x, weight), grad),
        ]
    for ours, right in zip(results, (x @ weight.T, grad @ weight, grad.T @ x), strict=True):
        assert torch.equal(ours.isfinite(), right.isfinite())


def with_gradients(function, leaves):
    ys = function(*leaves)
    ys = ys if isinstance(ys, tuple) else (ys,)
    loss = sum((y * torch.arange(y.shape[-1], device=DEVICE).cos()).sum() for y in ys)
    return [*ys, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad])]


def assert_float8_of(results, expected, most=0.12):
    for ours, right in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape) and relative_error(ours, right) < most
    assert max(map(relative_error, results, expected)) > 0.02


CALLS = {
    "linear": lambda x, w, w2, b, **p: gemmery.linear(x, w, b, activation="gelu", residual=w2[:, 0], **p),
    "gated": lambda x, w, w2, b, **p: gemmery.gated_linear(x, w, w2, **p) + b,
    "multi": lambda x, w, w2, b, **p: gemmery.multi_linear(x, [w, w2[:9]], [b, None], **p),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("way", ["eager", "autocast", "compiled"])
def test_each_function_takes_the_precision(name, way):
    leaves = [random(*shape).requires_grad_() for shape in ((2, 11, 40), (24, 40), (24, 40), (24,))]

    def call(*args):
        return CALLS[name](*args, precision="float8")

    with torch.autocast(DEVICE, torch.bfloat16, enabled=way == "autocast"):
        ours = torch.compile(call, backend="aot_eager", fullgraph=True) if way == "compiled" else call
        results = with_gradients(ours, leaves)
        with gemmery.options(backend="vendor"):
            assert_float8_of(results, with_gradients(CALLS[name], leaves))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, p: gemmery.linear(x, x[:, :7], **p), ValueError, "cannot be multiplied"),
        (lambda x, p: gemmery.linear(x, x.half(), **p), TypeError, "weight must be float32, not float16"),
        (lambda x, p: gemmery.linear(x.double(), x.double(), **p), TypeError, "not torch.float64"),
        (lambda x, p: gemmery.linear(x, x, x[0], **p), ValueError, "does not broadcast"),
        (lambda x, p: gemmery.linear(x, gemmery.quantize(x, "int8"), **p), TypeError, "not quantized"),
        (lambda x, p: gemmery.linear(x, x, precision="fp8"), ValueError, "float8"),
        (lambda x, p: gemmery.gated_linear(x, x, x[1:], **p), ValueError, "same shape"),
        (lambda x, p: gemmery.multi_linear(x, [x, None], **p), TypeError, "not NoneType"),
        (lambda x, p: gemmery.accelerate(nn.Linear(1, 1), weights="int8", **p), ValueError, "weights"),
        (lambda x, p: gemmery.accelerate(nn.Linear(1, 1), precision="tf32"), ValueError, "float8"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        call(random(4, 8), {"precision": "float8"})


def test_empty_operands_transforms_and_second_derivatives():
    x, weight = random(3, 8).requires_grad_(), random(4, 8)
    assert gemmery.linear(x[:0], weight, precision="float8").shape == (0, 4)
    assert not gemmery.linear(x[:, :0], weight[:, :0], precision="float8").any()
    assert_near(
        torch.vmap(lambda row: gemmery.linear(row, weight, precision="float8"))(x), x @ weight.T, 1e-5
    )
    y = gemmery.linear(x, weight, precision="float8")
    (stacked,) = torch.autograd.grad(y, x, torch.stack([y, 2 * y]), is_grads_batched=True, retain_graph=True)
    assert torch.equal(2 * stacked[0], stacked[1])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(128, 128, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.q, self.k = nn.Linear(8, 128), nn.Linear(128, 128), nn.Linear(128, 128)
        self.mlp, self.head = Mlp(), nn.Linear(128, 128)

    def forward(self, x):
        x = self.first(x)
        return self.head(self.mlp(self.q(x) * self.k(x)))


def step(model, x, call=None):
    return with_gradients(lambda x, *_: (model if call is None else call)(x), [x, *model.parameters()])


@pytest.fixture
def quickly(monkeypatch):
    """Without a GPU, PyTorch runs the casts and GEMMs of all layers that gemmery's kernels would take."""
    monkeypatch.setattr(
        policy, "least_float8_rows", lambda n, k, *_: policy.float8_break_even_rows(n, k, "own")
    )
    with gemmery.options(backend="own" if ON_GPU else "vendor"):
        yield


@pytest.fixture
def made_casts(monkeypatch):
    """What each cast was to make of each of its outputs."""
    found, steps = [], casts.dispatch.run

    def run(settings, *args, **named):
        found.extend([settings.wanted] if hasattr(settings, "wanted") else [])
        return steps(settings, *args, **named)

    monkeypatch.setattr(casts.dispatch, "run", run)
    return found


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_model_casts_each_tensor_once_and_fuses_its_gate(way, made_casts, quickly):
    plain, x = Model().to(DEVICE), random(2, 10, 8)
    model = gemmery.accelerate(copy.deepcopy(plain), precision="float8")
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    assert_float8_of(step(model, x, call), step(plain, x))
    # Two inputs and three gradients, five weights in each pass, and the gate with its derivative.
    weights = [(Wanted.ROWS | Wanted.COLUMN_SCALES,), (Wanted.COLUMN_CODES,)] * 5
    assert sorted(made_casts) == sorted(
        [*[(BOTH,)] * 5, *weights, (Wanted.ROWS,), (BOTH, BOTH, Wanted.COLUMNS)]
    )
    assert model.state_dict().keys() == plain.state_dict().keys()


def test_an_input_that_has_changed_is_cast_again(quickly):
    model, leaf = gemmery.accelerate(Model().to(DEVICE), precision="float8"), random(4, 128).requires_grad_()
    for x, change in ((leaf + 0, torch.Tensor.zero_), (leaf, lambda x: x.data.zero_())):
        model.q(x)
        change(x)
        assert torch.equal(model.k(x), model.k.bias.expand(4, -1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_modes_change_no_bit(reentrant, quickly):
    model, x = gemmery.accelerate(Model().to(DEVICE), precision="float8"), random(6, 8).requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with FlopCounterMode(display=False):
        y = checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    for (name, parameter), grad in zip(model.named_parameters(), expected, strict=True):
        assert name.startswith(("first", "head")) or torch.equal(parameter.grad, grad)


def test_sizes_may_change_in_compiled_code(quickly):
    model = gemmery.accelerate(Model().to(DEVICE), precision="float8")
    call = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    for x in (random(7, 8), random(130, 8)):
        assert_near(step(model, x, call), step(model, x), 0.02)


def test_lora_learns_beside_float8_layers(quickly):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q", "gate", "down"], init_lora_weights=False)
    plain, x = peft.get_peft_model(Model(), config).to(DEVICE), random(20, 8)
    model = gemmery.accelerate(copy.deepcopy(plain), precision="float8")
    assert_float8_of(step(model, x), step(plain, x), 0.2)  # an adapter's gradient is a sum of few terms


def test_frozen_weights_need_no_codes_by_columns_of_activations(made_casts):
    plain, x = Mlp().to(DEVICE).requires_grad_(False), random(9, 128).requires_grad_()
    assert_float8_of(step(gemmery.accelerate(copy.deepcopy(plain), precision="float8"), x), step(plain, x))
    assert not any(flags & Wanted.COLUMNS == Wanted.COLUMNS for wanted in made_casts for flags in wanted)


def test_gemmerys_own_mlp_fuses_its_gate(made_casts, quickly):
    plain, x = gemmery.nn.GatedMLP(128, 128, "gelu", DEVICE), random(9, 128)
    assert_float8_of(step(gemmery.accelerate(copy.deepcopy(plain), precision="float8"), x), step(plain, x))
    assert (Wanted.COLUMNS, Wanted.COLUMNS, Wanted.COLUMNS) in made_casts


def test_inductor_casts_a_shared_input_once_in_inference(made_casts):
    x, weights = random(9, 40), [random(8, 40), random(16, 40)]

    def call(x):
        return [gemmery.linear(x, weight, precision="float8") for weight in weights]

    with gemmery.options(backend="own"), gemmery.enable():
        results = torch.compile(call, fullgraph=True)(x)
        assert len(made_casts) == 3 and all(map(torch.equal, results, call(x)))


def test_a_hook_inside_an_mlp_still_runs(quickly):
    plain, x, seen = Mlp().to(DEVICE), random(9, 128), []
    model = gemmery.accelerate(copy.deepcopy(plain), precision="float8")
    model.down.register_forward_hook(lambda *_: seen.append(1))
    assert_float8_of(step(model, x), step(plain, x))
    assert seen == [1]


def test_the_report_a_second_call_a_pickle_and_undo(quickly):
    model, x, changes = Model().to(DEVICE), random(5, 8), []
    plain = model(x)
    with gemmery.options(backend="own"):
        gemmery.accelerate(model, precision="float8", report=changes.append)
    rounded = model(x)
    reasons = {
        change.name: change.reason for change in changes if "8" in change.reason or "16 bits" in change.reason
    }
    assert "too small" in reasons["first"] and "head" in reasons["head"] and "in float8" in reasons["q"]
    assert torch.equal(gemmery.accelerate(model)(x), rounded)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), rounded)
    assert_near(gemmery.accelerate(gemmery.accelerate(model, undo=True))(x), plain, 1e-4)


def test_skip_spares_layers_and_quantized_ones_must_be_skipped(quickly):
    model, x = Model().to(DEVICE), random(5, 128)
    gemmery.accelerate(model.mlp, weights="int8")
    with pytest.raises(ValueError, match=r"mlp\.gate is quantized"):
        gemmery.accelerate(model, precision="float8")
    gemmery.accelerate(model, precision="float8", skip=["mlp", "k"])
    errors = [relative_error(layer(x), x @ layer.weight.T + layer.bias) for layer in (model.k, model.q)]
    assert errors[0] < 1e-5 and errors[1] > 0.01


def test_only_large_layers_gain_by_default():
    def least(n, k, compiling=True):
        return policy.least_float8_rows(n, k, H100, "auto", compiling)

    assert (
        least(14336, 4096) < least(4096, 4096) < 2048 < least(1024, 4096) < least(1024, 4096, False) <= 8192
    )
    assert (
        least(768, 768)
        == least(16, 4096)
        == policy.least_float8_rows(4096, 4096, None, "auto", True)
        == torch.inf
    )


@pytest.mark.parametrize(
    "damage", [{0: 0}, {0: "8"}, {1: []}, {1: [["int8", 0, 8, 1, 16]]}, {2: [1, 1]}, {3: "x1 -> 0"}]
)
def test_a_recorded_cast_is_read_back_unless_it_is_damaged(damage):
    cast = casts.described([random(3, 8)], IDENTITY.text, [int(BOTH)])
    assert Cast.from_json(*cast.as_json()) == cast
    with pytest.raises(TypeError):
        Cast.from_json(*(dict(enumerate(cast.as_json())) | damage).values())
