"""Prints and saves the results of `bench` and `sweep`."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from typer import Exit

from gemmery.bench import results
from gemmery.command.output import INTERRUPTED, warn
from gemmery.runtime.messages import printable


def deliver(result: dict[str, Any], paths: Sequence[Path], show: Callable[[], None] | None) -> None:
    """Prints the result, as JSON unless there is a way to `show` it, and saves it."""
    if result["rows"]:  # an empty result must not replace a full one
        try:
            for path in paths:
                results.save(result, path)
        finally:  # print even if saving failed, so that the result is not lost
            show() if show else print(json.dumps(result))
        for path in paths:
            print("Wrote", printable(str(path)), file=sys.stderr)
    warn(result["warnings"])
    if result["interrupted"]:
        raise Exit(INTERRUPTED)
