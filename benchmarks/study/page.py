"""A stage's command, table and curves, from the results that are kept."""

import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.pages import write_passage
from benchmarks.study.results import Result, Results
from benchmarks.study.stages import Stage

_MOST_CURVES = 6


def write_stage(page: Path, stage: Stage, results: Results) -> None:
    rows = [(trial, results.of(stage.runs(trial)[0])) for trial in stage.trials]
    done = [(trial, result) for trial, result in rows if result]
    command = " ".join(["python train.py data.root=DIR", *stage.as_typed([])])
    wrapped = textwrap.wrap(command, 96, subsequent_indent="  ", break_long_words=False)
    lines = ["```sh", " \\\n".join(wrapped), "```", ""]
    lines += ["| With | Top-1 error | Top-5 error | Log-loss | Minutes | Hardware |"]
    lines += ["|---|--:|--:|--:|--:|---|"]
    lines += [f"| `{' '.join(trial)}` | {' | '.join(_cells(result))} |" for trial, result in rows]
    if 0 < len(done) <= _MOST_CURVES:
        plot = results.folder / f"{stage.name}.png"
        _plot(done).savefig(plot, dpi=100)
        lines += ["", f"![Held-out error and loss by step]({plot.relative_to(page.parent)})"]
    write_passage(page, f"benchmarks.study: {stage.name}", lines)


def _cells(result: Result | None) -> list[str]:
    if result is None:
        return ["", "not run", "", "", ""]
    if result["diverged"]:
        return ["", f"diverged at step {result['steps'] + 1}", "", "", result["hardware"]]
    low, high = result["top5_interval"]
    return [
        f"{result['top1_error']:.1f}",
        f"{result['top5_error']:.1f} ({low:.1f}–{high:.1f})",
        f"{result['log_loss']:.2f}",
        f"{result['minutes']:.0f}",
        result["hardware"],
    ]


def _plot(done: list[tuple[list[str], Result]]) -> Figure:
    figure = Figure(figsize=(9, 3 + 0.2 * len(done)), layout="constrained")
    labels = {"held_out_top5_error": "Top-5 error (%)", "held_out_loss": "Log-loss"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for trial, result in done:
            curves = result["curves"]
            axes.plot(curves["step"], curves[key], ".-", label=" ".join(trial))
        axes.set(xlabel="Step", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure
