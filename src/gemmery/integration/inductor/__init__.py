"""Which graphs get gemmery's Inductor pass: those with an accelerated layer, and all under `enable`."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from gemmery.ops import compiled
from gemmery.ops.float8 import gate  # noqa: F401  (cached code may call it)
from gemmery.ops.operation import Run
from gemmery.ops.options import current_options, overridden
from gemmery.planner import VENDOR, stored
from gemmery.runtime import inductor_private

_WHILE_ENABLED = "while enabled"
_every_graph = False


def take_every_graph(on: bool) -> None:
    global _every_graph
    _every_graph = on
    _install()


@inductor_private.at_trace_time
def take_this_graph(open_blocks: str) -> bool:
    """For code that Dynamo is tracing. It leaves no mark in the graph, which stays the plain model's.

    Dynamo guards on the argument, since other options may give other GEMMs to gemmery.
    """
    inductor_private.mark_compilation()
    _install()
    return True


def _while_enabled(run: Run) -> Run:
    """Code that was compiled under `enable` may run after `disable`."""

    def checked(*args: Any, **named: Any) -> Any:
        if _every_graph:
            return run(*args, **named)
        with overridden(backend=VENDOR):
            return run(*args, **named)

    return checked


compiled.WRAPPERS[_WHILE_ENABLED] = _while_enabled


@functools.cache
def _source_hash() -> str:
    """Of all that decides what the pass does."""
    root = Path(__file__).parents[2]
    files = sorted(file for file in root.rglob("*") if file.suffix in (".py", ".json", ".toml"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _identity() -> str | None:
    marked, options = inductor_private.compilation_is_marked(), current_options()
    if not (marked or _every_graph) or options.backend == VENDOR or not inductor_private.writes_python():
        return None
    return repr((_source_hash(), marked, options, stored.state()))


def _rewrite(graph: torch.fx.Graph) -> None:
    from gemmery.integration.inductor import rewriting

    for node in rewriting.rewrite(graph):
        if not inductor_private.compilation_is_marked():
            node.meta[compiled.WRAPPER] = _WHILE_ENABLED


@functools.cache
def _install() -> None:
    inductor_private.when_loaded(lambda: inductor_private.add_last_pass(_rewrite, _identity))
