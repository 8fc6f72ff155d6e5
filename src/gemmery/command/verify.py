"""`gemmery verify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gemmery.bench.display import Table
from gemmery.bench.results import Row, parse_device
from gemmery.bench.verification import Report
from gemmery.command.flags import Json, Shape
from gemmery.command.output import figure, finish, progress, show, with_spread


def verify(
    shape: Shape = "1024x1024x1024",
    file: Annotated[
        Path | None, Option(help="A new file for the report (default: gemmery-ARCH-DATE-TIME.json).")
    ] = None,
    device: Annotated[str | None, Option(help="cuda, cuda:N or xpu (default: the first GPU).")] = None,
    as_json: Json = False,
) -> None:
    """Check that gemmery's kernels are right on this GPU.

    It checks and times int8, float16 and float32 GEMMs, and writes a report. A failed check exits 1.

    Example: gemmery verify
    """
    report = Report.start(parse_device(device), shape, file)
    with report.interruptible():
        for index in progress(range(len(report.rows)), "Verifying"):
            report.run(index)
    report.save()
    header = ("GEMM", "Kernel", "Check", "Error", "Time (µs)", "TFLOP/s", f"vs {report.vendor}")
    footer = [*report.notes, *(row["failure"][-300:] for row in report.rows if "failure" in row)]
    footer.append(f"The report is in {report.path}. Please send it to gemmery's maintainers.")
    title, cells = f"{report.device_name}: {report.trials[0][0].shape}", list(map(_cells, report.rows))
    show(report.as_json() if as_json else Table(title, header, [cells], footer, text_columns=3))
    finish(report.warnings, report.interrupted, failed=not report.passed)


def _cells(row: Row) -> tuple[str, ...]:
    size, timed = row["config"].get("instruction"), "mean_ms" in row
    return (
        f"{row['dtype']} {row['layout']}" * row["default"],
        " ".join(filter(None, (row["family"], row["precision"], size and f"MFMA {size}x{size}"))),
        row["check"],
        f"{row['error']:.1e}" if row.get("error") else "exact" * ("error" in row),
        with_spread(1e3 * row["mean_ms"], 1e3 * row["std_ms"]) if timed else "",
        figure(row["tflops"]) if timed else "",
        f"{row['speedup']:.2f}×" if row.get("speedup") else "",
    )
