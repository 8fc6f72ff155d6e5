"""`gemmery bench`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Option

from gemmery.bench import contenders, results, roofline
from gemmery.bench.cases import benchmarks
from gemmery.bench.jobs import jobs_from
from gemmery.command.flags import Device, Markdown, Precision
from gemmery.command.output import check_one_form, figure, print_table, progress, with_spread
from gemmery.command.results import deliver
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
    op: Annotated[str, Option(help=f"One of {', '.join(benchmarks())}.")] = "matmul",
    dtype: Annotated[
        str | None,
        Option(
            help="fp16, bf16, fp32, fp64, c64, c128, int8, e4m3 or e5m2 (default: bf16, and fp32 on a CPU)."
        ),
    ] = None,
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
        float,
        Option(min=0, max=3600, metavar="SECONDS", help="Also time each under so long a load."),
    ] = 0,
    file: Annotated[
        list[Path] | None, Option(help="Save as JSON or CSV, or the roofline as PNG or SVG. May be repeated.")
    ] = None,
    markdown: Markdown = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every sample.")] = False,
) -> None:
    """Benchmark gemmery against PyTorch's kernels (cuBLAS). Each result is checked before it is timed.

    Example: gemmery bench --model llama-3.1-8b --tokens 4096
    """
    check_one_form(markdown, as_json)
    paths = file or []
    report = contenders.Report(results.parse_device(device))
    jobs = jobs_from(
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
    results.check_files(paths, report.inputs)
    try:
        if tuned and report.gpu:
            from gemmery.tuning import tuner

            tuner.search_all((job.case.problem for job in progress(jobs, "Searching")), report.device)
        if with_roofline or any(path.suffix.lower() in results.PICTURES for path in paths):
            report.roofline = roofline.measure(jobs[0].case, report)
        for job in progress(jobs, "Timing"):
            contenders.run(job, report, warmup, iters, tuned, sustain)
    except KeyboardInterrupt:
        report.interrupt()
    deliver(report.as_json(), paths, None if as_json else lambda: _show(report, bool(model), markdown))


def _show(report: contenders.Report, of_model: bool, markdown: bool) -> None:
    first = report.rows[0]
    case, footer = first.job.case, [*report.notes]
    what = f"{case.op}, {case.dtype_label}, layout {case.layout} ({first.time.method})"
    groups = [
        [tuple(_cells(row, report, i == 0).values()) for i, row in enumerate(rows)]
        for _, rows in itertools.groupby(report.rows, lambda row: id(row.job))
    ]
    if report.gpu and not first.sustained:
        footer.append("A constant load may meet the GPU's power limit and be slower; --sustain 3 times that.")
    if roof := report.roofline:
        footer.append(
            f"The roof is {figure(roof.gb_per_s)} GB/s and {figure(roof.peak_tflops)} TFLOP/s. "
            f"On {roof.cube.shape}, {roof.kernel} reached {figure(roof.burst_tflops)} in a burst "
            f"and {figure(roof.sustained_tflops)} sustained."
        )
    for contender, opening in {"gemmery": "One forward pass", "tuned": "Tuned, it"}.items():
        ours_ms, vendor_ms = report.total_ms(contender), report.total_ms("pytorch")
        if of_model and ours_ms and vendor_ms:
            footer.append(
                f"{opening} spends {ours_ms:.2f} ms in these GEMMs, against {vendor_ms:.2f} ms "
                f"with {report.vendor}: {vendor_ms / ours_ms:.2f}×."
            )
    print_table(f"{report.device_name}: {what}", list(_cells(first, report, True)), groups, footer, markdown)


def _cells(row: contenders.Row, report: contenders.Report, first: bool) -> dict[str, str]:
    doubt = {"tie": "tie ", "too noisy": "noisy "}.get(row.verdict or "", "")
    cells = {
        "GEMM": f"{row.job.name} {row.job.case.shape}".strip() if first else "",
        "Contender": row.kernel
        if row.contender in ("pytorch", "portable")
        else f"{row.contender} ({row.kernel})",
        "Time (µs)": with_spread(row.time.mean_us, row.time.std_us),
        "TFLOP/s": figure(row.tflops),
        f"vs {report.vendor}": f"{doubt}{row.speedup:.2f}×" if row.speedup else "",
    }
    if report.roofline:
        place = report.roofline.place(row.job.case.problem, row.time)
        cells["FLOP/byte"] = figure(place.flops_per_byte) if first else ""
        cells["Of roof"] = f"{place.roof_share:.0%} {place.bottleneck}"
    else:
        cells["Of peak"] = f"{row.peak_share:.0%}" if row.peak_share else ""
    if time := row.sustained:
        cells["Sustained"] = figure(row.tflops_of(time)) + (
            f" at {time.sm_mhz:.0f} MHz" if time.sm_mhz else ""
        )
    return cells
