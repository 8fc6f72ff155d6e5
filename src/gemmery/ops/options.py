"""Settings that hold for a block of code, in one thread and in the backward passes that it starts."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gemmery.planner import Plan, ranges
from gemmery.runtime import device, interpreter, torch_private
from gemmery.values.dtypes import PRECISIONS
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

BACKENDS = ("auto", "own", "vendor")


class Options(NamedTuple):
    backend: str
    precision: str | None = None
    batch_invariant: bool = False
    # Takes the planner's place, so that benchmarks and tests can run a plan of their choice.
    planner: Callable[[Problem, Gpu | None], Plan] | None = None

    @property
    def by_default(self) -> bool:
        """Whether nothing has been asked for that PyTorch's own kernels would not honour."""
        return self == ("auto", None, False, None)

    def plan(self, problem: Problem, gpu: Gpu | None, rival: bool = True) -> Plan:
        if self.planner:
            return self.planner(problem, gpu)
        return ranges.choose(problem, gpu, self.backend, rival)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"unknown {name} {value!r}; use one of {', '.join(choices)}")


_DEFAULTS = Options(os.environ.get("GEMMERY_BACKEND", "").strip().lower() or "auto")
if _DEFAULTS.backend == "own" and not device.present():
    interpreter.switch_on()  # now, before anything else imports Triton

_get, _put = torch_private.inherited_local("gemmery.options")
entered: set["Using"] = set()  # by any thread
last_change = object()  # a new one whenever any thread's options change


def _set(options: Options | None) -> None:
    global last_change
    _put(options)
    last_change = object()


def current_options() -> Options:
    return (entered and _get()) or _DEFAULTS


def default_options() -> Options:
    """Those outside every `options` block."""
    return _DEFAULTS


def set_default_precision(precision: str | None) -> None:
    """For every thread of the process."""
    global _DEFAULTS, last_change
    check_choice("precision", precision, PRECISIONS)
    _DEFAULTS, last_change = _DEFAULTS._replace(precision=precision), object()


class Using:
    """A block of code under these options. It costs less than `overridden`."""

    __slots__ = ("_before", "_options")

    def __init__(self, options: Options) -> None:
        self._options = options

    def __enter__(self) -> None:
        self._before = _get()
        entered.add(self)
        _set(self._options)

    def __exit__(self, *_: object) -> None:
        entered.discard(self)
        _set(self._before)


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    with Using(current_options()._replace(**changes)):
        yield


open_blocks = ""  # what any thread's `options` blocks ask for, in a form that compiled code can guard on
_open: Counter[str] = Counter()
_open_lock = threading.Lock()


def _count_block(text: str, change: int) -> None:
    global open_blocks, _open
    with _open_lock:
        _open[text] += change
        _open = +_open
        open_blocks = " ".join(sorted(_open))


@contextlib.contextmanager
def _block(changes: dict[str, Any]) -> Iterator[None]:
    with overridden(**changes):
        _count_block(text := repr(current_options()), 1)
        try:
            yield
        finally:
            _count_block(text, -1)


def options(
    *, backend: str | None = None, precision: str | None = None, batch_invariant: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    """Changes how this thread's GEMMs run inside a `with` block. None leaves a setting as it is.

    Args:
        backend: "auto" takes the faster of gemmery's kernels and PyTorch's, "own" and "vendor" always one.
        precision: "ieee", "bf16x6", "fp16x3" or "tf32" for float32 and complex64, or "ozaki" for float64 and
            complex128. GEMMs in other dtypes are not affected.
        batch_invariant: makes a row's result independent of the other rows and of their number.

    Example:
        >>> with gemmery.options(precision="fp16x3"):
        ...     c = gemmery.matmul(torch.randn(64, 32), torch.randn(32, 16))
    """
    check_choice("backend", backend, BACKENDS)
    check_choice("precision", precision, PRECISIONS)
    if batch_invariant not in (None, False, True):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    given = {"backend": backend, "precision": precision, "batch_invariant": batch_invariant}
    return _block({name: value for name, value in given.items() if value is not None})
