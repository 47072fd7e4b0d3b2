"""The tables that break a row's error down: by head, by run and by class."""

from collections.abc import Sequence

from dndfnet.reports.records import Record, error_columns, error_with_interval, head_cell
from dndfnet.reports.summary import Outline, Report, ks, per_class
from dndfnet.reports.table import Cell, Table, time_unit

_EXTREME_CLASSES = 5


def by_head(report: Report, records: Sequence[Record]) -> Table:
    rows: list[list[Cell]] = []
    for record in records:
        for name, scores in record["predictors"].items():
            predicts = name == record["predicts_with"]
            if predicts or len(record["heads"]) > 1:
                head = head_cell(f"{name} (predicts)" if predicts else name, record["heads"])
                errors = [error_with_interval(scores, k) for k in ks(report)]
                losses = [scores["log_loss"], scores["calibration_error"]]
                rows.append([record["label"], head, *errors, *losses])
    title = "The errors"
    note = (
        "Errors are per cent, with 95% intervals. Log-loss is in nats. Calibration is the "
        "expected gap between confidence and accuracy, in points."
    )
    if len(rows) > len(records):
        title = "Each head and their mean"
        note = f"head0 is nearest the input. {note}"
    columns = ["Run", "Head", *error_columns(report), "Log-loss", "Calibration"]
    return Table("heads", title, columns, rows, note)


def by_run(report: Report, records: Sequence[Record]) -> Table:
    runs = [run for record in records for run in record["runs"]]
    hours = [run["training"]["hours"] if run["training"] else 0 for run in runs]
    unit, per_hour = time_unit(hours)
    sizes_differ = len({run["images"] for run in runs}) > 1
    rows: list[list[Cell]] = []
    for record in records:
        # The runs of a study are told apart by their seeds, and those that a user lists by name.
        shows_names = record["models"] > 1 and "per_class" in report
        for run in record["runs"]:
            training = run["training"] or {}
            rows.append(
                [
                    record["label"],
                    run["name"] if shows_names else None,
                    run["seed"],
                    *(error_with_interval(run, k) for k in ks(report)),
                    run["images"] if sizes_differ else None,
                    training.get("step"),
                    run["steps_a_tree"],
                    per_hour * training.get("hours", 0),
                    training.get("megabytes"),
                ]
            )
    columns = ["Model", "Run", "Seed", *error_columns(report), report["unit"].capitalize()]
    columns += ["Steps", "Steps a tree", f"Training {unit}", "MB"]
    return Table(
        "runs",
        "Each run alone",
        columns,
        rows,
        "Errors are per cent, with 95% intervals. Trees that take turns share the steps, and their "
        "mean is given. The time is that of the steps, on each run's own hardware. MB is the size "
        "of a checkpoint.",
    )


def by_class(outline: Outline, report: Report) -> Table:
    """The classes with the lowest and the highest error, or with a baseline the largest gaps."""
    featured, unit = outline.featured, report["unit"]
    classes, k = per_class(*featured), featured[0].k
    has_baseline = f"baseline_top{k}_error" in classes[0]

    def gap(record: Record, k: int) -> float:
        return record[f"top{k}_error"] - record.get(f"baseline_top{k}_error", 0)

    ranked = sorted(classes, key=lambda record: (gap(record, k), gap(record, 1)))
    if len(ranked) > 2 * _EXTREME_CLASSES:
        ranked = ranked[:_EXTREME_CLASSES] + ranked[-_EXTREME_CLASSES:]
    rows = []
    for record in ranked:
        name = record["name"]
        if name != record["class"]:
            name += f" ({record['class']})"
        cells = [name, record["images"], record[f"top{k}_error"]]
        if has_baseline:
            cells += [record[f"baseline_top{k}_error"], gap(record, k)]
        rows.append(cells)

    title = "The easiest and hardest classes"
    columns = ["Class", unit.capitalize(), f"Top-{k} error"]
    if has_baseline:
        title = "The classes that gain and lose most"
        rival = "Baseline" if outline.kind == "run" else f"That of {featured[1].subject}"
        columns += [rival, "Difference"]
    note = f"With few {unit} a class, the extremes are partly chance."
    return Table("classes", title, columns, rows, note)


def unreadable(record: Record) -> Table:
    rows = [[image["name"], image["reason"]] for image in record["unreadable"]]
    return Table("unreadable", "Unreadable images, counted as errors", ["Image", "Reason"], rows)
