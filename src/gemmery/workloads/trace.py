"""Traces of PyTorch's profiler, in Chrome's format.

One GEMM shows as several nested events: `linear` holds `matmul`, which holds `mm`. So the events of
GEMMs are kept, a few numbers for each, and their nesting is worked out at the end.
"""

import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gemmery.ops.product import Product, Skip
from gemmery.workloads import aten
from gemmery.workloads.spellings import dtype_named
from gemmery.workloads.text import Budget
from gemmery.workloads.timeline import Timeline
from gemmery.workloads.workload import Workload, check_variety

_MOST_NUMBERS = 1 << 25  # that are kept, 2 to 5 for an event: some 10 million events, from a 10 GB trace
_NAMES = {f"aten::{name}" for name in aten.PRODUCTS}
_WRAPPERS = ("aten::linear", "aten::matmul")  # these count only if no GEMM shows inside them
_OPERATORS = ("cpu_op", "operator", "")  # the categories of an operator's event
_FIELDS = ("input type", "input dims", "input strides", "concrete inputs")  # their case has changed over time
_NOT_TENSORS = ("", "scalar", "scalarlist", "genericlist")
_SCALAR_TYPES = {"5": "float16", "6": "float32", "15": "bfloat16"}  # by their places in c10::ScalarType

Call = tuple[str, tuple[Product, ...] | str]  # an operator, and its GEMMs or why it has none


# The `args` of an event that is no GEMM, where they follow its name.
_IDLE = re.compile(
    rf'("name": "(?!(?:{"|".join(_NAMES)})")[^"\\]*+",[^{{}}]*+(?<="args": )\{{)([^{{}}]*+)(?=\}})'
)


def without_idle_arguments(text: str) -> str:
    """They are most of a trace, and parsing them would double the time. Their line ends stay."""

    def trimmed(found: re.Match[str]) -> str:
        start, args = found.groups()
        may_end_in_string = args.count('"') % 2 or "\\" in args
        return found[0] if may_end_in_string or '"correlation"' in args else start + "\n" * args.count("\n")

    return _IDLE.sub(trimmed, text)


def _numbers(values: Iterable[Any]) -> tuple[int, ...]:
    """A tool that has rewritten the trace may spell 8 as 8.0."""
    return tuple(x if type(x) is int else int(str(x).removesuffix(".0")) for x in values)


def _argument(name: str, kind: str, shape: list[Any], strides: list[int] | None, value: str) -> Any:
    if kind == "tensorlist":
        return [aten.Operand("", _numbers(x), None) for x in shape]
    if kind not in _NOT_TENSORS:
        known = strides and len(strides) == len(shape)
        return aten.Operand(dtype_named(kind), _numbers(shape), _numbers(strides or ()) if known else None)
    if name == "out_dtype":
        return _SCALAR_TYPES.get(str(value))
    if name == "recipe_b":
        return [int(x) for x in re.findall(r"\d+", str(value))] or None
    try:
        return float({"True": 1, "False": 0}.get(value, value))
    except ValueError:
        return None


def _argument_names(name: str, kinds: list[str]) -> list[str]:
    """An event does not name its overload, so that goes by where the tensors stand."""
    overloads = aten.signatures(name)
    if not overloads:
        raise Skip(f"this PyTorch has no aten::{name}, so its arguments are not known")

    def fits(overload: list[tuple[str, bool]]) -> bool:
        pairs = zip(overload, kinds, strict=False)
        agree = all(tensor == (kind not in _NOT_TENSORS) for (_, tensor), kind in pairs if kind)
        return agree and len(overload) == len(kinds)

    return [argument for argument, _ in next(filter(fits, overloads), overloads[0])]


def _products(name: str, kinds: Any, shapes: Any, strides: Any, values: Any) -> list[Product]:
    kinds, shapes = [kind.lower() for kind in kinds or ()], shapes or ()
    names = _argument_names(name, kinds)
    columns = (names, kinds, shapes, strides or [None] * len(shapes), values or [""] * len(shapes))
    return aten.products(name, aten.named(name, names, list(map(_argument, *columns))))


def _call(name: str, fields: list[Any]) -> Call:
    try:
        if name.startswith("gemmery::"):
            raise Skip("a trace does not describe gemmery's own calls; use gemmery.record")
        if name not in _NAMES:
            raise aten.hidden_in(name)
        return name, tuple(_products(name.removeprefix("aten::"), *fields))
    except Skip as reason:
        return name, str(reason)
    except (AttributeError, KeyError, TypeError, ValueError):
        return name, "its arguments are not as PyTorch writes them"


def _distinct(spans: np.ndarray) -> Iterator[tuple[list[float], int]]:
    """The rows in order, each with the number of its copies."""
    rows = (spans[i].tolist() for i in np.lexsort(spans.T[::-1]))
    return ((row, sum(1 for _ in copies)) for row, copies in itertools.groupby(rows))


def _holds(outer: list[float], inner: list[float]) -> bool:
    if outer[0] != inner[0] or (outer[3] and outer[1:3] == inner[1:3]):
        return False
    # By its middle, since times are rounded.
    return (inner[1] - inner[2]) / 2 < -outer[2] or outer[1:3] == inner[1:3]


def _counted(spans: np.ndarray, names: list[str]) -> Iterator[tuple[list[float], int]]:
    """The spans that did the work, with their counts. Each is (thread, start, -end, is a leaf, call)."""
    counted = None
    rows, later = itertools.tee(_distinct(spans))
    for (span, copies), following in itertools.zip_longest(rows, itertools.islice(later, 1, None)):
        if counted and _holds(counted, span):  # such as the `addmm_` for each matrix of a `bmm`
            continue
        # Autocast and tensor subclasses call the same operator again, on the operands that really run.
        if following and _holds(span, inner := following[0]):
            again = names[int(span[4])] == names[int(inner[4])]
            if again or not span[3]:
                continue
        counted = span
        yield span, copies


def _hiding(opaque: np.ndarray, products: np.ndarray, names: list[str]) -> Iterator[tuple[list[float], int]]:
    """The outermost opaque operators with no GEMM inside. An MoE layer may show only its router's."""
    middles = {
        thread: np.sort((rows[:, 1] - rows[:, 2]) / 2)
        for thread in np.unique(opaque[:, 0]).tolist()
        for rows in [products[products[:, 0] == thread]]
    }
    counted = None
    for span, copies in _distinct(opaque):
        if counted and _holds(counted, span):
            continue
        first, last = middles[span[0]].searchsorted((span[1], -span[2]))
        if first == last or re.search("moe|expert", names[int(span[4])], re.IGNORECASE):
            counted = span
            yield span, copies


def read(events: Iterable[Any], workload: Workload) -> None:
    products, opaque, timeline = array("d"), array("d"), Timeline()
    calls: dict[Call, int] = {}
    recent: dict[str, int] = {}  # calls by their events' text
    budget = Budget()

    def index_of(call: Call) -> int:
        if call not in calls:
            budget.spend(call)
            check_variety(len(calls) // 3)  # `linear`, `matmul` and `mm` may be one GEMM
        return calls.setdefault(call, len(calls))

    for event in events:
        if len(products) + len(opaque) + timeline.numbers > _MOST_NUMBERS:
            raise ValueError("the trace has too many GEMMs and kernels to hold in memory; record fewer steps")
        name = event.get("name") if type(event) is dict else None
        if name:
            workload.kind = "PyTorch trace"
        if type(name) is not str or event.get("ph") == "E":
            continue
        name = name[:1000]  # it may be kept
        category, args = str(event.get("cat", "")).lower(), event.get("args")
        args = args if type(args) is dict else {}
        try:
            start_us = float(event.get("ts", 0))
            end_us = start_us + float(event.get("dur", 0))
        except (TypeError, ValueError, OverflowError):
            start_us = end_us = math.nan
        if not math.isfinite(end_us):
            if name in _NAMES:
                workload.skip("its times are not numbers")
            continue
        thread = timeline.thread(event.get("pid"), event.get("tid"))
        if category in _OPERATORS:
            timeline.add_operator(thread, start_us, end_us)
        else:
            timeline.add_other(category, thread, start_us, end_us, args.get("correlation"))
        if name in _NAMES:
            lowered = {key.lower(): value for key, value in args.items()}
            fields = [lowered.get(key) for key in _FIELDS]
            text = f"{name}{fields}"
            index = recent[text] if text in recent else index_of(_call(name, fields))
            if len(text) < 4096:
                recent = recent if len(recent) < 4096 else {}
                recent[text] = index
            products.extend((thread, start_us, -end_us, name not in _WRAPPERS, index))
        elif category in _OPERATORS and (name.startswith("gemmery::") or aten.hides_products(name)):
            opaque.extend((thread, start_us, -end_us, False, index_of(_call(name, []))))

    names = [name for name, _ in calls]
    shown, hidden = (np.frombuffer(spans).reshape(-1, 5) for spans in (products, opaque))
    counts, spans = [0] * len(calls), [array("d") for _ in calls]
    for span, copies in itertools.chain(_counted(shown, names), _hiding(hidden, shown, names)):
        counts[int(span[4])] += copies
        spans[int(span[4])].extend((span[0], span[1], -span[2]))
    for (_, found), count, own in zip(calls, counts, spans, strict=True):
        if not count:
            continue
        if isinstance(found, str):
            workload.skip(found, count=count, time=timeline.share(np.frombuffer(own).reshape(-1, 3)))
        else:
            workload.add_call(found, count)
