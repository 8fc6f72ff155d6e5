"""`gemmery sweep`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gemmery.bench import results
from gemmery.bench import sweep as sweeping
from gemmery.bench.display import Table
from gemmery.command.flags import Device, Json, Markdown
from gemmery.command.output import deliver, progress, status, with_spread

_HELD = f"at this size (with --vary, {sweeping.HELD_SIZE} unless given)."


def sweep(
    min_dim: Annotated[int, Option(min=1, help="The first size.")] = 512,
    max_dim: Annotated[int, Option(min=1, help="No size is larger.")] = 4096,
    step: Annotated[int, Option(min=1, help="An odd step shows alignment cliffs.")] = 256,
    vary: Annotated[str | None, Option(help="m, n, k or several (default: those not held).")] = None,
    m: Annotated[int | None, Option("-m", "--m", min=1, help=f"Hold M, the input's rows, {_HELD}")] = None,
    n: Annotated[int | None, Option("-n", "--n", min=1, help=f"Hold N, out_features, {_HELD}")] = None,
    k: Annotated[int | None, Option("-k", "--k", min=1, help=f"Hold K, in_features, {_HELD}")] = None,
    batch_size: Annotated[int, Option(min=1, help="The input is this many times M by K.")] = 1,
    dtype: Annotated[str, Option(help="bf16, fp16, fp32 or fp64.")] = "bf16",
    device: Device = None,
    warmups: Annotated[int, Option(min=0, help="Calls before timing starts.")] = 3,
    num_iters: Annotated[int, Option(min=1, help="Samples of each layer at each size.")] = 10,
    clear_cache: Annotated[bool, Option("--clear-cache", help="Keep operands out of the cache.")] = False,
    cache_size_mib: Annotated[
        int, Option("--cache-size-MiB", "--cache-size-mib", min=1, help="The traffic that clears it.")
    ] = 256,
    time_with_events: Annotated[
        bool, Option("--time-with-events", help="Time by the device's events, not a synchronised host clock.")
    ] = False,
    optimize_xpu: Annotated[
        bool, Option("--optimize-xpu", help="Optimise PyTorch's layer for an Intel GPU (never run on one).")
    ] = False,
    plot: Annotated[bool, Option("--plot", help="Draw flops_vs_dim_<device>.png.")] = False,
    file: Annotated[list[Path] | None, Option(help="Save as PNG, SVG, CSV or JSON. May be repeated.")] = None,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Time nn.Linear over a range of sizes, and name the cliffs.

    A cliff is a size that is much slower than a neighbour. PyTorch and gemmery are both timed.

    Example: gemmery sweep --step 99 --time-with-events --plot
    """
    dims = sweeping.dims(min_dim, max_dim, step)
    run = sweeping.Sweep(
        results.parse_device(device),
        held=sweeping.held_sizes(vary, {"m": m, "n": n, "k": k}),
        batch=batch_size,
        dtype=dtype,
        warmups=warmups,
        samples=num_iters,
        flush_bytes=cache_size_mib << 20 if clear_cache else None,
        with_events=time_with_events,
        optimize_xpu=optimize_xpu,
    )
    paths = list(file or [])
    if plot and not any(path.suffix.lower() in results.PICTURES for path in paths):
        paths.append(Path(f"flops_vs_dim_{run.device.type}.png"))
    results.check_files(paths)
    with run.interruptible():
        sizes = run.schedule(dims)
        with status("Compiling"):
            run.compile(sizes)
        for dim in progress(sizes, "Sweeping"):
            run.measure(dim, probe=dim not in dims)
    result = run.as_json()
    deliver(result, paths, None if as_json else _table(result), markdown)


def _table(result: dict[str, Any]) -> Table:
    names = {"pytorch": result["vendor"], "gemmery": "gemmery"}
    header = ("Dim", "Divisible by", *(f"{name} TFLOP/s" for name in names.values()), "Speed-up", "Kernel")
    rows = [_cells(*pair) for _, pair in itertools.groupby(result["rows"], lambda row: row["dim"])]
    footer = [*result["notes"]]
    for contender, name in names.items():
        cliffs = (x for x in result["cliffs"] if x["contender"] == contender)
        if found := ", ".join(f"{x['dim']} to {x['to']} ({x['gain']:.1f}×)" for x in cliffs):
            footer.append(f"{name}'s cliffs, each with the nearest size that avoids it: {found}.")
        else:
            footer.append(f"{name} showed no cliff.")
    method = next((f" ({row['method']})" for row in result["rows"] if "method" in row), "")
    return Table(f"{result['device']}: {result['subject']}{method}", header, [rows], footer, text_columns=0)


def _cells(vendor: dict[str, Any], ours: dict[str, Any]) -> tuple[str, ...]:
    size = str(ours["dim"]), str(ours["divisor"])
    if ours["out_of_memory"]:
        return *size, "out of memory", "out of memory", "", ""
    rates = (with_spread(row["mean_tflops"], row["std_tflops"]) for row in (vendor, ours))
    return *size, *rates, f"{vendor['mean_ms'] / ours['mean_ms']:.2f}×", ours["kernel"]
