"""`gemmery doctor`."""

from typing import Any

from gemmery.bench.display import Table
from gemmery.bench.doctor import examine
from gemmery.bench.results import parse_device
from gemmery.command.flags import Device, Json
from gemmery.command.output import finish, print_facts, show


def doctor(device: Device = None, as_json: Json = False) -> None:
    """Show what is installed, what will run, and what to fix.

    It checks a small GEMM on each family of kernels. A failed check exits 1.

    Example: gemmery doctor
    """
    report = examine(parse_device(device))
    (show if as_json else _print)(report)
    finish([], failed=any(family["check"] == "failed" for family in report["families"]))


def _print(report: dict[str, Any]) -> None:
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
    print_facts(facts)
    rows = list(map(_cells, report["families"]))
    advice = [line for x in report["findings"] for line in (x["problem"], f"  Fix: {x['fix']}")]
    show(Table("", ("Family", "Runs", "Check", ""), [rows], advice or ["Nothing to fix."], text_columns=4))


def _cells(family: dict[str, Any]) -> tuple[str, ...]:
    runs = f"{'yes' if family['runs'] else 'no'}: {family['why']}"
    return family["name"], runs, family["check"], family["detail"] if family["check"] == "passed" else ""
