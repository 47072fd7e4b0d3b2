"""Which tables a report has, and in what order. A table without rows is left out."""

from dndfnet.reports import (
    breakdown_tables,
    pair_tables,
    result_tables,
    setting_tables,
    tree_tables,
)
from dndfnet.reports.grid import Grid
from dndfnet.reports.provenance_table import provenance
from dndfnet.reports.records import featured_records, scored_records
from dndfnet.reports.summary import Outline, Report
from dndfnet.reports.table import Table


def report_tables(outline: Outline, report: Report) -> list[Table]:
    tables = _main_tables(outline, report)
    if outline.scored:
        tables += _further_results(outline, report)
        tables += _how_they_were_made(outline, report)
    else:
        tables += outline.tables
    return [table for table in tables if table.rows]


def _main_tables(outline: Outline, report: Report) -> list[Table]:
    if outline.kind == "run":
        return [result_tables.beside_the_paper(report)] if report["comparable"] else []
    tables = [result_tables.all_rows(outline, report), pair_tables.gains(outline, report)]
    if outline.kind != "study":
        grid = Grid(scored_records(report))
        note, caption = result_tables.how_it_was_measured(outline), result_tables.in_brief(outline)
        if table := grid.table(outline.scored[0].k, note, caption):
            tables.insert(0, table)
    return tables


def _further_results(outline: Outline, report: Report) -> list[Table]:
    records, featured = scored_records(report), featured_records(outline, report)
    tables = [
        breakdown_tables.by_head(report, featured),
        pair_tables.between_models(report, outline.pairs),
        pair_tables.between_means(report, outline.pairs),
    ]
    if sum(len(record["runs"]) for record in records) > 1:
        tables.append(breakdown_tables.by_run(report, records))
    tables += [
        *outline.tables,
        result_tables.costs(records),
        result_tables.trials(report, [*outline.featured, *outline.scored]),
        tree_tables.by_number(report, featured, outline.featured),
        tree_tables.leaves_in_use(featured),
        tree_tables.by_level(featured),
    ]
    if outline.featured:
        tables.append(breakdown_tables.by_class(outline, report))
    return tables


def _how_they_were_made(outline: Outline, report: Report) -> list[Table]:
    featured = featured_records(outline, report)
    tables = []
    if outline.kind != "grid":
        tables.append(setting_tables.differing(outline.deciding))
    if report["benchmark"]:
        tables.append(setting_tables.departures(report, featured))
    if report["benchmark"] or outline.kind == "study":
        tables.append(setting_tables.assumptions(outline.featured))
    tables.append(breakdown_tables.unreadable(scored_records(report)[0]))
    tables.append(provenance(featured))
    return tables
