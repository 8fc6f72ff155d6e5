"""`gemmery verify`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from gemmery.command.output import INTERRUPTED, print_table, progress, warn


def verify(
    shape: Annotated[str, Option(help="N for a cube, MxNxK or BxMxNxK.")] = "1024x1024x1024",
    file: Annotated[
        Path | None, Option(help="A new file for the report (default: gemmery-ARCH-DATE-TIME.json).")
    ] = None,
    device: Annotated[str | None, Option(help="cuda, cuda:N or xpu (default: the first GPU).")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report, as one JSON object.")] = False,
) -> None:
    """Check and time gemmery's own int8, float16 and float32 kernels on this GPU, and write a report.

    It exits 1 if a check fails.

    Example: gemmery verify
    """
    from gemmery.bench.results import parse_device
    from gemmery.bench.verification import Report

    report = Report.start(parse_device(device), shape, file)
    try:
        for index in progress(range(len(report.rows)), "Verifying"):
            report.run(index)
    except KeyboardInterrupt:
        report.interrupt()
        report.save()
    warn(report.warnings)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        header = ("GEMM", "Kernel", "Check", "Error", "Time (µs)", "TFLOP/s", f"vs {report.vendor}")
        footer = [*report.notes, *(row["failure"][-300:] for row in report.rows if "failure" in row)]
        footer.append(f"The report is in {report.path}. Please send it to gemmery's maintainers.")
        title = f"{report.device_name}: {report.trials[0][0].shape}"
        print_table(title, header, [[_cells(row) for row in report.rows]], footer, text_columns=3)
    if not report.passed:
        raise Exit(INTERRUPTED if report.interrupted else 1)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    size, timed = row["config"].get("instruction"), "mean_ms" in row
    return (
        f"{row['dtype']} {row['layout']}" * row["default"],
        " ".join(filter(None, (row["family"], row["precision"], size and f"MFMA {size}x{size}"))),
        row["check"],
        f"{row['error']:.1e}" if row.get("error") else "exact" * ("error" in row),
        f"{1e3 * row['mean_ms']:.1f} ± {1e3 * row['std_ms']:.1f}" if timed else "",
        f"{row['tflops']:.3g}" if timed else "",
        f"{row['speedup']:.2f}×" if row.get("speedup") else "",
    )
