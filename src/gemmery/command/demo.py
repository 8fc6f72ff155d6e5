"""`gemmery demo`."""

from typing import Any

from gemmery.bench.demo import Demo
from gemmery.bench.display import Table
from gemmery.bench.results import parse_device
from gemmery.command.flags import Device, Json, Markdown
from gemmery.command.output import figure, finish, progress, show


def demo(device: Device = None, markdown: Markdown = False, as_json: Json = False) -> None:
    """Start here: time Llama-3.1-8B's GEMMs against cuBLAS.

    It covers decoding and prompts, with 16-bit and 4-bit weights.
    The weights are random, so nothing is downloaded. Without a GPU nothing is timed.

    Example: gemmery demo
    """
    report = Demo(parse_device(device))
    with report.interruptible():
        for job in progress(report.start(), "Compiling, checking and timing"):
            report.run(job)
    result = report.as_json()
    show(result if as_json else _times(result) if report.on_gpu else _limits(result), markdown)
    finish(report.warnings, report.interrupted)


def _times(result: dict[str, Any]) -> Table:
    def cell(time_ms: float | None, baseline_ms: float | None = None) -> str:
        if time_ms is None:
            return ""
        return figure(time_ms) + (f" ({baseline_ms / time_ms:.2f}×)" if baseline_ms else "")

    header = "Step", f"{result['vendor']}, bf16", "gemmery, bf16", f"gemmery, {result['weights']} weights"
    rows = []
    for step in result["steps"]:
        ours = (cell(step[key], step["vendor_ms"]) for key in ("gemmery_ms", "quantized_ms"))
        rows.append((step["name"], cell(step["vendor_ms"]), *ours))
    footer = [
        "Results were checked against float64. A whole model gains less: it also runs attention and norms.",
        *result["notes"],
        "Next: gemmery.accelerate(model), or `gemmery run program.py`.",
    ]
    title = f"{result['device']}: milliseconds in the GEMMs of {result['model']}'s layers, for one pass"
    return Table(title, header, [rows], footer, text_columns=1)


def _limits(result: dict[str, Any]) -> Table:
    def cells(limit: dict[str, Any]) -> tuple[str, str]:
        return figure(limit["time_ms"]), limit["bottleneck"]

    header = "Step", "bf16 (ms)", "Limited by", f"{result['weights']} weights (ms)", "Limited by"
    rows = [(x["name"], *cells(x["limit"]), *cells(x["quantized_limit"])) for x in result["steps"]]
    footer = [
        f"These are computed, not measured: the least time in the GEMMs of {result['model']}'s layers, "
        f"at the rated peaks of an {result['limits_of']}.",
        "Decoding waits for the weights, so smaller ones speed it up. Long prompts wait for arithmetic.",
        "On a CPU gemmery's functions run PyTorch's kernels. `gemmery doctor` says what a GPU needs.",
    ]
    title = "No gemmery kernel was timed, because this run has no GPU."
    return Table(title, header, [rows], footer, text_columns=1)
