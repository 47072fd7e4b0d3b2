"""A fair sweep's report: one verdict on the winners' seeds, and the trials behind them."""

from collections.abc import Sequence
from typing import Any

from dndfnet.config.run import as_typed
from dndfnet.errors import counted
from dndfnet.evaluation.runs import Side
from dndfnet.reports import cautions
from dndfnet.reports.cautions import listing
from dndfnet.reports.comparison import Tuning, compare
from dndfnet.reports.figures import report_figures
from dndfnet.reports.folder import ReportFolder
from dndfnet.reports.naming import named, spelt
from dndfnet.reports.summary import Report, each_run, over_seeds, what_was_scored
from dndfnet.reports.sweep_figures import cost_figure, search_figure
from dndfnet.reports.table import Cell, Table
from dndfnet.reports.tables import (
    costs_table,
    differences_table,
    error_columns,
    errors,
    over_seeds_table,
)
from dndfnet.reports.verdict import against_paper, verdict
from dndfnet.reports.writing import write_outputs
from dndfnet.studies.sweep_dir import SweepDir


def write_fair_report(
    folder: ReportFolder, sweep: SweepDir, winners: Sequence[Side], names: Sequence[str]
) -> tuple[Report, list[Table]]:
    """The first head's winner is set against each of the others."""
    ours, *rivals = sides = named(winners, names)
    tuned = {side.head: _tuning(sweep, side) for side in sides}
    compared = [(theirs, compare(ours, theirs, tuned=tuned)) for theirs in rivals]
    report: Report = what_was_scored(*sides) | {
        "holdout_per_class": sweep.plan.holdout_per_class,
        "holdout_share": ours.first.trained_with.data.holdout_share,
        "chosen": {side.head: _chosen(sweep, side, tuned[side.head]) for side in sides},
        "comparison": compared[0][1],
        "comparisons": {theirs.head: comparison for theirs, comparison in compared},
        "trials": {head: _trials(sweep, head) for head in tuned},
    }
    effort = listing([f"{counted(t.trials, 'trial')} of the {head}" for head, t in tuned.items()])
    if len({each.trials for each in tuned.values()}) == 1:
        effort = f"{counted(tuned[ours.head].trials, 'trial')} of each head"
    finding = verdict(ours, compared, f"After {effort}, ")
    report = finding.opening(*against_paper(report, report["chosen"][ours.head]["runs"])) | report
    by_label = {theirs.label: comparison for theirs, comparison in compared}
    tables = [
        _chosen_table(report),
        over_seeds_table(report, by_label),
        costs_table(sides),
        _runs_table(report),
        _trials_table(report),
        differences_table(ours.label, by_label),
    ]
    others = listing([side.label if names else spelt(side.head) for side in rivals])
    pictures = [search_figure(sides, report["trials"], sweep.plan.k)]
    pictures += cost_figure([*report["chosen"].values()], sweep.plan.k) if rivals[1:] else []
    pictures += report_figures(sides, in_detail=len(sides) == 2)
    write_outputs(folder, report, f"{ours.label} against {others}, equally tuned", tables, pictures)
    return report, tables[:3]


def _chosen(sweep: SweepDir, side: Side, tuning: Tuning) -> dict[str, Any]:
    return over_seeds(side) | {
        "name": side.label,
        "trials": tuning.trials,
        "settings": sweep.winner(side.head).settings,
        "at_the_edge": sweep.edges(side.head),
        "runs": each_run(side),
    }


def _trials(sweep: SweepDir, head: str) -> list[dict[str, Any]]:
    trials = []
    for trial in sweep.plan.trials[head]:
        ended = sweep.outcome(trial)
        assert ended, "only a finished sweep is scored"
        trials.append(
            {"name": trial.name, "settings": trial.settings, "failure": ended.failure}
            | {f"top{k}_error": ended.errors.get(k) for k in (1, 5)}
            | {"log_loss": ended.log_loss, "won": trial == sweep.winner(head)}
        )
    return trials


def _tuning(sweep: SweepDir, side: Side) -> Tuning:
    head, settings, notes = side.head, sweep.winner(side.head).settings, []
    for key, edge in sweep.edges(head).items():
        value = f"{key}={as_typed(settings[key])}"
        fix = f"Give {value} to centre the grid there" if key == f"{head}.lr_multiplier" else ""
        notes.append(
            f"The best trial of {side.subject} lies at the edge of its grid: {value} is the {edge} "
            f"value that was tried. {fix or 'Add values beyond it'}."
        )
    if "forest.trees" in settings:
        tried = [trial.settings["forest.trees"] for trial in sweep.plan.trials[head]]
        forests = [side.first.config.forest.model_copy(update={"trees": trees}) for trees in tried]
        notes += cautions.trees_take_turns((forest, side.first.step) for forest in forests)
    if failed := len(sweep.plan.seeds) - len(side.runs):
        notes.append(
            f"{failed} of the {len(sweep.plan.seeds)} seeds of {side.subject} failed to learn and "
            "are left out, which flatters it."
        )
    return Tuning(sweep.tries(head), sweep.has_found_the_rate(head), failed, notes)


def _typed(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={as_typed(value)}" for key, value in settings.items())


def _chosen_table(report: Report) -> Table:
    size = f"{report['holdout_per_class']:,} {report['unit']} a class"
    if share := report["holdout_share"]:
        size = f"{share:.0%} of each class, up to {size}"
    return Table(
        "chosen",
        "The winners",
        ["Head", "Chosen", "Trials", "Seeds", *error_columns(report), "Log-loss"],
        [
            [
                *(each["name"], _typed(each["settings"]), each["trials"], each["seeds"]),
                *(*errors(report, each), each["log_loss"]),
            ]
            for each in report["chosen"].values()
        ],
        "Errors are per cent: means over the seeds, and their standard deviations. No run was "
        f"trained on the hold-out of {size}.",
    )


def _runs_table(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [each["name"], run["config"]["seed"], *errors(report, run), each["steps_a_tree"]]
        for each in report["chosen"].values()
        for run in each["runs"]
    ]
    columns = ["Head", "Seed", *error_columns(report), "Steps a tree"]
    return Table("runs", "Each seed", columns, rows)


def _trials_table(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [
            report["chosen"][head]["name"],
            _typed(trial["settings"]),
            *errors(report, trial),
            trial["log_loss"],
            "chosen" if trial["won"] else "did not learn" if trial["failure"] else "",
        ]
        for head, trials in report["trials"].items()
        for trial in trials
    ]
    columns = ["Head", "Settings", *error_columns(report), "Log-loss", "Outcome"]
    return Table("trials", "The trials, on the hold-out", columns, rows)
