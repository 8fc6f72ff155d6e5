"""How a search chooses, and when it stops."""

import math
import os
from dataclasses import dataclass

ALGORITHMS = ("model", "mcts", "bound", "random", "exhaustive")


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

        timeout, most = self.timeout, self.max_evaluations
        distance, log = self.distance_to_best, self.event_log
        is_count = most is None or (type(most) is int and most > 0)
        is_percentage = distance is None or (type(distance) in (int, float) and 0 <= distance < math.inf)
        require("algorithm", self.algorithm in ALGORITHMS, f"one of {', '.join(ALGORITHMS)}")
        require("timeout", type(timeout) in (int, float) and timeout > 0, "a positive number of seconds")
        require("max_evaluations", is_count, "a positive whole number")
        require("distance_to_best", is_percentage, "a percentage, 0 or more")
        require("event_log", log is None or (isinstance(log, (str, os.PathLike)) and log != ""), "a path")
