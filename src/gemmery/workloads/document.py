"""A JSON document, streamed through ijson within limits on its nesting and on how much of it is held."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import ijson

from gemmery.workloads.text import MOST_CHARACTERS, Text, too_long

MOST_DEPTH = 100
MOST_VALUES = 1_000_000  # held at once; in Python each takes up to 200 bytes
# Beyond strict JSON, traces have commas that end a list and control characters in their strings, and
# Python writes NaN and Infinity.
_CLOSING_COMMA = re.compile(r",\s*+[\]}]")
_STRING_OR_LAXITY = re.compile(r'"(?:[^"\\]|\\.)*+"|NaN|Infinity|,(?=\s*[\]}])', re.DOTALL)
_STRICT = {"NaN": "null", "Infinity": "1e999", ",": ""}
_STARTS = ("start_map", "start_array")
_BLANKS = bytes(32 if byte < 32 and byte != 10 else byte for byte in range(256))


def _strict(chunks: Iterator[str], trim: Callable[[str], str]) -> Iterator[bytes]:
    rest = ""
    for chunk in itertools.chain(chunks, [None]):
        text = rest + (chunk or "")
        # Cut after a key, so that no piece starts inside a string or a word.
        at = text.rfind('":')
        cut = at + 2 if at >= 0 and chunk is not None else len(text)
        text, rest = trim(text[:cut]), text[cut:]
        if "NaN" in text or "Infinity" in text or _CLOSING_COMMA.search(text):
            text = _STRING_OR_LAXITY.sub(lambda found: _STRICT.get(found[0], found[0]), text)
        yield text.encode().translate(_BLANKS)


class Document:
    """`kind` is that of the value that comes next: one of ijson's events, such as "start_map"."""

    def __init__(self, text: Text, start: int = 0, trim: Callable[[str], str] = str) -> None:
        """`trim` may cut from each piece of the text what the reader has no use for."""
        self._trim = trim
        self._line = 1 + text.head.count("\n", 0, start)
        self._held_bytes = self._held_values = 0  # of what has been read, except earlier `items`
        self._pieces = self._lines(itertools.chain([next(text.chunks)[start:]], text.chunks))
        self._events = ijson.basic_parse(self, multiple_values=True)
        self._ended = False
        self.kind, self._scalar = "", None

    def _lines(self, chunks: Iterator[str]) -> Iterator[bytes]:
        """ijson's errors name no place, so it gets one line at a time."""
        for piece in _strict(chunks, self._trim):
            self._held_bytes += len(piece)
            *lines, rest = piece.split(b"\n")
            for line in lines:
                yield line or b" "
                self._line += 1
            if rest:
                yield rest
            if self._held_bytes > MOST_CHARACTERS:
                raise too_long(self._line, "a JSON value")
        self._ended = True

    def read(self, size: int) -> bytes:
        return next(self._pieces, b"") if size else b""

    def error(self, message: str) -> ValueError:
        return ValueError(f"line {self._line}: {message}")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Read the document's one value in this block. Other text may follow it, but no other document."""
        try:
            self._advance()
            yield
        except ijson.JSONError as error:
            if self._ended:
                raise self.error("the JSON ends early; was the file cut short?") from None
            cause = re.search(r"error: (.*?)\.?(?:\n|\\n|$)", str(error))
            raise self.error(f"bad JSON: {cause[1] if cause else error}") from None
        with contextlib.suppress(ijson.JSONError, StopIteration):
            if self._advance() in _STARTS:
                raise self.error("a second JSON document starts here; give each its own file")

    def _advance(self) -> str:
        self.kind, self._scalar = next(self._events)
        return self.kind

    def value(self) -> Any:
        return self._built(self.kind, 1) if self.kind in _STARTS else self._scalar

    def _built(self, start: str, depth: int) -> Any:
        """As ijson's ObjectBuilder, which is several times slower and has no limit."""
        if depth > MOST_DEPTH:
            raise self.error(f"the JSON is nested more than {MOST_DEPTH} deep, which is the limit")
        events = self._events
        if start == "start_map":
            members: dict[str, Any] = {}
            for _, key in events:
                if key is None:
                    return members
                self._hold()
                kind, value = next(events)
                members[key] = value if value is not None or kind == "null" else self._built(kind, depth + 1)
        items: list[Any] = []
        for kind, value in events:
            if kind == "end_array":
                break
            self._hold()
            items.append(value if value is not None or kind == "null" else self._built(kind, depth + 1))
        return items

    def _hold(self) -> None:
        self._held_values += 1
        if self._held_values > MOST_VALUES:
            raise self.error(f"a JSON value has more than {MOST_VALUES:,} parts, which is the limit")

    def items(self) -> Iterator[Any]:
        """Of the array that comes next, one at a time. The caller must not keep them."""
        before = self._held_bytes, self._held_values
        for kind, value in self._events:
            self._held_bytes, self._held_values = before
            if kind == "end_array":
                return
            yield self._built(kind, 1) if kind in _STARTS else value

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each key's value."""
        while self._advance() != "end_map":
            key = str(self._scalar)
            self._advance()
            yield key
