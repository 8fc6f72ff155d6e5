"""Inductor itself runs here. Without a GPU it writes C++, and gemmery's kernels are interpreted."""

import copy
import json
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near, no_vendor_product, python, random, relative_error
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import gemmery
from gemmery import planner
from gemmery.integration.inductor import rewriting, writing
from gemmery.ops import dispatch
from gemmery.ops.options import overridden
from gemmery.planner import policy

WIDTH = 256 if DEVICE == "cuda" else 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, n) for n in (WIDTH, 8, 8))
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.first, self.second = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        x = F.layer_norm(x + self.down(F.silu(self.gate(x)) * self.up(x)), [WIDTH])
        x = x + self.second(F.gelu(self.first(x), approximate="tanh"))
        return self.q(x), self.k(x), self.v(x)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with config.patch(shape_padding=False):  # which goes by timings
        yield


def twins(model):
    return model.to(DEVICE), gemmery.accelerate(copy.deepcopy(model))


def calls(codes):
    """gemmery's, each as its function, activation and number of inputs; and how many of PyTorch's."""
    text = "\n".join(codes)
    sites = [json.loads(site) for site in re.findall(r"gemmery\.call_site\(.*'(.*)'\)", text)]
    assert "gemmery.run.default(" not in re.sub("#.*", "", text)
    return [(x[0][0], None if "fused" in x[0][0] else x[0][3], len(x[1])) for x in sites], len(
        re.findall(r"extern_kernels\.\w*mm\(", text)
    )


def test_rows_that_were_padded_for_the_vendor_are_not():
    def padded(x, weight):  # as Inductor writes it
        return torch.mm(F.pad(x, (0, 0, 0, 3)), weight)[:-3]

    def function(x, gate, up):
        return F.silu(padded(x, gate)) * padded(x, up)

    operands = random(5, WIDTH), random(WIDTH, 8), random(WIDTH, 8)
    with gemmery.enable():
        result, codes = run_and_get_code(torch.compile(function), *operands)
    assert_near(result, function(*operands), 1e-3)
    assert calls(codes) == ([("gated", "silu", 3)], 0) and "pad" not in codes[0].partition("def call")[2]


def test_a_site_keeps_its_launch_only_while_alignment_and_options_stay(monkeypatch):
    memory, weight, prepared, prepare = random(8 * 16 + 1), random(8, 16), [], dispatch.prepare
    monkeypatch.setattr(dispatch, "calls", {})
    aligned, shifted = memory[:-1].view(8, 16), memory[1:].view(8, 16)
    monkeypatch.setattr(dispatch, "prepare", lambda *x, **named: prepared.append(x) or prepare(*x, **named))
    compiled = torch.compile(gemmery.linear, fullgraph=True)
    compiled(aligned, weight)
    prepared.clear()
    assert_near(compiled(aligned, weight), aligned @ weight.T, 1e-4)
    assert not prepared
    assert_near(compiled(shifted, weight), shifted @ weight.T, 1e-4)
    assert len(prepared) == (DEVICE == "cpu")  # on a GPU, Inductor copies a misaligned input
    prepared.clear()
    with overridden(backend="vendor"):
        assert torch.equal(compiled(aligned, weight), F.linear(aligned, weight)) and prepared


def test_widened_operands_are_multiplied_as_they_were():
    def scores(q, k):
        q, k = (x.view(2, 5, 2, 8).transpose(1, 2).float() for x in (q, k))
        return (q * 0.3) @ (k.mT * 0.7), q @ (k.mT + 1)

    operands = [random(2, 5, 16, dtype=torch.bfloat16) for _ in range(2)]
    with gemmery.enable():
        result, codes = run_and_get_code(torch.compile(scores), *operands)
    assert_near(result, scores(*operands), 1e-5)
    assert sorted(calls(codes)[0]) == [("gemm", None, 2), ("matmul", None, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_epilogues_and_shared_inputs_become_single_calls(dtype, monkeypatch):
    # Where no kernel takes several weights, they would not be merged.
    wins = rewriting._wins
    monkeypatch.setattr(rewriting, "_wins", lambda call, **_: wins(call))
    (plain, fast), x = twins(Block().to(dtype)), random(2, 5, WIDTH, dtype=dtype)
    with torch.no_grad():
        result, codes = run_and_get_code(torch.compile(fast, fullgraph=True), x)
        assert_near(result, plain(x), 1e-4 if dtype == torch.float32 else 1e-2)
    fused = [
        ("gated", "silu", 3),
        ("matmul", None, 2),
        ("gemm", "gelu_tanh", 3),
        ("gemm", None, 4),
        ("multi", None, 7),
    ]
    assert calls(codes) == (fused, 0)


def test_only_accelerated_models_and_only_wins_are_replaced():
    (plain, fast), x = twins(nn.Sequential(nn.Linear(WIDTH, 24), nn.Linear(24, 8))), random(5, WIDTH)

    def wide_ones(problem, gpu):
        return (
            planner.own_plan(problem, gpu) if problem.n > 8 else planner.Plan(planner.VENDOR, "it is faster")
        )

    with torch.no_grad(), overridden(planner=wide_ones):
        found = [calls(run_and_get_code(torch.compile(model), x)[1]) for model in (fast, plain)]
    assert found == [([("gemm", None, 3)], 1), ([], 2)]


def test_code_that_was_compiled_under_other_options_is_not_reused():
    (_, fast), x = twins(nn.Sequential(nn.Linear(WIDTH, 8))), random(5, WIDTH)
    compiled = torch.compile(fast)
    with torch.no_grad():
        with gemmery.options(backend="vendor"):
            compiled(x)
        compiled(x)
        with no_vendor_product():
            compiled(x)


def test_training_with_dynamic_shapes_beside_a_users_own_pass():
    seen = []

    class Users(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(node.target) for node in graph.nodes)

        def uuid(self):
            return "users"

    plain, fast = twins(nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, WIDTH)))
    compiled = torch.compile(fast, dynamic=True, options={"post_grad_custom_post_pass": Users()})

    def step(model, x):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    with torch._dynamo.config.patch(error_on_recompile=True), config.patch(force_disable_caches=True):
        ours, codes = run_and_get_code(step, compiled, x := random(3, 5, WIDTH))
        assert_near(ours, step(plain, x), 1e-4)
        assert_near(step(compiled, x := random(4, 7, WIDTH)), step(plain, x), 1e-3)
    own, theirs = calls(codes)
    assert (len(own), theirs) == (5, 0) and "aten.mm.default" in seen


def test_what_only_looks_like_an_activation_keeps_its_own_function():
    def function(x, w, b):
        kept, shifted = x @ w, x @ w.T
        return (
            F.relu(kept),
            kept,
            (x @ (w * 2)).clamp(min=1e-10).log10(),
            F.silu(shifted) * shifted,
            (x @ (w + 1)).T + b,
        )

    operands = random(8, 8), random(8, 8), random(8)
    with gemmery.enable():
        result, codes = run_and_get_code(compiled := torch.compile(function), *operands)
    assert_near(result, function(*operands), 1e-4)
    assert sorted(calls(codes)[0]) == [*[("fused_mm", None, 2)] * 3, ("matmul", None, 2)]
    assert all(map(torch.equal, compiled(*operands)[:2], function(*operands)[:2]))  # now by PyTorch's kernels


def generated_kernels(codes):
    return len(re.findall(r"async_compile\.(cpp\w*|triton)\(", "\n".join(codes)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_with_operands_of_every_shape_is_one_call(dynamic):
    def function(x, weights, bias, gate, norms, skip, mask):
        first, second = (F.linear(x, weight) for weight in weights[:2])
        return (
            skip + (1 + gate) * (first + bias),  # one gate for each batch
            torch.exp(-(norms.abs() - second).clamp(min=0)).masked_fill(mask, 0),
            gemmery.fused_mm(x[0], weights[2].T, lambda acc: (3 * torch.tanh(acc / 3), acc.square())),
            torch.bmm(x, x.mT.contiguous()).relu().square(),
        )

    x, weights = random(2, 5, WIDTH), [random(8, WIDTH) / WIDTH**0.5 for _ in range(3)]
    operands = (
        x,
        [nn.Parameter(w) for w in weights],
        random(8),
        random(2, 1, 8),
        random(2, 5, 1),
        random(2, 5, 8),
    )
    operands += (random(2, 5, 8) > 0,)
    with gemmery.enable(), torch.no_grad():
        result, codes = run_and_get_code(torch.compile(function, fullgraph=True, dynamic=dynamic), *operands)
        assert_near(result, function(*operands), 1e-3)
    assert calls(codes) == ([("fused_mm", None, count) for count in (5, 4, 2, 2)], 0)
    assert generated_kernels(codes) == 1  # the copy for `bmm`


def test_a_region_is_left_to_a_kernel_that_reads_it_anyway_and_sees_no_later_write():
    def function(x, w, skip):
        normed = F.layer_norm((x @ w).tanh() + skip, [8])
        product = x @ w.T
        centred = product - product.mean(0)
        scaled = (x @ (w + 1)) * skip
        skip.add_(1)
        return normed, centred, scaled

    x, w, skip = random(8, 8), random(8, 8), random(8, 8)
    with gemmery.enable():
        result, codes = run_and_get_code(torch.compile(function), x, w, ours := skip.clone())
    assert_near((*result, ours), (*function(x, w, skip), skip), 1e-4)
    assert sorted(calls(codes)[0]) == [("fused_mm", None, 3), *[("matmul", None, 2)] * 2]


def test_cached_code_runs_in_another_process_and_is_not_the_plain_models(tmp_path):
    script = f"""
import gemmery, torch
from torch._dynamo.utils import counters
from gemmery.ops import dispatch
model, x = torch.nn.Sequential(torch.nn.Linear(16, 8)).to("{DEVICE}"), torch.ones(4, 16, device="{DEVICE}")
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(torch.compile(model)(x), x @ model[0].weight.T + model[0].bias)
        print(len(dispatch.calls), counters["inductor"]["fxgraph_cache_hit"])
        gemmery.accelerate(model)"""
    runs = [python("-c", script, GEMMERY_BACKEND="own", TORCHINDUCTOR_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [run.stdout.split() for run in runs] == [["0", "0", "1", "0"], ["0", "1", "1", "2"]], runs


def test_gemmerys_own_functions_are_called_directly_and_under_autocast():
    x, weight = random(5, WIDTH), random(8, WIDTH)
    with torch.autocast(DEVICE, torch.float16):
        compiled = torch.compile(lambda x, w: gemmery.linear(x, w, activation="relu"), fullgraph=True)
        result, codes = run_and_get_code(compiled, x, weight)
    assert_near(result, F.linear(x.half(), weight.half()).relu(), 1e-2)
    assert calls(codes) == ([("linear", "relu", 2)], 0)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_with_graphs(mode):
    plain, fast = twins(Block().half())
    compiled = torch.compile(fast, mode=mode)
    with torch.no_grad():
        for _ in range(4):
            assert_near(compiled(x := random(2, 5, WIDTH, dtype=torch.float16)), plain(x), 1e-2)


class NormedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(128), gemmery.nn.GatedMLP(128, 256)

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        return x + self.norm(x)


@pytest.mark.parametrize(("dynamic", "group_size"), [(False, None), (True, None), (True, -1)])
def test_float8_activations_are_rounded_once_by_what_writes_them(dynamic, group_size, monkeypatch):
    monkeypatch.setattr(policy, "rounds_in_gate", lambda *_: True)  # PyTorch runs it where no kernel does
    model, x = NormedMlp().to(DEVICE, torch.bfloat16), random(2, 33, 128, dtype=torch.bfloat16) / 64
    gemmery.accelerate(model, weights="float8", group_size=group_size, activations="float8")
    with torch.no_grad(), gemmery.options(backend="own"):
        (ours, codes), eager = (
            run_and_get_code(torch.compile(model, fullgraph=True, dynamic=dynamic), x),
            model(x),
        )
    assert relative_error(ours, eager) <= 0.05
    assert_near(ours, eager, 0.4)  # some values round to another float8, which is a large step
    by_rows = [("gemm", None, 4)] * 3
    by_blocks = [("float8_gate", "silu", 6), ("block_scaled_gemm", None, 4)]
    assert calls(codes) == (by_rows if group_size else by_blocks, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_table_of_cosines_is_computed_once(dynamic, monkeypatch):
    def function(angles, q, k):
        table = (2 * angles.cos())[:, None]
        return q * table, k * table

    monkeypatch.setattr(writing, "_LEAST_REPEATS", 100)
    operands = random(2, 5, 16), random(2, 4, 5, 16), random(2, 3, 5, 16)
    with gemmery.options(backend="own"), gemmery.enable():
        results, (code,) = run_and_get_code(torch.compile(function, dynamic=dynamic), *operands)
    assert_near(results, function(*operands), 1e-5)
    assert code.partition("def call")[2].count("empty_strided") == 3  # the table too
