"""What dndfnet-status says of a run, a sweep or a study."""

import json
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
from dndfnet.studies.study import Study

_COLUMNS = ["", "State", "Step", "Time left", "GPU-hours", "Epoch", "Top-1 error", "Top-5 error"]


def overview(folder: Path) -> str:
    if study := open_study(folder):
        return "\n".join(_of_a_study(study))
    if runs := statuses_in(folder):
        row = _row(folder.resolve().name, runs[0].state, runs, runs[0].gpu_hours)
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
    return text + "\nErrors are on a run's hold-out, if it has one." * has_errors


def _of_a_study(study: Study) -> Iterator[str]:
    rows, remarks = [], []
    for name in study.file.in_order():
        work, state = study.work(name), study.state(name)
        runs = work.statuses()
        is_one_run = [run.folder for run in runs] == [work.folder]
        if name:
            rows.append(_row(name, state, runs if is_one_run else [], study.spent(name) or None))
        if not (is_one_run or (name and state == "finished")):
            indent, begun = "  " * bool(name), {run.folder for run in runs}
            rows += [_row(indent + r.folder.name, r.state, [r], r.gpu_hours) for r in runs]
            waiting = {each.folder for each in work.planned()} - begun if runs or not name else ()
            rows += [
                _row(indent + f.name, "waiting", [], None) for f in sorted(filter(None, waiting))
            ]
        of_runs = defaultdict(list)
        for run in runs:
            for remark in _remarks(run):
                of_runs[remark].append(run.folder.relative_to(study.folder))
        for remark, (first, *more) in of_runs.items():
            remarks.append(f"{first}{f' and {len(more)} more' * bool(more)}: {remark}")
        said = [
            *([] if runs else read_journal(work.folder).get("warnings", [])),
            study.obstacle(name),
        ]
        if state == "halted":
            said.append(study.note(name).read_text("utf-8").strip())
        remarks += [f"{name}: {each}" for each in said if each]
    yield _table(rows) if rows else "No run has begun yet."
    yield from _what_is_left(study)
    yield from dict.fromkeys(remarks)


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


def _row(name: str, state: str, runs: Sequence[Status], spent: float | None) -> list[Cell]:
    if not runs:
        return [name, state, None, None, spent, None, None, None]
    (run,) = runs
    hours = run.hours_left
    left = None if not hours else f"{hours:,.1f} h" if hours > 1.5 else f"{60 * hours:.1f} min"
    errors = [run.scores.get(f"held_out_top{k}_error") for k in (1, 5)]
    epoch = f"{run.scores['epoch']:.4g}" if run.scores else None
    return [name, state, f"{run.step:,} of {run.last_step:,}", left, spent, epoch, *errors]


def _remarks(run: Status) -> Iterator[str]:
    if curve := waypoints(run.config, run.steps_per_epoch, "held_out_top5_error"):
        now = run.scores.get("epoch", 0)
        before, after = [e for e in curve if e <= now][-1:], [e for e in curve if e > now][:1]
        near = " and ".join(f"{curve[epoch]:g}% at epoch {epoch}" for epoch in before + after)
        yield f"By eye, the paper's figure 5 has a top-5 error of {near}."
    yield from run.warnings
