"""The figures that set a report's rows, or a search's trials, side by side."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from dndfnet.config.run import as_typed
from dndfnet.evaluation.rows import Row
from dndfnet.reports.grid import Grid, Setting
from dndfnet.reports.naming import word
from dndfnet.reports.plotting import Axes, ticker
from dndfnet.reports.point_labels import Label, label_points
from dndfnet.reports.style import DASHES, WIDTH, Palette, Picture, add_legend, picture, styled
from dndfnet.reports.words import capitalized

_MARKERS = "os^Dv<>PXph*"  # no two lines share one, for print in black and white
_BARS = "A bar or a band is one standard deviation over the seeds."


class _Point(NamedTuple):
    x: float
    setting: Setting
    note: str  # to write beside it


@dataclass(frozen=True)
class _Look:
    """What both figures of a grid are drawn with."""

    k: int
    palette: Palette
    shows_names: bool  # each point on a line has its setting's name beside it


def lines_of(grid: Grid) -> list[list[str]]:
    """Gives the labels of the rows that each line joins, or nothing if there are too many lines."""
    lines = grid.rows(grid.along).values() if grid.along else []
    labels = [[setting["label"] for setting in line.values()] for line in lines]
    return labels if len(labels) <= len(_MARKERS) else []


def row_figures(grid: Grid, k: int, palette: Palette, shows_names: bool) -> list[Picture]:
    if grid.along and lines_of(grid):
        look = _Look(k, palette, shows_names)
        return [_along(grid, grid.along, look), *_by_cost(grid, grid.along, look)]
    look = _Look(k, palette, shows_names=False)
    as_points = Grid([setting | {"values": {}} for setting in grid.settings])
    return [_by_setting(grid.settings, look), *_by_cost(as_points, "", look)]


def search_figure(rows: Sequence[Row], k: int, palette: Palette) -> Picture:
    with styled(2 * WIDTH if len(rows) > 6 else WIDTH) as figure:
        axes = figure.subplots()
        for row, marker in zip(rows, cycle(_MARKERS)):
            assert row.tuning
            key = row.first.config.rate_key
            chosen = row.first.config.result_settings()[key]
            learnt = [trial for trial in row.tuning.trials if not trial["failure"]]
            points = sorted(
                (trial["settings"].get(key, chosen), trial[f"top{k}_error"]) for trial in learnt
            )
            rates, errors = zip(*points, strict=True)
            line = "-" if len(set(rates)) == len(rates) else ""  # only the rate varies
            colour = palette[row.label]
            axes.plot(rates, errors, linestyle=line, marker=marker, color=colour, gid=row.label)
            axes.plot(chosen, min(errors), "o", color=colour, markersize=9, mfc="none")
        axes.set(xscale="log", xlabel="Learning-rate multiplier of the head")
        axes.set(ylabel=f"Top-{k} error on the hold-out (%)")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        )
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        add_legend(figure)
        return picture("search", "The trials on the hold-out. The winners are ringed.", figure)


def _by_setting(settings: Sequence[Setting], look: _Look) -> Picture:
    k = look.k
    with styled(width=2 * WIDTH) as figure:
        figure.set_figheight(min(1.2 + 0.3 * len(settings), 60))
        axes = figure.subplots()
        for y, setting in enumerate(settings):
            mean, deviation = _error_of(setting, k)
            colour = look.palette[setting["label"]]
            axes.plot(setting[f"top{k}_interval"], [y, y], color=colour, linewidth=1)
            if deviation:
                spread = [mean - deviation, mean + deviation]
                axes.plot(spread, [y, y], color=colour, linewidth=6, alpha=0.3)
            axes.plot(mean, y, "o", color=colour)
        labels = [textwrap.fill(setting["label"], 60) for setting in settings]
        axes.set_yticks(range(len(settings)), labels)
        axes.set(xlabel=f"Top-{k} error (%)", ylim=(len(settings) - 0.5, -0.5))
        caption = (
            "Each setting's error, with its 95% interval. A broad bar is one standard deviation "
            "over the seeds."
        )
        return picture("sweep", caption, figure)


def _along(grid: Grid, key: str, look: _Look) -> Picture:
    values = grid.values(key)
    are_numbers = all(type(value) in (int, float) for value in values)
    xs = {as_typed(value): value if are_numbers else place for place, value in enumerate(values)}
    with styled() as figure:
        axes = figure.subplots()
        notes = []
        for number, (label, line) in enumerate(grid.rows(key).items()):
            if control := line.get(None):
                mean, deviation = _error_of(control, look.k)
                colour = look.palette[control["label"]]
                axes.axhline(mean, linestyle="--", color=colour, gid=label)
                axes.axhspan(mean - deviation, mean + deviation, color=colour, alpha=0.18, lw=0)
                continue
            points = [
                _Point(x, line[value], line[value]["label"] if look.shows_names else "")
                for value, x in xs.items()
                if value in line
            ]
            notes += _draw_line(axes, points, label, number, look)
        if are_numbers and 0 < 10 * values[0] <= values[-1]:
            axes.set_xscale("log")
        axes.set_xticks(list(xs.values()), [textwrap.fill(value, 14) for value in xs])
        axes.minorticks_off()
        remark = _cut_off_outliers(axes, grid.settings, look.k)
        axes.set(xlabel=capitalized(word(key, grid.keys)), ylabel=f"Top-{look.k} error (%)")
        add_legend(figure)
        label_points(axes, notes)
        return picture("sweep", f"Error against {word(key, grid.keys)}. {_BARS}{remark}", figure)


def _by_cost(grid: Grid, key: str, look: _Look) -> list[Picture]:
    costs = {
        setting["label"]: setting["head_cost"]["multiply_adds"]
        for setting in grid.settings
        if setting["head_cost"] and setting["head_cost"]["multiply_adds"]
    }
    if len(set(costs.values())) < 2 or len(grid.rows(key)) > len(_MARKERS):
        return []
    with styled() as figure:
        axes = figure.subplots()
        notes = []
        for number, (label, line) in enumerate(grid.rows(key).items()):
            points = []
            for value, setting in line.items():
                if setting["label"] in costs:
                    note = setting["label"] if look.shows_names else str(value)
                    points.append(_Point(costs[setting["label"]], setting, note if value else ""))
            if points:
                points.sort(key=lambda point: point.x)
                notes += _draw_line(axes, points, label, number, look)
        axes.set(xscale="log", xlabel="Multiply-adds a prediction")
        axes.set(ylabel=f"Top-{look.k} error (%)")
        axes.margins(x=0.08)
        low, high = axes.get_xlim()
        if high < 100 * low:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        caption = "Error against the cost of a prediction, without the backbone's."
        if key and not look.shows_names:
            caption += f" Points are marked with their {word(key, grid.keys)}."
        caption += f" {_BARS}{_cut_off_outliers(axes, grid.settings, look.k)}"
        add_legend(figure)
        label_points(axes, notes)
        return [picture("cost", caption, figure)]


def _error_of(setting: Setting, k: int) -> tuple[float, float]:
    """The mean error over its seeds, and their standard deviation or else zero."""
    return setting[f"top{k}_error"], setting[f"top{k}_deviation"] or 0


def _draw_line(
    axes: Axes, points: Sequence[_Point], label: str, number: int, look: _Look
) -> list[Label]:
    """Gives the notes to write. Points have their rows' colours, on a grey line if those differ."""
    xs = [point.x for point in points]
    means, deviations = zip(*(_error_of(point.setting, look.k) for point in points), strict=True)
    colours = [look.palette[point.setting["label"]] for point in points]
    marker = _MARKERS[number]
    style: dict[str, Any] = {"color": colours[0], "linestyle": "-" if len(points) > 1 else ""}
    if len(set(colours)) > 1:
        style = {"color": "grey", "linestyle": DASHES[number % len(DASHES)]}
    axes.plot(xs, means, gid=label, marker=marker, markersize=4.5, **style)
    for x, mean, deviation, colour in zip(xs, means, deviations, colours, strict=True):
        axes.errorbar(x, mean, deviation, fmt="none", color=colour, linewidth=1)
    axes.scatter(xs, means, s=28, c=colours, marker=marker, zorder=3)
    return [
        (point.note, point.x, mean, colour)
        for point, mean, colour in zip(points, means, colours, strict=True)
        if point.note
    ]


def _cut_off_outliers(axes: Axes, settings: Sequence[Setting], k: int) -> str:
    """Writes a very bad setting at the top, since it would flatten the rest. Gives a remark."""
    errors, deviations = np.array([_error_of(setting, k) for setting in settings]).T
    median = np.median(errors)
    spread = deviations[errors <= median].max()
    usual = errors[errors <= median + 4 * (median - errors.min() + spread) + 2]
    if len(usual) in (1, len(errors)):
        return ""
    room = 0.25 * np.ptp(usual) + spread + 0.2
    top = usual.max() + 2 * room
    axes.set_ylim(usual.min() - room, top)
    for line in axes.lines:
        if not line.get_gid() or line.get_marker() == "None":
            continue
        look: Any = {"color": line.get_color(), "fontsize": 8, "ha": "center"}
        for x, y in np.asarray(line.get_xydata()):
            if y > top:
                axes.annotate(f"↑ {y:.1f}", (x, top), (0, 2), textcoords="offset points", **look)
    return " An arrow gives an error that is far above the rest."
