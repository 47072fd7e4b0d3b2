"""A stage's command, tables and figure, from the results that are kept."""

import textwrap
from pathlib import Path

from benchmarks.pages import write_passage
from benchmarks.study import figures, tables
from benchmarks.study.results import Results
from benchmarks.study.stages import Stage

_MOST_CURVES = 6


def write_stage(page: Path, stage: Stage, results: Results) -> None:
    rows = {" ".join(trial): [*map(results.of, stage.runs(trial))] for trial in stage.trials}
    done = {name: [*filter(None, runs)] for name, runs in rows.items() if all(runs)}
    scored = len(done) == len(rows) and not any(r["diverged"] for rs in done.values() for r in rs)
    lines, figure = _command(stage), b""
    if not stage.seeds:
        lines += tables.trials({name: runs[0] for name, runs in rows.items()})
        if stage.compare and scored:
            lines += ["", *tables.differences(done)]
        curves = {name: runs[0].get("curves", {}) for name, runs in done.items()}
        curves = {name: each for name, each in curves.items() if len(each.get("step", [])) > 1}
        if 0 < len(curves) <= _MOST_CURVES:
            figure = figures.curves(curves)
    elif not scored:
        by_seed = ((name, *run) for name, runs in rows.items() for run in enumerate(runs))
        lines += tables.trials({f"{name} seed={seed}": run for name, seed, run in by_seed})
    else:
        lines += [*tables.seeds(done), "", *tables.differences(done)]
        if len(next(iter(done.values()))[0]["heads"]) > 1:
            lines += ["", *tables.heads(done)]
    if figure:
        plot = results.folder / f"{stage.name}.png"
        plot.write_bytes(figure)
        lines += ["", f"![Held-out error and loss by step]({plot.relative_to(page.parent)})"]
    write_passage(page, f"benchmarks.study: {stage.name}", lines)


def write_variables(page: Path, variables: dict[str, str]) -> None:
    lines = [f"{name}={value}" for name, value in variables.items()]
    write_passage(page, "benchmarks.study: classes", ["```sh", *lines, "```"])


def _command(stage: Stage) -> list[str]:
    overrides = stage.as_typed([])
    command = " ".join(["python train.py data.root=DIR", *overrides])
    wrapped = textwrap.wrap(
        command, 96, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return ["```sh", " \\\n".join(wrapped), "```", ""]
