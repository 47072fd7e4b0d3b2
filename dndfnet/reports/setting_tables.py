"""The tables of settings: where the rows differ, depart from the paper or fill its gaps."""

from collections.abc import Sequence
from typing import Any

from dndfnet.config.run import Config, as_typed
from dndfnet.evaluation.published import assumed_settings
from dndfnet.evaluation.rows import Row
from dndfnet.reports.comparison import Pair
from dndfnet.reports.records import Record, shown_runs
from dndfnet.reports.summary import Report
from dndfnet.reports.table import Table


def differing(pairs: Sequence[Pair]) -> Table:
    """The pairs share their first row. It gets the first column, and each rival another."""

    def cell(setting: dict[str, Any], side: str) -> str:
        return as_typed(setting[side]) if side in setting["used_by"] else ""

    by_rival = [pair.comparison["settings"] for pair in pairs]
    ours = {
        key: cell(setting, "run") for differing in by_rival for key, setting in differing.items()
    }
    rows = []
    for key, value in ours.items():
        theirs = [
            cell(differing[key], "baseline") if key in differing else value
            for differing in by_rival
        ]
        rows.append([key, value, *theirs])
    labels = [pair.ours.label for pair in pairs[:1]] + [pair.theirs.label for pair in pairs]
    note = "A setting of one kind of head is blank for the others."
    return Table("differences", "Settings that differ", ["Override", *labels], rows, note)


def departures(report: Report, records: Sequence[Record]) -> Table:
    rows = []
    for run in shown_runs(records):
        name, training = run["name"], run["training"]
        for source in run["pretraining"]:
            rows.append([name, "pretraining", source, "none"])
        if training and training["step"] < training["total_steps"]:
            taken = f"{training['step']:,} of {training['total_steps']:,}"
            rows.append([name, "steps taken", taken, "all"])
        for key, values in run["departures"].items():
            rows.append([name, key, as_typed(values["ours"]), as_typed(values["published"])])
    return Table(
        "departures",
        "Departures from the published settings",
        ["Run", "Override", "Ours", "Published"],
        rows,
        f"Each run is held against the paper's {report['benchmark']} model with the same head, if "
        "there is one. So a softmax control departs from the paper's softmax wherever it follows "
        "the forest's recipe. A rule that we added to the method is a departure, and its published "
        "value is the one that turns it off. Settings that were never published, such as the "
        "forests' learning rate, cannot appear.",
    )


def assumptions(featured: Sequence[Row]) -> Table:
    trained = [row for row in featured if row.first.saved]
    by_row = [assumed_settings(row.first.trained_with) for row in trained]
    first_sentences = {
        key: declaration.meaning.partition(". ")[0].rstrip(".")
        for key, declaration in Config.declarations().items()
    }
    rows = []
    for key in dict.fromkeys(key for assumed in by_row for key in assumed):
        values = [as_typed(assumed[key]) if key in assumed else "" for assumed in by_row]
        rows.append([key, *values, first_sentences.get(key, "")])
    return Table(
        "assumptions",
        "Assumptions that were in force",
        ["Override", *(row.label for row in trained), "Meaning"],
        rows,
        "The paper does not give these settings. docs/method.md has our reasons, and the few "
        "assumptions that are not settings, such as how the ★ links join their maps.",
    )
