"""A run's log as curves, and the mean and spread of several runs' curves."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dndfnet.config.run import Config
from dndfnet.evaluation.published import waypoints
from dndfnet.evaluation.rows import Row, Run
from dndfnet.reports.plotting import Axes, ticker
from dndfnet.runtime.metrics_log import last_logged_step, read_steps
from dndfnet.runtime.records import newest_known
from dndfnet.runtime.run_dir import RunDir

TRAINING_LOSS = "training_loss"
_LOSS_POINTS, _STEPS_A_POINT = 100, 50
_MOST_MARKERS = 30
_PAPER = "The paper, by eye"

History = dict[str, dict[float, Any]]  # a key of the log → its value at each epoch


def history(run: Run) -> History:
    """Reads the log up to the run's checkpoint. A run that is under way gives all that it has."""
    if not run.saved:
        return {}
    newest = newest_known(run.directory) if run.step < run.total_steps else None
    is_under_way = newest and newest.digest == run.saved.checkpoint.digest
    return logged(run.directory.path, run.steps_per_epoch, None if is_under_way else run.step)


def logged(folder: Path, steps_per_epoch: int, last: int | None = None) -> History:
    """Reads the scores, and the heads' mean loss over stretches of steps, up to step `last`."""
    found: History = defaultdict(dict)
    file = RunDir(folder).metrics_file
    last = last or last_logged_step(file) or 1
    stretch = math.ceil(last / _LOSS_POINTS)
    ends = {*range(stretch, last, stretch), last}
    sampled = {end - back for end in ends for back in range(min(stretch, _STEPS_A_POINT))}
    scored = range(steps_per_epoch, last, steps_per_epoch)
    losses: list[float] = []
    for row in read_steps(file, [*sampled, *scored]):
        of_heads = [value for key, value in row.items() if key.startswith("loss/")]
        if of_heads and row["step"] in sampled:
            losses.append(sum(of_heads) / len(of_heads))
        if losses and row["step"] in ends:
            found[TRAINING_LOSS][row["epoch"]] = sum(losses) / len(losses)
            losses.clear()
        if "held_out_loss" in row:
            for key, value in row.items():
                found[key][row["epoch"]] = value
    return found


def draw_waypoints(axes: Axes, runs: Sequence[tuple[Config, int]], key: str) -> None:
    """Draws the paper's curve, if any of the runs has the paper's schedule.

    Each run is given as its settings and its steps an epoch.
    """
    for config, steps_per_epoch in runs:
        if curve := waypoints(config, steps_per_epoch, key):
            draw_published(axes, curve, on_training="train" in key)
            return


def draw_published(axes: Axes, curve: dict[int, float], on_training: bool = False) -> None:
    """Draws the paper's points as far as our curves go, and one more."""
    ours = [line for line in axes.lines if not str(line.get_gid()).startswith(_PAPER)]
    reached = max((np.max(line.get_xdata()) for line in ours), default=0)
    passed = [epoch for epoch in curve if epoch < reached]
    shown = list(curve)[: len(passed) + 1]
    label = f"{_PAPER}, training" if on_training else _PAPER
    marker = "+" if on_training else "x"
    values = [curve[epoch] for epoch in shown]
    axes.plot(shown, values, marker, color="black", markersize=6, gid=label, zorder=4)


@dataclass(frozen=True)
class Curve:
    epochs: list[float]
    values: np.ndarray  # [runs, epochs, …]

    @classmethod
    def of(cls, histories: Sequence[History], key: str) -> "Curve":
        """Takes a key's values at the epochs that all the runs have."""
        by_run = [log.get(key, {}) for log in histories]
        epochs = sorted(set.intersection(*(set(values) for values in by_run)))
        return cls(epochs, np.array([[values[epoch] for epoch in epochs] for values in by_run]))

    def nearest(self, share: float) -> float:
        """Gives the epoch that is nearest to this share of the last."""
        return min(self.epochs, key=lambda epoch: abs(epoch - share * self.epochs[-1]))

    def mean_at(self, epoch: float) -> np.ndarray:
        return self.values[:, self.epochs.index(epoch)].mean(0)

    def draw(self, axes: Axes, label: str | None, **style: Any) -> None:
        """Draws the mean, in a band of one standard deviation."""
        if not self.epochs:
            return
        mean = self.values.mean(0)
        style = {"marker": "o" if len(self.epochs) <= _MOST_MARKERS else None} | style
        (line,) = axes.plot(self.epochs, mean, gid=label, **style)
        if len(self.values) > 1:
            deviation, colour = self.values.std(0, ddof=1), line.get_color()
            if len(self.epochs) == 1:
                axes.errorbar(self.epochs, mean, deviation, color=colour)
            low, high = mean - deviation, mean + deviation
            axes.fill_between(self.epochs, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


@dataclass(frozen=True)
class Logged:
    """A row as the figures draw it."""

    row: Row
    logs: list[History]  # of its runs
    colour: str

    def curve(self, key: str) -> Curve:
        return Curve.of(self.logs, key)
