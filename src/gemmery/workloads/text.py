"""A file as text, however it was compressed and encoded, in bounded memory."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gemmery.runtime.messages import printable

Lines = Iterator[tuple[int, str]]  # each with its number

MOST_BYTES = 16 << 30  # after decompression
MOST_RATIO = 600  # traces compress some 20 times, one line repeated 250 times, and padding 1000 times
MOST_CHARACTERS = 16 << 20  # of one line, or of one JSON value
_CHUNK_BYTES = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]")
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"BZh9": "compressed with bzip2; unpack it",
}
_TOO_LARGE = f"it holds more than {MOST_BYTES >> 30} GiB, which is the limit"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """For bytes that are not valid Unicode. Excel saves CSV in this code page."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("gemmery-cp1252", _as_windows_1252)


def _unpacked(file: io.BufferedReader) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size > MOST_BYTES:
        raise ValueError(_TOO_LARGE)
    zipped = file.peek(2).startswith(b"\x1f\x8b")
    stream, total = gzip.GzipFile(fileobj=file) if zipped else file, 0
    while chunk := stream.read(_CHUNK_BYTES):
        total += len(chunk)
        if total > MOST_BYTES:
            raise ValueError(_TOO_LARGE)
        if zipped and file.seekable() and total > 8 * _CHUNK_BYTES + MOST_RATIO * file.tell():
            raise ValueError(f"it unpacks to more than {MOST_RATIO} times its size; unpack it first")
        yield chunk


def _decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    """Every line ends in a plain newline."""
    head = next(chunks, b"")
    for mark, what in _ARCHIVES.items():
        if head.startswith(mark):
            raise ValueError(f"it is {what}")
    codec = codecs.getincrementaldecoder(json.detect_encoding(head))
    decoder = io.IncrementalNewlineDecoder(codec("gemmery-cp1252"), translate=True)
    text = decoder.decode(head)
    if 20 * len(_CONTROL.findall(text, 0, 4096)) > len(text[:4096]):
        raise ValueError("it is not text")
    yield text
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], name: str | None = None) -> Iterator["Text"]:
    """Whatever is wrong with the file leaves this block as a ValueError that names it."""
    name = printable(name or os.fspath(path))
    try:
        with Path(path).open("rb") as file:
            yield Text(_decoded(_unpacked(file)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise ValueError(f"{name}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {printable(error)}") from None


def too_long(line: int, what: str) -> ValueError:
    return ValueError(f"line {line}: {what} is longer than {MOST_CHARACTERS >> 20} MiB, which is the limit")


class Budget:
    """Limits the memory that a reader takes for the distinct entries of a file."""

    MOST_BYTES = 192 << 20

    def __init__(self) -> None:
        self._spent_bytes = 0

    def spend(self, entry: object) -> None:
        self._spent_bytes += 100 + sys.getsizeof(repr(entry))  # with its place in a dictionary
        if self._spent_bytes > self.MOST_BYTES:
            raise ValueError(
                f"its distinct entries take over {self.MOST_BYTES >> 20} MiB, which is the limit"
            )


class Text:
    """Read it once, as `chunks` or as `lines`. Its first chunk, `head`, may be looked at before."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.head = next(chunks)
        self.chunks = itertools.chain([self.head], chunks)

    def lines(self) -> Lines:
        """Those that are not empty, with their numbers and without a terminal's colours."""
        number, rest = 0, ""
        for chunk in itertools.chain(self.chunks, ["\n"]):
            parts = (rest + chunk).split("\n")
            if len(parts[0]) > MOST_CHARACTERS:
                raise too_long(number + 1, "the line")
            rest = parts.pop()
            for line in parts:
                number += 1
                if line:
                    yield number, _COLOUR.sub("", line) if "\x1b" in line else line
