"""The figures of docs/quantized.md.

    python benchmarks/quantized.py speed        # on a GPU; with Humming and DeepGEMM, if installed
    python benchmarks/quantized.py perplexity   # on the CPU, in a few minutes

Every result is checked before it is timed.
"""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmery
from gemmery.runtime.timer import Stopwatch

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# Llama-3.1-8B's layers, and DeepSeek-V3's.
WEIGHTS = [
    *(
        ("int4", m, n, k)
        for m in (1, 16)
        for n, k in ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336))
    ),
    *(("int4", m, 28672, 4096) for m in (64, 256)),
    *(("int4", 4096, n, k) for n, k in ((6144, 4096), (4096, 14336))),
    *((scheme, 16, 28672, 4096) for scheme in ("mxfp4", "nvfp4", "float8", "int8")),
    ("float8", 1, 6144, 4096),
    ("float8", 32, 4096, 14336),
]
BLOCK_SCALED = [
    *((m, n, k) for m in (64, 4096) for n, k in ((24576, 1536), (7168, 16384))),
    *((m, 4096, 7168) for m in (128, 4096)),
    (4096, 7168, 2048),
]
MODEL, WINDOW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
TOPICS = ("execmodel", "objects", "exceptions", "import")
_ROTATION_BYTES = 160 << 20  # three times L2


def duel(name: str, calls: dict[str, Callable[[int], Tensor]], copies: int) -> None:
    """gemmery against each other call. A call takes the number of a copy of the weights."""
    ours, cells = calls.pop("gemmery"), []
    for rival, theirs in calls.items():
        expected = theirs(0).float()
        error = ((ours(0) - expected).norm() / expected.norm()).item()
        if not error < (
            0.25 if rival == "Humming" else 0.01
        ):  # which rounds the weights again, in its own way
            raise ArithmeticError(f"{name}: gemmery and {rival} differ by {error:.1e}")
        rounds = {
            who: lambda f=f: [f(i) for i in range(copies)] for who, f in ((rival, theirs), ("gemmery", ours))
        }
        stopwatch = Stopwatch([], torch.device("cuda"), "warm")
        first, second = stopwatch.measure(rounds, warmup=1, samples=6, sample_us=6000).values()
        cells.append(f"{second.median_us / copies:.1f} µs, {first.median_us / second.median_us:.2f}× {rival}")
    print(name, *cells, sep="   ", flush=True)


def race_weights(scheme: str, m: int, n: int, k: int) -> None:
    x, weight = (
        torch.randn(m, k, dtype=BF16, device="cuda"),
        gemmery.quantize(torch.randn(n, k, dtype=BF16, device="cuda"), scheme),
    )
    copies = _ROTATION_BYTES // weight.nbytes + 1
    packed, values = [weight.map(torch.clone) for _ in range(copies)], weight.dequantize()
    plain = [values.clone() for _ in range(copies)]
    calls = {"gemmery": lambda i: gemmery.linear(x, packed[i]), "cuBLAS": lambda i: F.linear(x, plain[i])}
    if scheme == "int4" and importlib.util.find_spec("humming"):
        from humming.layer import HummingLayer

        settings = {"dtype": "int4", "group_size": 128}
        layers = [HummingLayer(n, k, weight_config=settings, torch_dtype=BF16).cuda() for _ in range(copies)]
        for layer in layers:
            layer.load_from_unquantized(values)
            layer.transform()
        calls["Humming"] = lambda i: layers[i](x)
    duel(f"{scheme} {m}x{n}x{k}", calls, copies)


def race_block_scales(m: int, n: int, k: int) -> None:
    a, b = (torch.randn(rows, k, dtype=BF16, device="cuda").to(E4M3) for rows in (m, n))
    scale_a, scale_b = (
        torch.rand(shape, device="cuda").T + 0.5 for shape in ((k // 128, m), (n // 128, k // 128))
    )
    weights = [b.clone() for _ in range(_ROTATION_BYTES // b.nbytes + 1)]
    calls = {
        "gemmery": lambda i: gemmery.gemm(a, weights[i].T, scale_a=scale_a, scale_b=scale_b),
        "cuBLAS": lambda i: torch._scaled_mm(a, weights[i].T, scale_a, scale_b, out_dtype=BF16),
    }
    if importlib.util.find_spec("deep_gemm"):
        import deep_gemm

        def theirs(i: int) -> Tensor:
            deep_gemm.fp8_gemm_nt((a, scale_a), (weights[i], scale_b.T), out := a.new_empty(m, n, dtype=BF16))
            return out

        calls["DeepGEMM"] = theirs
    duel(f"block scales {m}x{n}x{k}", calls, len(weights))


def speed() -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    with gemmery.options(backend="own"):
        for case in WEIGHTS:
            race_weights(*case)
        for shape in BLOCK_SCALED:
            race_block_scales(*shape)


@torch.no_grad()
def perplexity() -> None:
    """On Python's own reference, which needs no download. All that is not quantized is float32."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    texts = (topics[name] for name in TOPICS)
    windows = [
        tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[:, :WINDOW_TOKENS] for text in texts
    ]
    print(sum(x.numel() for x in windows), "tokens")
    for weights, activations in [
        (None, None),
        *((x, None) for x in ("int8", "float8")),
        ("float8", "float8"),
        *((x, None) for x in ("nvfp4", "mxfp4", "int4")),
    ]:
        model = gemmery.accelerate(copy.deepcopy(original), weights=weights, activations=activations)
        loss = sum(model(x, labels=x).loss * (x.numel() - 1) for x in windows) / sum(
            x.numel() - 1 for x in windows
        )
        layers = [x.weight for x in model.model.modules() if isinstance(x, torch.nn.Linear)]
        bits = 8 * sum(x.nbytes for x in layers) / sum(x.shape.numel() for x in layers)
        print(
            f"weights={weights} activations={activations}: {loss.exp():.2f}, {bits:.2f} bits for each weight",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("speed", "perplexity"))
    {"speed": speed, "perplexity": perplexity}[parser.parse_args().what]()
