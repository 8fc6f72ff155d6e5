"""`gemmery precompile`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmery.command.flags import Json
from gemmery.command.output import show, status
from gemmery.runtime.messages import printable


def precompile(
    file: Annotated[
        str | None,
        Argument(
            metavar="FILE",
            help="A lockfile, a model or a workload (default: GEMMERY_LOCK, or else gemmery.lock).",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(
            help="For a lockfile, only this GPU's plans. For a model, such as H100 (default: this machine's)."
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="For a model: its dtype, in place of the file's.")] = None,
    as_json: Json = False,
) -> None:
    """Compile a model's or a lockfile's kernels ahead of time.

    That covers any number of tokens, and needs no GPU.

    Example: gemmery precompile gemmery.lock

    Example: gemmery precompile config.json --gpu H100
    """
    from gemmery.tuning.precompile import precompile

    source = file or Path(os.environ.get("GEMMERY_LOCK") or "gemmery.lock").expanduser()
    with status("Compiling"):
        done = precompile(source, gpu, dtype)
    if as_json:
        show(done.as_json())
        return
    lines = [
        f"Plans ready: {done.plans}. Kernels for any number of tokens, in {done.cache}: {done.kernels}.",
        *done.left_out,
    ]
    if done.older:
        lines.append(
            f"Plans that were measured with an earlier version of their kernels: {done.older}. "
            "They still apply, and `gemmery tune --lock` renews them."
        )
    print(*map(printable, lines), sep="\n")
