"""The kernel cache: compiled code, filed under a hash of everything that went into it.

An entry is a version line, the SHA-256 of its content, and the content. It is written under a
temporary name and then renamed, so that other processes see all of it or none. An entry that is
damaged or of another version is compiled again, and a folder that cannot be written costs only time.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from gemmery.runtime import files

_VERSION = b"gemmery kernel 1\n"
_IN_MEMORY = "memory"  # in place of a folder, for an entry that is not written
_locks: dict[str, threading.Lock] = {}
_entries: dict[str, bytes] = {}
_thread = threading.local()
if hasattr(os, "register_at_fork"):  # a child has none of the threads that held them
    os.register_at_fork(after_in_child=_locks.clear)


def folder() -> Path:
    # The XDG specification has a relative path ignored.
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".cache") / "gemmery" / "kernels"


class Missing(Exception):
    """A miss in the background thread, which hands the compilation to a worker process."""

    def __init__(self, key: str, make: Callable[[], bytes]) -> None:
        self.key, self.make = key, make


def raise_misses_in_this_thread() -> None:
    _thread.raises = True


def lock_of(key: str) -> threading.Lock:
    """Whoever is making the entry holds this."""
    return _locks.setdefault(key, threading.Lock())


def fetch(
    inputs: tuple[object, ...], make: Callable[[], bytes], on_disk: bool = True, kind: str = "kernels"
) -> bytes:
    """What `make` returns, which must depend only on `inputs`. It may run in another process.

    Each kind of entry has a folder of that name.
    """
    key = f"{kind if on_disk else _IN_MEMORY}/{hashlib.sha256(repr(inputs).encode()).hexdigest()}"
    if not _load(key):
        if getattr(_thread, "raises", False):
            raise Missing(key, make)
        with lock_of(key):
            if not _load(key):
                put(key, make())
    return _entries[key]


def put(key: str, content: bytes) -> None:
    if not key.startswith(_IN_MEMORY):
        _write(key, content)
    _entries[key] = content


def _load(key: str) -> bool:
    if key not in _entries and (content := _read(key)) is not None:
        _entries[key] = content
    return key in _entries


def _header(content: bytes) -> bytes:
    return _VERSION + hashlib.sha256(content).digest()


def _read(key: str) -> bytes | None:
    try:
        entry = (folder().parent / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    content = entry[len(_header(b"")) :]
    return content if entry.startswith(_header(content)) else None


def _write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (file := folder().parent / key).parent.mkdir(parents=True, exist_ok=True)
        files.replace(file, _header(content) + content)
