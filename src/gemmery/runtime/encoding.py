"""A launch list as the words that `_native.c` reads. This needs no PyTorch, so a worker may do it."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from gemmery.values.launches import (
    Address,
    Counter,
    CudaStep,
    Rows,
    Scalar,
    Step,
    Steps,
    TensorMap,
    Workspace,
    laid_out,
    lay_out,
)
from gemmery.values.space import round_up


class Encoded:
    """The structs `Step`, `Map` and `Patch`, and by position the words that are yet to be filled in."""

    def __init__(self, steps: Sequence[CudaStep]) -> None:
        self.words, self.parameters = array("q"), b""
        self.kernels: dict[int, tuple[Any, str]] = {}  # each with its source and name
        self.roles: dict[int, Any] = {}  # `Workspace` stands for the one allocation that holds them all
        self.rows: dict[int, Callable[[int], int]] = {}  # from the number of missing rows
        self.counter: Callable[[int], int] | None = None
        self.scalars = self.most_parameters = self.most_parameter_bytes = 0
        offsets, self.workspace_bytes = lay_out(steps)
        for step in steps:
            self.kernels[len(self.words)] = step.source, step.name
            for word in self._words_of(step):
                self._append(word, offsets)

    def as_json(self, lengths: int, sources: list[Any]) -> dict[str, Any]:
        """For up to this many values of M. Its kernels' sources are among these."""
        return vars(self) | {
            "words": self.words.tolist(),
            "parameters": self.parameters.hex(),
            "kernels": [(at, sources.index(source), name) for at, (source, name) in self.kernels.items()],
            "roles": [(at, None if role is Workspace else role) for at, role in self.roles.items()],
            "rows": [(at, _shortened([int(x(i)) for i in range(lengths)])) for at, x in self.rows.items()],
            "counter": self.counter is not None,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], sources: list[Any], counter: Callable[[int], int]) -> "Encoded":
        vars(self := cls.__new__(cls)).update(
            data,
            words=array("q", data["words"]),
            parameters=bytes.fromhex(data["parameters"]),
            kernels={at: (sources[index], name) for at, index, name in data["kernels"]},
            roles={at: Workspace if role is None else role for at, role in data["roles"]},
            rows={at: (x if type(x) is list else range(*x["range"])).__getitem__ for at, x in data["rows"]},
            counter=counter if data["counter"] else None,
        )
        return self

    def _append(self, word: Any, offsets: dict[Workspace, int]) -> None:
        if isinstance(word, Address):  # it takes two
            self.roles[len(self.words)] = Workspace if word.buffer in offsets else word.buffer
            self.words.extend((0, word.offset_bytes + offsets.get(word.buffer, 0)))
            return
        if isinstance(word, Rows):
            self.rows[len(self.words)] = word.without
        self.words.append(word)

    def _words_of(self, step: CudaStep) -> list[Any]:
        from gemmery.runtime import driver  # only a CUDA machine has it

        (data, offsets), maps, patches = laid_out(x.data for x in step.parameters), [], list[Any]()
        for at, x in step.patches:
            if isinstance(x, TensorMap):
                layout = int(driver.element_type(x)), *x.shape, *x.strides_bytes, *x.box, x.clears_bit_85
                maps.append((at, x.address, *layout, -1))
            elif isinstance(x, Address):
                patches.append((at, ord("P"), x))
            elif isinstance(x, Scalar):
                patches.append((at, ord(x.code), x.position, 0))
                self.scalars = max(self.scalars, x.position + 1)
            elif isinstance(x, Rows):
                patches.append((at, ord("i"), 0, x))
            elif isinstance(x, Counter):
                patches.append((at, ord("c"), 0, 0))
                self.counter = x.for_stream
        words = [0, *step.grid, step.threads, step.shared_bytes, *step.cluster, step.overlaps]
        words += len(self.parameters), len(data), len(offsets), len(maps), len(patches), *offsets
        self.parameters += data.ljust(round_up(len(data), 64), b"\0")
        self.most_parameters = max(self.most_parameters, len(offsets))
        self.most_parameter_bytes = max(self.most_parameter_bytes, len(data))
        return words + [word for each in maps + patches for word in each]


def encoded(steps: Steps) -> Encoded | None:
    """None for steps that Triton has yet to compile, or must launch."""
    own = [step for step in steps if isinstance(step, CudaStep)]
    return Encoded(own) if own and len(own) == len(steps) else None


def _shortened(values: list[int]) -> Any:
    """Most fall in equal steps, and a range is quicker to read than a list."""
    bounds = values[0], values[-1] - 1, values[:2][-1] - values[0] or -1
    return {"range": bounds} if values == list(range(*bounds)[: len(values) + 1]) else values


class Prebuilt(Sequence[Step]):
    """A list that is encoded already. Only what Python replays, as in a graph's capture, needs its steps."""

    def __init__(self, encoded: Encoded, build: Callable[[], Steps]) -> None:
        self.encoded, self._build = encoded, build

    @functools.cached_property
    def _steps(self) -> Steps:
        return self._build()

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)
