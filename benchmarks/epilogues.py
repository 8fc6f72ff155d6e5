"""Times `fused_mm` against the same code under `torch.compile`, for docs/performance.md. Needs a GPU.

python benchmarks/epilogues.py
"""

from collections.abc import Callable
from functools import partial

import torch

import gemmery

random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
# The function, M, N and K, and the shapes of its operands.
CASES = {
    "Squared ReLU": (lambda acc: acc.relu().square(), 8192, 4096, 1024, []),
    "Capped logits": (lambda acc: 50 * (acc / 50).tanh(), 4096, 16384, 2048, []),
    "Gated residual": (lambda acc, bias, g, x: x + g * (acc + bias), 8192, 2048, 2048, ["n", "n", "mn"]),
    "Gaussian kernel": (
        lambda acc, x, y: (acc - x * x - y * y).clamp(max=0).exp(),
        8192,
        8192,
        64,
        ["m1", "n"],
    ),
}


def row(name: str, function: Callable[..., torch.Tensor], m: int, n: int, k: int, shapes: list[str]) -> str:
    sizes = {"m": m, "n": n, "1": 1}
    operands = random(m, k), random(n, k).mul_(k**-0.5).T, *(random(*map(sizes.get, x)) for x in shapes)
    torch.compiler.reset()
    contenders = {
        "inductor": torch.compile(lambda a, b, *rest: function(a @ b, *rest), dynamic=False),
        "gemmery": lambda a, b, *rest: gemmery.fused_mm(a, b, function, *rest),
    }
    exact = function(operands[0].float() @ operands[1].float(), *(x.float() for x in operands[2:]))
    torch.testing.assert_close(contenders["gemmery"](*operands).float(), exact, rtol=2**-7, atol=1e-3)
    theirs, ours = (x.median_us for x in gemmery.benchmark(contenders, *operands).values())
    return f"| {name} | {m}x{n}x{k} | {ours:.0f} | {theirs / ours:.2f}× |"


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__)
    for name, case in CASES.items():
        print(row(name, *case), flush=True)
