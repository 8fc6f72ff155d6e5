"""Plans that a search has found: from a lockfile, or else from the store."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gemmery.planner import Plan, Ranking, calibration, lockfile
from gemmery.planner.records import Record, fingerprint
from gemmery.runtime import cache
from gemmery.runtime.files import File
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

if TYPE_CHECKING:
    from gemmery.planner.store import Store

__all__ = ["Record", "fingerprint"]

_MOST_BEHIND = 1.1  # another M's plan is used unless its estimate is this much worse than the best one
_ENVIRONMENT, _LOCK = os.environ._data, os.environ.encodekey("GEMMERY_LOCK")  # type: ignore[attr-defined]

generation = 0  # changes with each new record, and with that the key of every prepared call
_generations = itertools.count(1)
_stores: dict[str, "Store"] = {}


def path() -> Path:
    named = os.environ.get("GEMMERY_STORE")
    return Path(named).expanduser() if named else cache.folder().with_name("plans.db")


def paths() -> list[Path]:
    """Of the plan store and the lockfile in force, which no output may overwrite."""
    found = []
    with contextlib.suppress(RuntimeError):  # the user has no home folder
        if locked():
            found.append(Path(os.environ["GEMMERY_LOCK"]).expanduser())
        found.append(path())
    return found


@functools.lru_cache(16)
def _path_under(*environment: str | None) -> str:
    return str(path())


def _store(create: bool = False) -> "Store | None":
    """Until there is a file, SQLite is not even imported."""
    with contextlib.suppress(RuntimeError):  # the user has no home folder
        file = _path_under(*sources(), os.environ.get("HOME"))
        if file not in _stores and (create or os.path.isfile(file)):  # noqa: PTH113  (which never raises)
            from gemmery.planner.store import Store

            _stores.setdefault(file, Store(Path(file)))
        return _stores.get(file)
    return None


def near(problem: Problem, gpu: Gpu) -> dict[Problem, Record]:
    """The store's records of this problem and of the nearest in its shape bucket."""
    store = _store()
    return store.near(problem, gpu.name) if store else {}


def covers(problem: Problem, gpu: Gpu) -> bool:
    """Whether the store has a search of this problem or a similar one, whose plan is still valid."""
    return any(not record.obstacle(other, gpu) for other, record in near(problem, gpu).items())


def find(problem: Problem, gpu: Gpu) -> Record | None:
    return near(problem, gpu).get(problem)


def keep(problem: Problem, gpu: Gpu, record: Record) -> None:
    global generation
    if store := _store(create=True):
        store.put(problem, gpu.name, record)
    generation = next(_generations)


def restore(lock: File, gpu: Gpu) -> None:
    """Gives the store the searches that only the lockfile remembers, as on a fresh machine."""
    for name, problem, record in lockfile.existing(lock).entries:
        if name == gpu.name and record.evaluations and not record.obstacle(problem, gpu):
            known = find(problem, gpu)
            if known is None or (record.current and not known.current):
                keep(problem, gpu, record)


def sources() -> tuple[str | None, ...]:
    """The environment variables that name the lockfile and the store."""
    return tuple(map(os.environ.get, ("GEMMERY_LOCK", "GEMMERY_STORE", "XDG_CACHE_HOME")))


def state() -> tuple[object, ...]:
    """Changes whenever the files that plans come from do, in any process."""
    times = []
    for file in paths():
        with contextlib.suppress(OSError):
            times.append(file.stat().st_mtime_ns)
    return tuple(times)


def locked() -> bool:
    """Each layer in training asks, and `os.environ.get` takes microseconds to miss."""
    return bool(_ENVIRONMENT.get(_LOCK))


def knows(gpu: Gpu) -> bool:
    """Whether a search may have found anything for this GPU."""
    return locked() or ((store := _store()) is not None and store.knows(gpu.name))


def _records(problem: Problem, gpu: Gpu) -> Iterator[tuple[str, int | None, Record]]:
    """Each with its origin, and with its own M if it is another problem's."""
    if locked():
        for other, record in lockfile.near(problem, gpu).items():
            yield "lockfile", None if other == problem else other.m, record
    if store := _store():
        yield from (("store", *found) for found in store.borrowable(problem, gpu.name))


def has(problem: Problem, gpu: Gpu) -> bool:
    """Whether the lockfile or the store has a record of this very problem."""
    return any(other_m is None for _, other_m, _ in _records(problem, gpu))


def has_similar(problem: Problem, gpu: Gpu) -> bool:
    """Whether either has a record that `searched` would consider."""
    return any(_records(problem, gpu))


def _suits(borrowed: Plan, ranking: Ranking) -> bool:
    """At this M the same tiles may need one more wave, which a calibrated cost model predicts."""
    pick, calibrated = ranking.best or borrowed, calibration.of_family(borrowed.family).holds_on(ranking.gpu)
    return not calibrated or (borrowed.estimate_us or 0) <= _MOST_BEHIND * (pick.estimate_us or 0)


def searched(ranking: Ranking) -> tuple[Plan, Record] | None:
    """The plan that a search found for this problem, or for a similar one if it suits this one too."""
    problem = ranking.problem
    for origin, other_m, record in _records(problem, ranking.gpu):
        # Only the plans in a problem's own space are sure to be correct for it.
        plan = ranking.find(record.family, record.precision, record.config)
        if plan and (other_m is None or _suits(plan, ranking)):
            similar = "" if other_m is None else f" for a similar problem (M = {other_m})"
            earlier = "" if record.current else ", from an earlier version of the kernel"
            vendor = f", and the vendor {record.vendor_us:.4g} µs" if record.vendor_us else ""
            times = f"gemmery took {record.time_us:.4g} µs{vendor}"
            reason = f"the {origin} has a search's result{similar}{earlier}: {times}"
            return replace(plan, reason=reason), record
    return None
