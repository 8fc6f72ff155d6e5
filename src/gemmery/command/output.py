"""Results on stdout, progress and warnings on stderr, and the exit status."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

from rich.console import Console
from typer import Exit

from gemmery.bench import results
from gemmery.bench.display import Table, progress_bar
from gemmery.runtime.messages import printable

Item = TypeVar("Item")
_INTERRUPTED = 130  # the exit status, as shells report Ctrl-C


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


def figure(value: float) -> str:
    """Three significant digits, or all of a larger number's."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def with_spread(mean: float, std: float) -> str:
    text = figure(mean)
    return f"{text} ± {std:.{len(text.partition('.')[2])}f}"


def listed(choices: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices.items())


def progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, description=description)


def status(description: str) -> contextlib.AbstractContextManager[object]:
    """A spinner on a terminal, for work that has no steps to count."""
    console = Console(stderr=True)
    return console.status(description) if console.is_terminal else contextlib.nullcontext()


def print_facts(facts: dict[str, str]) -> None:
    for name, fact in facts.items():
        print(f"{name:15}" + f"\n{'':15}".join(map(printable, fact.split("\n"))))
    print()


def show(result: Table | dict[str, Any], markdown: bool = False) -> None:
    if not isinstance(result, Table):
        print(json.dumps(result))
    elif markdown:
        print(result.markdown())
    else:
        result.print()


def finish(warnings: Iterable[str], interrupted: bool = False, failed: bool = False) -> None:
    for warning in warnings:
        print("gemmery: warning:", printable(warning), file=sys.stderr)
    if interrupted or failed:
        raise Exit(_INTERRUPTED if interrupted else 1)


def deliver(result: dict[str, Any], paths: Sequence[Path], table: Table | None, markdown: bool) -> None:
    """Saves a result of `bench` or `sweep`, and prints its table, or else its JSON."""
    if result["rows"]:  # an empty result must not replace a full one
        try:
            for path in paths:
                results.save(result, path)
        finally:  # print even if saving failed, so that the result is not lost
            show(table or result, markdown)
        for path in paths:
            print("Wrote", printable(str(path)), file=sys.stderr)
    finish(result["warnings"], result["interrupted"])
