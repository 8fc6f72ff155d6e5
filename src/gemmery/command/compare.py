"""`gemmery compare`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmery.bench import compare as comparing
from gemmery.bench.display import Table
from gemmery.bench.results import Row
from gemmery.command.flags import Json, Markdown
from gemmery.command.output import figure, finish, show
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
    as_json: Json = False,
) -> None:
    """Compare two saved results of bench or sweep.

    Each row of B is faster than in A, slower, a tie, or too noisy to tell.

    Example: gemmery compare before.json after.json --fail-on-slower
    """
    found = comparing.compare(a, b, tolerance / 100, contender and contender.strip().lower())
    verdicts = Counter(row["verdict"] for row in found["rows"])
    title = f"B ({file_name(b)}) against A ({file_name(a)})"
    header = ("GEMM", "Contender", "Verdict", "A (µs)", "B (µs)", "Time", "95% interval")
    tally = ", ".join(f"{count} {name}" for name, count in sorted(verdicts.items()))
    table = Table(title, header, [list(map(_cells, found["rows"]))], [*found["notes"], f"{tally}."], 3)
    show(found if as_json else table, markdown)
    finish(found["warnings"], failed=fail_on_slower and "slower" in verdicts)


def _cells(row: Row) -> tuple[str, ...]:
    interval = " to ".join(f"{end - 1:+.1%}" for end in row["ratio_interval"] or ())
    times = figure(1e3 * row["a_ms"]), figure(1e3 * row["b_ms"]), f"{row['ratio'] - 1:+.1%}"
    return comparing.label(row), row["contender"], row["verdict"], *times, interval
