"""`gemmery search`."""

import itertools
import statistics
from pathlib import Path
from typing import Annotated

from typer import Option

from gemmery.bench.display import Table
from gemmery.bench.results import VERSION, Row, parse_device
from gemmery.command.flags import DTYPES, Device, Json, Precision
from gemmery.command.output import finish, listed, progress, show
from gemmery.tuning import experiment as experiments
from gemmery.tuning.experiment import ALGORITHMS, KERNELS, Experiment, in_ns
from gemmery.tuning.replay import Recording


def search(
    kernel: Annotated[
        list[str] | None,
        Option("-k", "--kernel", help=f"Any of {', '.join(KERNELS)} (default: those), or of bench's --op."),
    ] = None,
    shape: Annotated[
        str | None,
        Option(help="N, MxNxK or BxMxNxK; MxK for matvec and gesummv (default: each kernel's own)."),
    ] = None,
    dtype: Annotated[str | None, Option(help=f"{DTYPES} (default: fp32).")] = None,
    layout: Annotated[str | None, Option(help="nn, nt (default), tn or tt, as for bench.")] = None,
    precision: Precision = None,
    repeat: Annotated[
        int | None,
        Option(
            "-r", "--repeat", min=1, max=10_000, help="Whole searches of each (default: 10; 1 of a replay)."
        ),
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file with any of the next five settings.")] = None,
    algorithm: Annotated[str | None, Option(help=f"{', '.join(ALGORITHMS)} (default: model).")] = None,
    timeout: Annotated[
        float | None, Option(help="Seconds for each search (default: 10, unless evaluations are limited).")
    ] = None,
    max_evaluations: Annotated[int | None, Option(help="The most plans that a search may try.")] = None,
    distance_to_best: Annotated[
        float | None, Option(help="Stop once proven within this many percent of the best.")
    ] = None,
    event_log: Annotated[Path | None, Option(help="A JSON Lines file of trials, to resume from.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the first search; each repeat takes the next.")] = 0,
    replay: Annotated[Path | None, Option(help="Search this recorded space (CSV) in place of a GPU.")] = None,
    output_dir: Annotated[Path | None, Option(help="Receives NAME/ITERATION/benchmark.txt.")] = None,
    plot: Annotated[bool, Option("--plot", help="Draw best time and bound against trials.")] = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Search for a GEMM's fastest plan, and store it.

    The winner is then timed against PyTorch (cuBLAS).

    Example: gemmery search -k gemm --shape 1280x1280x1280 --dtype bf16 -r 3
    """
    rules = experiments.rules_from(
        config,
        replay is not None,
        algorithm=algorithm and algorithm.lower(),
        timeout=timeout,
        max_evaluations=max_evaluations,
        distance_to_best=distance_to_best,
        event_log=event_log,
    )
    live = {"kernel": kernel, "shape": shape, "dtype": dtype, "layout": layout, "precision": precision}
    if replay and (stray := [name for name, value in (live | {"device": device}).items() if value]):
        raise ValueError(f"--{stray[0]} does not go with --replay")
    picture = Path(output_dir or "", "search.png") if plot else None
    if replay:
        experiments.check_outputs(rules, [config, replay], picture)
        _replay(replay, rules, range(seed, seed + (repeat or 1)), picture, as_json)
        return

    experiment = Experiment(parse_device(device), rules=rules, seed=seed, folder=output_dir)
    cases = experiment.cases(kernel or [], shape, dtype, layout or "nt", precision)
    runs = [(name, i) for name in cases for i in range(repeat or 10)]
    experiments.check_outputs(rules, [config], picture, output_dir, runs)
    with experiment.interruptible():
        for name, iteration in progress(runs, "Searching"):
            experiment.run(name, cases[name], iteration)
    title = f"{experiment.device_name}: {rules.algorithm} search"
    if picture:
        experiment.note(experiments.draw(picture, title, experiment.searches))
    show(experiment.as_json() if as_json else _table(title, experiment))
    finish(experiment.warnings, experiment.interrupted, experiment.failed)


def _table(title: str, experiment: Experiment) -> Table:
    groups = [list(rows) for _, rows in itertools.groupby(experiment.rows, lambda row: row["name"])]
    times = "Time (ns)", f"{experiment.vendor} (ns)", "Speed-up"
    header = ("Kernel", "Winner", *times, "Timed", "Pruned", "Gap", "Seconds")
    cells = [list(map(_cells, rows)) for rows in groups]
    footer = [_verdict(rows) for rows in groups if rows[0]["search"]] + experiment.notes
    return Table(f"{title} (means of 40 runs, with 95% intervals)", header, cells, footer)


def _cells(row: Row) -> list[str]:
    cells = [row["name"] if row["iteration"] == 0 else "", row["kernel"], in_ns(row), in_ns(row["reference"])]
    cells.append(f"{row['speedup']:.2f}×" if row["speedup"] else "")
    if not (found := row["search"]):
        return [*cells, "", "", "", ""]
    timed = f"{found['evaluations']}/{found['size']}"
    gap = "unknown" if found["gap"] is None else f"{found['gap']:.0%}"
    return [*cells, timed, str(found["pruned"]), gap, f"{found['elapsed_s']:.1f}"]


def _verdict(rows: list[Row]) -> str:
    best = min(rows, key=lambda row: row["mean_ns"])
    text = f"{best['name']}: the best is {best['plan']['family']} ({listed(best['plan']['config'])})."
    if len(rows) > 1:
        near = sum(row["mean_ns"] <= 1.02 * best["mean_ns"] for row in rows)
        text += f" {near} of {len(rows)} searches came within 2% of it."
    if bound_us := best["search"]["bound_us"]:
        text += f" No plan can beat {bound_us * 1e3:.0f} ns, set by {best['search']['bottleneck']}."
    if any(row["search"]["replaced"] for row in rows):
        return f"{text} A faster plan is now stored."
    return f"{text} No plan was clearly faster than the current one."


def _replay(path: Path, rules: experiments.Rules, seeds: range, picture: Path | None, as_json: bool) -> None:
    recording = Recording.read(path)
    results = [recording.search(rules, seed) for seed in progress(seeds, "Replaying")]
    rows = [{"seed": seed, **recording.summary(result)} for seed, result in zip(seeds, results, strict=True)]
    best, share = max(rows, key=lambda row: row["share_of_best"]), [row["share_of_best"] for row in rows]
    title = f"{rules.algorithm} search of {len(recording.times_ms)} recorded configurations"
    notes = [experiments.draw(picture, title, {path.name: results})] if picture else []
    if as_json:
        show({"version": VERSION, "algorithm": rules.algorithm, **best, "notes": notes, "rows": rows})
        return
    cells = [
        (
            str(row["seed"]),
            listed(row["choices"] or {}),
            f"{row['best_time_ms']:g}" if row["choices"] else "none",
            f"{row['share_of_best']:.1%}",
            str(row["evaluations"]),
        )
        for row in rows
    ]
    footer = [f"On average they reached {statistics.fmean(share):.1%} of the best speed."] * (len(rows) > 1)
    header = ("Seed", "Best choices", "Time (ms)", "Of best speed", "Evaluations")
    show(Table(f"{path.name}: {title}", header, [cells], footer + notes))
