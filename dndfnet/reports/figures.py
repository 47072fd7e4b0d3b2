"""The paper's figures 3, 4 and 5 from a run's log, and the error against the number of trees."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from dndfnet.evaluation.candidates import Candidate
from dndfnet.reports.summary import Report
from dndfnet.reports.verdict import deciding_k
from dndfnet.runtime.metrics_log import read_metrics

History = list[dict[str, Any]]

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
_MOST_MARKERS = 30


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    png: bytes
    pdf: bytes


@contextmanager
def styled(width: float = 4.8) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(width, 3.3), layout="constrained")


def picture(name: str, caption: str, figure: Figure) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=170)
    figure.savefig(pdf, format="pdf")
    return Picture(name, caption, png.getvalue(), pdf.getvalue())


def report_figures(report: Report, run: Candidate, baseline: Candidate | None) -> list[Picture]:
    ours, theirs = _history(run), _history(baseline)
    k = deciding_k(report)
    of_forests = [row for row in ours if "split_histogram" in row]
    drawings: list[tuple[str, str, Any, Any]] = [
        (
            "error_by_epoch",
            f"Top-{k} error as training went, as in the paper's figure 5.",
            _errors,
            ours and (ours, theirs, k),
        ),
        (
            "split_outputs",
            "The outputs of all splits on held-out images, as in the paper's figure 3.",
            _split_outputs,
            of_forests,
        ),
        (
            "leaf_entropy",
            "Mean entropy of up to 1,024 leaves a tree, as in the paper's figure 4.",
            _leaf_entropy,
            of_forests,
        ),
        (
            "error_by_trees",
            "Error when only the first trees of each forest vote.",
            _by_trees,
            report["by_trees"],
        ),
    ]
    pictures = []
    for name, caption, draw, data in drawings:
        if data:
            with styled() as figure:
                draw(figure.subplots(), data)
                figure.axes[0].legend()
                pictures.append(picture(name, caption, figure))
    return pictures


def _history(candidate: Candidate | None) -> History:
    if candidate is None or candidate.training is None:
        return []
    rows = read_metrics(candidate.directory.metrics_file)
    return [r for r in rows if "held_out_loss" in r and r["step"] <= candidate.training.step]


def _curve(axes: Axes, rows: History, key: str, label: str, **style: Any) -> None:
    if rows := [row for row in rows if key in row]:
        epochs, values = [row["epoch"] for row in rows], [row[key] for row in rows]
        marker = "o" if len(rows) <= _MOST_MARKERS else None
        axes.plot(epochs, values, label=label, marker=marker, **style)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _head_curves(axes: Axes, rows: History, prefix: str, **style: Any) -> None:
    for key in rows[-1]:
        if key.startswith(f"{prefix}/head"):
            _curve(axes, rows, key, key.partition("/")[2], **style)


def _errors(axes: Axes, data: tuple[History, History, int]) -> None:
    ours, theirs, k = data
    error = f"held_out_top{k}_error"
    _head_curves(axes, ours, error, linewidth=1)
    _curve(axes, ours, f"{error}/mean", "mean", color="black")
    _curve(axes, ours, f"train_top{k}_error", "training samples", color="grey", linestyle=":")
    _curve(axes, theirs, error, "baseline", color=COLOURS[5], linestyle="--")
    axes.set(xlabel="Epoch", ylabel=f"Top-{k} error (%)", ylim=(0, None))


def _split_outputs(axes: Axes, rows: History) -> None:
    epochs = np.array([row["epoch"] for row in rows])
    # The paper shows a tenth, half and all of its epochs.
    for index in sorted({int(np.abs(epochs - s * epochs[-1]).argmin()) for s in (0.1, 0.5, 1)}):
        shares = 100 * np.array(rows[index]["split_histogram"])
        edges = np.linspace(0, 1, len(shares) + 1)
        axes.stairs(shares, edges, label=f"epoch {epochs[index]:.4g}", linewidth=1.6, baseline=None)
    axes.set(xlabel="Probability of going left", ylabel="Share of outputs (%)", ylim=(0, None))


def _leaf_entropy(axes: Axes, rows: History) -> None:
    _head_curves(axes, rows, "leaf_entropy")
    axes.set(xlabel="Epoch", ylabel="Leaf entropy (bits)", ylim=(0, None))


def _by_trees(axes: Axes, points: list[dict[str, Any]]) -> None:
    for k in (1, 5):
        errors = [point[f"top{k}_error"] for point in points]
        axes.plot([point["trees"] for point in points], errors, marker="o", label=f"top-{k}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Trees in each forest", ylabel="Error (%)", ylim=(0, None))
