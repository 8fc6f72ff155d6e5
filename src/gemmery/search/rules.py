"""How a search chooses, and when it stops."""

import difflib
import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

ALGORITHMS = ("model", "mcts", "bound", "random", "exhaustive")
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Rules:
    algorithm: str = "model"
    timeout: float = 10.0  # seconds
    max_evaluations: int | None = None
    distance_to_best: float | None = None  # percent
    event_log: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        def require(name: str, valid: bool, wanted: str) -> None:
            if not valid:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

        timeout, most, distance, log = (
            self.timeout,
            self.max_evaluations,
            self.distance_to_best,
            self.event_log,
        )
        require("algorithm", self.algorithm in ALGORITHMS, f"one of {', '.join(ALGORITHMS)}")
        require("timeout", type(timeout) in (int, float) and timeout > 0, "a positive number of seconds")
        require(
            "max_evaluations", most is None or (type(most) is int and most > 0), "a positive whole number"
        )
        require(
            "distance_to_best",
            distance is None or (type(distance) in (int, float) and 0 <= distance < float("inf")),
            "a percentage, 0 or more",
        )
        require("event_log", log is None or (isinstance(log, (str, os.PathLike)) and log != ""), "a path")


def read_settings(path: Path) -> dict[str, Any]:
    """The fields of `Rules` that a TOML file sets. A relative `event_log` starts from the file's folder."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError("it is too large to be a file of settings")
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        settings = tomllib.loads(content.decode("utf-16" if utf16 else "utf-8-sig"))
        known = [field.name for field in fields(Rules)]
        for key in (key for key in settings if key not in known):
            near = difflib.get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {near[0]!r}?" if near else f"use {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {advice}")
        if isinstance(settings.get("algorithm"), str):
            settings["algorithm"] = settings["algorithm"].lower()  # as the flag is
        Rules(**settings)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    if "event_log" in settings:
        settings["event_log"] = path.parent / Path(settings["event_log"]).expanduser()
    return settings
