"""The two sides of a study's verdict while they train: seed by seed, at the same epoch."""

from pathlib import Path
from typing import Any

from dndfnet.reports.table import Cell, Table
from dndfnet.runtime.metrics_log import read_steps
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.status import Status
from dndfnet.studies.study import Study

_NO_VERDICT = (
    "This is no verdict. Each line has the held-out errors in two logs, at the latest epoch that "
    "both have scored, and the lead may still change."
)


def rivals(study: Study) -> list[str]:
    """The verdict's two stages, if both train and neither waits for the other."""
    file, pair = study.file, study.file.pair
    if len(pair) < 2 or any(file.stages[name].kind != "train" for name in pair):
        return []
    first, second = pair
    return [] if first in file.lineage(second) or second in file.lineage(first) else pair


def race(study: Study) -> Table | None:
    """None until both sides have scored one epoch."""
    if not (stages := rivals(study)):
        return None
    names = next(iter(study.file.differences.values()))
    rows: list[list[Cell]] = []
    for configs in zip(*map(study.configs, stages), strict=False):
        ours, theirs = (_scores_by_epoch(Path(config.run_dir)) for config in configs)
        if not (common := ours.keys() & theirs.keys()):
            continue
        epoch = max(common)
        seeds = " and ".join(dict.fromkeys(str(config.seed) for config in configs))
        errors = [
            _error(scores[epoch], k, study.file.rows[name].predict)
            for k in (1, 5)
            for name, scores in zip(names, (ours, theirs), strict=True)
        ]
        rows.append([seeds, f"{epoch:.4g}", *errors])
    if not rows:
        return None
    columns = ["Seed", "Epoch", *(f"{name}, top-{k}" for k in (1, 5) for name in names)]
    return Table("race", "The race so far", columns, rows, _NO_VERDICT)


def _scores_by_epoch(folder: Path) -> dict[float, dict[str, Any]]:
    run = RunDir(folder)
    if not run.config_file.exists():
        return {}
    status = Status.of(folder)
    epoch_ends = range(status.steps_per_epoch, status.step, status.steps_per_epoch)
    rows = read_steps(run.metrics_file, [*epoch_ends, max(1, status.step)])
    return {row["epoch"]: row for row in rows if "held_out_loss" in row}


def _error(scores: dict[str, Any], k: int, predict: str | None) -> float:
    """That of the head which the study's row names, or else the run's own."""
    key = f"held_out_top{k}_error"
    heads = sorted(name for name in scores if name.startswith(f"{key}/head"))
    if predict == "last" and heads:
        return scores[heads[-1]]
    return scores.get(f"{key}/{predict}", scores[key])
