"""The paper's figures 3, 4 and 5, for each forest that is compared."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dndfnet.evaluation import published
from dndfnet.reports.curves import Curve, Logged, draw_published, draw_waypoints
from dndfnet.reports.plotting import Axes, Figure
from dndfnet.reports.style import DASHES, WIDTH

_SHARES_OF_THE_RUN = (0.1, 0.5, 1)  # the paper's epochs 100, 500 and 1000
_MOST_WITH_HEADS = 2  # forests in figure 4
_PAGE_HEIGHT = 2.7 * WIDTH  # of a page that a wide figure fills from side to side
_TRAINING = {"linestyle": ":", "markerfacecolor": "white"}
# Colour tells rows apart, so a row's heads differ by their dashes.
_HEAD_DASHES = ((0, (2, 1.5)), (0, (6, 1.5, 1, 1.5)), (0, (9, 2)))


def split_outputs(figure: Figure, forests: Sequence[Logged]) -> None:
    """Figure 3: histograms of the splits' outputs at three epochs, a line of them for a forest."""
    logged = [forest for forest in forests if forest.curve("split_histogram").epochs]
    if not logged:
        return
    figure.set_size_inches(2 * WIDTH, min(0.9 + 1.5 * len(logged), _PAGE_HEIGHT))
    panels = figure.subplots(len(logged), 3, sharex=True, sharey=True, squeeze=False)
    highest = 0.0
    for forest, line in zip(logged, panels, strict=True):
        histograms = forest.curve("split_histogram")
        for share, axes in zip(_SHARES_OF_THE_RUN, line, strict=True):
            epoch = histograms.nearest(share)
            per_cent = 100 * histograms.mean_at(epoch)
            edges = np.linspace(0, 1, len(per_cent) + 1)
            axes.bar(edges[:-1], per_cent, 0.92 * edges[1], align="edge", color=forest.colour)
            axes.set_title(f"{textwrap.fill(forest.row.label, 32)}, epoch {epoch:.4g}")
            highest = max(highest, per_cent.max())
        line[0].set(ylabel="Outputs (%)")
    for axes in panels[-1]:
        axes.set(xlabel="Probability of going left", xlim=(0, 1), ylim=(0, 1.05 * highest or 1))


def leaf_entropy(figure: Figure, forests: Sequence[Logged]) -> None:
    """Figure 4. Its axis goes up to a uniform leaf's entropy, so that no ripple looks large."""
    if len(forests) > 6:  # for the legend
        figure.set_figwidth(2 * WIDTH)
    axes = figure.subplots()
    colours_used: Counter[str] = Counter()
    for forest in forests:
        # In a large sweep several rows share a colour.
        dashes = DASHES[colours_used[forest.colour] % len(DASHES)]
        colours_used[forest.colour] += 1
        heads = [forest.curve(f"leaf_entropy/{name}") for name in forest.row.result.scores.heads]
        mean = Curve(heads[0].epochs, np.mean([head.values for head in heads], axis=0))
        mean.draw(
            axes, forest.row.label, color=forest.colour, linestyle=dashes, clip_on=False, zorder=3
        )
        if len(forests) <= _MOST_WITH_HEADS:
            _draw_heads(axes, forest, "leaf_entropy", in_legend=True)
    if not axes.has_data():
        return
    run = forests[0].row.first
    has_all_classes = len(run.classes) == published.CLASSES
    if has_all_classes and published.is_of_imagenet(run.classes, run.config.unit):
        draw_published(axes, published.LEAF_ENTROPY)
    uniform = math.log2(max(2, *(len(forest.row.first.classes) for forest in forests)))
    axes.set(xlabel="Epoch", ylabel="Leaf entropy (bits)", xlim=(0, None), ylim=(0, uniform))


def errors(
    figure: Figure, rows: Sequence[Logged], forests: Sequence[Logged], k: int, in_detail: bool
) -> None:
    """Figure 5: the whole run on the left, and its second half enlarged on the right.

    The first line of panels has `rows`, and `in_detail` their training errors and the first one's
    heads. A forest of which that does not show everything gets a further line.
    """
    lines = [(rows, in_detail)] if rows else []
    for forest in forests:
        is_in_detail = in_detail and any(forest is row for row in rows)
        has_one_head = len(forest.row.result.scores.heads) == 1
        if not (is_in_detail and (has_one_head or forest is rows[0])):
            lines.append(([forest], True))
    figure.set_size_inches(2 * WIDTH, min(1.2 + 2.1 * len(lines), _PAGE_HEIGHT))
    panels = figure.subplots(len(lines), 2, squeeze=False)
    for number, (shown, has_details) in enumerate(lines):
        whole, enlarged = panels[number]
        for axes in (whole, enlarged):
            _draw_errors(axes, shown, k, has_details, in_legend=shown is rows)
        if whole.has_data():
            whole.set(xlim=(0, None), ylim=(0, None))
            _enlarge_second_half(enlarged, shown, k)
        if len(lines) > 1 and len(shown) == 1:
            whole.set_title(shown[0].row.label, loc="left")
    for axes in panels[-1]:
        axes.set(xlabel="Epoch")
    on_a_holdout = (rows or forests)[0].row.first.config.data.holdout_per_class
    label = f"Top-{k} error on the hold-out (%)" if on_a_holdout else f"Top-{k} error (%)"
    if len(lines) == 1:
        panels[0, 0].set(ylabel=label)
    else:
        figure.supylabel(label, fontsize="medium")


def _draw_errors(
    axes: Axes, rows: Sequence[Logged], k: int, in_detail: bool, in_legend: bool
) -> None:
    unseen, training = f"held_out_top{k}_error", f"train_top{k}_error"
    for logged in rows:
        label = logged.row.label
        logged.curve(unseen).draw(axes, label if in_legend else None, color=logged.colour, zorder=3)
        if in_detail:
            name = f"{label}, training" if in_legend else None
            logged.curve(training).draw(axes, name, color=logged.colour, **_TRAINING)
    if in_detail:
        _draw_heads(axes, rows[0], unseen, in_legend)
    schedules = [(logged.row.first.config, logged.row.first.steps_per_epoch) for logged in rows]
    draw_waypoints(axes, schedules, unseen)
    if in_detail:
        draw_waypoints(axes, schedules, training)


def _enlarge_second_half(axes: Axes, rows: Sequence[Logged], k: int) -> None:
    """Fits the axes to the curves from the middle of the run on. The paper's may lie outside."""
    end = max(max(logged.curve(f"held_out_top{k}_error").epochs, default=0) for logged in rows)
    shown: list[float] = []
    for line in axes.lines:
        if line.get_linestyle() != "None":
            points = np.asarray(line.get_xydata())
            shown += points[points[:, 0] >= end / 2, 1].tolist()
    if shown:
        room = 0.1 * (max(shown) - min(shown)) + 0.5
        axes.set(xlim=(end / 2, 1.01 * end), ylim=(max(0, min(shown) - room), max(shown) + room))


def _draw_heads(axes: Axes, logged: Logged, key: str, in_legend: bool) -> None:
    """Draws each of several heads thinly and without a band, in its row's colour."""
    names = list(logged.row.result.scores.heads)
    if len(names) == 1:
        return
    for name, dashes in zip(names, _HEAD_DASHES, strict=True):
        curve = logged.curve(f"{key}/{name}")
        if curve.epochs:
            label = f"{logged.row.label}, {name}" if in_legend else None
            mean = curve.values.mean(0)
            axes.plot(curve.epochs, mean, gid=label, color=logged.colour, lw=0.8, linestyle=dashes)
