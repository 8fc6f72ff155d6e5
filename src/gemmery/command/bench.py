"""`gemmery bench`."""

import json
from typing import Annotated

from typer import Option

from gemmery.command.output import print_table, progress
from gemmery.front import bench as racing
from gemmery.front.cases import OPERATIONS, Case
from gemmery.front.models import known_models


def bench(
    sizes: Annotated[
        str | None, Option(help="Cubes, MxNxK or BxMxNxK, with commas: 128,1024,16x4096x4096.")
    ] = None,
    model: Annotated[
        str | None, Option(help=f"A model's weight products: {', '.join(known_models())}.")
    ] = None,
    tokens: Annotated[int | None, Option(min=1, help="Rows of the model's products (default: 4096).")] = None,
    op: Annotated[str, Option(help=f"One of {', '.join(OPERATIONS)}.")] = "matmul",
    dtype: Annotated[
        str | None,
        Option(help="fp16, bf16, fp32, fp64, int8, e4m3 or e5m2 (default: bf16, and fp32 on a CPU)."),
    ] = None,
    precision: Annotated[str | None, Option(help="For fp32: ieee, bf16x6, fp16x3 or tf32.")] = None,
    layout: Annotated[
        str, Option(help="nn, nt, tn or tt: n is row-major, t transposed. nn.Linear is nt.")
    ] = "nt",
    warmup: Annotated[int, Option(min=0, help="Calls before timing starts.")] = 3,
    iters: Annotated[
        int | None, Option(min=1, help="Samples of each contender (default: 30, or fewer of slow calls).")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or xpu (default: the first GPU).")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the table as Markdown.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every sample.")] = False,
) -> None:
    """Race gemmery against PyTorch's kernels (cuBLAS). Each result is checked before it is timed.

    Example: gemmery bench --model llama-3.1-8b --tokens 4096
    """
    if markdown and as_json:
        raise ValueError("give --markdown or --json, not both")
    report = racing.Report(racing.parse_device(device))
    jobs = racing.jobs(
        report,
        samples=iters,
        sizes=sizes,
        model=model,
        tokens=tokens,
        op=op,
        dtype=dtype,
        layout=layout,
        precision=precision,
    )
    for job in progress(jobs, "Racing"):
        racing.run(job, report, warmup, iters)
    if as_json:
        print(json.dumps(report.as_json()))
        return

    header = ("Product", "Contender", "Time (µs)", "TFLOP/s", f"vs {report.vendor}", "Of peak")
    groups = [
        [_cells(row, i == 0) for i, row in enumerate(r for r in report.rows if r.job is job)] for job in jobs
    ]
    footer = [*report.notes]
    ours_ms, vendor_ms = report.total_ms("gemmery"), report.total_ms("pytorch")
    if model and ours_ms and vendor_ms:
        footer.append(
            f"One forward pass spends {ours_ms:.2f} ms in these products, against {vendor_ms:.2f} ms "
            f"with {report.vendor}: {vendor_ms / ours_ms:.2f}×."
        )
    print_table(_title(report, jobs[0].case), header, groups, footer, markdown)


def _title(report: racing.Report, case: Case) -> str:
    what = f"{case.op}, {case.precision or case.dtype}, layout {case.layout}"
    return f"{report.device_name}: {what} ({report.rows[0].time.method})"


def _cells(row: racing.Row, first: bool) -> tuple[str, ...]:
    digits = 2 if row.time.mean_us < 100 else 1 if row.time.mean_us < 1000 else 0
    doubt = {"tie": "tie ", "too noisy": "noisy "}.get(row.verdict or "", "")
    return (
        f"{row.job.name} {row.job.case.shape}".strip() if first else "",
        f"gemmery ({row.kernel})" if row.contender == "gemmery" else row.kernel,
        f"{row.time.mean_us:.{digits}f} ± {row.time.std_us:.{digits}f}",
        f"{row.tflops:.0f}" if row.tflops >= 100 else f"{row.tflops:.3g}",
        f"{doubt}{row.speedup:.2f}×" if row.speedup else "",
        f"{row.peak_share:.0%}" if row.peak_share else "",
    )
