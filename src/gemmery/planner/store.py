"""The plan store: a SQLite file of search results, which any number of processes share.

Every write is one transaction, under SQLite's rollback journal: unlike its write-ahead log, that works in
a read-only folder and over a network. Trouble with the file costs a warning, never a result.
"""

import contextlib
import json
import os
import re
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gemmery.planner.records import Bucket, Record, bucket_of, canonical
from gemmery.runtime import files
from gemmery.runtime.messages import printable
from gemmery.values.problem import Problem

VERSION = 1
_APPLICATION = int.from_bytes(b"gemm")
_BUSY_S = 30
_CLOCK_TICK_NS = 20_000_000  # two writes this close together may leave a file with the same time
_M = re.compile(r'"m":(\d{1,20})')
_SCHEMA = (  # `kin` is the shape bucket
    "CREATE TABLE plans (gpu TEXT, kin TEXT, problem TEXT, record TEXT, PRIMARY KEY (gpu, kin, problem))",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


def _m_of(problem: str) -> int:
    """Without parsing the rest, since a bucket may hold thousands."""
    found = _M.search(str(problem))
    return int(found[1]) if found else 0


class _Foreign(Exception):
    """The file is not a plan store of this version, and must be left alone."""


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: dict[tuple[str, str], dict[str, str]] = {}  # what the file would not take
        self._buckets: dict[tuple[str, str], tuple[Hashable, Bucket[str, str]]] = {}
        self._warned: set[str] = set()

    def near(self, problem: Problem, gpu: str) -> dict[Problem, Record]:
        """The records of this problem and of the nearest in its shape bucket."""
        found = {}
        for _, other, record in self._nearest(problem, gpu):
            with contextlib.suppress(ValueError, TypeError):
                found[Problem.from_json(json.loads(other))] = record
        return found

    def borrowable(self, problem: Problem, gpu: str) -> Iterator[tuple[int | None, Record]]:
        """The same with less parsing, for planning: of another problem only the M, and of this one None."""
        return ((None if own else _m_of(other), record) for own, other, record in self._nearest(problem, gpu))

    def _nearest(self, problem: Problem, gpu: str) -> Iterator[tuple[bool, str, Record]]:
        bucket = self._bucket((gpu, bucket_of(problem)))
        own = canonical(problem.as_json()) if bucket.has(problem.m) else ""
        for other, text in bucket.nearest(own, problem.m).items():
            try:
                record = Record.from_json(json.loads(text))
            except (ValueError, TypeError):  # a damaged row is as good as none
                continue
            yield other == own, other, record

    def _bucket(self, key: tuple[str, str]) -> Bucket[str, str]:
        """It is read again only when the file has changed."""
        stamp, known = self._stamp(), self._buckets.get(key)
        if known is None or known[0] != stamp:
            rows = self._run("SELECT problem, record FROM plans WHERE gpu = ? AND kin = ?", key)
            known = self._buckets[key] = stamp, Bucket(dict(rows or ()) | self._unsaved.get(key, {}), _m_of)
        return known[1]

    def _stamp(self) -> Hashable:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        settled = abs(time.time_ns() - stat.st_mtime_ns) > _CLOCK_TICK_NS
        return (stat.st_ino, stat.st_size, stat.st_mtime_ns) if settled else object()

    def knows(self, gpu: str) -> bool:
        unsaved = any(name == gpu for name, _ in list(self._unsaved))
        return unsaved or bool(self._run("SELECT 1 FROM plans WHERE gpu = ? LIMIT 1", (gpu,)))

    def put(self, problem: Problem, gpu: str, record: Record) -> None:
        row = gpu, bucket_of(problem), canonical(problem.as_json()), canonical(record.as_json())
        if self._run("REPLACE INTO plans VALUES (?, ?, ?, ?)", row, create=True) is None:
            self._unsaved.setdefault(row[:2], {})[row[2]] = row[3]
        else:
            self._unsaved.get(row[:2], {}).pop(row[2], None)
        self._buckets.pop(row[:2], None)

    def _run(self, statement: str, values: Sequence[str], create: bool = False) -> list[Any] | None:
        """The statement's rows, or None if it could not run."""
        for _ in range(2):  # once more after a corrupt file has been set aside
            try:
                if create:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    if not self.path.exists():
                        self.path.touch()
                elif not os.path.isfile(self.path):  # noqa: PTH113  (which never raises)
                    return None
                seen = self.path.stat()
                if seen.st_size == 1:  # SQLite would take it for empty, and overwrite it
                    raise _Foreign("it is not a plan store")
                try:
                    return self._execute(statement, values, create)
                except sqlite3.DatabaseError as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    if code == sqlite3.SQLITE_READONLY and not create:
                        return None
                    if code not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                        raise
                    self._set_aside(seen, error)
            except (OSError, sqlite3.Error, _Foreign) as error:
                outcome = "new plans last only as long as this process" if create else "going on without it"
                self._warn(
                    f"cannot {'write' if create else 'read'} the plan store {self.path} ({error}); {outcome}"
                )
                break
        return None

    def _execute(self, statement: str, values: Sequence[str], create: bool) -> list[Any]:
        # A connection of its own each time is safe in any thread and after a fork. SQLite opens a
        # protected file for reading only.
        address = f"{self.path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, _BUSY_S, isolation_level=None, uri=True)) as db:
            db.execute("BEGIN" if statement.startswith("SELECT") else "BEGIN IMMEDIATE")
            application, version, tables = db.execute(
                "SELECT * FROM pragma_application_id, pragma_user_version, "
                "(SELECT count(*) FROM sqlite_master)"
            ).fetchone()
            if not (application or tables):
                if not create:
                    return []
                for step in _SCHEMA:
                    db.execute(step)
            elif application != _APPLICATION:
                raise _Foreign("it is another program's database")
            elif version != VERSION:
                raise _Foreign(f"it has version {version}, and this gemmery reads {VERSION}")
            rows = db.execute(statement, values).fetchall()
            db.execute("COMMIT")
            return rows

    def _set_aside(self, seen: os.stat_result, error: Exception) -> None:
        path = self.path.resolve()
        # A user may have named the wrong file, so only what the header marks as a store is moved.
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            marked = file.read(72)[68:] == _APPLICATION.to_bytes(4)
            if os.environ.get("GEMMERY_STORE") and not marked and os.path.samestat(seen, path.stat()):
                raise _Foreign("it is not a plan store")
        # Of the processes that saw the damage only the first may act, or it would move the new store.
        with files.locked(path), contextlib.suppress(FileNotFoundError):
            if os.path.samestat(seen, path.stat()):
                handle, kept = tempfile.mkstemp(prefix=f"{path.name}.corrupt-", dir=path.parent)
                os.close(handle)
                path.replace(kept)
                self._warn(f"the plan store {self.path} is corrupt ({error}), and has been moved to {kept}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"gemmery: {printable(message)}", RuntimeWarning, stacklevel=1)
