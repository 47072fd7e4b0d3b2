"""One table and one plot for the runs of a sweep."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from dndfnet.config.run import differences
from dndfnet.evaluation.entries import Entry
from dndfnet.reports.figures import Picture, picture, styled
from dndfnet.reports.summary import FORMAT_VERSION, Report, summarize
from dndfnet.reports.table import Estimate, Table
from dndfnet.reports.verdict import against_paper, deciding_k
from dndfnet.reports.writing import write_outputs


def write_sweep_report(
    folder: Path, name: str, entries: Sequence[Entry], left_out: Sequence[str]
) -> tuple[Report, list[Table]]:
    reports = [summarize(entry, None) for entry in entries]
    first = entries[0].first.config
    varied = {key for entry in entries for key in differences(first, entry.first.config)}
    others = sorted(varied - {"head", "forest.depth", "forest.trees"})
    runs = sorted(
        (_run(entry, report, others) for entry, report in zip(entries, reports, strict=True)),
        key=lambda run: (run["settings"], run["depth"] or 0, run["trees"] or 0),
    )
    k = deciding_k(reports[0])
    best = min(reports, key=lambda report: (report[f"top{k}_error"], report["log_loss"]))
    tied = sum(report[f"top{k}_error"] == best[f"top{k}_error"] for report in reports) - 1
    sentence = (
        f"Of {len(runs)} runs, {best['name']} has the lowest top-{k} error, "
        f"{best[f'top{k}_error']:.2f}%, which flatters it since it was picked on the same images"
        + (f"; {tied} more have that error, and no lower log-loss" if tied else "")
        + (f"; not scored: {', '.join(left_out)}" if left_out else "")
        + f"; {against_paper(best)}."
    )
    report = {"verdict": sentence, "format_version": FORMAT_VERSION, "sweep": runs}
    table = Table(
        "sweep",
        "The runs",
        ["Run", "Depth", "Trees", "Top-1 error", "Top-5 error", "Images", "Steps", "Hours", "MB"],
        [
            [
                *(run[key] for key in ("name", "depth", "trees", "top1_error")),
                Estimate(run["top5_error"], *run["top5_interval"]),
                run["images"],
                f"{run['step']:,} of {run['total_steps']:,}",
                run["hours"],
                run["checkpoint_megabytes"],
            ]
            for run in runs
        ],
        "Errors are per cent, with 95% intervals. Hours are those spent in training steps, on each "
        "run's own hardware. MB is the size of a checkpoint.",
    )
    plot = _by_depth if len({run["depth"] for run in runs} - {None}) > 1 else _by_run
    write_outputs(folder, report, title=name, tables={"sweep": table}, pictures=[plot(runs)])
    return report, [table]


def _run(entry: Entry, report: Report, others: Sequence[str]) -> dict[str, Any]:
    config, training = entry.first.config, report["runs"][0]["training"]
    settings = config.substance()
    return {
        **{k: report[k] for k in ("name", "images", "top1_error", "top5_error", "top5_interval")},
        "depth": settings.get("forest.depth"),
        "trees": settings.get("forest.trees"),
        "settings": ", ".join(f"{key}={settings[key]}" for key in others if key in settings),
        **{key: training[key] for key in ("step", "total_steps", "hours")},
        "checkpoint_megabytes": Path(training["checkpoint"]).stat().st_size / 1e6,
    }


def _by_run(runs: list[dict[str, Any]]) -> Picture:
    with styled(width=9.6) as figure:
        figure.set_figheight(min(1.2 + 0.3 * len(runs), 60))
        error, cost = figure.subplots(1, 2, sharey=True)
        for row, run in enumerate(runs):
            error.plot(run["top5_interval"], [row, row], "C0-", run["top5_error"], row, "C0o")
            cost.barh(row, run["hours"], 0.5, color="C0")
        error.set_yticks(range(len(runs)), [textwrap.fill(run["name"], 60) for run in runs])
        error.set(xlabel="Top-5 error (%)", ylim=(len(runs) - 0.5, -0.5))
        cost.set(xlabel="Hours")
        return picture("sweep", "Each run's error, with its 95% interval, and its cost.", figure)


def _by_depth(runs: list[dict[str, Any]]) -> Picture:
    lines = defaultdict(list)
    for run in runs:
        trees = f"forest.trees={run['trees']}" if run["trees"] else "softmax"
        lines[", ".join(filter(None, [trees, run["settings"]]))].append(run)
    with styled(width=9.6) as figure:
        panels = zip(figure.subplots(1, 2), ("top5_error", "hours"), strict=True)
        for axes, key in panels:
            for number, (label, line) in enumerate(lines.items()):
                style = {"label": label, "color": f"C{number}"}
                if line[0]["depth"]:
                    axes.plot([r["depth"] for r in line], [r[key] for r in line], "o-", **style)
                else:
                    axes.axhline(line[0][key], linestyle="--", **style)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.set(xlabel="Depth", ylabel="Hours" if key == "hours" else "Top-5 error (%)")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
        return picture("sweep", "Error and cost against depth and number of trees.", figure)
