"""The paper's figures 3, 4 and 5, the losses, calibration, and error by trees and by paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dndfnet.data.finding.class_names import class_names
from dndfnet.evaluation import published
from dndfnet.evaluation.rows import Row
from dndfnet.reports.curves import (
    TRAINING_LOSS,
    Curve,
    History,
    draw_published,
    draw_waypoints,
    history,
    logged,
)
from dndfnet.reports.style import COLOURS, WIDTH, Picture, add_legend, picture, styled
from dndfnet.reports.tree_figure import tree_figure
from dndfnet.runtime.status import Status

_Drawn = Sequence[tuple[Row, list[History], str]]  # each with its runs' logs, and its colour

_FEWEST_IN_A_BIN = 5
_DOTTED = {"linestyle": ":", "markerfacecolor": "white"}


def report_figures(rows: Sequence[Row], in_detail: bool = True) -> list[Picture]:
    """Up to six rows. `in_detail` adds training errors, and the first row's heads and trees."""
    logs = [[*map(history, row.runs)] for row in rows]
    drawn = [*zip(rows, logs, COLOURS, strict=False)]
    k, unit = rows[0].k, rows[0].first.config.unit
    several = any(len(row.runs) > 1 for row in rows)
    band = " Lines are means over the runs, in bands of one standard deviation." if several else ""
    drawings: dict[str, tuple[str, Callable[[Axes], None]]] = {
        "error_by_epoch": (
            f"Top-{k} error on held-out {unit} as training went, as in the paper's figure 5.{band}",
            lambda axes: _errors(axes, drawn, k, in_detail),
        ),
        "loss_by_epoch": (
            "Held-out log-loss, and the mean loss of the trees or layers that trained, with any "
            f"dropout and label smoothing.{band}",
            lambda axes: _losses(axes, drawn),
        ),
        "reliability": (
            f"Top-1 accuracy against confidence, in bins of at least {_FEWEST_IN_A_BIN} {unit}. "
            "A model below the diagonal is overconfident.",
            lambda axes: _reliability(axes, drawn),
        ),
    }
    forests = [each for each in drawn if in_detail and each[0].has_trees]
    use = forests[0][0].results[0].path_use if forests else {}
    if forests:
        forest, log, colour = forests[0]
        drawings |= {
            "split_outputs": (
                f"The outputs of all splits on held-out {unit}, as in the paper's figure 3.",
                lambda axes: _split_outputs(axes, Curve.of(log, "split_histogram")),
            ),
            "leaf_entropy": (
                f"Mean entropy of up to 1,024 leaves a tree, as in the paper's figure 4.{band}",
                lambda axes: _leaf_entropy(axes, forest, log, colour),
            ),
            "error_by_trees": (
                "Error when only the first trees of each forest vote.",
                lambda axes: _by_trees(axes, forest, colour),
            ),
        }
    if len(use.get("by_paths", ())) > 1:
        caption = (
            f"Error when each tree follows only a few paths, on {use['samples']:,} of the {unit}."
        )
        if len(forest.runs) > 1:
            caption += " It is that of the first run alone."
        drawings["error_by_paths"] = caption, lambda axes: _by_paths(axes, use["by_paths"], k)
    pictures = []
    for name, (caption, draw) in drawings.items():
        with styled() as figure:
            axes = figure.subplots()
            draw(axes)
            if axes.has_data():
                add_legend(figure)
                pictures.append(picture(name, caption, figure))
    if use:
        pictures.append(tree_figure(use, class_names(forest.first.classes), unit))
    return pictures


def curves_so_far(runs: Mapping[str, Sequence[Status]], k: int) -> Iterator[Picture]:
    """By the rows' names. It is drawn from the logs, so it has the runs that are under way."""
    with styled(2 * WIDTH) as figure:
        axes, key = figure.subplots(), f"held_out_top{k}_error"
        for name, own in runs.items():
            if logs := [logged(run.folder, run.steps_per_epoch) for run in own if run.scores]:
                Curve.of(logs, key).draw(axes, name)
        if axes.has_data():
            schedules = [(run.config, run.steps_per_epoch) for own in runs.values() for run in own]
            draw_waypoints(axes, schedules, key)
            axes.set(xlabel="Epoch", ylabel=f"Top-{k} error (%)", xlim=(0, None), ylim=(0, None))
            add_legend(figure)
            yield picture("all_rows", "The held-out error of each model as it trained.", figure)


def _heads(row: Row) -> dict[str, str]:
    """Their labels, with the names that they have in tables and logs."""
    names = row.result.scores.heads
    return {name: f"{row.label}, {name}" if len(names) > 1 else row.label for name in names}


def _errors(axes: Axes, drawn: _Drawn, k: int, in_detail: bool) -> None:
    error = f"held_out_top{k}_error"
    for row, log, colour in drawn:
        Curve.of(log, error).draw(axes, row.label, color=colour, zorder=3)
        if in_detail:
            training = Curve.of(log, f"train_top{k}_error")
            training.draw(axes, f"{row.label}, training", color=colour, **_DOTTED)
    row, log, _ = drawn[0]
    if in_detail and len(heads := _heads(row)) > 1:
        for (name, label), colour in zip(heads.items(), COLOURS[2:], strict=False):
            Curve.of(log, f"{error}/{name}").draw(axes, label, color=colour, linewidth=1)
    schedules = [(each.first.config, each.first.steps_per_epoch) for each, _, _ in drawn]
    draw_waypoints(axes, schedules, error)
    if in_detail:
        draw_waypoints(axes, schedules, f"train_top{k}_error")
    where = " on the hold-out" if row.first.config.data.holdout_per_class else ""
    axes.set(xlabel="Epoch", ylabel=f"Top-{k} error{where} (%)", xlim=(0, None), ylim=(0, None))


def _losses(axes: Axes, drawn: _Drawn) -> None:
    for row, log, colour in drawn:
        Curve.of(log, "held_out_loss").draw(axes, row.label, color=colour)
        Curve.of(log, TRAINING_LOSS).draw(
            axes, f"{row.label}, training", color=colour, linestyle=":", marker=None
        )
    axes.set(xlabel="Epoch", ylabel="Log-loss (nats)", ylim=(0, None))


def _reliability(axes: Axes, drawn: _Drawn) -> None:
    axes.plot([0, 100], [0, 100], color="grey", linewidth=0.8, linestyle="--")
    for row, _, colour in drawn:
        bins = np.mean([result.scores.prediction.by_confidence() for result in row.results], 0)
        samples, confidence, hits = bins[:, bins[0] >= _FEWEST_IN_A_BIN]
        shares = 100 * confidence / samples, 100 * hits / samples
        axes.plot(*shares, "o-", color=colour, gid=row.label, clip_on=False)
    axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100))


def _split_outputs(axes: Axes, curve: Curve) -> None:
    epochs = np.array(curve.epochs)
    # The paper shows a tenth, half and all of its epochs.
    for share in (0.1, 0.5, 1) if curve.epochs else ():
        index = int(np.abs(epochs - share * epochs[-1]).argmin())
        label = f"Epoch {epochs[index]:.4g}"
        if label not in [patch.get_gid() for patch in axes.patches]:
            shares = 100 * curve.values[:, index].mean(0)
            edges = np.linspace(0, 1, len(shares) + 1)
            axes.stairs(shares, edges, gid=label, linewidth=1.6, baseline=None)
    axes.set(xlabel="Probability of going left", ylabel="Share of outputs (%)", ylim=(0, None))


def _leaf_entropy(axes: Axes, row: Row, log: list[History], colour: str) -> None:
    heads = _heads(row)
    colours = COLOURS[2:] if len(heads) > 1 else [colour]
    for (name, label), colour in zip(heads.items(), colours, strict=False):
        Curve.of(log, f"leaf_entropy/{name}").draw(axes, label, color=colour)
    classes = row.first.classes
    if len(classes) == published.CLASSES and published.is_of_imagenet(
        classes, row.first.config.unit
    ):
        draw_published(axes, published.LEAF_ENTROPY)
    axes.set(xlabel="Epoch", ylabel="Leaf entropy (bits)", xlim=(0, None), ylim=(0, None))


def _by_trees(axes: Axes, row: Row, colour: str) -> None:
    k = row.k
    by_size: list[History] = [
        {"error": {size: each.error(k) for size, each in result.scores.by_forest_size.items()}}
        for result in row.results
    ]
    Curve.of(by_size, "error").draw(axes, row.label, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Trees in each forest", ylabel=f"Top-{k} error (%)", ylim=(0, None))


def _by_paths(axes: Axes, points: Sequence[dict[str, Any]], k: int) -> None:
    *few, exact = (point[f"top{k}_error"] for point in points)
    counts = [point["paths"] for point in points[:-1]]
    axes.semilogx(counts, few, "o-", gid="The likeliest paths", clip_on=False)
    axes.axhline(exact, color="grey", linewidth=0.8, linestyle="--", gid="The exact sum")
    axes.set_xticks(counts, [*map(str, counts)])
    axes.minorticks_off()
    axes.set(xlabel="Paths through each tree", ylabel=f"Top-{k} error (%)")
    axes.set_ylim(0, 1.1 * max(*few, exact) or 1)
