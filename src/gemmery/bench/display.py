"""Tables and progress bars, for the command and for `gemmery.tune`."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, TextIO

import rich.table
from rich import box
from rich.console import Console
from rich.progress import Progress, ProgressColumn

from gemmery.runtime.messages import printable

# An underscore inside a word is not emphasis.
_MARKUP = re.compile(r"[\\`*|<\[\]~&$]|(?<![^\W_])_|_(?![^\W_])|^[#>]")


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


class Table(NamedTuple):
    """Every string is shown as plain text. The columns after the first `text_columns` hold numbers."""

    title: str
    header: Sequence[str]
    groups: Sequence[Sequence[Sequence[str]]]  # of rows
    footer: Sequence[str] = ()
    text_columns: int = 2

    def markdown(self) -> str:
        names, *rows = (map(_escaped, row) for row in (self.header, *itertools.chain(*self.groups)))
        rule = ["---" if i < self.text_columns else "---:" for i in range(len(self.header))]
        lines = [f"| {' | '.join(cells)} |" for cells in (names, rule, *rows)]
        return "\n\n".join((_escaped(self.title), "\n".join(lines), *map(_escaped, self.footer)))

    def print(self, file: TextIO | None = None) -> None:
        table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for i, name in enumerate(map(printable, self.header)):
            table.add_column(name, justify="left" if i < self.text_columns else "right", overflow="fold")
        for group in self.groups:
            for cells in group:
                table.add_row(*map(printable, cells))
            table.add_section()
        console = Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)
        if not console.is_terminal:
            console.width = 1000  # a file has no edge to wrap at
        for part in (printable(self.title), table, *map(printable, self.footer)):
            console.print(part)


def progress_bar(*columns: ProgressColumn | str) -> Progress:
    """On stderr, if that is a terminal. No thread redraws it, since one would disturb the timings."""
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden)
