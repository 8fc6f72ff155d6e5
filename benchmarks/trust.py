"""Whether the timer deserves trust: its agreement with another timer, and its verdicts. Needs a GPU."""

import argparse
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import gemmery
from gemmery.bench.cases import Case
from gemmery.runtime.timer import Stopwatch, effort
from gemmery.values.measurement import Measurement

Product = Callable[[Tensor, Tensor], Tensor]
Reference = Callable[[Product, Sequence[Sequence[Tensor]]], float]

AGREEMENT = ("768", "1024", "1536", "16x4096x4096", "2048", "3072", "4096", "7424")  # 5 µs to 1 ms on an H100
VERDICTS = ("1024", "16x4096x4096", "2048", "4096")
LONGER_K = 128  # 3.1% of 4096


def operands(shape: str) -> list[Tensor]:
    return Case.parse(f"matmul bf16 nt {shape}").draw("cuda")


def tritons_us(product: Product, sets: Sequence[Sequence[Tensor]]) -> float:
    from triton.testing import do_bench_cudagraph

    rotation = itertools.cycle(sets)
    return 1e3 * do_bench_cudagraph(lambda: product(*next(rotation)), rep=10, return_mode="median")


def agreement(references: dict[str, Reference]) -> None:
    """On the same copies of the operands and in three turns, since cuBLAS's own speed varies with both."""
    for shape in AGREEMENT:
        stopwatch = Stopwatch(operands(shape), torch.device("cuda", 0))
        times_us: dict[str, list[float]] = {name: [] for name in ("gemmery", *references)}
        for _ in range(3):
            times_us["gemmery"].append(stopwatch.measure({"": torch.matmul}, **effort())[""].mean_us)
            for name, reference in references.items():
                time.sleep(0.1)  # the others take no rests, so they get their burst only from a cool start
                times_us[name].append(reference(torch.matmul, stopwatch.sets))
        ours_us, line = statistics.median(times_us["gemmery"]), f"{shape:14}"
        for name, turns_us in times_us.items():
            line += f"   {name} {' '.join(f'{us:.2f}' for us in turns_us)} µs"
            line += f" ({ours_us / statistics.median(turns_us) - 1:+.1%})" * (name in references)
        print(line, flush=True)


def trial(shape: str, planted: bool) -> dict[str, Measurement]:
    """One race, on fresh memory, of a kernel, the same again and perhaps one that does 3% more."""
    torch.cuda.empty_cache()
    if shape == "4096":  # a sample has too few of these calls to add a share of them
        a, b = operands(f"4096x4096x{4096 + LONGER_K}")
        plain, slower = (lambda a, b: a[:, :-LONGER_K] @ b[:-LONGER_K]), torch.matmul
    else:
        (a, b), spare, calls = operands(shape), operands(shape), itertools.count(1)
        plain, slower = torch.matmul, lambda a, b: (a @ b, next(calls) % 33 or torch.matmul(*spare))
    return gemmery.benchmark({"plain": plain, "again": plain} | ({"slower": slower} if planted else {}), a, b)


def verdicts(races: dict[str, list[dict[str, Measurement]]]) -> None:
    """Across races is how `gemmery compare` judges: each against the race before of the same shape."""
    for name, (where, lag) in itertools.product(("again", "slower"), {"within": 0, "across": 1}.items()):
        ratios = [
            race[name].over(series[i - lag]["plain"])
            for series in races.values()
            for i, race in enumerate(series)
            if name in race
        ]
        counts = dict(Counter(ratio.verdict() for ratio in ratios))
        median = statistics.median(ratio.value for ratio in ratios)
        print(f"{name:7}{where} races: {counts} of {len(ratios)}; median {median - 1:+.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=200, help="half of them hold the planted slowdown")
    rounds = range(parser.parse_args().races // len(VERDICTS))
    print(torch.cuda.get_device_name())
    agreement({"Triton": tritons_us})
    trials = [[trial(shape, planted=i % 2 == 0) for shape in VERDICTS] for i in rounds]
    verdicts(dict(zip(VERDICTS, map(list, zip(*trials, strict=True)), strict=True)))


if __name__ == "__main__":
    main()
