"""Files that users ask for. Each appears whole or not at all, and a failure is a ValueError that names it."""

import contextlib
import csv
import io
import json
import math
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from gemmery.runtime.messages import printable

File = str | os.PathLike[str]

_DRAFT = ".gemmery-"
_DRAFT_NAME = re.compile(r"\.gemmery-([0-9a-f]{8}-)?[0-9a-f]{16}")
_ABANDONED_S = 600  # no write takes this long
_LOCK_TIMEOUT_S = 300


def _cannot(verb: str, path: File, why: object) -> ValueError:
    return ValueError(printable(f"cannot {verb} {path}: {why}"))


def check_writable(path: File) -> None:
    """Call this before long work, so that a mistyped name does not cost its result."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):  # noqa: PTH112  (Path's own raises on a name that is too long)
        raise _cannot("write", path, "it is a folder")
    if not os.path.isdir(target.parent):  # noqa: PTH112
        raise _cannot("write", path, f"there is no folder {Path(path).parent}")
    if not _is_stream(path) and not os.access(target.parent, os.W_OK):
        raise _cannot("write", path, "its folder is read-only")


def _identity(path: File) -> object:
    """The same for every spelling of a file's path and every link to it, whether or not it exists yet."""
    target = Path(os.path.realpath(path))
    try:
        stat = target.stat()
    except OSError:
        return target
    return stat.st_dev, stat.st_ino


def check_distinct(outputs: Iterable[File], inputs: Iterable[File]) -> None:
    """Raises if writing one of the outputs would overwrite an input or another output."""
    taken = {_identity(path): f"{path}, which gemmery reads" for path in inputs}
    for path in (path for path in outputs if not _is_stream(path)):
        if (identity := _identity(path)) in taken:
            raise _cannot("write", path, f"that would overwrite {taken[identity]}; use different files")
        taken[identity] = f"{path}, which is another output"


def _is_stream(path: File) -> bool:
    """Such as /dev/stdout or a pipe, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113


def _draft_prefix(target: Path) -> str:
    return f"{_DRAFT}{zlib.crc32(os.fsencode(target.name)):08x}-"


def _remove_drafts(folder: Path, prefix: str, least_age_s: float) -> None:
    """Deletes the temporary files that killed writers have left."""
    for draft in folder.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if _DRAFT_NAME.fullmatch(draft.name) and time.time() - draft.stat().st_mtime >= least_age_s:
                draft.unlink()


def replace(target: Path, content: bytes) -> None:
    """Writes a temporary file and renames it, so that readers see all of it or none. Raises OSError."""
    _remove_drafts(target.parent, _DRAFT, _ABANDONED_S)
    draft = target.with_name(_draft_prefix(target) + secrets.token_hex(8))
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming(path: File, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot(verb, path, error.strerror or error) from None


@contextlib.contextmanager
def reading_json(path: File) -> Iterator[TextIO]:
    """Opens a file in any of JSON's encodings. Windows shells write UTF-16."""
    with _naming(path, "read"), Path(path).open("rb") as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace")


def read_text(path: File, most_characters: int) -> str:
    with reading_json(path) as file:
        text = file.read(most_characters + 1)
    if len(text) > most_characters:
        raise _cannot("read", path, f"it is too large; the limit is {most_characters >> 20} MiB")
    return text


def make_folder(path: Path) -> Path:
    with _naming(path, "make the folder"):
        path.mkdir(parents=True, exist_ok=True)
    return path


def write(path: File, content: str | bytes) -> None:
    """Text is written as UTF-8, with its line ends as they are."""
    check_writable(path)
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with _naming(path):
        if _is_stream(path):
            Path(path).write_bytes(data)
        else:
            replace(Path(os.path.realpath(path)), data)  # a link stays a link


def locked(target: Path) -> contextlib.AbstractContextManager[object]:
    """Keeps out other processes that lock this file. Raises OSError.

    The lock is an empty file beside it, which stays: if it were removed, two processes could each hold one.
    """
    from filelock import FileLock

    return FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_TIMEOUT_S)


@contextlib.contextmanager
def updating(path: File) -> Iterator[None]:
    """For reading a file and writing it again, without losing what another process writes meanwhile."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    with _naming(path), contextlib.nullcontext() if _is_stream(path) else locked(target):
        _remove_drafts(target.parent, _draft_prefix(target), -math.inf)
        yield


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()
