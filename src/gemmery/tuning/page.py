"""The report as one HTML page. Its plots are part of it, and it runs no script."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gemmery.bench.charts import rendered

_PLOTTED, _LISTED = 20, 2000  # rows
_COLOURS = {"vendor": "#8A8F98", "untuned": "#56B4E9", "tuned": "#0072B2"}


def _address(figure: Figure) -> str:
    for axes in figure.axes:
        axes.invert_yaxis()
    content = rendered(figure, "svg", dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(content).decode()


def _labels(report: Any) -> dict[str, str]:
    return {"vendor": report.site.vendor, "untuned": "gemmery, untuned", "tuned": "gemmery, tuned"}


def _totals(report: Any) -> Figure:
    figure, (unit, unit_us) = Figure(figsize=(11, 1.7), layout="constrained"), report.unit
    axes, times = figure.subplots(), [report.totals[name] for name in _COLOURS]
    lengths, errors = ([value / unit_us for value in column] for column in zip(*times, strict=True))
    bars = axes.barh(list(_labels(report).values()), lengths, xerr=errors, color=list(_COLOURS.values()))
    axes.bar_label(bars, [time.text(unit_us) for time in times], padding=6)
    axes.set(xlabel=f"Time in all calls ({unit})")
    axes.margins(x=0.12)
    return figure


def _each_gemm(report: Any) -> Figure:
    lines, (unit, unit_us) = report.compared[:_PLOTTED], report.unit
    figure = Figure(figsize=(11, 1.2 + 0.4 * len(lines)), layout="constrained")
    spent, saved = figure.subplots(1, 2)
    rows, thin = [(line.calls, line.times) for line in lines], {"lw": 0.8}
    for i, (name, label) in enumerate(_labels(report).items()):
        places = [row + 0.27 * (i - 1) for row in range(len(rows))]
        lengths, errors = ([calls * times[name][part] / unit_us for calls, times in rows] for part in (0, 1))
        spent.barh(places, lengths, 0.27, xerr=errors, color=_COLOURS[name], label=label, error_kw=thin)
    shares, errors = ([times["saved"][part] / times["vendor"].us for _, times in rows] for part in (0, 1))
    saved.barh(range(len(rows)), shares, 0.6, xerr=errors, color=_COLOURS["tuned"], error_kw=thin)
    names = [f"{line.name[:30]}  {line.product.shape}".strip() for line in lines]
    spent.set_yticks(range(len(lines)), names, parse_math=False)
    spent.set(xlabel=f"Time in all calls ({unit})", ylim=(-0.6, len(lines) - 0.4))
    saved.set(xlabel=f"Saved, of {report.site.vendor}'s time", yticks=[], ylim=spent.get_ylim())
    saved.xaxis.set_major_formatter(PercentFormatter(1))
    saved.axvline(0, color="black", linewidth=0.8)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def page(report: Any) -> str:
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    plots = {}
    if count := len(report.compared):
        longest = f"The {_PLOTTED} GEMMs that take longest" if count > _PLOTTED else "Each GEMM"
        plots = {"The whole workload": _address(_totals(report)), longest: _address(_each_gemm(report))}
    methods = dict.fromkeys(line.finding.tuned.method for line in report.rows if line.finding)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template).render(
        report=report, table=report.table(_LISTED), plots=plots, methods=methods, **report.site.provenance
    )
