"""Recognises a file by its content, and reads it as a workload."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Any

from gemmery.ops.options import check_choice
from gemmery.runtime.files import File
from gemmery.runtime.messages import printable
from gemmery.values import dtypes
from gemmery.workloads import decoder, logs, models, sources, table, trace
from gemmery.workloads.document import Document
from gemmery.workloads.text import Budget, Lines, Text, opened
from gemmery.workloads.workload import FORMAT, Workload, check_variety

Tokens = int | str | Sequence[int]

_HEADER_LINES = 1000  # a table's header is among the first so many
_MOST_KEYS = 10_000
_NOT_AN_ENTRY = re.compile(r'[\s,;|"]*+(validator|$)')  # empty, or TunableOp's preamble
_KINDS = (
    "a config.json, a PyTorch trace, a TunableOp file, a hipBLASLt, rocBLAS, cuBLAS or cuBLASLt log, "
    "a table with the columns m, n and k, or a file from gemmery.record"
)


def read(
    source: File,
    tokens: Tokens | None = None,
    dtype: str | None = None,
    merge: bool = False,
    convention: str | None = None,
    default_tokens: int | None = None,
) -> Workload:
    """`source` is a file, a model's folder, or a model's name here or on the Hub.

    `tokens` and `merge` are for models, and `convention` is for tables.
    """
    workload = Workload(source, None if dtype is None else dtypes.parse(dtype))
    passes = models.parse_tokens(default_tokens if tokens is None else tokens)
    convention = convention and convention.lower()
    check_choice("convention", convention, tuple(table.CONVENTIONS))
    if config := sources.named(source):
        models.read(config, passes, merge, workload)
        return workload
    path = sources.located(source, workload, may_download=bool(passes) and not convention)
    with opened(path, None if sources.exists(source) else str(source)) as text:
        if _is_log(text.head):
            _read_log(text.lines(), workload)
        elif (start := _start_of_json(text.head)) is None:
            _read_lines(text, convention, workload)
        elif config := _read_json(Document(text, start, trace.without_idle_arguments), workload):
            models.read(sources.completed(config, path), passes, merge, workload)
        if not workload.kind:
            raise ValueError(f"found no GEMMs; expected {_KINDS}" if text.head.strip() else "it is empty")
        if not workload:
            raise ValueError(" ".join((f"this {workload.kind} holds no GEMMs.", *workload.omissions[:3])))
        if not config and (tokens is not None or merge):
            raise ValueError(f"--tokens and --merge are for a model's configuration, not a {workload.kind}")
    if convention and workload.kind != "table":
        raise ValueError(f"{printable(source)}: --convention is for a table, not a {workload.kind}")
    return workload


def _is_log(head: str) -> bool:
    """Whatever else a log holds, such as JSON or tables. But traces and saved workloads may quote calls."""
    quotes = '"traceEvents"' in head or f'"{FORMAT}"' in head
    return not quotes and any(map(logs.format_of, head.lower().split("\n")))


def _start_of_json(head: str) -> int | None:
    """Where the text is a JSON document, perhaps below a title, and not a table with JSON in it."""
    found = re.search(r'^(?:\w+Config )?[ \t]*(\{\s*"|\[\s*[\[{])', head[:4096], re.MULTILINE)
    if not found or any(map(table.Header.of, head[: found.start()].split("\n"))):
        return None
    return found.start(1)


def _read_json(document: Document, workload: Workload) -> dict[str, Any] | None:
    """Returns the document if it is a model's configuration."""
    members: dict[str, Any] = {}
    malformed_row = None
    with document.entered():
        if document.kind == "start_array":
            trace.read(document.items(), workload)
            return None
        for key in document.members():
            if key == "traceEvents" and document.kind == "start_array":
                trace.read(document.items(), workload)
            elif key == "rows" and document.kind == "start_array":
                malformed_row = workload.load_rows(document.items()) or malformed_row
            elif len(members) < _MOST_KEYS:
                members[key] = document.value()
            else:
                raise document.error(f"the object has more than {_MOST_KEYS:,} keys, which is the limit")
    if members.get("format") == FORMAT:
        workload.load(members, malformed_row)
    return members if not workload.kind and decoder.is_config(members) else None


def _read_lines(text: Text, convention: str | None, workload: Workload) -> None:
    """A table, or else a log whose calls begin late."""
    lines, above = text.lines(), []
    for number, line in itertools.islice(lines, _HEADER_LINES):
        if header := table.Header.of(line):
            table.read(number, header, lines, convention, workload)
            return
        above.append((number, line[: logs.LONGEST_CALL + 1]))
    _read_log(itertools.chain(above, lines), workload)


def _read_log(lines: Lines, workload: Workload) -> None:
    counts: collections.Counter[tuple[logs.Format, logs.Products | str]] = collections.Counter()
    first_lines, budget = {}, Budget()
    for number, line in logs.joined((number, line.lower().replace("\xa0", " ")) for number, line in lines):
        if not (kind := logs.format_of(line)):
            if not _NOT_AN_ENTRY.match(line):
                workload.skip("the line is not a call of a GEMM", number)
            continue
        if (call := (kind, kind.parse(line))) not in counts:
            first_lines[call] = number
            budget.spend(call[1])
        counts[call] += logs.count_of(line)
        check_variety(len(counts) // 2)
    kinds = dict.fromkeys(kind for kind, _ in counts)
    workload.kind = " and ".join(dict.fromkeys(kind.name for kind in kinds))
    for (kind, found), count in counts.items():
        if logs.FULLER.get(kind) in kinds:
            workload.skip("the call is logged twice, and counts once", first_lines[kind, found], count)
        elif isinstance(found, str):
            workload.skip(found, first_lines[kind, found], count)
        else:
            workload.add_call(found, count, first_lines[kind, found])
    if logs.TUNABLE in kinds:
        workload.note("TunableOp lists a GEMM once, however often it ran, so these counts are not calls.")
    if logs.CUBLAS in kinds and logs.CUBLASLT not in kinds:
        workload.note("A cuBLAS log lacks what went straight to cuBLASLt, as PyTorch's GEMMs with a bias do.")
