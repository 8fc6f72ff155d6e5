"""`gemmery doctor`."""

import json
from typing import Annotated, Any

from typer import Exit, Option

from gemmery.bench.doctor import examine
from gemmery.bench.results import parse_device
from gemmery.command.flags import Device
from gemmery.command.output import print_table
from gemmery.runtime.messages import printable


def doctor(
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what is installed and will run, check each family of kernels, and say what to fix.

    It exits 1 if a check fails.

    Example: gemmery doctor
    """
    report = examine(parse_device(device))
    print(json.dumps(report)) if as_json else _show(report)
    if any(family["check"] == "failed" for family in report["families"]):
        raise Exit(1)


def _show(report: dict[str, Any]) -> None:
    machine, versions = report["machine"], report["versions"]
    driver = f", driver {machine['driver']}" if machine["driver"] else ""
    facts = {
        "Device": f"{report['device']}, {machine['arch']}, {machine['memory_gib']} GiB{driver}",
        "Installed": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "Absent": ", ".join(name for name, version in versions.items() if not version),
        "Backend": report["backend"],
        "Launcher": report["launcher"],
        "Kernel cache": report["cache"],
        "Plan store": report["store"],
    }
    for name, fact in facts.items():
        print(f"{name:14}{printable(fact)}")
    rows = [
        (
            x["name"],
            f"{'yes' if x['runs'] else 'no'}: {x['why']}",
            x["check"],
            x["detail"] * (x["check"] == "passed"),
        )
        for x in report["families"]
    ]
    advice = [line for x in report["findings"] for line in (x["problem"], f"  Fix: {x['fix']}")]
    print_table("", ("Family", "Runs", "Check", ""), [rows], advice or ["Nothing to fix."], text_columns=4)
