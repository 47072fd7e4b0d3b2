"""A report's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dndfnet.data.finding.class_names import class_names
from dndfnet.evaluation.runs import Entry
from dndfnet.files import write_bytes, write_json, write_text
from dndfnet.reports.figures import report_figures
from dndfnet.reports.pages import render
from dndfnet.reports.sides import sides_of
from dndfnet.reports.style import Picture
from dndfnet.reports.summary import FORMAT_VERSION, Report, summarize
from dndfnet.reports.table import Table, markdown_text
from dndfnet.reports.tables import report_tables, sides

# What an earlier report in the same folder may have left, and this one may lack.
_OPTIONAL_TABLES = (
    "comparison",
    "over_seeds",
    "runs",
    "trees",
    "tree_use",
    "levels",
    "differences",
    "departures",
    "unreadable",
)
_OPTIONAL_FIGURES = (
    "error_by_epoch",
    "loss_by_epoch",
    "split_outputs",
    "leaf_entropy",
    "error_by_trees",
    "error_by_paths",
    "tree_top",
)


def write_report(
    folder: Path, run: Entry, baseline: Entry | None, names: Sequence[str] = ()
) -> tuple[Report, list[Table]]:
    """Returns the report, and the tables that are worth printing."""
    report = summarize(run, baseline, names)
    tables = report_tables(report)
    pictures = report_figures(sides_of([run, baseline] if baseline else [run], names))
    write_outputs(
        folder,
        report,
        title=" against ".join(side["name"] for side in sides(report)),
        tables=tables,
        pictures=pictures,
        examples=_examples(run),
        configs=[
            (member["name"], yaml.safe_dump(member["config"], sort_keys=False, allow_unicode=True))
            for side in sides(report)
            for member in side["runs"]
        ],
    )
    printed = ("heads", "runs", "comparison", "over_seeds")
    return report, [tables[name] for name in printed if name in tables]


def write_outputs(
    folder: Path,
    report: Report,
    *,
    title: str,
    tables: Mapping[str, Table],
    pictures: Sequence[Picture],
    **page: Any,
) -> None:
    for name in _OPTIONAL_TABLES:
        for suffix in ("csv", "tex"):
            (folder / "tables" / f"{name}.{suffix}").unlink(missing_ok=True)
    for name in _OPTIONAL_FIGURES:
        for suffix in ("png", "pdf"):
            (folder / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)
    for table in tables.values():
        write_text(folder / "tables" / f"{table.name}.csv", table.csv())
        write_text(folder / "tables" / f"{table.name}.tex", table.latex())
    records = {name: table.records() for name, table in tables.items()}
    write_json(folder / "tables.json", {"format_version": FORMAT_VERSION, "tables": records})
    for picture in pictures:
        for suffix, content in (("png", picture.png), ("pdf", picture.pdf)):
            write_bytes(folder / "figures" / f"{picture.name}.{suffix}", content)

    opening = [f"# {markdown_text(title)}\n", f"{markdown_text(report['verdict'])}\n"]
    write_text(folder / "report.md", "\n".join(opening + [t.markdown() for t in tables.values()]))
    html = render(
        "report.html", title=title, report=report, tables=tables, pictures=pictures, **page
    )
    write_text(folder / "report.html", html)
    write_json(folder / "report.json", report)  # last: it marks the report as whole


def _examples(run: Entry) -> list[dict[str, Any]]:
    result = run.result
    names = class_names(result.about.classes)
    cards = []
    for example in result.about.examples:
        index, path = example["index"], example["path"]
        label = result.labels[index]
        top = zip(
            result.tally.top_classes[index], result.tally.top_probabilities[index], strict=True
        )
        cards.append(
            {
                "file": result.names[index],
                "jpeg": example["jpeg"],
                "truth": names[label],
                "top": [(names[guess], float(share), guess == label) for guess, share in top],
                "path": path and path | {"name": names[path["label"]]},
            }
        )
    return cards
