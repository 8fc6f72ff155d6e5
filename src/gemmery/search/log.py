"""The event log: JSON Lines, from which an interrupted search resumes.

A file holds any number of searches. Each line has `version`, `event` and `search`, a hash of the subject.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gemmery.search.result import Result, Trial, finite
from gemmery.search.rules import Rules

VERSION = 1
_LONGEST_LINE = 1 << 20
_OPENING = '{"version": '


class EventLog:
    def __init__(self, rules: Rules, subject: Mapping[str, Any]) -> None:
        self._path, self._subject = Path(rules.event_log) if rules.event_log else None, subject
        self._timeout = finite(rules.timeout)
        self._name = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()[:16]

    def resume(self, result: Result) -> bool:
        """Adds this search's logged trials to `result`. Returns whether it ran out this same timeout."""
        timed_out = False
        for number, event in self._read():
            if event.get("search") != self._name:
                continue
            try:
                if event["event"] == "trial":
                    self._restore(result, event)
                timed_out = (event.get("stopped_by"), event.get("timeout")) == ("timeout", self._timeout)
            except (KeyError, TypeError, ValueError, AttributeError):
                raise ValueError(f"{self._path}, line {number}: this event is damaged") from None
        self._write("start", **self._subject, size=result.size, resumed=result.evaluations)
        return timed_out

    @staticmethod
    def _restore(result: Result, event: dict[str, Any]) -> None:
        time_us = math.inf if event["failure"] else float(event["time_us"])
        if not time_us > 0:
            raise ValueError
        decided = dict.fromkeys(result.candidates.names) | event["choices"]
        for row in (result.candidates.under(decided) & result.untried).nonzero()[0][:1]:
            result.add(Trial(int(row), time_us, event["failure"]))

    def trial(self, result: Result) -> None:
        """Records the latest."""
        trial, (best_us, proven_us) = result.trials[-1], result.history[-1]
        self._write(
            "trial",
            number=result.evaluations,
            choices=result.candidates[trial.row],
            time_us=finite(trial.time_us),
            failure=trial.failure,
            best_us=finite(best_us),
            bound_us=finite(proven_us),
        )

    def end(self, result: Result) -> None:
        self._write("end", **result.summary(), timeout=self._timeout)

    def _read(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if not ((path := self._path) and path.is_file()):
            return
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                    try:
                        event = json.loads(line)
                    except (ValueError, RecursionError):
                        if len(line) < _LONGEST_LINE and _OPENING.startswith(line.strip()[: len(_OPENING)]):
                            continue  # empty, or cut short by a crash
                        event = None
                    if not (isinstance(event, dict) and {"version", "event", "search"} <= event.keys()):
                        raise ValueError(f"{path}, line {number}: this is not an event log of gemmery's")
                    if (version := event["version"]) != VERSION:
                        raise ValueError(f"{path} has version {version!r}, and this gemmery reads {VERSION}")
                    yield number, event
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None

    def _write(self, event: str, **facts: Any) -> None:
        if not self._path:
            return
        line = json.dumps({"version": VERSION, "event": event, "search": self._name, **facts}) + "\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b", buffering=0) as file:
                if file.seekable() and file.tell():
                    file.seek(-1, 2)
                    line = line if file.read(1) == b"\n" else "\n" + line
                file.write(line.encode())
        except OSError as error:
            raise ValueError(f"cannot write {self._path}: {error.strerror}") from None
