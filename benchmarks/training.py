"""The figures of docs/training.md. Needs a GPU, Transformers and PEFT.

    python benchmarks/training.py loss gram muon lora float32
    python benchmarks/training.py curve --plot docs/training.png

Each line races PyTorch against gemmery on its default backend. Whole models are in models.py.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from models import peak_gb, turn_ms
from torch import Tensor, nn

import gemmery

Step = Callable[[], object]
Races = Iterator[tuple[str, Step, Step]]
ROUNDS, TURN_MS, CURVE_STEPS, WARMUP_STEPS = 6, 20, 200, 20
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def losses() -> Races:
    def two_calls(x: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, head).float(), target)

    def step(loss: Callable[..., Tensor], *operands: Tensor) -> object:
        return torch.autograd.grad(loss(*operands), operands[:2])

    for tokens, ignored, classes, k in (
        (8192, 0, 128256, 2048),
        (8192, 6144, 128256, 2048),
        (4096, 0, 128256, 4096),
        (16384, 0, 50257, 768),
        (2048, 0, 151936, 1024),
        (32768, 0, 32000, 4096),
    ):
        x, head = random(tokens, k).requires_grad_(), random(classes, k).mul_(2 / k**0.5).requires_grad_()
        target = torch.randint(classes, (tokens,), device="cuda")
        operands = x, head, target.index_fill(0, torch.randperm(tokens, device="cuda")[:ignored], -100)
        steps = (partial(step, loss, *operands) for loss in (two_calls, gemmery.linear_cross_entropy))
        yield f"{tokens} tokens, {ignored} ignored, {classes} classes, K = {k}", *steps


def grams() -> Races:
    by_rows = random(4096, 4096), random(4096, 14336), random(16, 1024, 4096)
    for x in (*by_rows, random(16384, 2048).mT, random(65536, 1024).mT):
        name = "x".join(map(str, x.shape)) + ("" if x.is_contiguous() else ", transposed")
        yield name, partial(torch.matmul, x, x.mT), partial(gemmery.matmul, x, x.mT)


def muon() -> Races:
    weights = [nn.Parameter(random(shape)) for shape in ((4096, 4096), (14336, 4096), (4096, 14336))]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.Muon(weights)
    yield "A Muon step", optimizer.step, optimizer.step


def lora() -> Races:
    import peft

    def step(layer: nn.Module, x: Tensor, grad: Tensor) -> object:
        return torch.autograd.grad(layer(x), [x, *(p for p in layer.parameters() if p.requires_grad)], grad)

    for tokens, n, k in ((4096, 14336, 4096), (4096, 4096, 4096), (4096, 1024, 4096)):
        base = nn.Sequential(nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16))
        layer = peft.get_peft_model(
            base, peft.LoraConfig(r=16, target_modules=["0"], init_lora_weights=False)
        )
        twin = gemmery.accelerate(copy.deepcopy(layer, {id(x): x for x in layer.parameters()}))
        operands = random(tokens, k).requires_grad_(), random(tokens, n)
        yield f"{tokens} tokens, {k} to {n}", *(partial(step, m, *operands) for m in (layer, twin))


def float32() -> Races:
    def step(model: nn.Module, x: Tensor) -> object:
        return torch.autograd.grad(model(x), [*model.parameters()], x)

    for tokens, width in ((8192, 768), (4096, 2048)):
        blocks = ((nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4))
        model = nn.Sequential(*itertools.chain(*blocks)).cuda()
        twin = gemmery.accelerate(copy.deepcopy(model, {id(x): x for x in model.parameters()}))
        x = random(tokens, width, dtype=torch.float32)
        yield f"Four MLPs of width {width}, {tokens} tokens", *(partial(step, m, x) for m in (model, twin))


RACES: dict[str, Callable[[], Races]] = {
    "loss": losses,
    "gram": grams,
    "muon": muon,
    "lora": lora,
    "float32": float32,
}


def race(name: str, *steps: Step) -> str:
    """A row of a table: both times in ms, their ratio, and both peaks of memory in GB.

    Where the two steps are one, the second contender runs it under `enable`.
    """
    switches = contextlib.nullcontext, gemmery.enable if steps[0] == steps[1] else contextlib.nullcontext
    peaks_gb, times_ms = [], ([], [])
    for step, switch in zip(steps, switches, strict=True):
        with switch():
            step()
            peaks_gb.append(peak_gb(step))
    count = max(1, round(TURN_MS / turn_ms(steps[0], 1)))
    for i in range(2 * ROUNDS):
        ours = (i + 1) // 2 % 2
        with switches[ours]():
            times_ms[ours].append(turn_ms(steps[ours], count))
    before_ms, after_ms = (statistics.median(times[1:]) for times in times_ms)
    cells = name, f"{before_ms:.3g}", f"{after_ms:.3g}", f"{before_ms / after_ms:.2f}×"
    return f"| {' | '.join(cells)} | {peaks_gb[0]:.2f} | {peaks_gb[1]:.2f} |"


def curves(plot: Path) -> str:
    """A small Llama learns the bytes of gemmery's source, each time from the same weights and batches.

    A run in float32 shows how far rounding alone moves the curve.
    """
    import transformers as hf
    from matplotlib.figure import Figure

    source = b"".join(file.read_bytes() for file in sorted(Path(gemmery.__file__).parent.rglob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long().cuda()
    starts = torch.randint(len(text) - 256, (CURVE_STEPS, 32, 1), device="cuda")
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Most classes never occur. They make the head large enough for the softmax to go into its products.
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4096, **sizes)).cuda().train()

    def train(learner: nn.Module, autocasts: bool = True) -> Tensor:
        optimizer, found = torch.optim.AdamW(learner.parameters(), 5e-4, (0.9, 0.95)), []
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARMUP_STEPS, total_iters=WARMUP_STEPS)
        for start in starts:
            ids = text[start + torch.arange(256, device="cuda")]
            with torch.autocast("cuda", torch.bfloat16, autocasts):
                loss = learner(ids, labels=ids, use_cache=False).loss
            loss.backward()
            found.append(loss.detach())
            nn.utils.clip_grad_norm_(learner.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return torch.stack(found).cpu()

    theirs, wide = train(copy.deepcopy(model)), train(copy.deepcopy(model), autocasts=False)
    with gemmery.options(backend="own"):  # `auto` would leave layers this small to PyTorch
        ours = train(gemmery.accelerate(model, loss=True))
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Loss (nats per byte)"})
    axes.plot(theirs, color="#E69F00", linewidth=3, label="PyTorch")
    axes.plot(ours, color="#0072B2", linewidth=1, label="accelerate(model, loss=True)")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(plot, dpi=110)
    gap, wide_gap = ((x / theirs - 1).abs().max() for x in (ours, wide))
    ends = f"From {theirs[0]:.3f} to {theirs[-1]:.3f}, and with gemmery to {ours[-1]:.3f}."
    return f"{ends} The largest gap is {gap:.2%}, and that of float32 {wide_gap:.2%}."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=[*RACES, "curve"])
    parser.add_argument("--plot", type=Path, default=Path("training.png"), help="where the curve goes")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for part in args.parts:
        torch.manual_seed(0)
        for line in [curves(args.plot)] if part == "curve" else (race(*x) for x in RACES[part]()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
