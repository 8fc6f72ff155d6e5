"""Flags that several subcommands share."""

from typing import Annotated

from typer import Argument, Context, Option

from gemmery.bench.cases import benchmarks

DTYPES = "fp16, bf16, fp32, fp64, c64, c128, int8, e4m3, e5m2, e4m3fnuz or e5m2fnuz"


def _without_markdown(context: Context, as_json: bool) -> bool:
    if as_json and context.params.get("markdown"):  # which is eager, and so has been parsed
        raise ValueError("give --markdown or --json, not both")
    return as_json


Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or xpu (default: the first GPU).")]
Op = Annotated[str, Option(help=f"One of {', '.join(benchmarks())}.")]
Precision = Annotated[
    str | None, Option(help="For fp32 and c64: ieee, bf16x6, fp16x3 or tf32. For fp64 and c128: ozaki.")
]
Shape = Annotated[str, Option(help="N for a cube, MxNxK or BxMxNxK.")]
Markdown = Annotated[bool, Option("--markdown", is_eager=True, help="Print the table as Markdown.")]
Json = Annotated[bool, Option("--json", callback=_without_markdown, help="Print one JSON object instead.")]

# For reading a workload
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
Dtype = Annotated[str | None, Option(help="A dtype for every GEMM, in place of the file's.")]
Merge = Annotated[
    bool, Option("--merge", help="For a model: Q, K and V are one GEMM, and so are gate and up.")
]
Convention = Annotated[
    str | None,
    Option(help="For a table: how to read its layouts and sizes: row-major (the default), blas or fuser."),
]
Top = Annotated[int, Option(min=1, help="The most rows that a table shows.")]
