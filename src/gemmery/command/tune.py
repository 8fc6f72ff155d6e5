"""`gemmery tune`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmery.command.flags import Convention, Device, Dtype, File, Json, Markdown, Merge, Tokens, Top
from gemmery.command.output import finish, show
from gemmery.tuning import campaign
from gemmery.tuning.report import check_html
from gemmery.workloads.reading import read

_ADDRESS = re.compile(r"auto|local|ray://.+|[^/\\]+:\d+")


def tune(
    file: File,
    address: Annotated[
        str | None, Argument(metavar="ADDRESS", help="After --ray: HOST:PORT, ray://HOST:PORT or auto.")
    ] = None,
    budget: Annotated[str, Option(help="The time to spend, such as 90s, 5m or 1h.")] = "5m",
    tokens: Tokens = None,
    dtype: Dtype = None,
    merge: Merge = False,
    convention: Convention = None,
    lock: Annotated[
        Path | None, Option(help="Write the plans to this lockfile, or bring it up to date.")
    ] = None,
    ray: Annotated[
        bool, Option("--ray", help="Use all GPUs of the Ray cluster at ADDRESS, or else start Ray here.")
    ] = False,
    device: Device = None,
    again: Annotated[bool, Option("--again", help="Also search the GEMMs that have had a search.")] = False,
    html: Annotated[Path | None, Option(help="Also write the report as one page with plots.")] = None,
    top: Top = 50,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Tune a workload's GEMMs, and report the time saved.

    Ctrl-C keeps what is finished, and the next run goes on from there.

    Example: gemmery tune config.json --tokens 1,16,128,4096 --budget 2m --lock gemmery.lock
    """
    # Typer has no option whose value may be left out, so the address is an argument, on either side of FILE.
    if address is not None:
        if _ADDRESS.fullmatch(file) and not _ADDRESS.fullmatch(address):
            file, address = address, file
        if not (ray and _ADDRESS.fullmatch(address)):
            raise ValueError(
                f"unexpected {address!r}; give one file, and after --ray perhaps HOST:PORT or auto"
            )
    budget_s = campaign.parse_budget(budget)
    workload = read(file, tokens, dtype, merge, convention)
    if html:
        check_html(html, workload, lock)
    report = campaign.tune(workload, budget_s, lock, address or ray, device, again)
    show(report.as_json() if as_json else report.table(top), markdown)
    if html:
        report.write(html, report.as_html())
    finish([] if as_json else report.warnings, report.interrupted)
