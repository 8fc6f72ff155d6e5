"""`gemmery search`."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from gemmery.bench.results import VERSION, parse_device
from gemmery.command.flags import Device, Precision
from gemmery.command.output import INTERRUPTED, print_table, progress, warn
from gemmery.tuning import experiment as experiments
from gemmery.tuning.experiment import ALGORITHMS, KERNELS, Experiment, Round, in_ns


def search(
    kernel: Annotated[
        list[str] | None,
        Option("-k", "--kernel", help=f"Any of {', '.join(KERNELS)} (default: those), or of bench's --op."),
    ] = None,
    shape: Annotated[
        str | None,
        Option(help="N, MxNxK or BxMxNxK; MxK for matvec and gesummv (default: each kernel's own)."),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="fp16, bf16, fp32 (default), fp64, c64, c128, int8, e4m3 or e5m2.")
    ] = None,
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
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every run.")] = False,
) -> None:
    """Search for a kernel's fastest plan, store it, and time it against PyTorch (cuBLAS).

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
    try:
        for name, iteration in progress(runs, "Searching"):
            experiment.run(name, cases[name], iteration)
    except KeyboardInterrupt:
        experiment.interrupt()
    groups = {name: rounds for name in cases if (rounds := [x for x in experiment.rounds if x.name == name])}
    title = f"{experiment.device_name}: {rules.algorithm} search"
    if picture:
        results = {name: [x.outcome.result for x in rounds if x.outcome] for name, rounds in groups.items()}
        experiment.note(experiments.draw(picture, title, results))
    if as_json:
        print(json.dumps(experiment.as_json()))
    else:
        header = ("Kernel", "Winner", "Time (ns)", f"{experiment.vendor} (ns)", "Speed-up", *_SEARCH_COLUMNS)
        cells = [[_cells(experiment, x) for x in rounds] for rounds in groups.values()]
        footer = [_verdict(rounds) for rounds in groups.values() if rounds[0].outcome]
        print_table(
            f"{title} (means of 40 runs, with 95% intervals)", header, cells, footer + experiment.notes
        )
    warn(experiment.warnings)
    if experiment.interrupted or experiment.failed:
        raise Exit(INTERRUPTED if experiment.interrupted else 1)


_SEARCH_COLUMNS = ("Timed", "Pruned", "Gap", "Seconds")


def _choices(choices: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices.items())


def _cells(experiment: Experiment, one: Round) -> list[str]:
    cells = [one.name if one.iteration == 0 else "", experiment.kernel(one.winner), in_ns(one.time)]
    cells += [in_ns(one.reference), f"{one.speedup:.2f}×" if one.reference else ""]
    if one.outcome is None:
        return cells + [""] * len(_SEARCH_COLUMNS)
    facts = one.outcome.result.summary()
    return [
        *cells,
        f"{facts['evaluations']}/{facts['size']}",
        str(facts["pruned"]),
        "unknown" if facts["gap"] is None else f"{facts['gap']:.0%}",
        f"{one.outcome.elapsed_s:.1f}",
    ]


def _verdict(rounds: list[Round]) -> str:
    best = min(rounds, key=lambda one: one.time.mean_us)
    text = f"{best.name}: the best is {best.winner.family} ({_choices(best.winner.config)})."
    if len(rounds) > 1:
        near = sum(one.time.mean_us <= 1.02 * best.time.mean_us for one in rounds)
        text += f" {near} of {len(rounds)} searches came within 2% of it."
    if best.outcome and (bound := best.outcome.result.bound).time_us:
        text += f" No plan can beat {bound.time_us * 1e3:.0f} ns, set by {bound.bottleneck}."
    replaced = any(one.outcome and one.outcome.replaced for one in rounds)
    return text + (
        " A faster plan is now stored." if replaced else " No plan was clearly faster than the current one."
    )


def _replay(path: Path, rules: experiments.Rules, seeds: range, picture: Path | None, as_json: bool) -> None:
    from gemmery.tuning.replay import Recording

    recording = Recording.read(path)
    results = [recording.search(rules, seed) for seed in progress(seeds, "Replaying")]
    rows = [{"seed": seed, **recording.summary(result)} for seed, result in zip(seeds, results, strict=True)]
    best, share = max(rows, key=lambda row: row["share_of_best"]), [row["share_of_best"] for row in rows]
    title = f"{rules.algorithm} search of {len(recording.times_ms)} recorded configurations"
    notes = [experiments.draw(picture, title, {path.name: results})] if picture else []
    if as_json:
        print(
            json.dumps(
                {"version": VERSION, "algorithm": rules.algorithm, **best, "notes": notes, "rows": rows}
            )
        )
        return
    cells = [
        (
            str(row["seed"]),
            _choices(row["choices"] or {}),
            f"{row['best_time_ms']:g}" if row["choices"] else "none",
            f"{row['share_of_best']:.1%}",
            str(row["evaluations"]),
        )
        for row in rows
    ]
    footer = [f"On average they reached {statistics.fmean(share):.1%} of the best speed."] * (len(rows) > 1)
    header = ("Seed", "Best choices", "Time (ms)", "Of best speed", "Evaluations")
    print_table(f"{path.name}: {title}", header, [cells], footer + notes)
