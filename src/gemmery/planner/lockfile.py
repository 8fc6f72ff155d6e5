"""The lockfile: plans as text, to commit beside a model.

A first line with the version, then a JSON object on each line, sorted so that a diff shows single plans.
"""

import contextlib
import functools
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.planner.records import Bucket, Record, bucket_of
from gemmery.runtime import files
from gemmery.runtime.files import File
from gemmery.runtime.messages import printable
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

FORMAT, VERSION = "gemmery lock", 1
_MOST_LINES, _LONGEST_LINE = 500_000, 1 << 14


class Entry(NamedTuple):
    gpu: str
    problem: Problem
    record: Record

    def __str__(self) -> str:
        return f"{self.problem} on {self.gpu}"

    def complaint(self, gpu: Gpu) -> str | None:
        """A sentence for the user, if this version of gemmery cannot follow the plan."""
        obstacle = self.record.obstacle(self.problem, gpu)
        return obstacle and f"The plan for {self} no longer applies: {obstacle}."


class Contents(NamedTuple):
    entries: list[Entry]
    unreadable: list[str]  # a sentence for each plan that this version cannot parse


def _object(line: str) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _lines(path: File) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    with files.reading_json(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if number > _MOST_LINES or len(line) == _LONGEST_LINE:
                limits = f"{_MOST_LINES:,} lines of {_LONGEST_LINE:,} characters"
                raise ValueError(f"{printable(path)} is not a lockfile, which has at most {limits}")
            if line.strip():
                yield number, line


def read(path: File) -> Contents:
    lines, path = _lines(path), printable(path)
    header = _object(next(lines, (0, ""))[1]) or {}
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a lockfile of gemmery's")
    if (version := header.get("version")) != VERSION:
        raise ValueError(f"the lockfile {path} has version {version!r:.20}, and this gemmery reads {VERSION}")
    contents = Contents([], [])
    for number, line in lines:
        found = _object(line)
        if found is None or not isinstance(found.get("gpu"), str) or not found.keys() >= {"problem", "plan"}:
            cause = "a merge conflict" if line.startswith(("<<<<", "====", ">>>>")) else "not a plan"
            raise ValueError(f"{path}: line {number} is {cause}")
        try:
            problem, record = Problem.from_json(found["problem"]), Record.from_json(found["plan"])
            contents.entries.append(Entry(found["gpu"], problem, record))
        except ValueError:
            name = f"{found.get('for')!r:.100} on {found['gpu']!r:.60}"
            contents.unreadable.append(
                f"The plan for {name} no longer applies: line {number} is not understood."
            )
    return contents


def as_text(entries: Iterable[Entry]) -> str:
    def line(entry: Entry) -> str:
        plan = entry.record.as_json() | {"config": dict(sorted(entry.record.config.items()))}
        plan = {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in plan.items()}
        problem = entry.problem
        return json.dumps({"gpu": entry.gpu, "for": str(problem), "problem": problem.as_json(), "plan": plan})

    lines = [json.dumps({"format": FORMAT, "version": VERSION}), *sorted(map(line, entries))]
    return "\n".join(lines) + "\n"


def is_one(path: File) -> bool:
    """By its name or its first line, so that a missing or damaged one is reported as a lockfile."""
    head = b""
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        head = file.read(1024) if file.seekable() else FORMAT.encode()  # a pipe can be read only once
    return Path(path).suffix == ".lock" or FORMAT in head.decode(json.detect_encoding(head), "replace")


def existing(path: File) -> Contents:
    """As `read`, for a file that need not be there yet."""
    filled = os.path.isfile(path) and os.path.getsize(path)  # noqa: PTH113, PTH202  (which never raise)
    return read(path) if filled else Contents([], [])


def check(path: File) -> None:
    """Raises now what would otherwise stop `update` after the tuning."""
    files.check_writable(path)
    existing(path)


def _displaces(new: Record, old: Record) -> bool:
    """Only a searched plan replaces an entry, so that a run with no search leaves the file unchanged."""
    return bool(new.evaluations) and (new.current or not (old.evaluations and old.current))


def update(path: File, gpu: Gpu | None, new: Iterable[Entry]) -> list[str]:
    """Adds these plans, and returns a sentence for each old one that had to go. Other GPUs' plans stay."""
    new, entries = list(new), {}
    with files.updating(path):
        old, dropped = existing(path)
        for entry in old:
            if gpu and entry.gpu == gpu.name and (complaint := entry.complaint(gpu)):
                dropped.append(complaint)
            else:
                entries[entry.gpu, entry.problem] = entry
        for entry in new:
            key = entry.gpu, entry.problem
            if key not in entries or _displaces(entry.record, entries[key].record):
                entries[key] = entry
        files.write(path, as_text(entries.values()))
    return dropped


def _warn(path: str, message: str) -> None:
    warnings.warn(printable(f"gemmery: {path}: {message}"), RuntimeWarning, stacklevel=1)


@functools.cache
def _buckets(path: str, gpu: str) -> dict[str, Bucket[Problem, Entry]]:
    contents, found = read(Path(path).expanduser()), defaultdict[str, dict[Problem, Entry]](dict)
    for message in contents.unreadable:
        _warn(path, message)
    for entry in contents.entries:
        if entry.gpu == gpu:
            found[bucket_of(entry.problem)][entry.problem] = entry
    if not found:
        _warn(path, f"It has no plan for {gpu}.")
    return {name: Bucket(entries, lambda problem: problem.m) for name, entries in found.items()}


def near(problem: Problem, gpu: Gpu) -> dict[Problem, Record]:
    """The records of this problem and of the nearest in its shape bucket, in the file GEMMERY_LOCK."""
    path = os.environ["GEMMERY_LOCK"]
    bucket = _buckets(path, gpu.name).get(bucket_of(problem))
    entries = bucket.nearest(problem, problem.m) if bucket else {}
    if problem in entries and (complaint := entries[problem].complaint(gpu)):
        _warn(path, complaint)
    return {other: entry.record for other, entry in entries.items()}
