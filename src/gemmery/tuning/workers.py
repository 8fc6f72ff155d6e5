"""The process that runs a search's plans. It outlasts the search, since it takes seconds to start."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

from gemmery.runtime import background, interpreter
from gemmery.runtime.sandbox import ONE_THREAD, Failure, Sandbox, Worker
from gemmery.tuning import harness

_IDLE_S = 60  # after which the workers end, and give back their share of the GPU's memory


class SearchFailed(RuntimeError):
    pass


class WorkerPool:
    def __init__(self) -> None:
        # Looking for a GPU, as the backend "own" does on import, could start CUDA in the server.
        environment = {"GEMMERY_BACKEND": "auto", **ONE_THREAD}
        self.sandbox = Sandbox([harness.__name__, "triton"], environment)
        self.interpreting = interpreter.active()
        self.runner: Worker | None = None
        self.last_used_s = time.monotonic()
        background.keep_workers(True)


_pool: WorkerPool | None = None
lock = threading.RLock()  # two searches at once would disturb each other's times


def shut_down(idle_s: float = 0) -> None:
    global _pool
    if lock.acquire(blocking=False):
        if _pool and time.monotonic() - _pool.last_used_s >= idle_s:
            if _pool.runner:
                _pool.runner.kill()
            background.keep_workers(False)
            _pool.sandbox.close()
            _pool = None
        lock.release()


def _forget_after_fork() -> None:
    global _pool, lock
    _pool, lock = None, threading.RLock()


atexit.register(shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


@contextlib.contextmanager
def pool_in_use() -> Iterator[WorkerPool]:
    global _pool
    with lock:
        if _pool and not (_pool.sandbox.alive and _pool.interpreting == interpreter.active()):
            shut_down()
        try:
            _pool = pool = _pool or WorkerPool()
            yield pool
        except BaseException as error:
            shut_down()  # a worker may still be running its task
            if isinstance(error, Failure):
                raise SearchFailed(str(error)) from None
            raise
        pool.last_used_s = time.monotonic()
        reaper = threading.Timer(_IDLE_S + 1, shut_down, [_IDLE_S])
        reaper.daemon = True
        reaper.start()
