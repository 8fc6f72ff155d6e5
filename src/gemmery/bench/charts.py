"""Pictures of the results of `bench`, `sweep` and `search`."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gemmery.search.result import Result as Search
from gemmery.values.problem import shape_text

Result = dict[str, Any]
# Okabe and Ito's colours, and a shape for each, so that the picture survives colour blindness and print.
_STYLES = (("#D55E00", "v"), ("#E69F00", "s"), ("#CC79A7", "D"), ("#009E73", "^"), ("#0072B2", "o"))
_DIVISORS = dict(zip((1, 2, 4, 8, 16), _STYLES, strict=True))
_CONTENDERS = dict(zip(("pytorch", "portable", "tuned", "gemmery"), _STYLES[:2] + _STYLES[3:], strict=True))


def rendered(figure: Figure, kind: str, metadata: dict[str, Any] | None = None) -> bytes:
    """As "png" or "svg", in the style that all of gemmery's pictures share."""
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(content := io.BytesIO(), format=kind, dpi=130, metadata=metadata)
    return content.getvalue()


def picture(result: Result, kind: str) -> bytes:
    """It holds the whole result, as JSON, in its description."""
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    subject = {"sweep": _sweep, "bench": _roofline}[result["command"]](figure, result)
    figure.suptitle(f"{result['device']}: {subject}", parse_math=False)
    method = next((row["method"] for row in result["rows"] if "method" in row), None)
    driver, versions = result["machine"]["driver"], result["versions"]
    facts = method, f"PyTorch {versions['torch']}", driver and f"driver {driver}", result["created"][:10]
    caption = "\n".join((" · ".join(filter(None, facts)), *result["warnings"][:3]))
    figure.supxlabel(caption, fontsize="small", color="dimgray", wrap=True, parse_math=False)
    return rendered(figure, kind, {"Description": json.dumps(result)})


def _sweep(figure: Figure, result: Result) -> str:
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    vendor = "PyTorch" if result["vendor"] == "PyTorch" else f"PyTorch ({result['vendor']})"
    for axes, contender, title in zip(panels, ("pytorch", "gemmery"), (vendor, "gemmery"), strict=True):
        rows = [row for row in result["rows"] if row["contender"] == contender]
        for divisor, (color, marker) in reversed(_DIVISORS.items()):
            if points := [row for row in rows if row["divisor"] == divisor and not row["out_of_memory"]]:
                x, y, spread = ([row[key] for row in points] for key in ("dim", "mean_tflops", "std_tflops"))
                axes.errorbar(x, y, spread, fmt=marker, color=color, ms=4, lw=0.8, capsize=2, label=divisor)
        if unfit := [row["dim"] for row in rows if row["out_of_memory"]]:
            axes.plot(unfit, [0] * len(unfit), "kx", clip_on=False, label="out of memory")
        axes.set(title=title, xlabel="dim")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.ticklabel_format(axis="x", useOffset=False)
    panels[0].set(ylabel="TFLOP/s (mean ± standard deviation)", ylim=(0, None))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, title="Divisible by", loc="outside right center", frameon=False)
    return result["subject"]


def _roofline(figure: Figure, result: Result) -> str:
    axes, roof, rows = figure.subplots(), result["roofline"], result["rows"]
    slope, intensities = roof["gb_per_s"] / 1e3, [row["flops_per_byte"] for row in rows]
    peak = roof["peak_tflops"]
    ridge = peak / slope
    left, right = min(*intensities, ridge) / 3, max(*intensities, ridge) * 3
    label = f"{roof['gb_per_s']:,.0f} GB/s, and {peak:.3g} TFLOP/s at best"
    axes.plot([left, ridge, right], [left * slope, peak, peak], color="black", label=label)
    level = roof["sustained_tflops"]
    axes.plot([level / slope, right], [level] * 2, "--", color="gray", label=f"{level:.3g} TFLOP/s sustained")
    for contender, (color, marker) in _CONTENDERS.items():
        points = [(row["flops_per_byte"], row["tflops"]) for row in rows if row["contender"] == contender]
        if points:
            name = result["vendor"] if contender == "pytorch" else contender
            axes.plot(*zip(*points, strict=True), marker, color=color, alpha=0.8, label=name)
    lowest = {
        shape_text(row["batch"], row["m"], row["n"], row["k"]): row
        for row in sorted(rows, key=lambda row: -row["tflops"])
    }
    for shape, row in lowest.items():
        point = row["flops_per_byte"], row["tflops"]
        axes.annotate(shape, point, (0, -14), textcoords="offset points", size="x-small", ha="center")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s", xlim=(left, right))
    axes.set_ylim(min(row["tflops"] for row in rows) / 2, 1.6 * peak)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter("")
    axes.legend(loc="lower right", frameon=False)
    return f"{rows[0]['op']} in {rows[0]['precision'] or rows[0]['dtype']}, under the measured roofline"


def convergence(title: str, searches: Mapping[str, Sequence[Search]]) -> bytes:
    """A panel for each name, with the best time and the proven bound of each search, trial by trial."""
    columns = min(len(searches), 3)
    rows = math.ceil(len(searches) / columns)
    figure = Figure(figsize=(2.5 + 4 * columns, 1 + 3 * rows), layout="constrained")
    for place, (name, results) in enumerate(searches.items(), 1):
        axes, faint = figure.add_subplot(rows, columns, place), max(0.35, 1 / len(results))
        for result in results:
            trials, times_us = range(1, result.evaluations + 1), [trial.time_us for trial in result.trials]
            best_us, bound_us = np.array(result.history).T
            axes.plot(trials, times_us, ".", color="gray", alpha=faint / 2, label="trial")
            axes.step(trials, best_us, where="post", color="#0072B2", alpha=faint, label="best time")
            if result.bound.time_us:
                axes.step(
                    trials, bound_us, "--", where="post", color="#D55E00", alpha=faint, label="proven bound"
                )
        # The slowest trials would flatten the rest.
        best_us = min(result.best_us for result in results)
        axes.set(xlabel="trials", ylabel="time (µs)", ylim=(0, 3 * best_us if best_us < math.inf else None))
        axes.set_title(name, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title, parse_math=False)
    return rendered(figure, "png")
