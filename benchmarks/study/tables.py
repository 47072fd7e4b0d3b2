"""The study's Markdown tables. Rows are named by their overrides."""

from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.study.results import Result, errors_by_image
from dndfnet.evaluation.statistics import over_seeds, spread

Seeded = Mapping[str, Sequence[Result]]


def trials(rows: Mapping[str, Result | None]) -> list[str]:
    """One run a row."""
    columns = ["Top-1 error", "Top-5 error", "Log-loss", "Minutes", "Hardware"]
    return _table(columns, {name: _cells(result) for name, result in rows.items()})


def seeds(rows: Seeded) -> list[str]:
    columns = ["Top-1 error", "Top-5 error", "Of each seed", "Log-loss", "Minutes", "Hardware"]
    cells = {
        name: [
            _mean_and_deviation([run["top1_error"] for run in runs]),
            _mean_and_deviation([run["top5_error"] for run in runs]),
            ", ".join(f"{run['top5_error']:.2f}" for run in runs),
            f"{np.mean([run['log_loss'] for run in runs]):.2f}",
            _minutes(float(np.mean([run["minutes"] for run in runs]))),
            "; ".join(sorted({_hardware(run) for run in runs})),
        ]
        for name, runs in rows.items()
    }
    return _table(columns, cells)


def differences(rows: Seeded) -> list[str]:
    """Each row's top-5 error less the first row's."""
    (_, control), *others = rows.items()
    theirs = np.stack([errors_by_image(run) for run in control])
    cells = {}
    for name, runs in others:
        test = over_seeds(np.stack([errors_by_image(run) for run in runs]), theirs)
        intervals = [test.sample_interval, *([test.seed_interval] if len(control) > 1 else [])]
        cells[name] = [
            f"{test.difference:+.2f}",
            f"{test.difference / theirs.mean():+.0f}%" if theirs.any() else "",
            *("{:+.2f} to {:+.2f}".format(*each) if each else "" for each in intervals),
        ]
    columns = ["Top-5 error less the first row's", "Relative", "Interval over images"]
    return _table([*columns, "Interval over seeds"] if len(control) > 1 else columns, cells)


def heads(rows: Seeded) -> list[str]:
    """What averaging the heads gives, for either kind of head."""
    cells = {}
    for name, runs in rows.items():
        alone = np.array([[head["top5_error"] for head in run["heads"].values()] for run in runs])
        together = np.array([run["top5_error"] for run in runs])
        columns = [*alone.T, together, together - alone[:, -1]]
        cells[name] = [_mean_and_deviation(column.tolist()) for column in columns]
    return _table(["First head", "Second", "Last", "Their mean", "Mean less last"], cells)


def _table(columns: list[str], rows: Mapping[str, list[str]]) -> list[str]:
    alignment = "|".join("---" if column == "Hardware" else "--:" for column in columns)
    labelled = ([f"`{name}`" if name else "Nothing more", *cells] for name, cells in rows.items())
    body = [f"| {' | '.join(cells)} |" for cells in labelled]
    return [f"| With | {' | '.join(columns)} |", f"|---|{alignment}|", *body]


def _cells(result: Result | None) -> list[str]:
    if result is None:
        return ["", "not run", "", "", ""]
    if result.get("dead"):
        return ["", f"stopped as dead at step {result['steps']}", "", "", _hardware(result)]
    if result["diverged"]:
        return ["", f"diverged at step {result['steps'] + 1}", "", "", _hardware(result)]
    interval = " ({:.1f}–{:.1f})".format(*result["top5_interval"]) if "images" in result else ""
    return [
        f"{result['top1_error']:.1f}",
        f"{result['top5_error']:.1f}{interval}",
        f"{result['log_loss']:.2f}",
        _minutes(result["minutes"]) if "minutes" in result else "",
        _hardware(result),
    ]


def _minutes(minutes: float) -> str:
    return f"{minutes:.0f}" if minutes >= 1 else f"{minutes:.2f}"


def _hardware(result: Result) -> str:
    in_bfloat16 = result.get("settings", {}).get("precision") == "bfloat16"
    return str(result["hardware"]) + (", bfloat16" if in_bfloat16 else "")


def _mean_and_deviation(values: list[float]) -> str:
    return "{:.2f} ± {:.2f}".format(*spread(values))
