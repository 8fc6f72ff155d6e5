"""Whole Transformers models with and without `gemmery.accelerate`.

They are built from their configurations, with random weights. Needs a GPU. Arguments pick rows by name.
"""

import copy
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import nn

import gemmery
from gemmery.runtime.timer import Stopwatch

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
CONTEXT = 128  # tokens in the cache while decoding
RACES, SAMPLES = 4, 5
Step = Callable[[nn.Module], Any]


def build(auto: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    with torch.device("cuda"):
        return auto.from_config(config, dtype=dtype).eval()


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(30_000, shape, device="cuda")


def forward(ids: torch.Tensor, **settings: Any) -> Step:
    return torch.no_grad()(lambda model: model(ids, **settings))


def training(model: nn.Module, ids: torch.Tensor, autocast: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step(model: nn.Module) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def decoding(model: Any, batch: int) -> Step:
    """One token after a fixed context. The cache is put back each time, so that a graph can repeat it."""
    with torch.no_grad():
        cache = model(tokens(batch, CONTEXT), use_cache=True, logits_to_keep=1).past_key_values
    kept, ids = [(layer.keys, layer.values) for layer in cache.layers], tokens(batch, 1)
    mask = torch.zeros(batch, 1, 1, CONTEXT + 1, dtype=model.dtype, device="cuda")

    @torch.no_grad()
    def step(model: nn.Module) -> None:
        model(ids, attention_mask=mask, past_key_values=cache)
        for layer, pair in zip(cache.layers, kept, strict=True):
            layer.keys, layer.values = pair

    return step


def workloads() -> Iterator[tuple[str, nn.Module, Step, bool]]:
    """Each with its name, its model, and whether it runs in a CUDA graph."""
    model, ids = build(hf.AutoModelForCausalLM, hf.GPT2Config(), torch.float32), tokens(16, 512)
    yield "GPT-2, float32, forward", model, forward(ids, use_cache=False), False
    yield "GPT-2, float32, training step", model, training(model, ids), False
    yield "GPT-2, float32, training step of 2x64 tokens", model, training(model, tokens(2, 64)), False
    yield "GPT-2, autocast, training step", model, training(model, ids, autocast=True), False
    model = build(hf.AutoModel, hf.BertConfig(), torch.float32)
    yield "BERT-base, float32, forward", model, forward(ids), False
    model = build(hf.AutoModelForCausalLM, hf.GPT2Config(), torch.bfloat16)
    yield "GPT-2, bfloat16, forward", model, forward(ids, use_cache=False), False
    model = build(hf.AutoModelForCausalLM, hf.LlamaConfig(**LLAMA_8B), torch.bfloat16)
    yield "Llama-3.1-8B, prefill of 4096", model, forward(tokens(1, 4096), logits_to_keep=1), False
    for batch in (1, 16):
        yield f"Llama-3.1-8B, decode at batch {batch}", model, decoding(model, batch), True
    yield "Llama-3.1-8B, decode at batch 1 without a graph", model, decoding(model, 1), False


def peak_bytes(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def measure(model: nn.Module, step: Step, graphs: bool) -> dict[str, float]:
    """Races the model against an accelerated twin with the same parameters.

    They take turns, since the host's speed and the driver's gap between two kernels both wander.
    """
    twin = gemmery.accelerate(copy.deepcopy(model, {id(x): x for x in model.parameters()}))
    calls = {"before": partial(step, model), "after": partial(step, twin)}
    # Not `gemmery.benchmark`, whose rests would spare the model its power limit.
    stopwatch = Stopwatch((), torch.device("cuda", 0), "warm", graphs)
    races = [stopwatch.race(calls, warmup=1, samples=SAMPLES) for _ in range(RACES)]
    before_ms, after_ms = (
        statistics.median(us / 1e3 for race in races for us in race[name].samples_us) for name in calls
    )
    found = {
        "before_ms": before_ms,
        "after_ms": after_ms,
        "speedup": before_ms / after_ms,
        "memory": peak_bytes(calls["after"]) / peak_bytes(calls["before"]),
    }
    return {name: round(value, 3) for name, value in found.items()}


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "Transformers", hf.__version__)
    for name, *workload in workloads():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        print(name, json.dumps(measure(*workload)), flush=True)
        del workload
