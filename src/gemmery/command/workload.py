"""`gemmery workload`."""

from gemmery.bench.display import Table
from gemmery.command.flags import Convention, Dtype, File, Json, Markdown, Merge, Tokens, Top
from gemmery.command.output import show
from gemmery.workloads.reading import read
from gemmery.workloads.workload import Workload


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
    """List the GEMMs of a model, a trace, a log or a table.

    Each comes with its count and its share of the arithmetic.

    Example: gemmery workload config.json --tokens 4096
    """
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
