"""The tables of a report. One that has no rows for this report is left out."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from dndfnet.config.run import Config, as_typed
from dndfnet.errors import counted
from dndfnet.evaluation.published import BENCHMARKS, assumed_settings
from dndfnet.evaluation.rows import Row
from dndfnet.reports.cautions import listing
from dndfnet.reports.comparison import Pair
from dndfnet.reports.grid import Grid
from dndfnet.reports.summary import Outline, Report, ks, per_class
from dndfnet.reports.table import Cell, Estimate, Spread, Table, display, time_unit
from dndfnet.reports.verdict import untuned

Record = dict[str, Any]  # a row, as report.json has it

_EXTREME_CLASSES = 5
_INTERVALS = ("interval", "interval_over_samples", "interval_over_both")
_OF_THE_ROWS = {
    "grid": ("settings", "The settings"),
    "fair": ("chosen", "The winners"),
    "study": ("table2", "The results"),
}


def report_tables(outline: Outline, report: Report) -> list[Table]:
    rows, pairs, featured = outline.scored, outline.pairs, outline.featured
    records = [each for each in report["rows"] if "runs" in each]
    shown = [records[[*map(id, rows)].index(id(row))] for row in featured]
    tables: list[Any] = []
    if outline.kind == "run":
        tables = [report["comparable"] and _beside_the_paper(report)]
    elif outline.kind == "study":
        tables = [_rows(outline, report), _gain(outline, report)]
    else:
        grid = Grid(records).table(rows[0].k, _how(outline))
        tables = [grid, _rows(outline, report), _gain(outline, report)]
    if rows:
        only_trees = all(row.has_trees for row in featured if row.result.scores.by_forest_size)
        tables += [
            _heads(report, shown),
            _comparison(report, pairs),
            _over_seeds(report, pairs),
            _runs(report, records) if len(records) > 1 or records[0]["runs"][1:] else None,
            *outline.tables,
            _costs(records),
            _trials(report, [*featured, *rows]),
            _by_size(report, shown, only_trees),
            _tree_use(shown),
            _levels(shown),
            featured and _classes(featured, report["unit"], outline.kind == "run"),
            outline.kind != "grid" and _differences(outline.deciding),
            report["benchmark"] and _departures(report, shown),
            (report["benchmark"] or outline.kind == "study") and _assumptions(featured),
            _unreadable(records[0]),
            _provenance(shown),
        ]
    return [table for table in tables if table and table.rows]


def all_runs(records: Sequence[Record]) -> Iterator[dict[str, Any]]:
    """Each run of an ensemble, but of several seeds only the first."""
    for row in records:
        for run in row["runs"][: row["models"]]:
            yield run if row["models"] > 1 else run | {"name": row["label"]}


def _error(scores: dict[str, Any], k: int) -> Estimate:
    return Estimate(scores[f"top{k}_error"], *scores[f"top{k}_interval"])


def error_columns(report: Report) -> list[str]:
    return [f"Top-{k} error" for k in ks(report)]


def errors(report: Report, scores: dict[str, Any]) -> list[Cell]:
    return [scores[f"top{k}_error"] for k in ks(report)]


def _how(outline: Outline) -> str:
    """The seeds, the samples and the tuning, for a caption."""
    if not (rows := outline.scored):
        return ""
    seeds = sorted({len(row.runs) for row in rows if not row.is_one_model})
    images = sorted({len(row.result.labels) for row in rows})
    where = "held-out training" if rows[0].result.split == "holdout" else "validation"
    unit, precisions = rows[0].first.config.unit, {r.first.trained_with.precision for r in rows}
    words = (
        f"Trained in {listing(sorted(precisions))}, and scored on "
        f"{' or '.join(f'{count:,}' for count in images)} {where} {unit}."
    )
    if seeds:
        words += f" A ± is the standard deviation over {' or '.join(map(str, seeds))} seeds."
    else:
        words += " There is one seed."
    tuned = [row for row in rows if row.tuning]
    if trials := {row.tuning.count for row in rows if row.tuning}:
        whose = (
            "Each model was"
            if len(tuned) == len(rows)
            else f"{listing([r.label for r in tuned])} were"
        )
        words += f" {whose} tuned on a hold-out, in {counted(max(trials), 'trial')}."
    elif outline.kind == "grid" and untuned(rows):
        words += " The settings share their learning rates, and were not tuned."
    return words


def _rows(outline: Outline, report: Report) -> Table:
    records, shown = report["rows"], ks(report) if outline.scored else (1, 5)
    has_seeds = any(each.get("seeds", 1) > 1 for each in records)
    has_ensembles = any(each.get("models", 1) > 1 for each in records)
    unit, scale = time_unit(each.get("hours", 0) for each in records)
    is_a_study = outline.kind == "study"

    def row(each: Record) -> list[Cell]:
        if "runs" not in each:
            return [each["label"], *[None] * (len(columns) - 2), each["state"]]
        return [
            each["label"],
            None if is_a_study else typed(each["settings"] or {}),
            each["seeds"] if has_seeds else None,
            each["models"] if has_ensembles else None,
            *(Spread(each[f"top{k}_error"], each[f"top{k}_deviation"]) for k in shown),
            each["log_loss"],
            None if is_a_study else scale * each["hours"],
            each["published"] if each["comparable"] else None,
            None,
        ]

    columns = ["Model", "Chosen", "Seeds", "Models", *(f"Top-{k} error" for k in shown)]
    columns += ["Log-loss", f"Training {unit}", "Published top-5", "State"]
    name, title = _OF_THE_ROWS[outline.kind]
    title += " so far" * (len(outline.scored) < len(records))
    note = " ".join(filter(None, ["Errors are per cent.", _how(outline), outline.note]))
    return Table(name, title, columns, [*map(row, records)], note, has_caption=True)


def _gain(outline: Outline, report: Report) -> Table:
    comparable = {each["label"] for each in report["rows"] if each["comparable"]}
    rows: list[list[Cell]] = []
    for pair, record in zip(outline.pairs, report["pairs"], strict=True):
        _, *gap = pair.gap()
        is_beside = {pair.ours.label, pair.theirs.label} <= comparable
        loser = pair.theirs if pair.sign() < 0 else pair.ours
        rows.append([pair.label, Estimate(*gap), pair.detectable])
        rows[-1] += [record["published"] if is_beside else None]
        rows[-1] += [loser.label if record["undertrained"] else None]
    k = outline.pairs[0].ours.k if rows else 5
    notes = [
        "In points of error, so a gain is negative. A 95% interval covers the choice of samples, "
        "and the luck of training where both rows have several seeds."
    ]
    if any(pair.detectable for pair in outline.pairs):
        notes.append("A true difference of the detectable size is found about four times in five.")
    named = [pair for pair in outline.pairs if pair.name]
    notes += [f"“{p.name}” is “{p.ours.label}” minus “{p.theirs.label}”." for p in named]
    if any(record["published"] for record in report["pairs"]) and not any(row[3] for row in rows):
        notes.append("These differences are not comparable with the published ones.")
    columns = ["Change", f"Top-{k} difference", "Detectable", "Published top-5", "Undertrained"]
    return Table("gain", "The differences", columns, rows, " ".join(notes), has_caption=True)


def typed(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={as_typed(value)}" for key, value in settings.items())


def _head(name: str, of: Collection[str]) -> str:
    """A network's only head needs no name."""
    return name if len(of) > 1 else ""


def _beside_the_paper(report: Report) -> Table:
    benchmark = BENCHMARKS[report["benchmark"]]
    k = benchmark.k
    rows: list[list[Cell]] = [
        [row["label"], _error(row, k), row["models"], report["crops"], "ours"]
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


def _heads(report: Report, records: Sequence[Record]) -> Table:
    rows: list[list[Cell]] = [
        [
            row["label"],
            _head(f"{name} (predicts)" if name == row["predicts_with"] else name, row["heads"]),
            *(_error(scores, k) for k in ks(report)),
            scores["log_loss"],
            scores["calibration_error"],
        ]
        for row in records
        for name, scores in row["predictors"].items()
        if len(row["heads"]) > 1 or name == row["predicts_with"]
    ]
    several = len(rows) > len(records)
    return Table(
        "heads",
        "Each head and their mean" if several else "The errors",
        ["Run", "Head", *error_columns(report), "Log-loss", "Calibration"],
        rows,
        ("head0 is nearest the input. " if several else "")
        + "Errors are per cent, with 95% intervals. Log-loss is in nats. Calibration is the "
        "expected gap between confidence and accuracy, in points.",
    )


def _comparison(report: Report, pairs: Sequence[Pair]) -> Table:
    rows: list[list[Cell]] = []
    for pair in (pair for pair in pairs if pair.is_of_models):
        has_heads = any(len(row.result.scores.heads) > 1 for row in (pair.ours, pair.theirs))
        averaged = pair.comparison["means"] if has_heads else None
        rows += [
            [
                pair.label if pairs[1:] else "",
                f"Top-{k}{suffix}",
                Estimate(test["difference"], *test["interval"]),
                *(test[key] for key in ("mcnemar_p", "only_ours_wrong", "only_theirs_wrong")),
            ]
            for suffix, tests in (("", pair.comparison), (", heads averaged", averaged))
            if tests
            for k, test in ((k, tests[f"top{k}"]) for k in ks(report))
        ]
    return Table(
        "comparison",
        "The difference between two models",
        ["Pair", "Error", "Difference", "McNemar p", "Only run wrong", "Only baseline wrong"],
        rows,
        "In points: below zero favours the run, which is the first of the two. A paired interval "
        "covers the choice of samples, and not the luck of training.",
    )


def _over_seeds(report: Report, pairs: Sequence[Pair]) -> Table:
    def intervals(across: Record, k: int) -> list[Any]:
        *each, both = (across[f"top{k}_{kind}"] for kind in _INTERVALS)
        return [*each, None if across[f"top{k}_detectable"] is None else both]

    rows: list[list[Cell]] = [
        [
            pair.label if pairs[1:] else "",
            f"Top-{k}",
            *(
                Estimate(across[f"top{k}_difference"], *interval) if interval else None
                for interval in intervals(across, k)
            ),
        ]
        for k in ks(report)
        for pair in pairs
        if (across := pair.comparison["across_runs"])
    ]
    together = max((pair.comparisons for pair in pairs), default=1)
    return Table(
        "over_seeds",
        "The difference of the mean errors",
        ["Pair", "Error", "Over seeds", "Over samples", "Over both"],
        rows,
        "In points, with 95% intervals: below zero favours the first of the two. The interval over "
        "seeds holds for these samples, and that over samples for these models. Only that over "
        "both speaks of the methods, and it needs several seeds on each side."
        + (together > 1)
        * f" They are widened so that those of all {together} pairs hold at once.",
    )


def _costs(records: Sequence[Record]) -> Table:
    costs = [(row["label"], row["head_cost"]) for row in records]
    return Table(
        "costs",
        "The size and cost of the heads",
        ["Run", "Weights", "Leaf entries", "Multiply-adds"],
        [
            [label, cost["weights"], cost["leaf_entries"] or None, cost["multiply_adds"]]
            for label, cost in costs
            if cost
        ],
        "Of one model's heads that vote, without the backbone. A forest's weights are those of its "
        "splits. Multiply-adds are those of the matrix products in one prediction.",
    )


def _runs(report: Report, records: Sequence[Record]) -> Table:
    runs = [(row, run, run["training"] or {}) for row in records for run in row["runs"]]
    unit, scale = time_unit(training.get("hours", 0) for *_, training in runs)
    sizes_differ = len({run["images"] for _, run, _ in runs}) > 1
    rows: list[list[Cell]] = [
        [
            *(row["label"], run["name"] if row["models"] > 1 and "per_class" in report else None),
            *(run["seed"], *(_error(run, k) for k in ks(report))),
            *(run["images"] if sizes_differ else None, training.get("step"), run["steps_a_tree"]),
            *(scale * training.get("hours", 0), training.get("megabytes")),
        ]
        for row, run, training in runs
    ]
    columns = ["Model", "Run", "Seed", *error_columns(report), report["unit"].capitalize()]
    return Table(
        "runs",
        "Each run alone",
        [*columns, "Steps", "Steps a tree", f"Training {unit}", "MB"],
        rows,
        "Errors are per cent, with 95% intervals. Trees that take turns share the steps, and their "
        "mean is given. The time is that of the steps, on each run's own hardware. MB is the size "
        "of a checkpoint.",
    )


def _trials(report: Report, rows: Sequence[Row]) -> Table:
    searches = {repr(row.tuning.trials): row for row in reversed(rows) if row.tuning}
    cells: list[list[Cell]] = [
        [
            *(row.label, typed(trial["settings"]), *errors(report, trial), trial["log_loss"]),
            "chosen" if trial["won"] else "did not learn" if trial["failure"] else "",
        ]
        for row in reversed(searches.values())
        for trial in (row.tuning.trials if row.tuning else ())
    ]
    columns = ["Model", "Settings", *error_columns(report), "Log-loss", "Outcome"]
    return Table("trials", "The trials, on the hold-out", columns, cells)


def _by_size(report: Report, records: Sequence[Record], only_trees: bool) -> Table:
    rows = [
        [row["label"], point["trees"], *errors(report, point)]
        for row in records
        for point in row["by_trees"]
    ]
    voters, column = ("trees", "Trees a forest") if only_trees else ("members", "Members a head")
    columns = ["Run", column, *error_columns(report)]
    return Table("trees", f"Error against the number of {voters} used", columns, rows)


def _depth(run: dict[str, Any]) -> int:
    """As it was scored. The oldest stored results have no levels, and are all the forest's."""
    depths = [len(levels["crisp"]) for levels in run["by_level"].values()]
    return depths[0] if depths else run["config"]["forest"]["depth"]


def _tree_use(records: Sequence[Record]) -> Table:
    rows: list[list[Cell]] = [
        [
            *(run["name"], _head(head, run["leaves_in_use"])),
            *(2 ** _depth(run), min(used), round(np.median(used)), max(used)),
        ]
        for run in all_runs(records)
        for head, used in run["leaves_in_use"].items()
    ]
    return Table(
        "tree_use",
        "How much of each tree is used",
        ["Run", "Head", "Leaves", "Fewest used", "Median", "Most used"],
        rows,
        "The number of leaves that take 99% of the scored samples' mass, over a forest's trees.",
    )


def _levels(records: Sequence[Record]) -> Table:
    """One row a level, with a run's forests side by side."""
    heads = sorted({head for run in all_runs(records) for head in run["by_level"]})
    rows: list[list[Cell]] = []
    for run in all_runs(records):
        forests = [run["by_level"].get(head) for head in heads]
        for level in range(_depth(run) if any(forests) else 0):
            crisp = [each and 100 * each["crisp"][level] for each in forests]
            in_use = [each and round(each["in_use"][level]) for each in forests]
            rows.append([run["name"], level, *crisp, 2 << level, *in_use])
    of = [f", {head}" if len(heads) > 1 else "" for head in heads]
    columns = [*(f"Crisp %{each}" for each in of), "Branches", *(f"In use{each}" for each in of)]
    return Table(
        "levels",
        "The trees, level by level",
        ["Run", "Level", *columns],
        rows,
        "Level 0 is the root. Crisp is the per cent of its split outputs below 0.05 or above 0.95. "
        "In use is how many of its branches take 99% of the scored samples' mass, as a mean over "
        "the trees; the last level's branches are the leaves. Crisp splits with very few branches "
        "in use are a collapse; no crisp splits and every branch in use is a tree that has learnt "
        "little.",
    )


def _classes(featured: Sequence[Row], unit: str, is_a_run: bool) -> Table:
    def gap(row: dict[str, Any], k: int) -> float:
        return row[f"top{k}_error"] - row.get(f"baseline_top{k}_error", 0)

    classes, k = per_class(*featured), featured[0].k
    has_baseline = f"baseline_top{k}_error" in classes[0]
    ranked = sorted(classes, key=lambda row: (gap(row, k), gap(row, 1)))
    if len(ranked) > 2 * _EXTREME_CLASSES:
        ranked = ranked[:_EXTREME_CLASSES] + ranked[-_EXTREME_CLASSES:]
    title, columns = (
        "The easiest and hardest classes",
        ["Class", unit.capitalize(), f"Top-{k} error"],
    )
    if has_baseline:
        rival = "Baseline" if is_a_run else f"That of {featured[1].subject}"
        title, columns = "The classes that gain and lose most", [*columns, rival, "Difference"]
    rows = [
        [
            row["name"] if row["name"] == row["class"] else f"{row['name']} ({row['class']})",
            row["images"],
            row[f"top{k}_error"],
            *([row[f"baseline_top{k}_error"], gap(row, k)] if has_baseline else []),
        ]
        for row in ranked
    ]
    note = f"With few {unit} a class, the extremes are partly chance."
    return Table("classes", title, columns, rows, note)


def _differences(pairs: Sequence[Pair]) -> Table:
    def cell(both: dict[str, Any], side: str) -> str:
        return as_typed(both[side]) if side in both["used_by"] else ""

    of_rivals = [pair.comparison["settings"] for pair in pairs]
    ours = {key: cell(both, "run") for own in of_rivals for key, both in own.items()}
    rows = [
        [key, value, *(cell(own[key], "baseline") if key in own else value for own in of_rivals)]
        for key, value in ours.items()
    ]
    note = "A setting of one kind of head is blank for the others."
    labels = [*(pair.ours.label for pair in pairs[:1]), *(pair.theirs.label for pair in pairs)]
    return Table("differences", "Settings that differ", ["Override", *labels], rows, note)


def _departures(report: Report, records: Sequence[Record]) -> Table:
    rows = []
    for run in all_runs(records):
        rows += [[run["name"], "pretraining", source, "none"] for source in run["pretraining"]]
        if (training := run["training"]) and training["step"] < training["total_steps"]:
            taken = f"{training['step']:,} of {training['total_steps']:,}"
            rows.append([run["name"], "steps taken", taken, "all"])
        rows += [
            [run["name"], key, as_typed(both["ours"]), as_typed(both["published"])]
            for key, both in run["departures"].items()
        ]
    return Table(
        "departures",
        "Departures from the published settings",
        ["Run", "Override", "Ours", "Published"],
        rows,
        f"Each run is held against the paper's {report['benchmark']} model with the same head, if "
        "there is one. So a softmax control departs from the paper's softmax wherever it follows "
        "the forest's recipe. Settings that were never published, such as the forests' learning "
        "rate, cannot appear.",
    )


def _assumptions(featured: Sequence[Row]) -> Table:
    own = [assumed_settings(row.first.trained_with) for row in featured if row.first.saved]
    meanings = {
        key: each.meaning.partition(". ")[0].rstrip(".")
        for key, each in Config.declarations().items()
    }
    rows = [
        [key, *(as_typed(each[key]) if key in each else "" for each in own), meanings.get(key, "")]
        for key in dict.fromkeys(key for each in own for key in each)
    ]
    return Table(
        "assumptions",
        "Assumptions that were in force",
        ["Override", *(row.label for row in featured if row.first.saved), "Meaning"],
        rows,
        "The paper does not give these settings. docs/method.md has our reasons, and the few "
        "assumptions that are not settings, such as how the ★ links join their maps.",
    )


def _unreadable(row: Record) -> Table:
    rows = [[image["name"], image["reason"]] for image in row["unreadable"]]
    return Table("unreadable", "Unreadable images, counted as errors", ["Image", "Reason"], rows)


def _provenance(records: Sequence[Record]) -> Table:
    rows = []
    for run in all_runs(records):
        events = {"Scored": [run["scored"]]}
        rows += [[run["name"], "Started from", source] for source in run["pretraining"]]
        if training := run["training"]:
            events = {"Trained": training["starts"], **events}
            unit, scale = time_unit([training["hours"]])
            time = f"{display(scale * training['hours'])} {unit}"
            spent = f"step {training['step']:,}, after {time} in steps"
            rows.append([run["name"], "Checkpoint", f"{training['checkpoint']} ({spent})"])
        for event, starts in events.items():
            facts = {
                "at": [start["time"] for start in starts[:1]],
                "by": [start["command"] for start in starts],
                "on": [f"{start['ranks']} × {start['hardware']}" for start in starts],
                "from commit": [start["commit"] or "unknown" for start in starts],
                "with": [" ".join(pair) for start in starts for pair in start["versions"].items()],
            }
            rows += [
                [run["name"], f"{event} {label}", "; ".join(dict.fromkeys(values))]
                for label, values in facts.items()
                if values
            ]
    return Table("provenance", "Provenance", ["Run", "What", "Detail"], rows)
