"""What dndfnet-status says of a run, a sweep or a study."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dndfnet.errors import UserError
from dndfnet.evaluation.published import waypoints
from dndfnet.files import read_bytes
from dndfnet.formats import upgraded
from dndfnet.reports.table import Cell, Table
from dndfnet.runtime.journal import read_journal
from dndfnet.runtime.status import Status, statuses_in
from dndfnet.studies.budget import Budget, Cost, cost_key, spelt
from dndfnet.studies.opening import open_study
from dndfnet.studies.race import race
from dndfnet.studies.study import Study

_COLUMNS = ["", "State", "Step", "Time left", "GPU-hours", "Epoch", "Top-1 error", "Top-5 error"]


def overview(folder: Path) -> str:
    if study := open_study(folder):
        return "\n".join(_of_a_study(study))
    if runs := statuses_in(folder):
        row = _row(folder.resolve().name, runs[0].state, runs[0], runs[0].gpu_hours)
        return "\n".join([_table([row]), *_remarks(runs[0])])
    if trials := [*folder.glob("trials.jsonl"), *sorted(folder.glob("?" * 12 + ".json"))]:
        return _of_stored_trials(trials)
    raise UserError(
        f"{folder} holds no run, sweep or study. A job that is still in the queue, or is starting "
        "up, has not written one yet."
    )


def _table(rows: Sequence[Sequence[Cell]]) -> str:
    text = Table("status", "", _COLUMNS, rows).text()
    has_errors = any(row[-1] is not None for row in rows)
    if has_errors:
        text += "\nErrors are on the validation set, or on a run's hold-out if it has one."
    return text


def _of_a_study(study: Study) -> Iterator[str]:
    rows: list[list[Cell]] = []
    remarks: list[str] = []
    for name in study.file.in_order():
        state, runs = study.state(name), study.work(name).statuses()
        rows += _rows_of_a_stage(study, name, state, runs)
        remarks += _remarks_on_runs(runs, study.folder)
        remarks += [f"{name}: {remark}" for remark in _remarks_on_a_stage(study, name, state, runs)]
    yield _table(rows) if rows else "No run has begun yet."
    if side_by_side := race(study):
        yield f"\n{side_by_side.text()}\n{side_by_side.note}\n"
    yield from _what_is_left(study)
    yield from dict.fromkeys(remarks)


def _rows_of_a_stage(
    study: Study, name: str, state: str, runs: Sequence[Status]
) -> Iterator[list[Cell]]:
    """The stage's own row, and below it its runs'. A sweep has its total last instead."""
    work = study.work(name)
    is_one_run = [run.folder for run in runs] == [work.folder]
    if name and is_one_run:
        yield _row(name, state, runs[0], study.spent(name) or None)
    elif name:
        yield _total(study, name, state, runs)
    if name:
        for variant, errors in work.errors_of_winners().items():
            yield [*_row(f"  {variant}", "winner", None, None)[:-2], errors[1], errors[5]]
    if is_one_run or (name and state == "finished"):
        return
    indent = "  " if name else ""
    for run in runs:
        yield _row(indent + run.folder.name, run.state, run, run.gpu_hours)
    if runs or not name:
        planned = {run.folder for run in work.planned() if run.folder}
        for folder in sorted(planned - {run.folder for run in runs}):
            yield _row(indent + folder.name, "waiting", None, None)
    if runs and not name:
        yield _total(study, name, "", runs)


def _total(study: Study, name: str, state: str, runs: Sequence[Status]) -> list[Cell]:
    """A stage's row. Once its seeds have all ended, it has their mean errors."""
    row = _row(name or "In all", state, None, study.spent(name) or None)
    if not runs:
        return row
    row[_COLUMNS.index("Step")] = study.work(name).progress()
    if not study.has_ended(name):
        row[_COLUMNS.index("Time left")] = _duration(_hours_left(study, name, runs))
    scores = [run.scores for run in runs if run.state == "finished" and run.scores]
    if state == "finished" and study.file.stages[name].kind == "train" and scores:
        errors = [statistics.fmean(run[f"held_out_top{k}_error"] for run in scores) for k in (1, 5)]
        row[_COLUMNS.index("Epoch") :] = [f"{scores[0]['epoch']:.4g}", *errors]
    return row


def _hours_left(study: Study, name: str, runs: Sequence[Status]) -> float | None:
    """Of its runs one after another, if those to come take as long as their like have."""
    budget = Budget(study, lambda _name, _config: Cost(1.0, 1.0), only=[name])
    if not budget.is_measured:
        return None
    return budget.hours[name].least * budget.gpus(name) / max(run.gpus for run in runs)


def _remarks_on_runs(runs: Sequence[Status], within: Path) -> Iterator[str]:
    """Each remark once, with the first run that it is about."""
    folders = defaultdict(list)
    for run in runs:
        for remark in _remarks(run):
            folders[remark].append(run.folder.relative_to(within))
    for remark, (first, *others) in folders.items():
        yield f"{first} and {len(others)} more: {remark}" if others else f"{first}: {remark}"


def _remarks_on_a_stage(
    study: Study, name: str, state: str, runs: Sequence[Status]
) -> Iterator[str]:
    if not runs:  # it may pack or score, and then has a journal of its own
        yield from read_journal(study.work(name).folder).get("warnings", [])
    if obstacle := study.obstacle(name):
        yield obstacle
    if state == "halted":
        yield study.note(name).read_text("utf-8").strip()


def _what_is_left(study: Study) -> Iterator[str]:
    spent, limit = study.spent(), study.settings.gpu_hours
    left = f" of {limit:g}, so {spelt(max(limit - spent, 0))} are left" if limit else ""
    yield f"Spent: {spelt(spent)} GPU-hours{left}."
    if stored := study.estimates:
        budget = Budget(study, lambda name, config: Cost(*stored.get(cost_key(name, config), ())))
        if paid := budget.paid().keys() - budget.ended:
            basis = "the speed so far" if budget.is_measured else "the plan"
            yield (
                f"By {basis}, the stages that are paid for need {budget.gpu_hours(*paid).spelt()} "
                f"more GPU-hours, and as Slurm jobs {budget.wall_clock(paid).spelt()} hours on the "
                "clock, without waiting in a queue."
            )


def _of_stored_trials(files: Sequence[Path]) -> str:
    """The results that `python -m benchmarks.study` kept, before study files took its place."""
    keys, rows = ("steps", "top1_error", "top5_error", "log_loss"), []
    for file in files:
        try:
            trials = [
                upgraded("trials", json.loads(x), file) for x in read_bytes(file).splitlines()
            ]
            rows += [[*map(each.get, keys), " ".join(each["overrides"])] for each in trials]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{file} is damaged. Remove the broken line.") from error
    return Table("trials", "", ["Steps", *_COLUMNS[-2:], "Log-loss", "Overrides"], rows).text()


def _row(name: str, state: str, run: Status | None, spent: float | None) -> list[Cell]:
    if run is None:
        return [name, state, None, None, spent, None, None, None]
    steps = f"{run.step:,} of {run.last_step:,}"
    errors = [run.scores.get(f"held_out_top{k}_error") for k in (1, 5)]
    epoch = f"{run.scores['epoch']:.4g}" if run.scores else None
    return [name, state, steps, _duration(run.hours_left), spent, epoch, *errors]


def _duration(hours: float | None) -> str | None:
    if not hours:
        return None
    return f"{hours:,.1f} h" if hours > 1.5 else f"{60 * hours:.1f} min"


def _remarks(run: Status) -> Iterator[str]:
    if curve := waypoints(run.config, run.steps_per_epoch, "held_out_top5_error"):
        now = run.scores.get("epoch", 0)
        passed = [epoch for epoch in curve if epoch <= now]
        ahead = [epoch for epoch in curve if epoch > now]
        near = " and ".join(f"{curve[n]:g}% at epoch {n}" for n in passed[-1:] + ahead[:1])
        yield f"By eye, the paper's figure 5 has a top-5 error of {near}."
    yield from run.warnings
