"""Searches a recorded space: a table with a column for each choice, and the time that each row took."""

import csv
import functools
import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.search import loop
from gemmery.search.candidates import Candidates, Value
from gemmery.search.result import Result, Trial
from gemmery.search.rules import Rules
from gemmery.workloads.text import Budget, Lines, opened

_MOST_ROWS, _MOST_CELLS, _MOST_COLUMNS = 2_000_000, 20_000_000, 200
_TIME = re.compile(r"(?:run)?time[\W_]*(ns|[uµμ]s|ms|s)?\W*", re.IGNORECASE)
_MS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3}


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _header(lines: Lines) -> tuple[str, list[str], int]:
    """The separator, the headings and the place of the time. Whatever stands above them is a title."""
    for number, line in lines:
        for separator in "\t;,|":
            names = _cells(line.removeprefix("#"), separator) if len(line) < 1 << 16 else []
            while names and not names[-1]:
                names.pop()
            times = [i for i, name in enumerate(names) if _TIME.fullmatch(name)]
            if times and len(names) > 1:
                if len(times) > 1 or len(set(names)) < len(names):
                    raise ValueError(f"line {number}: two columns have the same meaning")
                if len(names) > _MOST_COLUMNS:
                    raise ValueError(f"line {number}: there are more than {_MOST_COLUMNS} columns")
                return separator, names, times[0]
    raise ValueError("no header names the choices and a column time_ms")


def _value(text: str, separator: str) -> Value:
    """A number where it is one. Between other separators, a comma may be the decimal mark."""
    try:
        number = float(text if separator == "," else text.replace(",", "."))
    except ValueError:
        return text or None
    return text if not math.isfinite(number) else int(number) if number.is_integer() else number


def _time(value: Value) -> float:
    """Infinite for a run that failed: an empty cell, or a word."""
    if value is None or (isinstance(value, str) and not re.search(r"\d", value)):
        return math.inf
    if isinstance(value, str) or value <= 0:
        raise ValueError(f"the time {value!r:.40} is not a positive number")
    return float(value)


@dataclass(frozen=True)
class Recording:
    candidates: Candidates  # all that a strategy gets to see
    times_ms: list[float]

    @classmethod
    def read(cls, path: Path) -> "Recording":
        times: dict[tuple[Value, ...], float] = {}
        with opened(path) as text:
            separator, names, at = _header(lines := text.lines())
            values: dict[str, Value] = {}  # choices repeat, and are parsed once
            budget = Budget()
            for number, line in lines:
                try:
                    cells = _cells(line, separator)
                    if not any(cells) or line.startswith("#") or cells[: len(names)] == names:
                        continue
                    if len(cells) < len(names) or any(cells[len(names) :]):
                        raise ValueError(f"the row has {len(cells)} cells and the header {len(names)}")
                    time = _time(_value(cells.pop(at), separator))
                    choices = cells[: len(names) - 1]
                    for cell in {*choices} - values.keys():
                        values[cell] = _value(cell, separator)
                        budget.spend(cell)
                    if times.setdefault(tuple(map(values.get, choices)), time) != time:
                        raise ValueError("an earlier row has the same choices and another time")
                    if len(times) > min(_MOST_ROWS, _MOST_CELLS // len(names)):
                        raise ValueError(
                            f"there are more than {_MOST_ROWS:,} rows or {_MOST_CELLS:,} cells, the limits"
                        )
                except (ValueError, csv.Error) as error:
                    raise ValueError(f"line {number}: {error}") from None
            if min(times.values(), default=math.inf) == math.inf:
                raise ValueError("no row has a time")
        unit = _TIME.fullmatch(names.pop(at))[1] or "ms"  # type: ignore[index]
        return cls(Candidates(names, list(times)), [time * _MS[unit.lower()] for time in times.values()])

    def search(self, rules: Rules, seed: int) -> Result:
        def evaluate(wanted: np.ndarray, _: float) -> Trial:
            time_ms = self.times_ms[row := int(wanted[0])]
            return Trial(row, time_ms * 1e3, None if time_ms < math.inf else "its recorded run failed")

        return loop.search(self.candidates, evaluate, rules, seed, {"recording": self._fingerprint})

    @functools.cached_property
    def _fingerprint(self) -> str:
        return hashlib.sha256(np.array(self.times_ms).tobytes()).hexdigest()[:16]

    def summary(self, result: Result) -> dict[str, Any]:
        """The search is over, so this may look at every time."""
        best = result.fastest[0].row if result.fastest else None
        return {
            "best_time_ms": None if best is None else self.times_ms[best],
            "share_of_best": 0 if best is None else min(self.times_ms) / self.times_ms[best],
            "choices": None if best is None else self.candidates[best],
            **result.summary(),
        }
