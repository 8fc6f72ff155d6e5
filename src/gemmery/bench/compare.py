"""Two saved results of `bench` or `sweep`, row by row."""

import json
import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.bench.results import VERSION
from gemmery.runtime import files
from gemmery.runtime.messages import file_name
from gemmery.values import dtypes
from gemmery.values.measurement import TOLERANCE, Measurement, Ratio, Verdict
from gemmery.values.problem import shape_text

__all__ = ["TOLERANCE", "Comparison", "compare"]

_MOST_CHARACTERS, _MOST_VALUES = 64 << 20, 3_000_000
_LEAST_CONTROLS = 5
_SAMPLE_RANGE_MS = 1e-12, 1e12


class Key(NamedTuple):
    """What makes two rows the same GEMM."""

    name: str
    op: str
    batch: int
    m: int
    n: int
    k: int
    dtype: str
    layout: str
    precision: str | None
    contender: str
    repeat: int  # how many rows before it are alike

    @property
    def product(self) -> str:
        shape = shape_text(self.batch, self.m, self.n, self.k)
        return (
            f"{self.name} {self.op} {dtypes.label(self.dtype, self.precision)} {self.layout} {shape}".strip()
        )


@dataclass(frozen=True)
class Saved:
    times: dict[Key, Measurement]
    machine: dict[str, Any]
    versions: dict[str, Any]
    warnings: list[str]


def _number(text: str) -> float:
    """JSON does not tell 1.0 from 1, and some tools rewrite one as the other."""
    return int(value) if (value := float(text)).is_integer() else value


def _parse(path: Path) -> Any:
    with files.reading_json(path) as file:
        text = file.read(_MOST_CHARACTERS)
    if len(text) == _MOST_CHARACTERS or sum(map(text.count, ",:[{")) > _MOST_VALUES:
        raise ValueError(
            f"{path} is over {_MOST_CHARACTERS >> 20} MiB or {_MOST_VALUES:,} values, more than any result"
        )
    # A shell may have put warnings in the file too, before the result or after it.
    if not (start := re.search(r'^[ \t]*(\{)\s*"', text, re.MULTILINE)):
        raise ValueError(f"{path} holds no result; save one with `gemmery bench --json` or `sweep --json`")
    try:
        result, end = json.JSONDecoder(parse_float=_number).raw_decode(text, start.start(1))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if re.search(r'\{\s*"', text[end:]):
        raise ValueError(f"{path} holds more than one result; save each run in a file of its own")
    return result


def _field(record: Any, name: str, kind: Any, where: str, default: Any = None) -> Any:
    value = record.get(name, default) if isinstance(record, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f"{where} has no valid {name!r}; compare takes the JSON of `bench` or `sweep`")
    return value


def load(path: Path) -> Saved:
    result, where = _parse(path), str(path)
    if (version := _field(result, "version", int, where)) > VERSION:
        raise ValueError(f"{path} has version {version}, and this gemmery reads up to {VERSION}; upgrade it")
    times, seen = {}, Counter[tuple[Any, ...]]()
    for number, row in enumerate(_field(result, "rows", list, where), 1):
        here = f"row {number} of {path}"
        *fields, _ = Key.__annotations__.items()
        facts = tuple(_field(row, name, kind, here, "" if name == "name" else None) for name, kind in fields)
        if row.get("out_of_memory"):
            continue
        samples_ms, (least, most) = _field(row, "samples_ms", list, here), _SAMPLE_RANGE_MS
        if not samples_ms or not all(type(x) in (int, float) and least < x < most for x in samples_ms):
            raise ValueError(f"{here} has samples_ms that are not all positive numbers")
        key = Key._make((*facts, seen[facts]))
        times[key] = Measurement(tuple(1e3 * x for x in samples_ms), _field(row, "method", str, here))
        seen[facts] += 1
    machine = {"device": _field(result, "device", str, where), **_field(result, "machine", dict, where, {})}
    warnings = [f"{file_name(path)}: {text}" for text in _field(result, "warnings", list, where, [])]
    return Saved(times, machine, _field(result, "versions", dict, where, {}), warnings)


class Row(NamedTuple):
    key: Key
    a: Measurement
    b: Measurement
    ratio: Ratio  # B's time over A's
    verdict: Verdict

    def as_json(self) -> dict[str, Any]:
        return {
            **self.key._asdict(),
            "a_ms": self.a.mean_us / 1e3,
            "b_ms": self.b.mean_us / 1e3,
            "ratio": self.ratio.value,
            "ratio_interval": self.ratio.interval,
            "verdict": self.verdict,
        }


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    notes: list[str]
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        rows = [row.as_json() for row in self.rows]
        return {"version": VERSION, "notes": self.notes, "warnings": self.warnings, "rows": rows}


def _differences(a: dict[str, Any], b: dict[str, Any]) -> str:
    return "; ".join(f"{key} is {a[key]} in A and {b[key]} in B" for key in a if b.get(key, a[key]) != a[key])


def _drift(a: Saved, b: Saved) -> Ratio:
    """How PyTorch's rows moved, where nothing but chance should have: their median and their scatter."""
    same = a.machine == b.machine and all(a.versions.get(x) == b.versions.get(x) for x in ("torch", "cublas"))
    pairs = [
        (time, b.times[key]) for key, time in a.times.items() if key.contender == "pytorch" and key in b.times
    ]
    logs = [after.over(before).log for before, after in pairs if after.method == before.method]
    if not same or len(logs) < _LEAST_CONTROLS:
        return Ratio(0, 0)
    median = statistics.median(logs)
    # 95% of a normal distribution lies within 2.9 times its median deviation.
    return Ratio(median, 2.9 * statistics.median(abs(log - median) for log in logs))


def compare(path_a: Path, path_b: Path, tolerance: float, contender: str | None = None) -> Comparison:
    a, b = load(path_a), load(path_b)
    keys_a, keys_b = ([key for key in x.times if contender in (None, key.contender)] for x in (a, b))
    rows, drift = [], _drift(a, b)
    for key in filter(b.times.__contains__, keys_a):
        log, half = b.times[key].over(a.times[key])
        ratio = Ratio(log, max(half, drift.half))
        rows.append(Row(key, a.times[key], b.times[key], ratio, ratio.verdict(tolerance)))
    if not rows:
        whose = f" for contender {contender!r}" if contender else ""
        raise ValueError(f"{path_a} and {path_b} have no GEMM in common{whose}")

    notes, warnings = [], a.warnings + b.warnings
    if differences := _differences(a.machine, b.machine):
        warnings.append(f"The machines differ: {differences}.")
    if abs(drift.log) > math.log1p(2 * TOLERANCE):
        warnings.append(
            f"PyTorch's own times moved by {drift.value - 1:+.0%} with the same software, "
            "so the machine was probably busier or hotter in one of the runs."
        )
    if methods := sorted({(row.a.method, row.b.method) for row in rows if row.a.method != row.b.method}):
        warnings.append(f"The methods differ: A used {methods[0][0]}, and B {methods[0][1]}.")
    for keys, other, letter in (keys_a, b, "B"), (keys_b, a, "A"):
        if lacking := [key for key in keys if key not in other.times]:
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            warnings.append(f"{letter} has no time for {lacking[0].product} ({lacking[0].contender}){more}.")
    if differences := _differences(a.versions, b.versions):
        notes.append(f"The software differs: {differences}.")
    return Comparison(rows, notes, warnings)
