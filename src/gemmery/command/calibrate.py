"""`gemmery calibrate`."""

from typing import Annotated, Any

from typer import Option

from gemmery.bench.calibration import Calibrator, default_cases
from gemmery.bench.display import Table
from gemmery.bench.results import parse_device
from gemmery.command.flags import Device, Json
from gemmery.command.output import finish, progress, show


def calibrate(
    seconds: Annotated[float, Option(min=1, help="Stop after this long, compiling included.")] = 150,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure where gemmery's kernels win on this GPU.

    From then on they are used there. Each result is checked against float64 first, and a failed check
    exits 1.

    Example: gemmery calibrate
    """
    calibrator = Calibrator.on(parse_device(device))
    file, cases = calibrator.destination(), default_cases()
    try:
        for _ in zip(progress(cases, "Calibrating"), calibrator.run(cases, seconds), strict=False):
            pass
    except KeyboardInterrupt:
        finish(["interrupted; nothing was stored"], interrupted=True)
    calibrator.write(file)
    summary = calibrator.summary()
    header, rows = ("Kind", "Shapes", "Won", "Median", "Best"), list(map(_cells, summary["kinds"]))
    footer = [f"PyTorch keeps '{kind}', because of {why}" for kind, why in calibrator.failures.items()]
    footer.append(f"gemmery's kernels now run near the shapes that they won. The results are in {file}.")
    table = Table(summary["gpu"], header, [rows], footer, text_columns=1)
    show(summary | {"file": str(file)} if as_json else table)
    finish(calibrator.warnings, failed=bool(calibrator.failures))


def _cells(kind: dict[str, Any]) -> tuple[str, ...]:
    speedups = (f"{kind[key]:.2f}×" for key in ("median_speedup", "best_speedup"))
    return kind["kind"], str(kind["races"]), str(kind["won"]), *speedups
