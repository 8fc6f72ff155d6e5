"""Tables on stdout, and progress on stderr."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

Item = TypeVar("Item")
Cells = Sequence[str]
_TEXT_COLUMNS = 2  # the others hold numbers


def progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    console = Console(stderr=True)
    # A thread that redraws the bar would disturb the timings.
    return track(
        items,
        description,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )


def print_table(
    title: str, header: Cells, groups: Sequence[Sequence[Cells]], footer: Sequence[str], markdown: bool
) -> None:
    if markdown:
        rule = ["---" if i < _TEXT_COLUMNS else "---:" for i in range(len(header))]
        lines = [
            f"| {' | '.join(cells)} |"
            for cells in (header, rule, *(row for group in groups for row in group))
        ]
        print(title, "\n".join(lines), *footer, sep="\n\n")
        return
    columns = [
        Column(name, justify="left" if i < _TEXT_COLUMNS else "right") for i, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for group in groups:
        for cells in group:
            table.add_row(*cells)
        table.add_section()
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # a file has no edge to wrap at
    for part in (title, table, *footer):
        console.print(part)
