import copy
import pickle

import pytest
import torch
import transformers
from helpers import DEVICE, python

import gemmery

KINDS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 8},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt_oss": {"num_local_experts": 3},  # transposed, interleaved, with biases and a clamped gate
}


def tiny(kind, **arguments):
    """A model, and the one block of experts and their router in it."""
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "vocab_size": 20,
        "pad_token_id": 0,
    }
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, **arguments).to(DEVICE).eval()
    for x in model.parameters():
        torch.nn.init.normal_(x, std=0.4)
    return model, model.model.layers[0].mlp


def routed(tokens=4):
    weights, chosen = torch.rand(tokens, 3, device=DEVICE).topk(2)
    return torch.randn(tokens, 16, device=DEVICE), chosen, weights


def recorded_ops(call):
    with gemmery.record() as workload:
        call()
    return [row.product.op for row in workload.rows if row.flops]


@pytest.mark.parametrize("kind", KINDS)
def test_accelerated_experts_give_the_same_results_and_gradients(kind):
    experts, changes, inputs = tiny(kind)[1].experts, [], routed()
    twin = pickle.loads(pickle.dumps(gemmery.accelerate(copy.deepcopy(experts), report=changes.append)))
    assert ("gemmery.moe" in changes[0].reason) == (kind != "gpt_oss")
    with torch.no_grad():
        torch.testing.assert_close(twin(*inputs), experts(*inputs), atol=1e-5, rtol=1e-5)
        assert recorded_ops(lambda: twin(*inputs)) == (["grouped_mm"] * 2 if kind == "gpt_oss" else ["moe"])
    leaves = inputs[0].requires_grad_(), inputs[2].requires_grad_()
    gradients = (
        torch.autograd.grad(x(*inputs).square().sum(), [*leaves, *x.parameters()]) for x in (twin, experts)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    assert type(gemmery.accelerate(twin, undo=True)) is type(experts)


@pytest.mark.parametrize("activation, fused", [("gelu_pytorch_tanh", True), ("gelu", True), ("mish", False)])
def test_a_replaced_activation_is_obeyed(activation, fused):
    experts, inputs = tiny("qwen3_moe")[1].experts, routed()
    twin = gemmery.accelerate(copy.deepcopy(experts))
    experts.act_fn = twin.act_fn = transformers.activations.ACT2FN[activation]
    with torch.no_grad():
        assert ("moe" in recorded_ops(lambda: twin(*inputs))) == fused
        for module in (twin, torch.compile(twin, fullgraph=True, backend="eager")):
            torch.testing.assert_close(module(*inputs), experts(*inputs), atol=1e-5, rtol=1e-5)


def test_transformers_runs_the_experts_where_gemmery_would_not():
    experts, inputs = tiny("qwen3_moe")[1].experts, routed()
    twin = gemmery.accelerate(copy.deepcopy(experts))
    with gemmery.options(backend="vendor"):
        assert torch.equal(twin(*inputs), experts(*inputs))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_they_compile_as_one_graph(kind):
    experts, graphs = tiny(kind)[1].experts, []
    twin = gemmery.accelerate(copy.deepcopy(experts))
    compiled = torch.compile(
        twin, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    for learning, tokens in ((False, 3), (True, 4)):
        with torch.set_grad_enabled(learning):
            inputs = routed(tokens)
            torch.testing.assert_close(compiled(*inputs), experts(*inputs), atol=1e-5, rtol=1e-5)
    assert all("gemmery" in code for code in graphs)


def test_generate_with_the_named_implementation():
    model, _ = tiny("qwen3_moe", experts_implementation="gemmery")
    ids, settings = torch.tensor([[3, 4]], device=DEVICE), {"max_new_tokens": 2, "do_sample": False}
    found = model.generate(ids, **settings)
    model.set_experts_implementation("eager")
    assert torch.equal(found, model.generate(ids, **settings))


def test_the_name_is_registered_without_importing_transformers():
    script = """import sys, gemmery
assert "transformers" not in sys.modules
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "gemmery" in ALL_EXPERTS_FUNCTIONS"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
