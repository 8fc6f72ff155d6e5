"""`gemmery bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gemmery.bench import contenders, results, roofline
from gemmery.bench.cases import CaseFlags
from gemmery.bench.display import Table
from gemmery.bench.jobs import Job, jobs_from
from gemmery.command.flags import DTYPES, Device, Json, Markdown, Op, Precision
from gemmery.command.output import deliver, figure, progress, with_spread
from gemmery.tuning import tuner
from gemmery.workloads.sources import known_models


def bench(
    sizes: Annotated[
        str | None, Option(help="Cubes, MxNxK or BxMxNxK, with commas: 128,1024,16x4096x4096.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help=f"A model's weight GEMMs: config.json, OWNER/NAME or {', '.join(known_models())}."),
    ] = None,
    tokens: Annotated[int | None, Option(min=1, help="Rows of the model's GEMMs (default: 4096).")] = None,
    op: Op = "matmul",
    dtype: Annotated[str | None, Option(help=f"{DTYPES} (default: bf16, and fp32 on a CPU).")] = None,
    precision: Precision = None,
    layout: Annotated[
        str, Option(help="nn, nt, tn or tt: n is row-major, t transposed. nn.Linear is nt.")
    ] = "nt",
    warmup: Annotated[int, Option(min=0, help="Calls before timing starts.")] = 3,
    iters: Annotated[
        int | None, Option(min=1, help="Samples of each contender (default: until the interval is tight).")
    ] = None,
    device: Device = None,
    tuned: Annotated[
        bool, Option("--tuned", help="Also time matmul_autotuned's plan, searching for it if need be.")
    ] = False,
    with_roofline: Annotated[
        bool, Option("--roofline", help="Place each result under this device's measured peak and bandwidth.")
    ] = False,
    sustain: Annotated[
        float, Option(min=0, max=3600, metavar="SECONDS", help="Also time each under so long a load.")
    ] = 0,
    file: Annotated[
        list[Path] | None, Option(help="Save as JSON or CSV, or the roofline as PNG or SVG. May be repeated.")
    ] = None,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Benchmark gemmery against PyTorch's kernels (cuBLAS).

    Each result is checked before it is timed.

    Example: gemmery bench --model llama-3.1-8b --tokens 4096
    """
    paths = file or []
    report = contenders.Report(
        results.parse_device(device), warmup=warmup, samples=iters, tuned=tuned, sustain_s=sustain
    )
    jobs = jobs_from(report, CaseFlags(op, dtype, layout, precision), sizes, model, tokens, iters)
    results.check_files(paths, report.inputs)
    with report.interruptible():
        if tuned and report.gpu:
            tuner.search_all((job.case.problem for job in progress(jobs, "Searching")), report.device)
        if with_roofline or any(path.suffix.lower() in results.PICTURES for path in paths):
            report.roof = roofline.measure(jobs[0].case, report)
        for job in progress(jobs, "Timing"):
            report.run(job)
    table = _table(report, bool(model)) if report.timed and not as_json else None
    deliver(report.as_json(), paths, table, markdown)


def _table(report: contenders.Report, of_model: bool) -> Table:
    (job, rows), footer = report.timed[0], [*report.notes]
    what = f"{job.case.op}, {job.case.dtype_label}, layout {job.case.layout} ({rows['gemmery']['method']})"
    header = list(_cells(report, job, rows["gemmery"], True))
    groups = [
        [list(_cells(report, job, row, i == 0).values()) for i, row in enumerate(rows.values())]
        for job, rows in report.timed
    ]
    if report.gpu and not report.sustain_s:
        footer.append("A constant load may meet the GPU's power limit and be slower; --sustain 3 times that.")
    if roof := report.roof:
        footer.append(
            f"The roof is {figure(roof['gb_per_s'])} GB/s and {figure(roof['peak_tflops'])} TFLOP/s. "
            f"On {roof['product']}, {roof['kernel']} reached {figure(roof['burst_tflops'])} in a burst "
            f"and {figure(roof['sustained_tflops'])} sustained."
        )
    for contender, opening in {"gemmery": "One forward pass", "tuned": "Tuned, it"}.items():
        ours_ms, vendor_ms = report.total_ms(contender), report.total_ms("pytorch")
        if of_model and ours_ms and vendor_ms:
            footer.append(
                f"{opening} spends {ours_ms:.2f} ms in these GEMMs, against {vendor_ms:.2f} ms "
                f"with {report.vendor}: {vendor_ms / ours_ms:.2f}×."
            )
    return Table(f"{report.device_name}: {what}", header, groups, footer)


def _cells(report: contenders.Report, job: Job, row: results.Row, first: bool) -> dict[str, str]:
    doubt = {"tie": "tie ", "too noisy": "noisy "}.get(row["verdict"], "")
    contender, kernel = row["contender"], row["kernel"]
    cells = {
        "GEMM": f"{job.name} {job.case.shape}".strip() if first else "",
        "Contender": kernel if contender in ("pytorch", "portable") else f"{contender} ({kernel})",
        "Time (µs)": with_spread(1e3 * row["mean_ms"], 1e3 * row["std_ms"]),
        "TFLOP/s": figure(row["tflops"]),
        f"vs {report.vendor}": f"{doubt}{row['speedup']:.2f}×" if row["speedup"] else "",
    }
    if report.roof:
        cells["FLOP/byte"] = figure(row["flops_per_byte"]) if first else ""
        cells["Of roof"] = f"{row['roof_share']:.0%} {row['bottleneck']}"
    else:
        cells["Of peak"] = f"{row['peak_share']:.0%}" if row["peak_share"] else ""
    if sustained := row["sustained"]:
        clock = f" at {sustained['sm_mhz']:.0f} MHz" if sustained["sm_mhz"] else ""
        cells["Sustained"] = figure(sustained["tflops"]) + clock
    return cells
