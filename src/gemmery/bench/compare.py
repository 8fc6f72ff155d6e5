"""Two saved results of `bench` or `sweep`, row by row."""

import json
import math
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.bench.results import VERSION, Row
from gemmery.runtime import files
from gemmery.runtime.messages import file_name
from gemmery.values import dtypes
from gemmery.values.measurement import TOLERANCE, Measurement, Ratio
from gemmery.values.problem import shape_text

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


def label(row: Row) -> str:
    shape = shape_text(row["batch"], row["m"], row["n"], row["k"])
    dtype = dtypes.label(row["dtype"], row["precision"])
    return f"{row['name']} {row['op']} {dtype} {row['layout']} {shape}".strip()


class Saved(NamedTuple):
    times: dict[Key, Measurement]
    machine: dict[str, Any]
    versions: dict[str, Any]
    warnings: list[str]


def _number(text: str) -> float:
    """JSON does not tell 1.0 from 1, and some tools rewrite one as the other."""
    return int(value) if (value := float(text)).is_integer() else value


def _parse(path: Path) -> Any:
    text = files.read_text(path, _MOST_CHARACTERS)
    if sum(map(text.count, ",:[{")) > _MOST_VALUES:
        raise ValueError(f"{path} has over {_MOST_VALUES:,} values, more than any result")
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


def compare(path_a: Path, path_b: Path, tolerance: float, contender: str | None = None) -> dict[str, Any]:
    a, b = load(path_a), load(path_b)
    keys_a, keys_b = ([key for key in x.times if contender in (None, key.contender)] for x in (a, b))
    rows, methods, drift = [], set(), _drift(a, b)
    for key in filter(b.times.__contains__, keys_a):
        before, after = a.times[key], b.times[key]
        log, half = after.over(before)
        ratio = Ratio(log, max(half, drift.half))
        times = {"a_ms": before.mean_us / 1e3, "b_ms": after.mean_us / 1e3, "ratio": ratio.value}
        judgement = {"ratio_interval": ratio.interval, "verdict": ratio.verdict(tolerance)}
        rows.append({**key._asdict(), **times, **judgement})
        methods.add((before.method, after.method))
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
    if unlike := min((pair for pair in methods if pair[0] != pair[1]), default=None):
        warnings.append(f"The methods differ: A used {unlike[0]}, and B {unlike[1]}.")
    for keys, other, letter in (keys_a, b, "B"), (keys_b, a, "A"):
        if lacking := [key._asdict() for key in keys if key not in other.times]:
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            warnings.append(
                f"{letter} has no time for {label(lacking[0])} ({lacking[0]['contender']}){more}."
            )
    if differences := _differences(a.versions, b.versions):
        notes.append(f"The software differs: {differences}.")
    return {"version": VERSION, "notes": notes, "warnings": warnings, "rows": rows}
