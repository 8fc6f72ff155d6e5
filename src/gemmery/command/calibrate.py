"""`gemmery calibrate`."""

import json
from typing import Annotated

from typer import Exit, Option

from gemmery.command.flags import Device
from gemmery.command.output import INTERRUPTED, print_table, progress, warn


def calibrate(
    seconds: Annotated[float, Option(min=1, help="Stop after this long, compiling included.")] = 150,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Benchmark gemmery's kernels against PyTorch's on this GPU, so that they are used wherever they win.

    Each result is checked against float64 first. It exits 1 if a check fails.

    Example: gemmery calibrate
    """
    from gemmery.bench.calibration import Calibrator, default_cases
    from gemmery.bench.results import parse_device

    calibrator = Calibrator.on(parse_device(device))
    file, cases = calibrator.destination(), default_cases()
    try:
        for _ in zip(progress(cases, "Calibrating"), calibrator.run(cases, seconds), strict=False):
            pass
    except KeyboardInterrupt:
        warn(["interrupted; nothing was stored"])
        raise Exit(INTERRUPTED) from None
    calibrator.write(file)
    summary = calibrator.summary()
    warn(summary["warnings"])
    if as_json:
        print(json.dumps(summary | {"file": str(file)}))
    else:
        rows = [
            (
                x["kind"],
                str(x["races"]),
                str(x["won"]),
                f"{x['median_speedup']:.2f}×",
                f"{x['best_speedup']:.2f}×",
            )
            for x in summary["kinds"]
        ]
        footer = [f"PyTorch keeps '{kind}', because of {why}" for kind, why in calibrator.failures.items()]
        footer.append(f"gemmery's kernels now run near the shapes that they won. The results are in {file}.")
        print_table(
            summary["gpu"], ("Kind", "Shapes", "Won", "Median", "Best"), [rows], footer, text_columns=1
        )
    if calibrator.failures:
        raise Exit(1)
