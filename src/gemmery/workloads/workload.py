"""GEMMs with their counts, and an account of what was left out."""

import copy
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.families.lora import MOST_RANK
from gemmery.ops.product import Product, Skip, is_whole
from gemmery.planner import stored
from gemmery.runtime import files
from gemmery.runtime.files import File
from gemmery.runtime.messages import file_name, printable
from gemmery.values import dtypes
from gemmery.values.float8 import Cast
from gemmery.values.grouped import GroupedGemm
from gemmery.values.operand import Operand
from gemmery.values.problem import Problem

FORMAT, VERSION = "gemmery workload", 1
MOST_PRODUCTS = 250_000
ASSUMED_DTYPE = "bfloat16"
GROUPED = GroupedGemm.op
_MOST_REASONS, _MOST_NAMES = 20, 4


def brief(text: str, most: int = 160) -> str:
    """A file's text on one short line, without characters that a terminal would obey."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 2 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def check_variety(products: int) -> None:
    if products > MOST_PRODUCTS:
        raise ValueError(f"there are more than {MOST_PRODUCTS:,} different GEMMs, which is the limit")


def spread(product: Product, groups: int, axis: str = "m") -> list[Product]:
    """A GEMM whose size along `axis` is shared evenly among `groups`.

    A row's sizes are whole, so the groups that get one more are a second row. Empty groups are left out.
    """
    least, fuller = divmod(getattr(product, axis), groups or 1)
    shares: list[dict[str, Any]] = [
        {"batch": fuller, axis: least + 1},
        {"batch": groups - fuller, axis: least},
    ]
    found = [product._replace(kind=GROUPED, strides=None, **x) for x in shares if all(x.values())]
    if not found:
        raise Skip("the GEMM is empty")
    return found


def timing_note(product: Product, timed: Product) -> str | None:
    """What a reader of the times must know, if the GEMM is quantized or has block scales."""
    if timed.weights:
        return "PyTorch's time includes dequantizing any quantized weights. --dtype times plain ones."
    if timed == product:
        return None
    if product.weights:
        which = "Grouped GEMMs" if product.kind == GROUPED else "GEMMs"
        return f"{which} with {product.weights} weights are timed with unquantized ones in their place."
    return "GEMMs with such block scales are timed with row scales in their place."


def _adapter(
    inputs: Any, outputs: Any, rank: Any, activations: Any, weights: Any, mask: Any
) -> tuple[Any, ...]:
    sized = all(is_whole(x, 1) for x in (inputs, outputs, rank)) and rank <= MOST_RANK
    if not (
        sized
        and activations in dtypes.HALVES
        and weights in (*dtypes.HALVES, "float32")
        and mask in (None, "uint8")
    ):
        raise TypeError
    return inputs, outputs, rank, *(x and Operand(x, 0, 0, 1) for x in (activations, weights, mask))


class TimeShare(NamedTuple):
    """Of a trace's time."""

    fraction: float
    clock: str  # "GPU" or "host"


class Row(NamedTuple):
    product: Product
    calls: int
    name: str

    @property
    def flops(self) -> int:
        return self.calls * self.product.flops

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "count": self.calls, **self.product.as_json()}


class Workload:
    """`dtype`, if given, takes the place of every GEMM's own format."""

    def __init__(self, source: File, dtype: str | None = None) -> None:
        self.source, self.dtype = file_name(source), dtype
        self.files: list[Path] = []  # that it was read from
        self.kind = ""  # of the file, once it is known
        self.guess = False  # whether the rows rest on an assumption about a model's layers
        self.notes: list[str] = []
        self.skipped: Counter[str] = Counter()  # by reason
        # For `precompile`, a recording has what else needs a kernel: problems that no row can express, and
        # the fields of each LoRA `Adapter`.
        self.problems: dict[Problem, Problem] = {}  # one for each layer
        self.adapters: dict[tuple[Any, ...], None] = {}
        self.casts: dict[Cast, None] = {}  # to float8
        self._first_lines: dict[str, int | None] = {}
        self._time_shares: dict[str, TimeShare] = {}
        self._calls: Counter[Product] = Counter()
        self._names: dict[Product, list[str]] = {}

    def add(self, product: Product, calls: int = 1, name: str = "") -> None:
        """Raises Skip if gemmery has no such GEMM."""
        if self.dtype:
            product = product.unquantized()._replace(dtype=self.dtype, b_dtype=None, out_dtype=None)
        product = product.canonical()
        if not is_whole(calls, 1):
            raise Skip("its count is not a whole number above 0")
        self._calls[product] += calls
        check_variety(len(self._calls))
        if name := brief(name):
            names = self._names.setdefault(product, [])
            if name not in names and len(names) <= _MOST_NAMES:
                names.append(name if len(names) < _MOST_NAMES else "…")

    def add_call(self, products: Iterable[Product], count: int, line: int | None = None) -> None:
        """The GEMMs of one call. If gemmery has no such GEMM, the call is counted as skipped."""
        try:
            for product in products:
                self.add(product, count)
        except Skip as reason:
            self.skip(reason, line, count)

    def skip(
        self, reason: object, line: int | None = None, count: int = 1, time: TimeShare | None = None
    ) -> None:
        text = str(reason)
        text = text if text in self.skipped else brief(text)
        if text not in self.skipped and len(self.skipped) >= _MOST_REASONS:
            text = "other reasons"
        self.skipped[text] += count
        self._first_lines.setdefault(text, line)
        if time:
            before = self._time_shares[text].fraction if text in self._time_shares else 0
            self._time_shares[text] = time._replace(fraction=before + time.fraction)

    def note(self, text: str) -> None:
        if (text := printable(text)) not in self.notes:
            self.notes.append(text)

    def assumed_dtype(self) -> str:
        """For a GEMM whose source names no format."""
        if not self.dtype:
            self.note(f"Where no format is named, {ASSUMED_DTYPE} is assumed. --dtype chooses another.")
        return self.dtype or ASSUMED_DTYPE

    def timeable(self) -> "Workload":
        """Its GEMMs alone, with a stand-in and a note for each whose weights or scales no operation takes."""
        found = copy.copy(self)
        found.notes, found._calls, found._names = [*self.notes], Counter(), {}
        for product, calls, name in (row for row in self.rows if row.flops):
            found.add(product.stand_in(), calls, name)
            if note := timing_note(product, product.stand_in()):
                found.note(note)
        return found

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def rows(self) -> list[Row]:
        """The most arithmetic first."""
        rows = (Row(p, calls, ", ".join(self._names.get(p, ()))) for p, calls in self._calls.items())
        return sorted(rows, key=lambda row: (-row.flops, str(row.product)))

    @property
    def flops(self) -> int:
        return sum(calls * product.flops for product, calls in self._calls.items())

    @property
    def omissions(self) -> list[str]:
        """A sentence for each reason to skip."""

        def where(reason: str, count: int) -> str:
            if time := self._time_shares.get(reason):
                return f" ({time.fraction:.1%} of the {time.clock}'s time)"
            line = self._first_lines[reason]
            return "" if line is None else f" (line {line})" if count == 1 else f" (first at line {line})"

        return [
            f"Skipped {count:,}{where(reason, count)}: {reason}."
            for reason, count in self.skipped.most_common()
        ]

    def __repr__(self) -> str:
        return f"<Workload: {len(self)} GEMMs in {self._calls.total()} calls, from {self.source}>"

    def as_json(self) -> dict[str, Any]:
        flops = self.flops
        return {
            "format": FORMAT,
            "version": VERSION,
            "source": self.source,
            "kind": self.kind,
            "guess": self.guess,
            "flops": flops,
            "notes": self.notes,
            "skipped": [
                {"reason": reason, "count": count, "first_line": self._first_lines[reason]}
                | dict(zip(("time_share", "clock"), self._time_shares.get(reason, (None, None)), strict=True))
                for reason, count in self.skipped.most_common()
            ],
            "problems": [problem.as_json() for problem in self.problems.values()],
            "adapters": [[*each[:3], *(x and x.dtype for x in each[3:])] for each in self.adapters],
            "casts": [cast.as_json() for cast in self.casts],
            "rows": [row.as_json() | {"share": row.flops / (flops or 1)} for row in self.rows],
        }

    def check_outputs(self, *paths: File) -> None:
        """Raises if one would overwrite another, a file of this workload or stored plans."""
        files.check_distinct(paths, [*self.files, *stored.paths()])

    def save(self, path: File) -> None:
        """Writes the file that `gemmery workload` and `gemmery tune` read, with a line for each GEMM."""
        self.check_outputs(path)
        document = self.as_json()
        rows = ",\n".join(map(json.dumps, document.pop("rows")))
        files.write(path, f'{json.dumps(document)[:-1]}, "rows": [\n{rows}\n]}}\n')

    def load_rows(self, rows: Iterable[Any]) -> int | None:
        """Adds the rows that `save` wrote, one at a time. Returns the number of the first malformed one."""
        malformed = None
        for number, row in enumerate(rows, 1):
            try:
                self.add(Product.from_json(row), row["count"], row.get("name") or "")
            except Skip as reason:
                self.skip(reason)
            except (AttributeError, KeyError, IndexError, TypeError):
                malformed = malformed or number
        return malformed

    def load(self, document: dict[str, Any], malformed_row: int | None) -> None:
        """Adds the rest of what `save` wrote, which may follow the rows and says whether they are ours."""
        self.kind, self.guess = FORMAT, document.get("guess") is True
        if (version := document.get("version")) != VERSION:
            newer = is_whole(version, VERSION + 1)
            raise ValueError(
                f"its version is {brief(repr(version))}, and this gemmery reads version {VERSION}"
                + "; upgrade gemmery" * newer
            )
        if malformed_row:
            raise ValueError(f"row {malformed_row} needs a valid op, dtype, batch, m, n, k and count")
        try:
            for entry in document.get("skipped") or ():
                share = entry.get("time_share")
                time = None if share is None else TimeShare(float(share), brief(entry["clock"]))
                self.skip(entry["reason"], count=int(entry["count"]), time=time)
        except (AttributeError, KeyError, TypeError, OverflowError):
            raise ValueError("each entry of 'skipped' needs a reason and a count") from None
        try:
            self.problems |= {x: x for x in map(Problem.from_json, document.get("problems") or ())}
            self.adapters |= dict.fromkeys(_adapter(*each) for each in document.get("adapters") or ())
            self.casts |= dict.fromkeys(Cast.from_json(*each) for each in document.get("casts") or ())
        except TypeError:
            raise ValueError(
                "its 'problems', 'adapters' and 'casts' are not as a recording lists them"
            ) from None
