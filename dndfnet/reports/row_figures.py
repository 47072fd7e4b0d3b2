"""The figures that set a report's rows, or a search's trials, side by side."""

import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, NullFormatter

from dndfnet.config.run import as_typed
from dndfnet.evaluation.rows import Row
from dndfnet.reports.grid import Grid, Setting
from dndfnet.reports.naming import word
from dndfnet.reports.style import COLOURS, WIDTH, Picture, add_legend, picture, styled
from dndfnet.reports.words import capitalized

_MOST_LINES = 2 * len(COLOURS)
_BARS = "A bar or a band is one standard deviation over the seeds."


def row_figures(grid: Grid, k: int, named: bool) -> list[Picture]:
    """With `named`, each point on a line has its setting's name beside it."""
    if (key := grid.along) and len(grid.rows(key)) <= _MOST_LINES:
        return [_along(grid, key, k, named), *_by_cost(grid, key, k, named)]
    as_points = Grid([each | {"values": {}} for each in grid.settings])
    return [_by_setting(grid.settings, k), *_by_cost(as_points, "", k, named=False)]


def search_figure(rows: Sequence[Row], k: int) -> Picture:
    with styled() as figure:
        axes = figure.subplots()
        for row, look in zip(rows, _looks(), strict=False):
            assert row.tuning
            key = row.first.config.rate_key
            rate = row.first.config.result_settings()[key]
            learnt = [trial for trial in row.tuning.trials if not trial["failure"]]
            points = sorted((t["settings"].get(key, rate), t[f"top{k}_error"]) for t in learnt)
            line = "-" if len(dict(points)) == len(points) else ""
            axes.plot(*zip(*points, strict=True), linestyle=line, gid=row.label, **look)
            best = min(error for _, error in points)
            axes.plot(rate, best, "o", color=look["color"], markersize=9, mfc="none")
        axes.set(xscale="log", xlabel="Learning-rate multiplier of the head")
        axes.set(ylabel=f"Top-{k} error on the hold-out (%)")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        add_legend(figure)
        return picture("search", "The trials on the hold-out. The winners are ringed.", figure)


def _by_setting(settings: Sequence[Setting], k: int) -> Picture:
    with styled(width=2 * WIDTH) as figure:
        figure.set_figheight(min(1.2 + 0.3 * len(settings), 60))
        axes = figure.subplots()
        for row, each in enumerate(settings):
            mean = each[f"top{k}_error"]
            axes.plot(each[f"top{k}_interval"], [row, row], "C0-", linewidth=1)
            if deviation := each[f"top{k}_deviation"]:
                axes.plot([mean - deviation, mean + deviation], [row, row], "C0-", lw=6, alpha=0.3)
            axes.plot(mean, row, "C0o")
        axes.set_yticks(range(len(settings)), [textwrap.fill(s["label"], 60) for s in settings])
        axes.set(xlabel=f"Top-{k} error (%)", ylim=(len(settings) - 0.5, -0.5))
        caption = (
            "Each setting's error, with its 95% interval. A broad bar is one standard deviation "
            "over the seeds."
        )
        return picture("sweep", caption, figure)


def _along(grid: Grid, key: str, k: int, named: bool) -> Picture:
    values = grid.values(key)
    are_numbers = all(type(value) in (int, float) for value in values)
    places = dict(zip(map(as_typed, values), values if are_numbers else range(1000), strict=False))
    with styled() as figure:
        axes = figure.subplots()
        for (label, row), look in zip(grid.rows(key).items(), _looks(), strict=False):
            if control := row.get(None):
                mean, deviation = control[f"top{k}_error"], control[f"top{k}_deviation"] or 0
                colour = look["color"]
                axes.axhline(mean, linestyle="--", color=colour, gid=label)
                axes.axhspan(mean - deviation, mean + deviation, color=colour, alpha=0.18, lw=0)
            else:
                points = [
                    (x, row[value], row[value]["label"] if named else "")
                    for value, x in places.items()
                    if value in row
                ]
                _line(axes, points, k, label, look)
        if are_numbers and 0 < 10 * values[0] <= values[-1]:
            axes.set_xscale("log")
        axes.set_xticks([*places.values()], [textwrap.fill(each, 14) for each in places])
        axes.minorticks_off()
        cut = _cut_off_outliers(axes, grid.settings, k)
        axes.set(xlabel=capitalized(word(key, grid.keys)), ylabel=f"Top-{k} error (%)")
        add_legend(figure)
        return picture("sweep", f"Error against {word(key, grid.keys)}. {_BARS}{cut}", figure)


def _by_cost(grid: Grid, key: str, k: int, named: bool) -> list[Picture]:
    # The oldest stored results have no cost.
    costs = {s["label"]: (s["head_cost"] or {}).get("multiply_adds") for s in grid.settings}
    if len({*filter(None, costs.values())}) < 2 or len(grid.rows(key)) > _MOST_LINES:
        return []
    with styled() as figure:
        axes = figure.subplots()
        for (label, row), look in zip(grid.rows(key).items(), _looks(), strict=False):
            points = [
                (cost, each, at and (each["label"] if named else at))
                for at, each in row.items()
                if (cost := costs[each["label"]])
            ]
            if points:
                _line(axes, sorted(points, key=lambda point: point[0]), k, label, look)
        axes.set(xscale="log", xlabel="Multiply-adds a prediction", ylabel=f"Top-{k} error (%)")
        low, high = axes.get_xlim()
        if high < 100 * low:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        add_legend(figure)
        marks = (
            f" Points are marked with their {word(key, grid.keys)}." if key and not named else ""
        )
        caption = f"Error against the cost of a prediction, without the backbone's.{marks} {_BARS}"
        caption += _cut_off_outliers(axes, grid.settings, k)
        return [picture("cost", caption, figure)]


def _cut_off_outliers(axes: Axes, settings: Sequence[Setting], k: int) -> str:
    """A very bad setting would flatten the rest, so it is written at the top. Gives a remark."""
    errors = np.array([each[f"top{k}_error"] for each in settings])
    spread = max(
        each[f"top{k}_deviation"] or 0
        for each in settings
        if each[f"top{k}_error"] <= np.median(errors)
    )
    usual = errors[
        errors <= np.median(errors) + 4 * (np.median(errors) - errors.min() + spread) + 2
    ]
    if len(usual) in (1, len(errors)):
        return ""
    room = 0.25 * np.ptp(usual) + spread + 0.2
    axes.set_ylim(usual.min() - room, top := usual.max() + 2 * room)
    for line in [*axes.lines]:
        for x, y in np.asarray(line.get_xydata()) if line.get_gid() else ():
            if y > top and line.get_marker() != "None":
                look: Any = {"color": line.get_color(), "fontsize": 8, "ha": "center"}
                axes.annotate(f"↑ {y:.1f}", (x, top), (0, 2), textcoords="offset points", **look)
    return " An arrow gives an error that is far above the rest."


def _looks() -> list[dict[str, Any]]:
    """No two neighbours share a marker, for print in black and white."""
    return [{"color": c, "marker": m} for c, m in zip(cycle(COLOURS), "os^Dv<>PXph*", strict=False)]


def _line(
    axes: Axes, points: Sequence[tuple[Any, Setting, Any]], k: int, label: str, look: dict[str, Any]
) -> None:
    xs, settings, notes = zip(*points, strict=True)
    means = [each[f"top{k}_error"] for each in settings]
    deviations = [each[f"top{k}_deviation"] or 0 for each in settings]
    axes.plot(xs, means, gid=label, markersize=4.5, linestyle="-" if xs[1:] else "", **look)
    axes.errorbar(xs, means, deviations, fmt="none", color=look["color"], linewidth=1)
    for x, mean, note in zip(xs, means, notes, strict=True):
        if note:
            place: Any = {"textcoords": "offset points", "fontsize": 8, "color": look["color"]}
            axes.annotate(note, (x, mean), (4, 4), **place)
