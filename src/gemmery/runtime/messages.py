"""Text that is safe to print on a terminal, and to put in a report that its owner shares."""

import os
import re
from pathlib import Path

# Control characters, halves of surrogate pairs, and what breaks a line or turns its direction.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ABSOLUTE_FOLDER = re.compile(r"""(?<![^\s'"=(\[])/(?:[^\s/'"]+/)+""")


def printable(text: object) -> str:
    """On one line, with what a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def without_home(text: str) -> str:
    """With `~` for the home folder, whose name is usually the user's."""
    home = os.path.expanduser("~")  # noqa: PTH111  (Path's raises if there is none)
    return re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text) if len(home) > 1 else text


def file_name(path: str | os.PathLike[str]) -> str:
    """As given if it lies below the working folder, and else only its last part."""
    given = Path(without_home(os.fspath(path)))
    outside = given.is_absolute() or not {"..", "~"}.isdisjoint(given.parts)
    return printable(given.name if outside else os.fspath(path))


def cause(error: object, most: int = 300) -> str:
    """Another library's error on one line, without absolute paths. The middle of a long one is cut."""
    line = printable(_ABSOLUTE_FOLDER.sub("", without_home(" ".join(str(error).split()))))
    return line if len(line) <= most else f"{line[: most // 2]}…{line[-(most // 2) + 1 :]}"
