"""Tables on stdout, and progress and warnings on stderr."""

import contextlib
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeVar, cast

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from gemmery.runtime.messages import printable

Item = TypeVar("Item")
Cells = Sequence[str]
INTERRUPTED = 130  # the exit status, as shells report Ctrl-C

# An underscore inside a word is not emphasis.
_MARKUP = re.compile(r"[\\`*|<\[\]~&$]|(?<![^\W_])_|_(?![^\W_])|^[#>]")


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _guarded(self, action: Callable[..., Any], *args: str) -> Any:
        try:
            return action(*args)
        except OSError as error:
            # What is left in the buffer would fail again at exit, with a message of Python's own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if isinstance(error, BrokenPipeError):  # the reader has seen enough, as `head` does
                raise SystemExit(1) from None
            raise ValueError(f"cannot write the output: {error.strerror}") from None

    def write(self, text: str) -> int:
        return self._guarded(self._stream.write, text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)


@contextlib.contextmanager
def guarded_stdout() -> Iterator[None]:
    """A failure to write to stdout, as on a full disk, becomes a ValueError like that of any other file."""
    with contextlib.redirect_stdout(cast(TextIO, sys.stdout and _Guarded(sys.stdout))):
        yield
        print(end="", flush=True)


def _as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def figure(value: float) -> str:
    """Three significant digits, or all of a larger number's."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def with_spread(mean: float, std: float) -> str:
    text = figure(mean)
    return f"{text} ± {std:.{len(text.partition('.')[2])}f}"


def check_one_form(markdown: bool, as_json: bool) -> None:
    if markdown and as_json:
        raise ValueError("give --markdown or --json, not both")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print("gemmery: warning:", printable(warning), file=sys.stderr)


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


def status(description: str) -> contextlib.AbstractContextManager[object]:
    """A spinner on a terminal, for work that has no steps to count."""
    console = Console(stderr=True)
    return console.status(description) if console.is_terminal else contextlib.nullcontext()


def print_table(
    title: str,
    header: Cells,
    groups: Sequence[Sequence[Cells]],
    footer: Sequence[str] = (),
    markdown: bool = False,
    text_columns: int = 2,
) -> None:
    """Every string is shown as plain text. The columns after the first `text_columns` hold numbers."""
    if markdown:
        names, *rows = (map(_as_markdown, row) for row in (header, *itertools.chain(*groups)))
        rule = ["---" if i < text_columns else "---:" for i in range(len(header))]
        lines = [f"| {' | '.join(cells)} |" for cells in (names, rule, *rows)]
        print(_as_markdown(title), "\n".join(lines), *map(_as_markdown, footer), sep="\n\n")
        return
    columns = [
        Column(printable(name), justify="left" if i < text_columns else "right", overflow="fold")
        for i, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for group in groups:
        for cells in group:
            table.add_row(*map(printable, cells))
        table.add_section()
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a file has no edge to wrap at
    for part in (printable(title), table, *map(printable, footer)):
        console.print(part)
