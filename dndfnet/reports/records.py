"""Reading the rows of report.json, as several tables do."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dndfnet.reports.summary import Outline, Report, ks
from dndfnet.reports.table import Cell, Estimate

Record = dict[str, Any]  # a row or a run, as report.json has it


def scored_records(report: Report) -> list[Record]:
    return [record for record in report["rows"] if "runs" in record]


def featured_records(outline: Outline, report: Report) -> list[Record]:
    """The records of the rows that are shown in detail, in those rows' order."""
    by_row = {id(row): record for row, record in zip(outline.rows, report["rows"], strict=True)}
    return [by_row[id(row)] for row in outline.featured]


def shown_runs(records: Sequence[Record]) -> Iterator[Record]:
    """Yields each run of an ensemble. Of several seeds it yields the first, named as its row."""
    for record in records:
        if record["models"] > 1:
            yield from record["runs"]
        else:
            yield record["runs"][0] | {"name": record["label"]}


def error_columns(report: Report) -> list[str]:
    return [f"Top-{k} error" for k in ks(report)]


def errors(report: Report, scores: Record) -> list[Cell]:
    return [scores[f"top{k}_error"] for k in ks(report)]


def error_with_interval(scores: Record, k: int) -> Estimate:
    return Estimate(scores[f"top{k}_error"], *scores[f"top{k}_interval"])


def head_cell(name: str, heads: Collection[str]) -> str:
    """A network's only head needs no name."""
    return name if len(heads) > 1 else ""
