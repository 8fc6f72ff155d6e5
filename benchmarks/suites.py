"""Draws `results/suites.json` as `docs/performance.png`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results" / "suites.json"
PICTURE = Path(__file__).parents[1] / "docs" / "performance.png"
RIVALS = {
    "pytorch": ("PyTorch (cuBLAS)", "o"),
    "cublaslt": ("best of cuBLASLt", "s"),
    "inductor": ("Inductor, max-autotune", "^"),
}


def main() -> None:
    found = json.loads(RESULTS.read_text())
    figure = Figure(figsize=(9, 0.5 * len(found["suites"]) + 1.2), layout="constrained")
    axes = figure.subplots()
    for i, (rival, (label, marker)) in enumerate(RIVALS.items()):
        points = [
            (case[rival], row + 0.22 * i)
            for row, cases in enumerate(found["suites"].values())
            for case in cases.values()
            if rival in case
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), s=18, marker=marker, alpha=0.7, label=f"over {label}")
    ticks = [0.8, 1, 1.25, 1.5, 2, 3, 4, 6]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(found["suites"])), list(found["suites"]))
    axes.set(title=f"gemmery's speed-up on each case, {found['device']}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
