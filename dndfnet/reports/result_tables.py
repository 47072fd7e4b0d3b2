"""The tables with a line for each model: its errors, its cost and the trials that tuned it."""

from collections.abc import Sequence
from typing import Any

from dndfnet.config.run import as_typed
from dndfnet.errors import counted
from dndfnet.evaluation.published import BENCHMARKS
from dndfnet.evaluation.rows import Row
from dndfnet.reports.records import Record, error_columns, error_with_interval, errors
from dndfnet.reports.summary import Outline, Report, ks
from dndfnet.reports.table import Cell, Spread, Table, time_unit
from dndfnet.reports.verdict import untuned
from dndfnet.reports.words import listing

_NAME_AND_TITLE = {
    "grid": ("settings", "The settings"),
    "fair": ("chosen", "The winners"),
    "study": ("table2", "The results"),
}


def all_rows(outline: Outline, report: Report) -> Table:
    """A row that has not been scored shows its state in place of its errors."""
    records = report["rows"]
    shown_ks = ks(report) if outline.scored else (1, 5)
    has_seeds = any(record.get("seeds", 1) > 1 for record in records)
    has_ensembles = any(record.get("models", 1) > 1 for record in records)
    unit, per_hour = time_unit(record.get("hours", 0) for record in records)
    is_a_study = outline.kind == "study"
    columns = ["Model", "Chosen", "Seeds", "Models", *(f"Top-{k} error" for k in shown_ks)]
    columns += ["Log-loss", f"Training {unit}", "Published top-5", "State"]

    def cells(record: Record) -> list[Cell]:
        if "runs" not in record:
            blanks = [None] * (len(columns) - 2)
            return [record["label"], *blanks, record["state"]]
        return [
            record["label"],
            None if is_a_study else _as_overrides(record["settings"] or {}),
            record["seeds"] if has_seeds else None,
            record["models"] if has_ensembles else None,
            *(Spread(record[f"top{k}_error"], record[f"top{k}_deviation"]) for k in shown_ks),
            record["log_loss"],
            None if is_a_study else per_hour * record["hours"],
            record["published"] if record["comparable"] else None,
            None,
        ]

    name, title = _NAME_AND_TITLE[outline.kind]
    if len(outline.scored) < len(records):
        title += " so far"
    notes = ["Errors are per cent.", how_it_was_measured(outline), outline.note]
    note = " ".join(note for note in notes if note)
    rows = [cells(record) for record in records]
    caption = f"{title}, with errors in per cent. {in_brief(outline)}"
    if any(record["published"] and record["comparable"] is False for record in records):
        some = any(record["published"] and record["comparable"] for record in records)
        which = "Rows without a published error" if some else "They"
        caption += f" {which} are not comparable with the paper's."
    return Table(name, title, columns, rows, note, caption=caption)


def in_brief(outline: Outline) -> str:
    """What a table's caption must say of the samples, the seeds and the tuning."""
    rows = outline.scored
    if not rows:
        return ""
    words = f"Scored on {_samples(rows)}"
    if seeds := _seeds(rows):
        words += f"; ± is the standard deviation over {seeds} seeds"
    if trials := [row.tuning.count for row in rows if row.tuning]:
        which = "Each was" if len(trials) == len(rows) else "Some were"
        return f"{words}. {which} tuned in {counted(max(trials), 'trial')}."
    if outline.kind == "grid" and untuned(rows):
        return f"{words}. The settings were not tuned."
    return f"{words}."


def _samples(rows: Sequence[Row]) -> str:
    sizes = sorted({len(row.result.labels) for row in rows})
    counts = " or ".join(f"{size:,}" for size in sizes)
    split = "hold-out" if rows[0].result.split == "holdout" else "validation"
    return f"{counts} {split} {rows[0].first.config.unit}"


def _seeds(rows: Sequence[Row]) -> str:
    """The numbers of seeds that the rows have. It is empty if each is one model."""
    counts = sorted({len(row.runs) for row in rows if not row.is_one_model})
    return " or ".join(str(count) for count in counts)


def how_it_was_measured(outline: Outline) -> str:
    """The samples, the seeds and the tuning, in full, for a table's note."""
    rows = outline.scored
    if not rows:
        return ""
    precisions = sorted({row.first.trained_with.precision for row in rows})
    words = f"Trained in {listing(precisions)}, and scored on {_samples(rows)}."
    if seeds := _seeds(rows):
        words += f" A ± is the standard deviation over {seeds} seeds."
    else:
        words += " There is one seed."

    trials = {row.label: row.tuning.count for row in rows if row.tuning}
    if trials:
        subject = "Each model was" if len(trials) == len(rows) else f"{listing(list(trials))} were"
        words += f" {subject} tuned on a hold-out, in {counted(max(trials.values()), 'trial')}."
    elif outline.kind == "grid" and untuned(rows):
        words += " The settings share their learning rates, and were not tuned."
    return words


def beside_the_paper(report: Report) -> Table:
    benchmark = BENCHMARKS[report["benchmark"]]
    k = benchmark.k
    rows: list[list[Cell]] = [
        [row["label"], error_with_interval(row, k), row["models"], report["crops"], "ours"]
        for row in report["rows"]
    ]
    rows += [
        [row["model"], row[f"top{k}_error"], row["models"], row["crops"], "published"]
        for row in report["published"]
    ]
    return Table(
        "results",
        f"Our results beside the paper's {benchmark.place}",
        ["Model", f"Top-{k} error", "Models", "Crops", "Source"],
        rows,
        "Errors are per cent, with 95% intervals. The published rows are from Kontschieder et al., "
        f"ICCV 2015, on {benchmark.scored_on}.",
    )


def costs(records: Sequence[Record]) -> Table:
    rows = []
    for record in records:
        if cost := record["head_cost"]:
            leaf_entries = cost["leaf_entries"] or None  # blank for a head without leaves
            rows.append([record["label"], cost["weights"], leaf_entries, cost["multiply_adds"]])
    return Table(
        "costs",
        "The size and cost of the heads",
        ["Run", "Weights", "Leaf entries", "Multiply-adds"],
        rows,
        "Of one model's heads that vote, without the backbone. A forest's weights are those of its "
        "splits. Multiply-adds are those of the matrix products in one prediction.",
    )


def trials(report: Report, rows: Sequence[Row]) -> Table:
    """A search that tuned several rows is listed once, under the first of them."""
    listed = []
    lines: list[list[Cell]] = []
    for row in rows:
        if not row.tuning or row.tuning.trials in listed:
            continue
        listed.append(row.tuning.trials)
        for trial in row.tuning.trials:
            overrides = _as_overrides(trial["settings"])
            scores = [*errors(report, trial), trial["log_loss"]]
            lines.append([row.label, overrides, *scores, _outcome(trial)])
    columns = ["Model", "Settings", *error_columns(report), "Log-loss", "Outcome"]
    return Table("trials", "The trials, on the hold-out", columns, lines)


def _outcome(trial: dict[str, Any]) -> str:
    if trial["won"]:
        return "chosen"
    return "did not learn" if trial["failure"] else ""


def _as_overrides(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={as_typed(value)}" for key, value in settings.items())
