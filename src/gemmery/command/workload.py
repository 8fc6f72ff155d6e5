"""`gemmery workload`."""

from typing import Annotated

from typer import Argument, Option

from gemmery.bench.display import Table
from gemmery.command.flags import Json, Markdown
from gemmery.command.output import check_one_form, show
from gemmery.workloads.reading import read
from gemmery.workloads.workload import Workload

File = Annotated[
    str,
    Argument(
        metavar="FILE",
        help="A config.json, a PyTorch trace, a TunableOp file, a BLAS library's log, "
        "a table of shapes, a file from gemmery.record, a model's folder, or its name on the Hub.",
    ),
]
Tokens = Annotated[
    str | None,
    Option(
        help="For a model: tokens in each forward pass, with commas. 4096,1:256 has 256 passes of one token."
    ),
]
Dtype = Annotated[str | None, Option(help="A format for every GEMM, in place of the file's.")]
Merge = Annotated[
    bool, Option("--merge", help="For a model: Q, K and V are one GEMM, and so are gate and up.")
]
Convention = Annotated[
    str | None,
    Option(help="For a table: how to read its layouts and sizes: row-major (the default), blas or fuser."),
]
Top = Annotated[int, Option(min=1, help="The most rows that a table shows.")]


def workload(
    file: File,
    tokens: Tokens = None,
    dtype: Dtype = None,
    merge: Merge = False,
    convention: Convention = None,
    top: Top = 50,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Show the GEMMs in a file, their counts and their shares of the arithmetic.

    Example: gemmery workload config.json --tokens 4096
    """
    check_one_form(markdown, as_json)
    found = read(file, tokens, dtype, merge, convention)
    show(found.as_json() if as_json else _table(found, top), markdown)


def _table(found: Workload, top: int) -> Table:
    rows, flops = found.rows, found.flops
    cells = [
        (
            f"{row.product.shape} {row.name}".strip(),
            row.product.manner,
            f"{row.calls:,}",
            f"{row.flops / 1e9:,.3f}",
            f"{row.flops / (flops or 1):.1%}",
        )
        for row in rows[:top]
    ]
    total = ("Total", "", f"{sum(row.calls for row in rows):,}", f"{flops / 1e9:,.3f}", "100.0%")
    footer = [*found.omissions, *found.notes]
    if rest := rows[top:]:
        share = sum(row.flops for row in rest) / (flops or 1)
        others = f"The other {len(rest):,} GEMMs have {share:.1%} of the arithmetic; --top shows more."
        footer.insert(0, others)
    kind = found.kind + " (a guess)" * found.guess
    title = f"{found.source}: {kind}, {len(rows):,} GEMM{'s' * (len(rows) > 1)}"
    return Table(title, ("GEMM (MxNxK)", "As", "Count", "GFLOP", "Share"), [cells, [total]], footer)
