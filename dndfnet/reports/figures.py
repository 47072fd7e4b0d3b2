"""The figures that show how rows trained, and how they predict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dndfnet.data.finding.class_names import class_names
from dndfnet.evaluation.rows import Row
from dndfnet.reports import paper_figures
from dndfnet.reports.curves import (
    TRAINING_LOSS,
    Curve,
    History,
    Logged,
    draw_waypoints,
    history,
    logged,
)
from dndfnet.reports.plotting import Figure, ticker
from dndfnet.reports.style import WIDTH, Drawing, Palette, Picture, add_legend, picture, styled
from dndfnet.reports.tree_figure import tree_figure
from dndfnet.runtime.status import Status

_FEWEST_IN_A_BIN = 5
_MOST_FORESTS = 12


def report_figures(
    rows: Sequence[Row], forests: Sequence[Row], palette: Palette, in_detail: bool
) -> list[Picture]:
    """Draws `rows` together, and each of `forests` as in the paper's figures 3 to 5.

    `in_detail` adds the rows' training errors, the first one's heads, and a look into their trees.
    """
    by_label = {
        row.label: Logged(row, [history(run) for run in row.runs], palette[row.label])
        for row in (*rows, *forests[:_MOST_FORESTS])
    }
    if not by_label:
        return []
    together = [by_label[row.label] for row in rows]
    of_forests = [by_label[row.label] for row in forests[:_MOST_FORESTS]]
    first = (rows or forests)[0]
    k, unit = first.k, first.first.config.unit
    remarks = ""
    if any(len(row.runs) > 1 for row in (*rows, *forests)):
        remarks = " Lines are means over the runs, in bands of one standard deviation."
    if len(forests) > _MOST_FORESTS:
        remarks += f" The first {_MOST_FORESTS} forests are shown."

    pictures = _drawn(
        "error_by_epoch",
        f"Top-{k} error as training went, with its second half enlarged, as in the paper's figure "
        f"5. Dotted lines are on training {unit}, and thin ones are single heads.{remarks}",
        lambda figure: paper_figures.errors(figure, together, of_forests, k, in_detail),
    )
    if together:
        pictures += _drawn(
            "loss_by_epoch",
            "Held-out log-loss, and the mean loss of the trees or layers that trained, with any "
            f"dropout and label smoothing.{remarks}",
            lambda figure: _losses(figure, together),
        )
        pictures += _drawn(
            "reliability",
            f"Top-1 accuracy against confidence, in bins of at least {_FEWEST_IN_A_BIN} {unit}. "
            "A model below the diagonal is overconfident.",
            lambda figure: _reliability(figure, together),
        )
    if of_forests:
        pictures += _drawn(
            "split_outputs",
            f"The outputs of all splits on held-out {unit}, as in the paper's figure 3.",
            lambda figure: paper_figures.split_outputs(figure, of_forests),
        )
        pictures += _drawn(
            "leaf_entropy",
            "Mean entropy of up to 1,024 leaves a tree, as in the paper's figure 4. The axis ends "
            f"at that of a uniform leaf.{remarks}",
            lambda figure: paper_figures.leaf_entropy(figure, of_forests),
        )
    with_trees = [shown for shown in together if shown.row.has_trees]
    if in_detail and with_trees:
        pictures += _into_the_trees(with_trees, unit)
    return pictures


def _drawn(name: str, caption: str, draw: Callable[[Figure], None]) -> list[Picture]:
    """Gives the one picture, or none if there was nothing to draw."""
    with styled() as figure:
        draw(figure)
        if not any(axes.has_data() for axes in figure.axes):
            return []
        add_legend(figure)
        return [picture(name, caption, figure)]


def _into_the_trees(forests: Sequence[Logged], unit: str) -> list[Picture]:
    pictures = _drawn(
        "error_by_trees",
        "Error when only the first trees of each forest vote.",
        lambda figure: _by_trees(figure, forests),
    )
    first = forests[0]
    use = first.row.results[0].path_use
    if len(use.get("by_paths", ())) > 1:
        samples = f"{use['samples']:,} of the {unit}"
        caption = f"Error when each tree follows only a few paths, on {samples}."
        if len(first.row.runs) > 1:
            caption += " It is that of the first run alone."
        pictures += _drawn(
            "error_by_paths", caption, lambda figure: _by_paths(figure, use["by_paths"], first)
        )
    if use:
        pictures.append(tree_figure(use, class_names(first.row.first.classes), unit))
    return pictures


def curves_so_far(runs: Mapping[str, Sequence[Status]], k: int) -> Iterator[Drawing]:
    """Gives the drawing of each row's error, from the logs of its runs, even those under way."""

    def draw(figure: Figure, palette: Palette) -> None:
        figure.set_figwidth(2 * WIDTH)
        axes = figure.subplots()
        key = f"held_out_top{k}_error"
        for label, statuses in runs.items():
            if logs := [logged(run.folder, run.steps_per_epoch) for run in statuses if run.scores]:
                Curve.of(logs, key).draw(axes, label, color=palette[label])
        if axes.has_data():
            every_run = [run for statuses in runs.values() for run in statuses]
            draw_waypoints(axes, [(run.config, run.steps_per_epoch) for run in every_run], key)
            axes.set(xlabel="Epoch", ylabel=f"Top-{k} error (%)", xlim=(0, None), ylim=(0, None))

    caption = "The held-out error of each model as it trained."
    yield lambda palette: _drawn("all_rows", caption, partial(draw, palette=palette))


def _losses(figure: Figure, rows: Sequence[Logged]) -> None:
    axes = figure.subplots()
    for shown in rows:
        label, colour = shown.row.label, shown.colour
        shown.curve("held_out_loss").draw(axes, label, color=colour)
        training = shown.curve(TRAINING_LOSS)
        training.draw(axes, f"{label}, training", color=colour, linestyle=":", marker=None)
    axes.set(xlabel="Epoch", ylabel="Log-loss (nats)", ylim=(0, None))


def _reliability(figure: Figure, rows: Sequence[Logged]) -> None:
    axes = figure.subplots()
    axes.plot([0, 100], [0, 100], color="grey", linewidth=0.8, linestyle="--")
    for shown in rows:
        by_run = [result.scores.prediction.by_confidence() for result in shown.row.results]
        bins = np.mean(by_run, axis=0)
        samples, confidence, hits = bins[:, bins[0] >= _FEWEST_IN_A_BIN]
        shares = 100 * confidence / samples, 100 * hits / samples
        axes.plot(*shares, "o-", color=shown.colour, gid=shown.row.label, clip_on=False)
    axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100))


def _by_trees(figure: Figure, forests: Sequence[Logged]) -> None:
    axes = figure.subplots()
    k = forests[0].row.k
    for forest in forests:
        by_run: list[History] = []
        for result in forest.row.results:
            sizes = result.scores.by_forest_size
            by_run.append({"error": {size: outcomes.error(k) for size, outcomes in sizes.items()}})
        Curve.of(by_run, "error").draw(axes, forest.row.label, color=forest.colour)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Trees in each forest", ylabel=f"Top-{k} error (%)", ylim=(0, None))


def _by_paths(figure: Figure, points: Sequence[dict[str, Any]], forest: Logged) -> None:
    axes = figure.subplots()
    k = forest.row.k
    *few, exact = (point[f"top{k}_error"] for point in points)
    counts = [point["paths"] for point in points[:-1]]
    axes.semilogx(counts, few, "o-", color=forest.colour, gid="The likeliest paths", clip_on=False)
    axes.axhline(exact, color="grey", linewidth=0.8, linestyle="--", gid="The exact sum")
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.minorticks_off()
    axes.set(xlabel="Paths through each tree", ylabel=f"Top-{k} error (%)")
    axes.set_ylim(0, 1.1 * max(*few, exact) or 1)
