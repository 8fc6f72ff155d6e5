"""What tuning found: each GEMM's three times, their totals, and the time saved."""

import io
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.bench.display import Table
from gemmery.bench.provenance import require
from gemmery.bench.results import VERSION
from gemmery.ops.product import Product
from gemmery.planner.records import Record
from gemmery.runtime import files
from gemmery.runtime.files import File
from gemmery.runtime.messages import printable
from gemmery.tuning.executor import Finding, Site
from gemmery.values.measurement import Measurement
from gemmery.workloads.workload import Workload

CONTENDERS = ("vendor", "untuned", "tuned")


class Time(NamedTuple):
    us: float
    half_us: float  # of its 95% interval

    @classmethod
    def of(cls, time: Measurement) -> "Time":
        return cls(time.mean_us, time.interval_us[1] - time.mean_us)

    @classmethod
    def between(cls, slow: Measurement, fast: Measurement) -> "Time":
        """Paired by round, which cancels the drift that both share."""
        rounds = zip(slow.samples_us, fast.samples_us, strict=True)
        return cls.of(Measurement(tuple(a - b for a, b in rounds), slow.method))

    @classmethod
    def total(cls, counted: Iterable[tuple[int, "Time"]]) -> "Time":
        """Each was measured on its own, so their errors add as squares."""
        parts = [(calls * time.us, calls * time.half_us) for calls, time in counted]
        return cls(sum(us for us, _ in parts), math.hypot(*(half_us for _, half_us in parts)))

    def text(self, unit_us: float = 1) -> str:
        """To the digits that the interval leaves meaningful."""
        value, half = self.us / unit_us, self.half_us / unit_us
        scale = max(half, abs(value) / 1000)
        digits = max(0, -math.floor(math.log10(scale))) if scale else 0
        return f"{value:z,.{digits}f} ± {max(half, 10**-digits) if half else 0:,.{digits}f}"


def _as_json(times: dict[str, Time]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in (*CONTENDERS, "saved", "saved_by_tuning"):
        time = times.get(name)
        interval_us = [time.us - time.half_us, time.us + time.half_us] if time else []
        found[f"{name}_ms"] = time and time.us / 1e3
        found[f"{name}_interval_ms"] = time and [end_us / 1e3 for end_us in interval_us]
    return found | {"saved_fraction": _saved_fraction(times)}


def _saved_fraction(times: dict[str, Time]) -> float | None:
    return times["saved"].us / times["vendor"].us if "saved" in times else None


def _alike(words: tuple[str, ...]) -> bool:
    return len(set(words)) == 1


@dataclass
class Line:
    product: Product
    calls: int
    name: str
    finding: Finding | None = None
    searched: bool = False  # in this run
    trouble: str | None = None

    @property
    def record(self) -> Record | None:
        return self.finding.record if self.finding else None

    @property
    def headroom_us(self) -> float | None:
        """The most that a search could win: the count times the gap to the bound."""
        found = self.finding
        if found is None or found.bound_us is None:
            return None
        return self.calls * max(0.0, found.tuned.mean_us - found.bound_us)

    @property
    def status(self) -> str:
        if not self.finding:
            return "not timed"
        return "searched" if self.searched else "searched before" if self.record else "not searched"

    @property
    def times(self) -> dict[str, Time]:
        """Of one call."""
        if not (found := self.finding):
            return {}
        times = {"untuned": Time.of(found.untuned), "tuned": Time.of(found.tuned)}
        times["saved_by_tuning"] = Time.between(found.untuned, found.tuned)
        if found.vendor:
            times |= {"vendor": Time.of(found.vendor), "saved": Time.between(found.vendor, found.tuned)}
        return times

    def as_json(self) -> dict[str, Any]:
        found = self.finding
        measured = {name: getattr(found, name, None) for name in CONTENDERS}
        return {
            "name": self.name,
            "count": self.calls,
            **self.product.as_json(),
            "status": self.status,
            "trouble": self.trouble,
            **_as_json(self.times),
            "bound_ms": found.bound_us / 1e3 if found and found.bound_us else None,
            "plan": found and found.plan.as_json(),
            "evaluations": self.record.evaluations if self.record else 0,
            "samples_ms": {name: [us / 1e3 for us in x.samples_us] for name, x in measured.items() if x},
            "method": found and found.tuned.method,
        }


class Report:
    def __init__(
        self, workload: Workload, site: Site, budget_s: float, workers: int, lock: File | None = None
    ) -> None:
        self._locks = [Path(lock).absolute()] if lock else []
        self.workload, self.site, self.budget_s, self.workers = workload, site, budget_s, workers
        self.rows = [Line(*row) for row in workload.rows]
        self.remarks: list[str] = []
        self.elapsed_s, self.interrupted = 0.0, False

    @property
    def compared(self) -> list[Line]:
        """The rows that the totals cover, the vendor's longest first."""
        found = [(x.calls * x.finding.vendor.mean_us, x) for x in self.rows if x.finding and x.finding.vendor]
        return [line for _, line in sorted(found, key=lambda pair: -pair[0])]

    @property
    def totals(self) -> dict[str, Time]:
        """Of every call of those rows."""
        rows = [(line.calls, line.times) for line in self.compared]
        names = rows[0][1] if rows else {}
        return {name: Time.total((calls, times[name]) for calls, times in rows) for name in names}

    @property
    def saved_fraction(self) -> float | None:
        """Of the vendor's time: negative if gemmery is slower, and None if nothing was compared."""
        return _saved_fraction(self.totals)

    @property
    def covered_fraction(self) -> float:
        """Of the workload's arithmetic, by the totals."""
        return sum(line.calls * line.product.flops for line in self.compared) / self.workload.flops

    @property
    def title(self) -> str:
        return f"{self.workload.source} on {self.site.provenance['device']}"

    @property
    def unit(self) -> tuple[str, float]:
        """That suits the totals, and its microseconds."""
        total_us = self.totals["vendor"].us if self.compared else 0
        return ("s", 1e6) if total_us >= 1e7 else ("ms", 1e3) if total_us >= 1e3 else ("µs", 1)

    @property
    def summary(self) -> str:
        totals, vendor, (unit, unit_us) = self.totals, self.site.vendor, self.unit
        if not totals:
            return f"No GEMM could be compared with {vendor}."
        saved, whole_us = totals["saved"], totals["vendor"].us
        amount = Time(abs(saved.us), saved.half_us)
        share, gain = amount.text(whole_us / 100), totals["saved_by_tuning"]
        if abs(saved.us) <= saved.half_us:
            verdict = f"and {vendor} do not differ beyond the noise: {saved.text(whole_us / 100)}% saved"
        elif saved.us < 0:
            verdict = f"takes {amount.text(unit_us)} {unit} longer than {vendor}, or {share}% of its time"
        else:
            verdict = f"saves {amount.text(unit_us)} {unit}, or {share}% of {vendor}'s time"
        won = f" Searching has won {gain.text(unit_us)} {unit} over the untuned plans." if gain.us else ""
        return f"gemmery {verdict}.{won}"

    @property
    def notes(self) -> list[str]:
        statuses = Counter(line.status for line in self.rows)
        notes = [
            f"GEMMs: {', '.join(f'{count:,} {status}' for status, count in statuses.items())}, "
            f"in {self.elapsed_s:.0f} s{f' on {self.workers} workers' * (self.workers > 1)}."
        ]
        if self.site.gpu is None:
            notes.append(
                "There is nothing to tune: with this device and backend, gemmery runs PyTorch's kernels."
            )
        elif self.site.gpu.arch == "interpreter":
            notes.append("These are the times of Triton's interpreter, which say nothing about a GPU.")
        if self.interrupted or any(line.headroom_us is not None and not line.record for line in self.rows):
            notes.append(f"{'The run was interrupted. ' * self.interrupted}Another run goes on from here.")
        if 0 < len(self.compared) < len(self.rows):
            notes.append(f"The totals cover {self.covered_fraction:.1%} of the workload's arithmetic.")
        troubles = Counter(line.trouble for line in self.rows if line.trouble)
        notes += [f"Gave up on {count:,}: {trouble}." for trouble, count in troubles.items()]
        found = (note for line in self.rows if line.finding for note in line.finding.notes)
        return [*notes, *self.remarks, *dict.fromkeys(found), *self.workload.omissions, *self.workload.notes]

    @property
    def warnings(self) -> list[str]:
        """Reasons to distrust the figures."""
        found = (text for line in self.rows if line.finding for text in line.finding.warnings)
        return list(dict.fromkeys(found))

    def table(self, top: int = 50) -> Table:
        (unit, unit_us), compared = self.unit, self.compared
        shown = [*compared, *(line for line in self.rows if "vendor" not in line.times)][:top]
        manners = [line.product.manner.split() for line in shown]
        common = [words[0] for words in itertools.takewhile(_alike, zip(*manners, strict=False))][:2]
        common = common[:1] if "to" in common else common

        def figures(times: dict[str, Time], calls: int, each_us: float, suffix: str) -> tuple[str, ...]:
            each = (times[name].text(each_us) + suffix if name in times else "" for name in CONTENDERS)
            if "saved" not in times:
                return *each, "", ""
            saved = Time.total([(calls, times["saved"])])
            return *each, saved.text(unit_us), f"{_saved_fraction(times):.1%}"

        def row(line: Line, manner: list[str]) -> tuple[str, ...]:
            what = ": ".join(filter(None, (line.name, " ".join(manner[len(common) :]))))
            shape = line.product.shape + "*" * bool(line.record)
            return shape, what, f"{line.calls:,}", *figures(line.times, line.calls, 1, "")

        calls = sum(line.calls for line in compared)
        total = ("Total", "", f"{calls:,}", *figures(self.totals, 1, unit_us, f" {unit}"))
        times = (f"{name} (µs)" for name in (self.site.vendor, "Untuned", "Tuned"))
        header = ("GEMM", "", "Count", *times, f"Saved ({unit})", "Saved")
        key = "Times are means ± their 95% intervals, and a star marks a GEMM that has had a search."
        hidden = [f"{len(self.rows) - top:,} more rows are in the JSON."] * (len(self.rows) > top)
        title = ", ".join(filter(None, (self.title, " ".join(common))))
        groups = [list(map(row, shown, manners)), [total]]
        return Table(title, header, groups, [self.summary, key, *hidden, *self.notes])

    def __repr__(self) -> str:
        self.table().print(text := io.StringIO())
        return "\n".join((text.getvalue().rstrip(), *map(printable, self.warnings)))

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "command": "tune",
            **self.site.provenance,
            "vendor": self.site.vendor,
            "source": self.workload.source,
            **{key: getattr(self, key) for key in ("budget_s", "elapsed_s", "workers", "interrupted")},
            **_as_json(self.totals),
            "covered_fraction": self.covered_fraction,
            "notes": self.notes,
            "warnings": self.warnings,
            "rows": [line.as_json() for line in self.rows],
        }

    def as_html(self) -> str:
        """One page with its plots, which needs no other file."""
        _check_libraries()
        from gemmery.tuning.page import page

        return page(self)

    def save(self, path: File) -> None:
        """As JSON or as a page, by the end of its name."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html"):
            raise ValueError(f"cannot tell the format of {printable(path)}; end its name in .json or .html")
        self.write(path, self.as_html() if suffix == ".html" else json.dumps(self.as_json()) + "\n")

    def write(self, path: File, content: str) -> None:
        self.workload.check_outputs(*self._locks, path)
        files.write(path, content)


def _check_libraries() -> None:
    require("plot", "the page", "Matplotlib", "Jinja2")


def check_html(path: File, workload: Workload, lock: File | None) -> None:
    """Raises now what would otherwise stop the page from being written after the tuning."""
    workload.check_outputs(*filter(None, [lock]), path)
    files.check_writable(path)
    _check_libraries()
