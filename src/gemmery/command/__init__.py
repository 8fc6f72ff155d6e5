"""The `gemmery` command: parsing and printing."""

import contextlib
import importlib
import sys
from typing import Annotated, NoReturn

import typer

from gemmery.bench.provenance import installed
from gemmery.command.output import guarded_stdout
from gemmery.runtime.messages import printable

# Each is a module here, with a function of its own name.
_SUBCOMMANDS = "demo bench sweep compare search workload tune precompile calibrate inspect verify doctor run"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in _SUBCOMMANDS.split():
    _function = getattr(importlib.import_module(f"{__name__}.{_name}"), _name)
    # For `run`, whatever follows the script's name is the script's.
    app.command(context_settings={"allow_interspersed_args": _name != "run"})(_function)


@app.callback(invoke_without_command=True)
def gemmery(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """GEMMs on GPUs, faster than cuBLAS.

    Example: gemmery demo
    """
    if version:
        typer.echo(f"gemmery {installed('gemmery') or '(not installed)'}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _fail(message: str, status: int) -> NoReturn:
    print("gemmery:", printable(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    """A user's mistake exits 2 with one line, and a wrong result exits 1."""
    try:
        # Under `run`, stdout and its errors are the user's program's.
        with contextlib.nullcontext() if sys.argv[1:2] == ["run"] else guarded_stdout():
            status = app(prog_name="gemmery", standalone_mode=False)
        sys.exit(status)
    except ValueError as error:
        _fail(str(error), 2)
    except ArithmeticError as error:
        _fail(str(error), 1)
    except Exception as error:
        # The parser's own complaints, whose class Typer has moved between its releases.
        if getattr(error, "exit_code", None) == 2 and hasattr(error, "format_message"):
            _fail(error.format_message(), 2)
        raise
