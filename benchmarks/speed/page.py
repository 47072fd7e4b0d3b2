"""The tables and the plot. The page has each race's first rival; the CSV has all, with targets."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.pages import write_passage
from benchmarks.speed.suite import GROWTH, RATIOS
from benchmarks.speed.timing import Race
from benchmarks.speed.trees import FLOOR, OURS, TEXTBOOK
from dndfnet.files import write_text
from dndfnet.reports.table import Cell, Estimate, Table

_COLUMNS = "Work", "ms", "Beside", "Time ratio", "Target", "Its ms", "Peak MB", "Its peak MB"


def write_page(page: Path, machine: str, on_gpu: bool, races: dict[str, Race]) -> None:
    lines = [f"Measured on {machine}."]
    if rows := [*_rows(races, on_gpu)]:
        everything = Table("", "", _COLUMNS, [row for row, _ in rows])
        write_text(page.with_suffix(".csv"), everything.csv())
        leading = [row[:4] for row, leads in rows if leads]
        lines += ["", *Table("", "", _COLUMNS[:4], leading).markdown_rows()]
    if step := races.get("step-paper"):
        lines += ["", "The published step spends its seconds as follows.", "", *_phases(step)]
    if axes := [axis for axis in GROWTH if axis in races]:
        plot = page.with_suffix(".png")
        _plot({axis: races[axis] for axis in axes}).savefig(plot, dpi=100)
        lines += ["", f"![Time and memory of a forward and backward pass]({plot.name})"]
    write_passage(page, "benchmarks.speed", lines)


def missed_targets(races: dict[str, Race], on_gpu: bool) -> Iterator[str]:
    for (title, _, rival, ratio, target, *_), _ in _rows(races, on_gpu):
        if isinstance(ratio, Estimate) and str(target).endswith("missed"):
            yield f"{title}, beside {rival}: a ratio of {ratio.value:.3g} (target {target})"


def _rows(races: dict[str, Race], on_gpu: bool) -> Iterator[tuple[list[Cell], bool]]:
    for name, event in RATIOS.items():
        targets, race = (on_gpu and event.gpu_targets) or event.targets, races.get(name, {})
        for number, way in enumerate(way for way in race if way != OURS):
            ours, theirs = race[OURS], race[way]
            ratios = ours.over(theirs)
            ratio = Estimate(*(round(f(ratios), 3) for f in (statistics.median, min, max)))
            missed = ratio.value > targets.get(way, ratio.value)
            target = f"{targets[way]:.3g}{', missed' * missed}" if way in targets else ""
            times = [round(1000 * each.median) for each in (ours, theirs)]
            peaks = [round(each.megabytes) for each in (ours, theirs)]
            leads = bool(targets) and not number and "saturated" not in name
            yield [event.title, times[0], way, ratio, target, times[1], *peaks], leads


def _phases(race: Race) -> list[str]:
    rows: list[list[Cell]] = []
    for way, each in race.items():
        if not each.phases:  # a rival without our clock
            continue
        own = [each.phases.get(phase, 0.0) for phase in ("backbone", "heads")]
        whole = statistics.mean(each.seconds)
        rows.append([way, *(float(part) for part in (*own, whole - sum(own), whole))])
    return Table("", "", ("Step", "Backbone", "Heads", "The rest", "In all"), rows).markdown_rows()


def _plot(races: dict[str, Race]) -> Figure:
    figure = Figure(figsize=(2.6 * len(races) + 0.6, 5), layout="constrained")
    panels = figure.subplots(2, len(races), sharex="col", sharey="row", squeeze=False)
    for (time, memory), (axis, race) in zip(panels.T, races.items(), strict=True):
        for way, style in ((TEXTBOOK, "C1s-"), (OURS, "C0o-"), (FLOOR, "k.--")):
            points = {int(n.split()[-1]): each for n, each in race.items() if n.startswith(way)}
            points = dict(sorted(points.items()))
            time.semilogy([*points], [1000 * p.median for p in points.values()], style, label=way)
            memory.semilogy([*points], [max(p.megabytes, 1) for p in points.values()], style)
        memory.set(xlabel=axis.capitalize(), xscale="linear" if axis == "depth" else "log")
        memory.set_xticks([*points], [f"{value:,}" for value in points])
        memory.xaxis.set_minor_locator(NullLocator())
        for panel in (time, memory):
            panel.grid(alpha=0.3)
    panels[0, 0].set_ylabel("Forward and backward (ms)")
    panels[1, 0].set_ylabel("Peak memory (MB)")
    panels[0, 0].legend()
    return figure
