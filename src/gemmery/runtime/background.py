"""The one pool of compiler processes, for compiling ahead, searches and `precompile`.

A job is a function that gets its kernels from the cache. One thread runs the jobs, and for it a miss raises
`cache.Missing`. It hands that compilation to a worker, and runs the job again when the kernel is there.
Meanwhile it holds the entry's lock, so a call that needs that kernel waits for it, and for no other.

The compilers run in processes because a thread inside one can be neither stopped at exit nor forked. A job
that fails is dropped: the call that needs its kernel will meet the same failure, and report it.
"""

import atexit
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from gemmery.runtime import cache, sandbox
from gemmery.runtime.messages import cause
from gemmery.runtime.sandbox import Failure, Worker

Job = Callable[[], object]

_MOST_WORKERS = 16
_LIMIT_S = 300  # for one kernel
_POLL_S = 0.02  # how soon an urgent job is noticed while the workers are busy


def _most_workers(urgent: bool) -> int:
    """A quarter of the cores is kept for urgent jobs and the program. `torchrun`'s ranks share them all."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = min(sandbox.cores() // (max(int(ranks), 1) if ranks.isdecimal() else 1), _MOST_WORKERS)
    return max(1, cores if urgent else 3 * cores // 4)


class _Scheduler:
    def __init__(self) -> None:
        self.queues: dict[bool, deque[Iterator[Job]]] = {True: deque(), False: deque()}  # by urgency
        self.thread: threading.Thread | None = None
        self.guard = threading.Lock()  # of `thread`
        self.working = threading.Lock()  # held while the thread runs a step, and so may hold other locks
        self.workers: list[Worker] = []
        self._compiling: dict[Worker, str] = {}  # the cache's key
        self._waiting: dict[str, list[tuple[Job, bool]]] = {}  # by the key that they lack
        self.failed: set[str] = set()  # keys
        self.keeps_workers = False

    def run(self) -> None:
        cache.raise_misses_in_this_thread()
        while True:
            with self.working:
                self._collect()
                progressed = self._start_job(urgent=True) or self._start_job(urgent=False)
            if progressed:
                time.sleep(0)  # releases the GIL for the program
            elif self._waiting:
                with contextlib.suppress(OSError, ValueError):  # `abandon` has closed a pipe
                    sandbox.wait(list(self._compiling), time.monotonic() + _POLL_S)
            else:
                with self.working, self.guard:
                    if not any(self.queues.values()):
                        if not self.keeps_workers:
                            self.stop_workers()
                        self.thread = None
                        return

    def _start_job(self, urgent: bool) -> bool:
        queue = self.queues[urgent]
        if not queue or len(self._compiling) >= _most_workers(urgent):
            return False
        jobs = queue.popleft()
        with contextlib.suppress(Exception):  # which includes StopIteration
            job = next(jobs)
            queue.appendleft(jobs)
            try:
                job()
            except cache.Missing as miss:
                if miss.key not in self.failed:
                    self._waiting.setdefault(miss.key, []).append((job, urgent))
                    self._compile(miss)
        return True

    def _compile(self, miss: cache.Missing) -> None:
        if not cache.lock_of(miss.key).acquire(blocking=False):  # a worker or a call is compiling it already
            return
        try:
            self.workers = [worker for worker in self.workers if worker.alive]
            if all(worker.busy for worker in self.workers):
                self.workers.append(sandbox.spawn())
            worker = next(worker for worker in self.workers if not worker.busy)
            worker.submit(_LIMIT_S, miss.make)
            self._compiling[worker] = miss.key
        except BaseException:
            self.failed.add(miss.key)
            cache.lock_of(miss.key).release()
            raise

    def _collect(self) -> None:
        for worker in [worker for worker in self._compiling if worker.done]:
            key = self._compiling.pop(worker)
            try:
                cache.put(key, worker.result())
            except Failure:
                self.failed.add(key)
            finally:
                cache.lock_of(key).release()
        for key in [key for key in self._waiting if not cache.lock_of(key).locked()]:
            for job, urgent in self._waiting.pop(key):
                self.queues[urgent].appendleft(iter([job]))

    def abandon(self) -> None:
        for queue in self.queues.values():
            queue.clear()
        self._waiting.clear()
        while self._compiling:
            cache.lock_of(self._compiling.popitem()[1]).release()
        self.stop_workers()

    def stop_workers(self) -> None:
        while self.workers:
            self.workers.pop().kill()


_scheduler = _Scheduler()


def submit(jobs: Iterable[Job], urgent: bool = False) -> None:
    """Returns at once. Even the iteration happens in the background, where PyTorch must not be called."""
    scheduler = _scheduler
    with scheduler.guard:
        scheduler.queues[urgent].append(iter(jobs))
        if scheduler.thread is None:
            thread = threading.Thread(target=scheduler.run, name="gemmery-compile", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread may start, as during exit
                thread.start()
                scheduler.thread = thread


class Task:
    """An urgent job, started at once, whose end can be polled."""

    def __init__(self, job: Job) -> None:
        self._job, self._ended = job, False
        self.error: str | None = None  # that the job raised. A compiler's own failure is left to the call.
        submit([self._run], urgent=True)

    def _run(self) -> None:
        try:
            self._job()
        except cache.Missing as miss:
            if miss.key not in _scheduler.failed:
                raise
        except Exception as error:
            self.error = cause(error)
        self._ended = True

    @property
    def done(self) -> bool:
        return self._ended or not busy()


def keep_workers(keep: bool) -> None:
    """Whether idle workers stay. A search submits a few jobs at a time, and a new worker starts slowly."""
    with _scheduler.working:
        _scheduler.keeps_workers = keep
        if not (keep or busy()):
            _scheduler.stop_workers()


def busy() -> bool:
    return _scheduler.thread is not None


def is_compiling() -> bool:
    """Whether a worker is making something that the cache lacks."""
    return bool(_scheduler._compiling)


def wait() -> None:
    """Until every job is done."""
    while thread := _scheduler.thread:
        thread.join()


def wait_for_urgent_jobs() -> None:
    while busy():
        with _scheduler.working:
            waiting = (urgent for jobs in _scheduler._waiting.values() for _, urgent in jobs)
            if not (_scheduler.queues[True] or any(waiting)):
                return
        time.sleep(_POLL_S)


def _stop_at_exit() -> None:
    """This frees the entries' locks too, since a later exit handler may still multiply."""
    with _scheduler.working:
        _scheduler.abandon()


def _forget_after_fork() -> None:
    global _scheduler
    for worker in _scheduler.workers:
        worker.pipe.close()
    _scheduler = _Scheduler()


atexit.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _scheduler.working.acquire(),
        after_in_parent=lambda: _scheduler.working.release(),
        after_in_child=_forget_after_fork,
    )
