"""Flags that several subcommands share."""

from typing import Annotated

from typer import Option

from gemmery.bench.cases import benchmarks

DTYPES = "fp16, bf16, fp32, fp64, c64, c128, int8, e4m3, e5m2, e4m3fnuz or e5m2fnuz"

Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or xpu (default: the first GPU).")]
Op = Annotated[str, Option(help=f"One of {', '.join(benchmarks())}.")]
Precision = Annotated[
    str | None, Option(help="For fp32 and c64: ieee, bf16x6, fp16x3 or tf32. For fp64 and c128: ozaki.")
]
Shape = Annotated[str, Option(help="N for a cube, MxNxK or BxMxNxK.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the table as Markdown.")]
Json = Annotated[bool, Option("--json", help="Print the whole result as one JSON object.")]
