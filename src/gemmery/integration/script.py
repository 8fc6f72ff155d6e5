"""Runs a program under `enable`, as Python itself would run it."""

import importlib.util
import runpy
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from gemmery.integration.enable import enable
from gemmery.integration.ledger import Ledger
from gemmery.ops import options

INTERRUPTED = 130


def _check(target: str, is_module: bool) -> None:
    if not is_module:
        try:
            Path(target).stat()
        except OSError as error:
            raise ValueError(f"cannot run {target}: {error.strerror}") from None
    # Only its first part, since looking further would run the packages' code.
    elif not target[:1].isidentifier() or importlib.util.find_spec(target.partition(".")[0]) is None:
        raise ValueError(f"there is no module named {target!r}")


def _status(target: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        return end.code or 0 if isinstance(end.code, int | None) else 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def run(
    target: str, arguments: Sequence[str], is_module: bool, precision: str | None
) -> tuple[int, Ledger, float]:
    """The program's exit status, its GEMMs, and when it started, by `time.perf_counter`."""
    options.set_default_precision(precision)
    sys.argv[:] = [target, *arguments]
    sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    _check(target, is_module)
    ledger = Ledger()
    enable()
    start_s = time.perf_counter()
    return _status(target, is_module), ledger, start_s
