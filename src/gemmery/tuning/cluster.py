"""Spreads jobs over a Ray cluster, with an executor on each of its GPUs."""

import collections
import contextlib
import logging
import os
import socket
import time
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemmery.bench.provenance import require
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.runtime.messages import cause
from gemmery.tuning.executor import Done, Job, LocalExecutor, Site, Tick, sources

_ATTEMPTS = 3
_START_S = 180  # for a worker to come up
_SILENCE_S = 600  # past its search's time, after which a worker counts as lost
_MOST_CPU_WORKERS = 8
# For the processes of a Ray that gemmery starts, which keeps to this machine.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes it use the loopback address
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would still query three clouds' metadata services. A proxy without a host makes those requests fail.
    "http_proxy": "http://",
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
}


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _probe(address: str) -> None:
    """Fails at once if nothing listens there. Ray itself would go on trying for minutes."""
    place = urllib.parse.urlsplit(address if "//" in address else f"//{address}")
    if place.port is not None:
        socket.create_connection((place.hostname, place.port), timeout=10).close()


def _connect(ray: Any, address: str | None) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address:
            _probe(address)
            ray.init(address, **quiet)
        else:
            with _environment(_PRIVATE):
                ray.init("local", include_dashboard=False, object_store_memory=1 << 27, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        action = f"reach Ray at {address}" if address else "start Ray"
        raise ValueError(f"cannot {action}: {error}") from None


@contextlib.contextmanager
def connected(address: str | None, options: Options) -> Iterator["Cluster"]:
    """A connection to Ray that the program has made itself is used, and left open."""
    require("cluster", "spreading the work", "Ray")
    import ray

    address = None if address == "local" else address
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if not address:  # Ray read its switch at import, so in this process the constant has to change
                constants = ray._private.ray_constants
                stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
                constants.ENABLE_RAY_CLUSTER = False
            _connect(ray, address)
            stack.callback(ray.shutdown)
        cluster = stack.enter_context(contextlib.closing(Cluster(ray, options)))
        cluster.start()
        yield cluster


class _Task(NamedTuple):
    worker: Any
    job: Job | None  # None while the worker starts
    attempt: int
    deadline_s: float


def _cause(error: Exception) -> str:
    return cause(str(error).strip().rpartition("\n")[2])


class Cluster:
    """Has the methods of `LocalExecutor`, and does `size` jobs at once."""

    def __init__(self, ray: Any, options: Options) -> None:
        self._ray, self._options = ray, options
        self._idle: list[Any] = []
        self._tasks: dict[Any, _Task] = {}
        self.remarks: list[str] = []
        resources, free = ray.cluster_resources(), ray.available_resources()
        self._has_gpus = bool(resources.get("GPU"))
        cpus = min(resources.get("CPU", 0), _MOST_CPU_WORKERS)
        self.size = int(free.get("GPU", 0) if self._has_gpus else cpus)
        if not self.size:
            raise ValueError(f"the Ray cluster has no free {'GPU' if self._has_gpus else 'GPU or CPU'}")

    def _start_worker(self) -> None:
        needs = {"num_gpus": 1, "num_cpus": 0} if self._has_gpus else {"num_cpus": 1}
        device = None if self._has_gpus else "cpu"
        worker = self._ray.remote(**needs)(LocalExecutor).remote(device, self._options)
        self._tasks[worker.site.remote()] = _Task(worker, None, 0, time.monotonic() + _START_S)

    def _ended(self, tick: Tick) -> tuple[_Task, Any]:
        """Waits for a task to end. If its worker is lost, the result is the error."""
        while True:
            tick()
            ready, _ = self._ray.wait(list(self._tasks), timeout=0.5)
            late = [key for key, task in self._tasks.items() if task.deadline_s < time.monotonic()]
            for key in ready + late:
                task = self._tasks.pop(key)
                try:
                    return task, self._ray.get(key, timeout=None if ready else 0)
                except self._ray.exceptions.RayError as error:
                    self._ray.kill(task.worker)
                    return task, error

    def start(self) -> None:
        """Times on different GPUs cannot be added up, so only the commonest kind works."""
        for _ in range(self.size):
            self._start_worker()
        started = [self._ended(lambda: None) for _ in range(self.size)]
        sites = [(task.worker, site) for task, site in started if isinstance(site, Site)]
        self._idle = [worker for worker, _ in sites]
        if not sites:
            why = _cause(started[0][1])
            raise ValueError(f"no worker of the Ray cluster started; is gemmery on each? {why}")
        if any(site.sources != sources() for _, site in sites):
            raise ValueError("the Ray cluster has another version of gemmery than this machine")
        kinds = collections.Counter(site.provenance["device"] for _, site in sites)
        kind = max(sorted(kinds), key=kinds.__getitem__)
        self._site = next(site for _, site in sites if site.provenance["device"] == kind)
        self._idle = []
        for worker, site in sites:
            self._admit(worker, site)
        if len(self._idle) < self.size:
            self.remarks.append(f"Of Ray's {self.size} workers, {len(self._idle)} started and had {kind}.")
        self.size = len(self._idle)

    def _admit(self, worker: Any, site: Site) -> None:
        if (site.provenance["device"], site.sources) == (self._site.provenance["device"], self._site.sources):
            self._idle.append(worker)
        else:
            self._ray.kill(worker)

    def site(self) -> Site:
        return self._site

    def expect(self, products: Iterable[Product]) -> None:
        """Which worker will get which GEMM is not known."""

    def run(self, jobs: Iterable[Job], tick: Tick) -> Iterator[Done]:
        fresh = ((job, 1) for job in jobs)
        retries: list[tuple[Job, int]] = []
        while True:
            while self._idle and (pair := retries.pop() if retries else next(fresh, None)):
                worker, (job, attempt) = self._idle.pop(), pair
                deadline_s = time.monotonic() + job.search_s + _SILENCE_S
                self._tasks[worker.work.remote(job)] = _Task(worker, job, attempt, deadline_s)
            # An idle worker means that no job is left, and then one that is still starting is not waited for.
            if not self._tasks or (self._idle and not any(task.job for task in self._tasks.values())):
                break
            task, result = self._ended(tick)
            if task.job is None:
                if isinstance(result, Site):
                    self._admit(task.worker, result)
            elif not isinstance(result, Exception):
                self._idle.append(task.worker)
                yield task.job, result
            else:
                self._start_worker()
                if task.attempt < _ATTEMPTS:
                    self.remarks.append(f"A worker was lost, and {task.job.product} was tried again.")
                    retries.append((task.job, task.attempt + 1))
                else:
                    yield task.job, f"it was lost with {_ATTEMPTS} workers ({_cause(result)})"
        yield from ((job, "the cluster has no worker left") for job, _ in (*retries, *fresh))

    def close(self) -> None:
        for worker in (*self._idle, *(task.worker for task in self._tasks.values())):
            self._ray.kill(worker)
