"""Tables of shapes, as people, spreadsheets and other tools write them."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from gemmery.ops.product import Product, Skip, kind_of
from gemmery.values import dtypes
from gemmery.values.activations import ACTIVATIONS
from gemmery.workloads.spellings import dtype_named
from gemmery.workloads.text import Lines
from gemmery.workloads.workload import Workload, brief

_LONGEST_ROW = 1 << 20  # characters
_SEPARATORS = ("\t", ";", ",", "|", " ")
_HEADINGS = {
    "m": "m",
    "n": "n",
    "k": "k",
    "shape": "shape mxnxk bxmxnxk",
    "batch": "batch b batchcount batchsize groups",
    "count": "count calls callcount occurrences frequency namecount",
    "dtype": "dtype datatype atype dtypeab",
    "b_dtype": "bdtype btype",
    "out_dtype": "outdtype outputdtype dtypeout",
    "q_dtype_a": "qdtypea",
    "q_dtype_w": "qdtypew",
    "strides_a": "stridea",
    "strides_b": "strideb",
    "scales": "scaleab",
    "layout": "layout",
    "transa": "transa transposea atranspose atransposed",
    "transb": "transb transposeb btranspose btransposed",
    "bias": "bias",
    "activation": "activation",
    "op": "op",
    "name": "name layer label",
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings.split()}
# The CUTLASS profiler's B is an operand, written as `f16:column`.
_CUTLASS_COLUMNS = {name: name for name in ("a", "b", "c", "d", "alpha", "beta", "operationkind")}
_YES, _NO = ("true", "yes", "y", "t", "x"), ("", "false", "no", "n", "f")
_BLANK = ("-", "none", "null", "nan", "na", "n/a")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_OPS = {"mm": "matmul", "bmm": "matmul", "addmm": "gemm", "baddbmm": "gemm", "_grouped_mm": "grouped_mm"}
_OTHERS = "--convention blas or fuser reads them as those do."
# How each tool means its letters and sizes.
CONVENTIONS = {
    "row-major": f"Layout letters are read as gemmery's: n is row-major, so nt is nn.Linear's. {_OTHERS}",
    "blas": "Sizes and layout letters are read as BLAS's, which are column-major: m and n have changed "
    "places, and TN is nn.Linear's, shown as nt.",
    "fuser": "Layout letters are read as Fuser's: T is row-major, so TN is nn.Linear's, shown as nt.",
}


def _clean(cell: str) -> str:
    """Without what word processors and spreadsheets add: wide digits, odd spaces, marks that force text."""
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return cell.strip().removeprefix("=").strip("\"'`* ")


def _records(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)


class Header(NamedTuple):
    separator: str
    headings: list[str]
    columns: list[str | None]

    @classmethod
    def of(cls, line: str) -> "Header | None":
        """If the line is a header."""
        if len(line) > 1 << 16 or not re.search("k|shape", _clean(line), re.IGNORECASE):
            return None
        for separator in _SEPARATORS:
            headings = [_clean(cell) for cell in next(_records(iter([line.lstrip("# ")]), separator))]
            words = [re.sub(r"^param:|\(.*|[\W_]", "", heading.lower()) for heading in headings]
            known = _COLUMNS | _CUTLASS_COLUMNS if "operationkind" in words else _COLUMNS
            columns = [known.get(word) for word in words]
            # Prose is words between spaces too, so there most of them must be headings.
            prose = separator == " " and 2 * columns.count(None) > len(columns)
            if ({"m", "n", "k"} <= {*columns} or "shape" in columns) and not prose:
                return cls(separator, headings, columns)
        return None

    @property
    def convention(self) -> str:
        """DeepBench's sheets and the results of AMD's benchmarks are column-major, like their commands."""
        marks = ("blas-gflops", "blaslt-gflops", "dense matrix multiplication")
        return "blas" if any(heading.lower().endswith(marks) for heading in self.headings) else "row-major"

    def is_replaced_by(self, cells: list[str], after_gap: bool) -> bool:
        """Whether a row heads a table of something else: it has three different words for m, n and k."""
        pairs = zip(self.columns, cells, strict=False)
        words = {cell.lower() for column, cell in pairs if column in ("m", "n", "k")}
        repeats_heading = not {*map(str.lower, cells)}.isdisjoint(x.lower() for x in self.headings if x)
        # Between spaces, any line of prose has three words.
        set_apart = repeats_heading or (after_gap and self.separator != " ")
        return set_apart and len(words) == 3 and all(word[:1].isalpha() for word in words)

    def headings_of(self, column: str | None) -> list[str]:
        return [text for text, x in zip(self.headings, self.columns, strict=True) if text and x == column]


def _whole(text: str, column: str, separator: str) -> int:
    """The whole number that `text` is, in whichever convention makes it one."""
    if text.isascii() and text.isdigit() and len(text) < 30:
        return int(text)
    text = text.removeprefix("+")
    readings = set()
    if re.fullmatch(r"[1-9]\d{0,2}([,.' _’])\d{3}(\1\d{3}){0,5}([.,]00?)?", text):
        readings.add(int(re.sub(r"[.,]00?$|\D", "", text)))
    # Between commas, the decimal mark is a point.
    decimal = text if separator == "," else text.replace(",", ".")
    if re.fullmatch(r"\d{1,30}(\.\d{0,30})?(e[+-]?\d{1,2})?", decimal) and (x := Decimal(decimal)) == int(x):
        if "e+" in text and x != 0 and x.as_tuple().exponent not in range(-60, 1):
            raise ValueError(f"{column} is {text!r}, which may have been rounded; write all of its digits")
        readings = {int(x)} if separator == "," else readings | {int(x)}
    if len(readings) > 1:
        raise ValueError(
            f"{column} is {text!r}, which may be {min(readings)} or {max(readings)}; write digits only"
        )
    if not readings:
        raise Skip(f"{column} is not a whole number" if text else f"{column} is empty")
    return readings.pop()


def _sizes(row: dict[str, str], separator: str) -> list[int]:
    if "m" not in row and "shape" in row:
        words = re.split(r"[x×*,]", row["shape"].strip("()[]"))
        if len(words) not in (3, 4):
            raise Skip("the shape is not MxNxK or BxMxNxK")
        row = row | dict(zip(("k", "n", "m", "batch"), map(str.strip, words[::-1]), strict=False))
    m, n, k = (_whole(row.get(column, ""), column, separator) for column in "mnk")
    return [_whole(row.get("batch") or "1", "batch", separator), m, n, k]


def _flag(row: dict[str, str], column: str) -> bool:
    """A number is true unless it is 0: some tables give a bias by its length."""
    text = row.get(column, "")
    if text not in _YES + _NO and not re.fullmatch(r"[\d., ']+", text):
        raise Skip(f"{column} is {text!r}, and neither true nor false")
    return text not in _NO and bool(text.strip("0., "))


def _from_cutlass(row: dict[str, str]) -> dict[str, str]:
    if row["operationkind"] != "gemm":
        raise Skip(f"CUTLASS's {row['operationkind']} is not a plain GEMM")
    (a, a_order), (b, b_order), (out, _) = (
        text.partition(":")[::2]
        for text in (row.get("a", ""), row.get("b", ""), row.get("d") or row.get("c", ""))
    )
    layout = "".join("n" if order in ("row", "t") else "t" for order in (a_order, b_order))
    return row | {"dtype": a, "b_dtype": b, "out_dtype": out, "order": layout}


def _dtypes(row: dict[str, str], workload: Workload) -> tuple[str, str, str]:
    """Of a, b and the result. One cell may name both operands', as TraceLens's does."""
    given = workload.dtype or row.get("dtype", "")
    a, b = (re.findall(r"[\w.:]+", given) * 2)[:2] if given.startswith("(") and "," in given else (given, "")
    b, out = row.get("b_dtype") or b, row.get("out_dtype", "")
    if weights := row.get("q_dtype_w"):  # in aiter's tables, `dtype` is then the result's
        a, b, out = row.get("q_dtype_a") or weights, weights, out or a
    return dtype_named(a or workload.assumed_dtype()), dtype_named(b), dtype_named(out)


def _strides(row: dict[str, str]) -> tuple[int, ...] | None:
    """From PyTorch's strides of both operands, as in `(512, 1)`."""
    cells = [row.get(column, "") for column in ("strides_a", "strides_b")]
    if not all(re.fullmatch(r"[(\[]\d{1,15}(, ?\d{1,15}){1,2}[)\]]", cell) for cell in cells):
        return None
    return tuple(int(x) for cell in cells for x in ["0", *re.findall(r"\d+", cell)][-3:])


def _letters(row: dict[str, str]) -> str:
    if row.get("transa") or row.get("transb"):
        return "".join("nt"[_flag(row, column)] for column in ("transa", "transb"))
    return row.get("layout", "")


def _product(row: dict[str, str], sizes: list[int], convention: str, workload: Workload) -> Product:
    batch, m, n, k = sizes
    dtype, b_dtype, out_dtype = _dtypes(row, workload)
    if (letters := _letters(row)) or convention == "blas":
        workload.note(CONVENTIONS[convention])
    if convention == "blas":
        m, n, letters, dtype, b_dtype = n, m, letters[::-1], b_dtype or dtype, dtype
    elif convention == "fuser":
        letters = letters.translate(str.maketrans("nt", "tn"))

    op = row.get("op", "").removeprefix("aten::") or "matmul"
    kind = kind_of(_OPS.get(op, op))
    activation = row.get("activation") or ("silu" if kind == "gated" else "")
    if activation and activation not in ACTIVATIONS:
        raise Skip(f"the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    epilogue = {
        "scales": _flag(row, "scales"),
        "alpha": not re.fullmatch(r"(1([.,]0*)?)?", row.get("alpha", "")),
        "c": bool(row.get("beta", "").strip("0.,")),
        "bias": _flag(row, "bias"),
        activation: bool(activation),
    }
    precision = dtype if dtype in dtypes.PRECISIONS else None
    return Product(
        dtypes.PRECISION_DTYPES.get(dtype, dtype),
        *(batch, m, n, k),
        layout=letters or row.get("order", "nt"),
        epilogue=tuple(word for word, present in epilogue.items() if present),
        kind=kind,
        b_dtype=None if precision else b_dtype or None,
        out_dtype=out_dtype or None,
        precision=precision,
        strides=_strides(row),
    )


def _add(cells: list[str], header: Header, convention: str, workload: Workload) -> None:
    given = {column: cell for column, cell in zip(header.columns, cells, strict=False) if column}
    row = {column: "" if cell.lower() in _BLANK else cell.lower() for column, cell in given.items()}
    if any(_TOTAL.fullmatch(cell) for cell in (cells[0], given.get("name", ""))):
        raise Skip("the row is a total")
    sizes = _sizes(row, header.separator)
    if any(cells[len(header.columns) :]):
        raise ValueError(
            f"the row has {len(cells)} cells and the header {len(header.columns)}; "
            "quote a cell that holds the separator"
        )
    if "operationkind" in row:
        row = _from_cutlass(row)
        workload.note("Layouts are those of the columns A and B. The result's own is not kept.")
    product = _product(row, sizes, convention, workload)
    workload.add(product, _whole(row.get("count") or "1", "count", header.separator), given.get("name", ""))


def _is_row(line: str, header: Header) -> bool:
    """Whether its sizes stand where the header has them, and it closes no earlier quotation."""
    if line.count('"') % 2:
        return False
    cells = dict(zip(header.columns, map(_clean, line.split(header.separator)), strict=False))
    sizes = ("m", "n", "k") if "m" in header.columns else ("shape",)
    return all(cells.get(column, "")[:1].isdigit() for column in sizes)


def _rows(lines: Lines, header: Header, convention: str, workload: Workload) -> tuple[int, Header] | None:
    """Reads up to the next header, and returns that with its line."""
    taken: list[tuple[int, str]] = []  # the lines of the current row

    def feed() -> Iterator[str]:
        characters = 0
        for pair in lines:
            characters = len(pair[1]) + (characters if taken else 0)
            taken.append(pair)
            if characters > _LONGEST_ROW:
                raise ValueError(f"the row is longer than {_LONGEST_ROW >> 20} MiB, which is the limit")
            # A quoted cell may span lines, but one that takes in a row was never meant to.
            if len(taken) > 1 and _is_row(pair[1], header):
                raise ValueError("a quotation mark is not closed")
            yield pair[1]

    foreign = False  # whether the rows are now those of a table of something else
    has_products, after_gap, last_line = False, False, 0
    try:
        for record in _records(feed(), header.separator):
            (number, line), cells = taken[0], [_clean(cell) for cell in record]
            filled = any(cell.strip("-:=+ ") for cell in cells)  # neither empty nor a rule
            after_gap |= not filled or number > last_line + 1
            try:
                if filled and foreign:
                    raise Skip("the row belongs to a table of something else")
                if filled:
                    _add(cells, header, convention, workload)
                    has_products, after_gap = True, False
            except Skip as reason:
                if other := Header.of(line):
                    return number, other
                if line.startswith("#"):
                    workload.skip("the line is a comment", number)
                else:
                    workload.skip(reason, number)
                    foreign |= has_products and header.is_replaced_by(cells, after_gap)
            last_line = taken[-1][0]
            taken.clear()
    except (ValueError, csv.Error) as error:
        if not taken:  # the text itself is at fault, and its error names the line
            raise
        raise ValueError(f"line {taken[0][0]}: {brief(str(error))}") from None
    return None


def read(number: int, header: Header, lines: Lines, convention: str | None, workload: Workload) -> None:
    """The lines after the header at line `number`. Another header starts another table."""
    workload.kind = "table"
    start: tuple[int, Header] | None = (number, header)
    unread: dict[str, None] = {}
    while start:
        number, header = start
        for column in _HEADINGS:
            if len(same := header.headings_of(column)) > 1:
                clash = brief(f"the columns {same[0]!r} and {same[1]!r} both mean {column}; rename one")
                raise ValueError(f"line {number}: {clash}")
        if len(unread) < 50:
            unread |= dict.fromkeys(header.headings_of(None))
        start = _rows(lines, header, convention or header.convention, workload)
    if unread:
        workload.note(f"Columns that were not read: {brief(', '.join(itertools.islice(unread, 50)))}.")
