"""Processes for work that may hang or crash.

A crash leaves a CUDA context unusable, and a hang cannot be interrupted, so such work needs a process that
can be thrown away. Importing PyTorch takes seconds, and a process that has started CUDA cannot fork. So one
server does the imports, never touches the GPU, and forks a worker whenever it is asked. Unlike
multiprocessing's fork server, it does not import the user's main module. It ends, with all its workers,
when the process that started it does, however that ends.
"""

import contextlib
import importlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from gemmery.runtime.messages import cause

_SERVE = f"from {__name__} import serve; serve()"
# An empty module stands in for the package, whose `__init__` would import PyTorch.
_WORK_ALONE = (
    "import sys, types; package = sys.modules['gemmery'] = types.ModuleType('gemmery'); "
    f"package.__path__ = sys.argv[1:]; from {__name__} import work_alone; work_alone()"
)
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUDA_CACHE_DISABLE": "1"}  # NVRTC would start CUDA for its own cache


class Failure(Exception):
    """A worker's task raised, crashed or hung."""


class Worker:
    """Runs one task at a time. Functions, arguments and results travel by pickle."""

    def __init__(self, pid: int, pipe: connection.Connection) -> None:
        self.pid, self.pipe = pid, pipe
        self.busy, self.deadline_s, self._limit_s = False, math.inf, math.inf
        self.devices: set[object] = set()  # on which it has been made to open a context
        _workers.add(self)

    @property
    def alive(self) -> bool:
        return not self.pipe.closed and (self.busy or not self.pipe.poll())

    def submit(self, limit_s: float, function: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(OSError):  # `result` reports its death
            self.pipe.send((function, args))
        self.busy, self.deadline_s, self._limit_s = True, time.monotonic() + limit_s, limit_s

    @property
    def done(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline_s

    def result(self) -> Any:
        """Waits for the task. After a crash or a hang, the worker is no longer alive."""
        if not self.pipe.poll(max(0, self.deadline_s - time.monotonic())):
            self.kill()
            raise Failure(f"it hung: no answer in {self._limit_s:.3g} s")
        try:
            error, value = self.pipe.recv()
        except (EOFError, OSError):
            self.pipe.close()
            raise Failure("it crashed its process") from None
        self.busy = False
        if error:
            raise Failure(error)
        return value

    def call(self, limit_s: float, function: Callable[..., Any], *args: Any) -> Any:
        self.submit(limit_s, function, *args)
        return self.result()

    def kill(self) -> None:
        # If nothing can be read, the worker is still running and its pid cannot have been reused.
        # Otherwise it ends by itself when the pipe closes.
        if not self.pipe.closed and not self.pipe.poll():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.pipe.close()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def idle_on(device: object) -> int:
    """How many of the processes that the driver lists for a device are this one's, and do nothing."""
    return sum(device in worker.devices and not worker.busy and worker.alive for worker in list(_workers))


def wait(workers: Iterable[Worker], deadline_s: float) -> None:
    """Until one of the busy workers is done, or the deadline on `time.monotonic`'s clock."""
    busy = [worker for worker in workers if worker.busy]
    deadline_s = min([deadline_s, *(worker.deadline_s for worker in busy)])
    connection.wait([worker.pipe for worker in busy], max(0, deadline_s - time.monotonic()))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _python_path() -> str:
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


class _Spawned(Worker):
    def __init__(self, process: subprocess.Popen[bytes], pipe: connection.Connection) -> None:
        super().__init__(process.pid, pipe)
        self._process = process

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.close()


def spawn() -> Worker:
    """A worker with no server and no GPU. It starts at once, since it imports only what its tasks need."""
    if getattr(sys, "frozen", False):
        raise Failure("this program's executable is not Python")
    mine, theirs = connection.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORK_ALONE, str(Path(__file__).parents[1])],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **ONE_THREAD, **_NO_GPU, "PYTHONPATH": _python_path()},
            process_group=0,  # Ctrl-C is for the user's process to answer
        )
    return _Spawned(process, mine)


class Sandbox:
    def __init__(self, imports: Sequence[str], environment: Mapping[str, str]) -> None:
        """Starts the server, without waiting for it."""
        if not hasattr(os, "fork"):
            raise Failure("this system cannot fork worker processes")
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="gemmery-"))  # for what killed workers leave behind
            self._control, theirs = socket.socketpair()
            paths = _python_path()
            with theirs, (self._folder / "errors").open("wb") as errors:
                self._server = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SERVE, str(self._folder), *imports],
                    stdin=theirs.fileno(),
                    stdout=errors,
                    stderr=errors,
                    env={**os.environ, **environment, "PYTHONPATH": paths, "TMPDIR": str(self._folder)},
                    start_new_session=True,  # Ctrl-C is for the user's process to answer
                )
        except OSError as error:
            raise Failure(f"no worker process could start: {cause(error)}") from None

    @property
    def alive(self) -> bool:
        return self._server.poll() is None

    def fork(self) -> Worker:
        mine, theirs = connection.Pipe()
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            if pid := self._control.recv(8, socket.MSG_WAITALL):
                return Worker(int.from_bytes(pid), mine)
        last_error = (self._folder / "errors").read_text(errors="replace").strip().rpartition("\n")[2]
        raise Failure(f"no worker process could start: {cause(last_error)}")

    def close(self) -> None:
        if self.alive:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
        self._control.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _work(pipe: connection.Connection) -> None:
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {cause(error)}", None))


def work_alone() -> None:
    _work(connection.Connection(0))


def serve() -> None:
    control, (folder, *imports) = socket.socket(fileno=os.dup(0)), sys.argv[1:]
    for name in imports:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    try:
        while handles := socket.recv_fds(control, 1, 1)[1]:
            if not (pid := os.fork()):
                try:
                    control.close()
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a compiler waits for its own children
                    _work(connection.Connection(handles[0]))
                finally:
                    os._exit(0)
            os.close(handles[0])
            control.sendall(pid.to_bytes(8))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
