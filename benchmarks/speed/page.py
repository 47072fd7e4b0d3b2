"""The tables and the plot, from the timings."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.pages import write_passage
from benchmarks.speed.suite import GROWTH, RATIOS, UPKEEP
from benchmarks.speed.timing import Measured, Race
from benchmarks.speed.trees import FLOOR, OURS, TEXTBOOK


def write_page(page: Path, machine: str, on_gpu: bool, races: dict[str, Race]) -> None:
    lines = [f"Measured on {machine}."]
    if races.keys() & RATIOS.keys():
        lines += ["", *_ratio_table(races, on_gpu)]
    if UPKEEP in races:
        lines += ["", "| One tree with 2,064 features | ms |", "|---|--:|"]
        lines += [f"| {name.capitalize()} | {_ms(each)} |" for name, each in races[UPKEEP].items()]
    if axes := [axis for axis in GROWTH if axis in races]:
        plot = page.with_suffix(".png")
        _plot({axis: races[axis] for axis in axes}).savefig(plot, dpi=100)
        lines += ["", f"![Time and memory of a forward and backward pass]({plot.name})"]
    write_passage(page, "benchmarks.speed", lines)


def _ratio_table(races: dict[str, Race], on_gpu: bool) -> Iterator[str]:
    yield "| Work | Way | ms | Peak MB | dndfnet's time ÷ this | Target |"
    yield "|---|---|--:|--:|---|---|"
    for name, event in RATIOS.items():
        targets = (on_gpu and event.gpu_targets) or event.targets
        if races.get(name) == {}:
            yield f"| {event.title} | not measured: this device has no such arithmetic | | | | |"
        for way, measured in races.get(name, {}).items():
            cells = [event.title, f"**{way}**", _ms(measured), f"{measured.megabytes:,.0f}", "", ""]
            if way != OURS:
                ratios = races[name][OURS].over(measured)
                ratio = statistics.median(ratios)
                cells[:2] = "", way
                cells[4] = f"{ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
                if limit := targets.get(way):
                    cells[5] = f"≤ {limit:.3g}: {'met' if ratio <= limit else '**missed**'}"
            yield f"| {' | '.join(cells)} |"


def _ms(measured: Measured) -> str:
    ms = 1000 * measured.median
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"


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
