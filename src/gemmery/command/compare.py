"""`gemmery compare`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gemmery.bench import compare as comparing
from gemmery.command.flags import Markdown
from gemmery.command.output import check_one_form, figure, print_table, warn
from gemmery.runtime.messages import file_name


def compare(
    a: Annotated[Path, Argument(metavar="A.json", help="The baseline, from bench or sweep.")],
    b: Annotated[Path, Argument(metavar="B.json", help="The result to judge.")],
    fail_on_slower: Annotated[
        bool, Option("--fail-on-slower", help="Exit 1 if a row is slower in B.")
    ] = False,
    tolerance: Annotated[
        float, Option(min=0, max=1000, metavar="PERCENT", help="Claim no difference that is smaller.")
    ] = 100 * comparing.TOLERANCE,
    contender: Annotated[
        str | None, Option(help="Only the rows of pytorch, gemmery, portable or tuned.")
    ] = None,
    markdown: Markdown = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say for each row whether B is faster than A, slower, a tie or too noisy to tell.

    Example: gemmery compare before.json after.json --fail-on-slower
    """
    check_one_form(markdown, as_json)
    found = comparing.compare(a, b, tolerance / 100, contender and contender.strip().lower())
    verdicts = Counter(row.verdict for row in found.rows)
    if as_json:
        print(json.dumps(found.as_json()))
    else:
        header = ("GEMM", "Contender", "Verdict", "A (µs)", "B (µs)", "Time", "95% interval")
        footer = [
            *found.notes,
            ", ".join(f"{count} {name}" for name, count in sorted(verdicts.items())) + ".",
        ]
        title = f"B ({file_name(b)}) against A ({file_name(a)})"
        print_table(title, header, [list(map(_cells, found.rows))], footer, markdown, 3)
    warn(found.warnings)
    if fail_on_slower and verdicts["slower"]:
        raise Exit(1)


def _cells(row: comparing.Row) -> tuple[str, ...]:
    ratio = row.ratio
    interval = " to ".join(f"{end - 1:+.1%}" for end in ratio.interval or ())
    times = figure(row.a.mean_us), figure(row.b.mean_us)
    return row.key.product, row.key.contender, row.verdict, *times, f"{ratio.value - 1:+.1%}", interval
