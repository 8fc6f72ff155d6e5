"""Draws `results/suites.json` as `docs/performance.png`."""

import json
import statistics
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
        colour, suites = f"C{i}", enumerate(found["suites"].values())
        duels = {row + 0.26 * (i - 1) * (len(x) > 1): [*x[rival].values()] for row, x in suites if rival in x}
        means = [statistics.geometric_mean(ratios) for ratios in duels.values()]
        axes.hlines(list(duels), [min(ratios) for ratios in duels.values()], means, colour, linewidth=1.5)
        axes.scatter(means, list(duels), 40, colour, marker=marker, label=f"over {label}", zorder=3)
        for y, ratios in duels.items():
            axes.scatter(ratios, [y] * len(ratios), 30, colour, marker="|", linewidths=0.8)
    ticks = [0.8, 1, 1.25, 1.5, 2, 3, 4, 6]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(found["suites"])), list(found["suites"]))
    axes.set(title=f"gemmery's speed-up, from the worst case to the geometric mean, {found['device']}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
