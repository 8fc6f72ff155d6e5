import contextlib
import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near, no_vendor_product, random
from torch import nn

import gemmery
from gemmery.integration import fusion, modules, small_layers


class Gated(nn.Module):
    def __init__(self, activation=None, bias=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 24, bias), nn.Linear(16, 24, bias), nn.Linear(24, 16)
        self.act = activation or nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Functional(Gated):
    def forward(self, x):
        return self.down(self.up(x) * F.gelu(self.gate(x)))


class Branching(Gated):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) if self.training else self.up(x))


class Reusing(Gated):
    def forward(self, x):
        y = self.gate(x)
        return self.down(self.act(y) * y)


class Remembering(Gated):
    def forward(self, x):
        self.last = x
        return self.down(self.act(self.gate(x)))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def accelerated(model):
    original, changes = copy.deepcopy(model.to(DEVICE)), []
    assert gemmery.accelerate(model, report=changes.append) is model
    return original, "\n".join(map(str, changes))


def assert_same(model, original):
    x = random(5, 16) * 8
    with torch.no_grad():
        assert_near(model(x), original(x), 1e-4)


def activations_run(model):
    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile,
    ):
        model(random(5, 16))
    return bool({"aten::silu", "aten::gelu", "aten::relu"} & {event.key for event in profile.key_averages()})


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (Gated, "silu(gate) * up"),
        (Functional, "gelu(gate) * up"),
        (lambda: Gated(nn.GELU("tanh")), "gelu_tanh(gate) * up"),
        (
            lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 4)),
            "relu(0)",
        ),
        (lambda: Gated(nn.ReLU6()), None),
        (lambda: Gated(nn.LeakyReLU(1e-4)), None),
        (lambda: Gated(nn.LeakyReLU(1e-16)), None),
        (lambda: Gated(nn.Threshold(0.02, 0)), None),
        (lambda: Gated(nn.Hardtanh(1e-10, 1e9)), None),
        (lambda: Gated(nn.Softplus(1e9)), None),
        (lambda: Gated(nn.Softmax(-1)), None),
        (Branching, None),
        (Reusing, None),
        (Remembering, None),
    ],
)
def test_only_the_same_function_is_fused(make, fused):
    model = make()
    original, report = accelerated(model)
    assert f"it fuses {fused}" in report and not activations_run(model) if fused else "fuses" not in report
    assert_same(model, original)
    assert_same(model.eval(), original.eval())


def test_transformers_activations_are_known_by_class_and_settings():
    hf = pytest.importorskip("transformers.activations")
    known = {name: hf.ACT2FN[name] for name in hf.ACT2CLS if name != "xielu"}
    found = {name: kind for name, module in known.items() if (kind := fusion.identify(module))}
    gelus = {
        "gelu",
        "gelu_python",
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
    }
    assert found.keys() == gelus | {"relu", "sigmoid", "silu", "swish"}
    x = random(1000, dtype=torch.float64) * 4
    for name, kind in found.items():
        torch.testing.assert_close(known[name](x), fusion.ACTIVATE[kind](x), rtol=0, atol=1e-10)
    known["gelu"].act, known["gelu_accurate"].precomputed_constant = torch.tanh, 0.8
    assert not fusion.identify(known["gelu"]) and not fusion.identify(known["gelu_accurate"])


@pytest.mark.parametrize("place", range(4))
def test_a_shared_child_is_replaced_in_one_place(place):
    layer, activation = nn.Linear(16, 16), nn.GELU()
    model = nn.Sequential(layer, activation, layer, activation)
    original, report = accelerated(model)
    assert "gelu(0) and gelu(2)" in report
    model[place] = original[place] = nn.GELU("tanh") if place % 2 else nn.Linear(16, 16, device=DEVICE)
    assert_same(model, original)


def test_a_gate_with_biases_runs_unfused():
    model = Gated(bias=True)
    assert_same(model, accelerated(model)[0])


@pytest.mark.parametrize("child", ["gate", "act", "up"])
def test_a_hook_added_later_sees_what_it_would_have_seen(child):
    model, seen = Gated(), []
    original, _ = accelerated(model)
    hooks = [
        getattr(m, child).register_forward_hook(lambda *args: seen.append(args[2])) for m in (model, original)
    ]
    assert_same(model, original)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    hooks[0].remove()
    assert not activations_run(model)


def test_a_child_replaced_later_is_called():
    model = nn.Sequential(nn.Linear(16, 8), nn.GELU())
    original, _ = accelerated(model)
    model[1] = original[1] = nn.Tanh()
    assert_same(model, original)


def test_training_gives_the_same_gradients_from_own_kernels():
    model, x = Gated(), random(5, 16)
    original, _ = accelerated(model)
    with no_vendor_product():
        model(x).sum().backward()
    original(x).sum().backward()
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (model, original)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("tokens", "dtype", "setting", "taken"),
    [
        (8191, torch.float32, None, False),
        (8192, torch.float32, None, True),
        (8192, torch.float32, "tf32", False),
        (65500, torch.bfloat16, "odd width", False),
        (65536, torch.bfloat16, "odd width", True),
        (65536, torch.bfloat16, None, False),
        *((1, torch.float32, x, True) for x in ("no_grad", "own", "precision", "invariant", "lock", "graph")),
    ],
)
def test_auto_lets_pytorch_train_a_short_layer(tokens, dtype, setting, taken, monkeypatch):
    calls = []
    monkeypatch.setattr(modules, "addmm", lambda *args: calls.append(args))
    monkeypatch.setattr(modules.dispatch, "run", lambda *args: calls.append(args))
    monkeypatch.setattr(modules.dispatch, "calls", {})
    monkeypatch.setattr(modules, "may_run_own", lambda *_: True)
    monkeypatch.setattr(small_layers, "capturing", lambda: setting == "graph")
    monkeypatch.setattr(small_layers, "tf32_allowed", lambda: setting == "tf32")
    monkeypatch.setenv("GEMMERY_LOCK", "gemmery.lock" if setting == "lock" else "")
    contexts = {
        "no_grad": torch.no_grad(),
        "own": gemmery.options(backend="own"),
        "precision": gemmery.options(precision="fp16x3"),
        "invariant": gemmery.options(batch_invariant=True),
    }
    layer = gemmery.nn.Linear(512, 2048 + (setting == "odd width"), device="meta", dtype=dtype)
    with gemmery.options(backend="auto"), contexts.get(setting, contextlib.nullcontext()):
        layer(torch.empty(1, tokens, 512, device="meta", dtype=dtype))
    assert len(calls) == taken


def test_identity_copies_pickles_and_undoing():
    model = nn.Sequential(Gated(), nn.Linear(16, 16), nn.Linear(16, 16)).to(DEVICE)
    model[2].weight = model[1].weight
    parameters, classes = list(model.parameters()), [type(module) for module in model.modules()]
    original, _ = accelerated(model)
    gemmery.accelerate(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(original.state_dict()) and repr(model) == repr(original)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin[2].weight is twin[1].weight is not model[1].weight and not activations_run(twin)
        assert_same(twin, original)
    gemmery.accelerate(model, undo=True)
    assert [type(module) for module in model.modules()] == classes and vars(model[0]).keys() == vars(
        original[0]
    ).keys()


def test_a_report_groups_like_layers_and_ends_with_a_summary():
    blocks = [nn.ModuleDict({"up": nn.Linear(4, 4), "down": nn.Linear(4, 4)}) for _ in range(4)]
    blocks[1]["down"] = Doubling(4, 4)
    model, changes, undone = nn.ModuleList(blocks).to(DEVICE), [], []
    with gemmery.options(backend="vendor"):
        gemmery.accelerate(model, report=changes.append)
    *groups, summary = changes
    assert [str(x).partition(",")[0] for x in groups[::2]] == [
        "{0..3}.up (4 modules): changed",
        "1.down: left alone",
    ]
    assert str(groups[1]).startswith("{0,2,3}.down (3 modules): changed")
    assert (groups[1].name, groups[1].names) == ("0.down", ("0.down", "2.down", "3.down"))
    assert (
        str(summary)
        == "Modules changed: 7. Left alone: 1. PyTorch still runs the GEMMs of 7 of the changed ones."
    )
    gemmery.accelerate(model, undo=True, report=undone.append)
    assert str(undone[-1]) == "Modules changed: 7. Left alone: 0."


def test_unusual_layers_are_left_alone_with_a_reason():
    class Sharded(torch.Tensor):
        pass

    model = nn.ModuleList([Doubling(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)])
    model[1].weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    model[2].weight = nn.Parameter(torch.ones(4, 4).as_subclass(Sharded))
    model[3].forward = torch.neg
    changes = []
    gemmery.accelerate(model, report=changes.append)
    assert str(changes.pop()) == "Modules changed: 0. Left alone: 4."
    assert [change.changed for change in changes] == [False] * 4
    assert all(
        word in change.reason
        for word, change in zip(["Doubling", "int8", "Sharded", "forward"], changes, strict=True)
    )
    with pytest.raises(TypeError, match="Module, not str"):
        gemmery.accelerate("gpt2")


def test_an_accelerated_model_compiles_as_one_graph():
    model = nn.Sequential(Gated(), nn.Linear(16, 8), nn.GELU())
    original, _ = accelerated(model)
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager"), original)


def test_a_gated_mlp_honours_a_bias_that_was_added_later():
    mlp, x = gemmery.nn.GatedMLP(16, 24, device=DEVICE).requires_grad_(False), random(5, 16)
    mlp.up_proj.bias = nn.Parameter(random(24), requires_grad=False)
    torch.testing.assert_close(mlp(x), mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)))


def test_own_modules_load_the_state_of_those_they_replace():
    original, x = Gated().to(DEVICE), random(5, 16)
    layer = gemmery.nn.Linear(24, 16, device=DEVICE)
    layer.load_state_dict(original.down.state_dict())
    mlp = gemmery.nn.GatedMLP(16, 24, device=DEVICE)
    mlp.load_state_dict(
        {f"{name}_proj.weight": getattr(original, name).weight for name in ("gate", "up", "down")}
    )
    with no_vendor_product():
        trained, hidden = mlp(x), layer(torch.ones(24, device=DEVICE))
    torch.testing.assert_close(hidden, original.down.weight.sum(1) + original.down.bias)
    torch.testing.assert_close(trained + original.down.bias, original(x))
    assert not activations_run(mlp)
    torch.testing.assert_close(mlp.requires_grad_(False)(x), trained)


@pytest.mark.skipif(DEVICE != "cuda", reason="autocast keeps its copies of weights only for CUDA's einsum")
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_inference_under_autocast_runs_on_the_copies_that_autocast_keeps(frozen):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).cuda().requires_grad_(not frozen)
    twin, x = gemmery.accelerate(copy.deepcopy(model)), random(3, 100, 64)
    for dtype, rows in itertools.product((torch.bfloat16, torch.float16), (x, x[:, :70], x.half())):
        with torch.autocast("cuda", dtype):
            expected = model(rows)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                found = twin(rows), twin(rows)
        names = [event.name for event in profile.events()]
        assert found[1].dtype == dtype and "aten::linear" not in names
        assert names.count("aten::_to_copy") == 2 * (1 + frozen) + 2 * (rows.dtype != dtype)
        assert_near(found[1], expected, 2e-2)


@torch.no_grad()
def test_inputs_that_are_cut_from_sequences():
    model = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8)).to(DEVICE)
    twin, x = gemmery.accelerate(copy.deepcopy(model)), random(3, 9, 16)
    for cut in (x[:, 0], x[:, -2:], x.transpose(0, 1), x[:, :1].expand(3, 4, 16), random(2, 16, 5).mT):
        with no_vendor_product():
            found = twin(cut)
        assert_near(found, model(cut), 1e-4)
