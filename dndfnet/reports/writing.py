"""A report's files."""

from typing import Any

import yaml

from dndfnet.data.finding.class_names import class_names
from dndfnet.evaluation.results import Result
from dndfnet.files import as_json, encoded
from dndfnet.formats import stamp
from dndfnet.inference.branches import Branch
from dndfnet.reports.explanations import in_words
from dndfnet.reports.figures import report_figures
from dndfnet.reports.folder import ReportFolder
from dndfnet.reports.grid import Grid
from dndfnet.reports.latex import latex
from dndfnet.reports.pages import render
from dndfnet.reports.row_figures import row_figures, search_figure
from dndfnet.reports.style import COLOURS, Picture
from dndfnet.reports.summary import Outline, Report, summarize
from dndfnet.reports.table import Table, markdown_text
from dndfnet.reports.tables import all_runs, report_tables


def write_report(folder: ReportFolder, outline: Outline) -> tuple[Report, list[Table]]:
    report, title, featured = summarize(outline), outline.title, outline.featured
    tables, pictures, files = report_tables(outline, report), _pictures(outline, report), {}
    shown = [each for each in report["rows"] if each["label"] in [row.label for row in featured]]
    page = {
        "examples": _examples(featured[0].result) if featured else [],
        "configs": [
            (run["name"], yaml.safe_dump(run["config"], sort_keys=False, allow_unicode=True))
            for run in all_runs(shown)
        ],
    }
    for picture in pictures:
        files[f"figures/{picture.name}.png"] = picture.png
        files[f"figures/{picture.name}.pdf"] = picture.pdf
    for table in tables:
        files[f"tables/{table.name}.csv"] = encoded(table.csv())
        files[f"tables/{table.name}.tex"] = encoded(latex(table))
    by_name = {table.name: table for table in tables}
    records = {table.name: table.records() for table in tables}
    opening = [f"# {markdown_text(title)}\n", f"{markdown_text(report['verdict'])}\n"]
    if cautions := report["cautions"]:
        opening.append("".join(f"- {markdown_text(caution)}\n" for caution in cautions))
    pages = {
        "tables.json": as_json(stamp("report") | {"tables": records}),
        "report.md": "\n".join(opening + [table.markdown() for table in tables]),
        "report.html": render(
            "report.html", title=title, report=report, tables=by_name, pictures=pictures, **page
        ),
        "report.json": as_json(report),  # last: it marks the report as whole
    }
    folder.write(files | {name: encoded(text) for name, text in pages.items()})
    return report, tables


def _pictures(outline: Outline, report: Report) -> list[Picture]:
    rows, featured, pictures = outline.scored, outline.featured, []
    if outline.kind == "grid" or (outline.kind == "fair" and not featured):
        pictures += row_figures(Grid(report["rows"]), rows[0].k, outline.has_names)
    if 0 < len(curves := featured or rows) <= len(COLOURS):
        pictures += report_figures(curves, in_detail=bool(featured))
    if tuned := [row for row in curves if row.tuning]:
        pictures.append(search_figure(tuned, rows[0].k))
    return [*pictures, *outline.pictures]


def _examples(result: Result) -> list[dict[str, Any]]:
    names, scores = class_names(result.classes), result.scores
    cards = []
    for example in result.examples:
        index, branch = example["index"], example.get("branch")  # older results have none
        label = result.labels[index]
        top = zip(scores.top_classes[index], scores.top_probabilities[index], strict=True)
        cards.append(
            {
                "file": result.names[index],
                "jpeg": example["jpeg"],
                "truth": names[label],
                "top": [(names[guess], float(share), guess == label) for guess, share in top],
                "branch": branch and in_words(Branch(**branch), names),
            }
        )
    return cards
