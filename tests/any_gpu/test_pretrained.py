"""Real models, downloaded from Hugging Face by name."""

import pytest
import torch
from helpers import DEVICE

import gemmery

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("distilbert/distilgpt2", "gelu_tanh(c_fc)"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "silu(gate_proj) * up_proj"),
    ],
)
@torch.no_grad()
def test_the_same_logits_and_greedy_tokens(name, fused):
    depth = {"num_hidden_layers": 3} if DEVICE == "cpu" else {}  # the interpreter takes a second for each
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **depth).to(DEVICE)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    ).to(DEVICE)
    settings = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, changes = model.generate(**prompt, **settings), []

    gemmery.accelerate(model, report=changes.append)
    # Splitting float32 takes the interpreter several times as long.
    with (
        gemmery.options(precision="ieee" if DEVICE == "cpu" else None),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile,
    ):
        found = model.generate(**prompt, **settings)

    assert all(change.changed for change in changes) and fused in changes[-2].reason
    assert not {"aten::linear", "aten::addmm", "aten::mm"} & {event.key for event in profile.key_averages()}
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-5, atol=2e-4)
