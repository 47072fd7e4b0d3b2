"""A report's files."""

from itertools import cycle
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
from dndfnet.reports.records import scored_set, shown_runs
from dndfnet.reports.row_figures import lines_of, row_figures, search_figure
from dndfnet.reports.style import COLOURS, Palette, Picture
from dndfnet.reports.summary import Outline, Report, summarize
from dndfnet.reports.table import Table, markdown_text
from dndfnet.reports.tables import report_tables

_MOST_CURVES = 6  # rows in one figure


def write_report(folder: ReportFolder, outline: Outline) -> tuple[Report, list[Table]]:
    report = summarize(outline)
    tables = report_tables(outline, report)
    pictures = _pictures(outline, report)
    files = {}
    for picture in pictures:
        files[f"figures/{picture.name}.png"] = picture.png
        files[f"figures/{picture.name}.pdf"] = picture.pdf
    for table in tables:
        files[f"tables/{table.name}.csv"] = encoded(table.csv())
        files[f"tables/{table.name}.tex"] = encoded(latex(table))
    records = {table.name: table.records() for table in tables}
    files["tables.json"] = encoded(as_json(stamp("report") | {"tables": records}))
    files["report.md"] = encoded(_markdown(outline.title, report, tables))
    files["report.html"] = encoded(_page(outline, report, tables, pictures))
    files["report.json"] = encoded(as_json(report))  # last: it marks the report as whole
    folder.write(files, outline.missing)
    return report, tables


def _markdown(title: str, report: Report, tables: list[Table]) -> str:
    parts = [f"# {markdown_text(title)}\n", f"{markdown_text(report['verdict'])}\n"]
    if cautions := report["cautions"]:
        parts.append("".join(f"- {markdown_text(caution)}\n" for caution in cautions))
    if samples := scored_set(report):
        parts.append(f"{markdown_text(samples)}\n")
    parts += [table.markdown() for table in tables]
    if forests := report["paper_figures"]:
        parts.append("## Against the paper's figures\n")
        parts += [f"{markdown_text(forest['sentence'])}\n" for forest in forests]
    return "\n".join(parts)


def _page(outline: Outline, report: Report, tables: list[Table], pictures: list[Picture]) -> str:
    featured = outline.featured
    labels = [row.label for row in featured]
    records = [record for record in report["rows"] if record["label"] in labels]
    configs = [
        (run["name"], yaml.safe_dump(run["config"], sort_keys=False, allow_unicode=True))
        for run in shown_runs(records)
    ]
    return render(
        "report.html",
        title=outline.title,
        report=report,
        scored_set=scored_set(report),
        tables={table.name: table for table in tables},
        pictures=pictures,
        examples=_examples(featured[0].result) if featured else [],
        configs=configs,
    )


def _pictures(outline: Outline, report: Report) -> list[Picture]:
    rows, featured = outline.scored, outline.featured
    palette = _palette(outline, report)
    pictures = []
    if outline.kind == "grid" or (outline.kind == "fair" and not featured):
        pictures += row_figures(Grid(report["rows"]), rows[0].k, palette, outline.has_names)
    together = featured or rows
    if len(together) <= _MOST_CURVES:
        pictures += report_figures(together, outline.forests, palette, in_detail=bool(featured))
    elif outline.kind != "grid":  # a large grid explores, and compares no forests
        pictures += report_figures([], outline.forests, palette, in_detail=False)
    if tuned := [row for row in together if row.tuning]:
        pictures.append(search_figure(tuned, rows[0].k, palette))
    for drawing in outline.pictures:
        pictures += drawing(palette)
    return pictures


def _palette(outline: Outline, report: Report) -> Palette:
    """Gives each row its colour. In a large sweep, the rows on one line of `sweep` share one."""
    groups = []
    if outline.kind in ("grid", "fair") and len(outline.rows) > _MOST_CURVES:
        groups = lines_of(Grid(report["rows"]))
    if not groups:
        featured = outline.featured if outline.pairs else []
        labels = dict.fromkeys(row.label for row in (*featured, *outline.rows))
        groups = [[label] for label in labels]
    return {label: colour for labels, colour in zip(groups, cycle(COLOURS)) for label in labels}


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
                "branch": in_words(Branch(**branch), names) if branch else None,
            }
        )
    return cards
