"""One table and one plot for the runs of a sweep."""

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
    others = sorted(varied - {"forest.depth", "forest.trees"})
    runs = sorted(
        (_run(entry, report, others) for entry, report in zip(entries, reports, strict=True)),
        key=lambda run: (run["settings"], run["depth"] or 0, run["trees"] or 0),
    )
    k = deciding_k(reports[0])
    best = min(reports, key=lambda report: report[f"top{k}_error"])
    sentence = (
        f"Of {len(runs)} runs, {best['name']} has the lowest top-{k} error, "
        f"{best[f'top{k}_error']:.2f}%, which flatters it since it was picked on the same images"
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
    write_outputs(folder, report, title=name, tables={"sweep": table}, pictures=[_plot(runs)])
    return report, [table]


def _run(entry: Entry, report: Report, others: Sequence[str]) -> dict[str, Any]:
    config, training = entry.first.config, report["runs"][0]["training"]
    settings, is_forest = config.substance(), config.head == "forest"
    return {
        **{k: report[k] for k in ("name", "images", "top1_error", "top5_error", "top5_interval")},
        "depth": config.forest.depth if is_forest else None,
        "trees": config.forest.trees if is_forest else None,
        "settings": ", ".join(f"{key}={settings[key]}" for key in others if key in settings),
        **{key: training[key] for key in ("step", "total_steps", "hours")},
        "checkpoint_megabytes": Path(training["checkpoint"]).stat().st_size / 1e6,
    }


def _plot(runs: list[dict[str, Any]]) -> Picture:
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
