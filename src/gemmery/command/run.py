"""`gemmery run`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Exit, Option

from gemmery.bench.display import Table
from gemmery.bench.gains import Gains
from gemmery.bench.results import VERSION
from gemmery.command.flags import Precision
from gemmery.command.output import show
from gemmery.integration import script

_GAINS = ("wall_s", "gpu_busy", "saved_s", "timed_calls", "timed_flops", "advice")
_COLUMNS = ("shape", "manner", "runner", "reason", "flops_each", "calls", "flops")


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """For the program's extensions and child processes too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print(gains: Gains, top: int) -> None:
    entries = gains.entries
    total = sum(x.flops for x in entries)
    if not total:
        print("gemmery saw no GEMM in this process.", *gains.lines(), sep="\n", file=sys.stderr)
        return
    taken = gains.share(lambda x: x.runner == "gemmery")
    rows = [
        (x.shape, x.manner, x.runner, x.reason, f"{x.calls:,}", f"{x.flops / total:.1%}")
        for x in entries[:top]
    ]
    title = f"gemmery ran {taken:.0%} of the arithmetic in this program's GEMMs."
    footer = [f"{len(entries) - top:,} lighter ones are not shown."] if len(entries) > top else []
    header = ("MxNxK", "Kind", "Run by", "Because", "Calls", "Share")
    Table(title, header, [rows], footer + gains.lines(), text_columns=4).print(sys.stderr)


def run(
    program: Annotated[
        list[str], Argument(metavar="SCRIPT [ARGS]...", help="The program and its own arguments.")
    ],
    module: Annotated[bool, Option("-m", help="SCRIPT names a module, as for python -m.")] = False,
    precision: Precision = None,
    top: Annotated[int, Option(min=1, help="How many GEMMs to list.")] = 12,
    as_json: Annotated[
        bool,
        Option("--json", help="Print the report as one JSON object. The program's output goes to stderr."),
    ] = False,
) -> None:
    """Run a Python program with gemmery enabled.

    Afterwards it lists the heaviest GEMMs, who ran each and why, and the GPU time saved.

    Example: gemmery run train.py --epochs 3
    """
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        status, ledger, start_s = script.run(program[0], program[1:], module, precision and precision.lower())
        gains = Gains.of(status, ledger, start_s)
    if as_json:
        rows = [{key: getattr(x, key) for key in _COLUMNS} for x in gains.entries]
        found = {key: getattr(gains, key) for key in _GAINS} | {"summary": gains.lines(), "rows": rows}
        show({"version": VERSION, "command": "run", "status": status, **found})
    else:
        _print(gains, top)
    raise Exit(status)
