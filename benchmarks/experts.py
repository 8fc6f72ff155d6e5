"""Races `gemmery.moe` against PyTorch's grouped products, eager and compiled, on layers of real models.

    python benchmarks/experts.py                 # about two minutes, most of it Inductor's compiling
    python benchmarks/experts.py --no-inductor

Liger joins in if it is installed, and so does DeepGEMM, which has the grouped product alone. Every result is
compared with PyTorch's first. Times are the GPU's, from CUDA graphs, except against Liger.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmery
from gemmery.runtime.timer import Stopwatch

ROUTINGS = 4  # that calls take in turn, so that no expert's weights stay in L2


class Layer(NamedTuple):
    name: str
    experts: int
    top: int
    features: int
    width: int


QWEN, OLMOE = Layer("Qwen3-30B-A3B", 128, 8, 2048, 768), Layer("OLMoE-1B-7B", 64, 8, 2048, 1024)
MIXTRAL = Layer("Mixtral-8x7B", 8, 2, 4096, 14336)
# A layer, its tokens, and whether the backward pass follows.
CASES = (
    *((QWEN, tokens, False) for tokens in (1, 16, 256, 4096)),
    (QWEN, 8192, True),
    (OLMOE, 8192, True),
    (MIXTRAL, 1, False),
    (MIXTRAL, 4096, False),
)
RIVALS = ("PyTorch", "Inductor", "Liger")
GROUPED_CASES = ((QWEN, 256), (QWEN, 4096), (OLMOE, 8192), (MIXTRAL, 4096))


def pytorch(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """As Transformers' `grouped_mm` implementation does it, without its masks for other GPUs' experts."""
    (tokens, top), (numbers, order) = experts.shape, experts.flatten().sort()
    offs = (numbers <= torch.arange(len(down), device=x.device)[:, None]).sum(1, dtype=torch.int32)
    both = F.grouped_mm(x[order // top], gate_up.mT, offs=offs)
    gate, up = both.chunk(2, 1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offs)
    by_token = torch.index_copy(torch.empty_like(results), 0, order, results).unflatten(0, (tokens, top))
    return (weights.unsqueeze(2) * by_token).sum(1)


def liger(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, experts.int(), weights)


def operands(layer: Layer, tokens: int) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """The tokens and weights, and some routings that give popular experts several times the others' rows."""
    torch.manual_seed(0)
    new = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    gate_up = new(layer.experts, 2 * layer.width, layer.features).div_(layer.features**0.5)
    down = new(layer.experts, layer.features, layer.width).div_(layer.width**0.5)
    scores = [(new(tokens, layer.experts) + new(layer.experts) / 4).topk(layer.top) for _ in range(ROUTINGS)]
    return [new(tokens, layer.features), gate_up, down], [(x.indices, x.values.softmax(1)) for x in scores]


def step(
    function: Callable[..., Tensor], learning: bool, tensors: list[Tensor], experts: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    *leaves, weights = (x.detach().requires_grad_(learning) for x in (*tensors, weights))
    y = function(*leaves, experts, weights)
    return y.detach(), *(torch.autograd.grad(y, (*leaves, weights), tensors[0]) if learning else ())


def contenders(layer: Layer, tokens: int, learning: bool, inductor: bool) -> dict[str, Callable[..., Tensor]]:
    """Each has been compiled, and has given PyTorch's result."""
    found = {"PyTorch": pytorch, "gemmery": gemmery.moe}
    if inductor:
        found["Inductor"] = torch.compile(pytorch, dynamic=False)
    if importlib.util.find_spec("liger_kernel"):
        found["Liger"] = liger
    tensors, routings = operands(layer, tokens)
    expected = step(pytorch, learning, tensors, *routings[0])
    for name, function in found.items():
        for x, y in zip(step(function, learning, tensors, *routings[0]), expected, strict=True):
            if not torch.dist(x, y) < 0.02 * y.norm():
                raise ArithmeticError(f"{name} is wrong for {layer.name} at {tokens} tokens")
    return found


def row(layer: Layer, tokens: int, learning: bool, functions: dict[str, Callable[..., Tensor]]) -> str:
    tensors, routings = operands(layer, tokens)

    def every_routing(function: Callable[..., Tensor]) -> None:
        for routing in routings:
            step(function, learning, tensors, *routing)

    calls = {name: functools.partial(every_routing, function) for name, function in functions.items()}

    def race(*names: str, graphs: bool = True) -> dict[str, float]:
        stopwatch = Stopwatch((), tensors[0].device, "warm", graphs)
        times = stopwatch.measure({name: calls[name] for name in names if name in calls}, warmup=1, samples=5)
        return {name: time.median_us / ROUTINGS for name, time in times.items()}

    # Liger reads a count on the host, so no graph can hold it.
    us, eager_us = race("PyTorch", "gemmery", "Inductor"), race("gemmery", "Liger", graphs=False)
    tflops = (18 if learning else 6) * tokens * layer.top * layer.width * layer.features / us["gemmery"] / 1e6
    speedups = {name: x[name] / x["gemmery"] for x in (us, eager_us) for name in x}
    rivals = (f"{speedups[name]:.2f}×" if name in speedups else "" for name in RIVALS)
    cells = layer.name, f"{tokens}{', training' * learning}", f"{us['gemmery']:.0f}", f"{tflops:.0f}", *rivals
    return f"| {' | '.join(cells)} |"


def grouped_contenders(layer: Layer, tokens: int) -> dict[str, Callable[[], object]]:
    """The layer's first product. DeepGEMM is given the padded groups that it needs, outside its time."""
    import deep_gemm

    (x, weights, _), ((experts, _), *_) = operands(layer, tokens)
    (numbers, order), counts = experts.flatten().sort(), experts.flatten().bincount(minlength=layer.experts)
    rows, offs = x[order // layer.top], counts.cumsum(0).int()
    padding = -counts % deep_gemm.get_mk_alignment_for_contiguous_layout()
    places = torch.arange(len(rows), device=x.device) + (padding.cumsum(0) - padding)[numbers]
    padded = x.new_zeros(len(rows) + int(padding.sum()), layer.features).index_copy_(0, places, rows)
    owners, out = offs.new_full((len(padded),), -1), x.new_empty(len(padded), 2 * layer.width)
    owners[places] = numbers.int()
    found = {
        "gemmery": lambda: gemmery.grouped_mm(rows, weights.mT, offs=offs),
        "PyTorch": lambda: F.grouped_mm(rows, weights.mT, offs=offs),
        "DeepGEMM": lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(padded, weights, out, owners),
    }
    found["DeepGEMM"]()
    for result in (found["gemmery"](), out[places]):
        torch.testing.assert_close(result, found["PyTorch"](), rtol=0.02, atol=0.02)
    return found


def grouped_row(layer: Layer, tokens: int, calls: dict[str, Callable[[], object]]) -> str:
    times = Stopwatch((), torch.device("cuda"), "warm").measure(calls, warmup=1, samples=7)
    ours_us, *theirs_us = (time.median_us for time in times.values())
    cells = layer.name, str(tokens), f"{ours_us:.0f}", *(f"{us / ours_us:.2f}×" for us in theirs_us)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-inductor", action="store_true")
    inductor = not parser.parse_args().no_inductor
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Layer | Tokens | gemmery (µs) | TFLOP/s | Against PyTorch | Inductor | Liger |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for case in CASES:
        print(row(*case, contenders(*case, inductor)), flush=True)
    if importlib.util.find_spec("deep_gemm"):
        print("\n| First product of | Tokens | gemmery (µs) | Against PyTorch | DeepGEMM |")
        print("| --- | --- | ---: | ---: | ---: |")
        for layer, tokens in GROUPED_CASES:
            print(grouped_row(layer, tokens, grouped_contenders(layer, tokens)), flush=True)


if __name__ == "__main__":
    main()
