"""The study's figures."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.tables import Seeded


def curves(rows: Mapping[str, Mapping[str, list[float]]]) -> Figure:
    figure = Figure(figsize=(9, 3 + 0.2 * len(rows)), layout="constrained")
    labels = {"held_out_top5_error": "Top-5 error (%)", "held_out_loss": "Log-loss"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, curve in rows.items():
            axes.plot(curve["step"], curve[key], ".-", label=name)
        axes.set(xlabel="Step", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure


def heads(rows: Seeded) -> Figure:
    """A dot for each seed, and a bar at their mean."""
    figure = Figure(figsize=(9, 3 + 0.2 * len(rows)), layout="constrained")
    for k, axes in zip((5, 1), figure.subplots(1, 2), strict=True):
        for number, (name, runs) in enumerate(rows.items()):
            errors = np.array(
                [[each[f"top{k}_error"] for each in (*run["heads"].values(), run)] for run in runs]
            )
            places = np.arange(errors.shape[1]) + 0.5 * ((number + 0.5) / len(rows) - 0.5)
            colour = f"C{number}"
            axes.plot(np.tile(places, len(runs)), errors.ravel(), ".", color=colour, label=name)
            axes.plot(places, errors.mean(0), "_", color=colour, markersize=14)
        axes.set_xticks(range(4), ["First head", "Second", "Last", "Their mean"])
        axes.set(ylabel=f"Top-{k} error (%)")
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure
