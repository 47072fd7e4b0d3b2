"""Reading the rows of report.json, as several tables do."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dndfnet.reports.summary import Outline, Report, ks
from dndfnet.reports.table import Cell, Estimate
from dndfnet.reports.words import listing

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


def scored_set(report: Report) -> str:
    """Names the samples that were scored, in a sentence. It is empty if there are none yet."""
    runs = [run for record in scored_records(report) for run in record["runs"]]
    if not runs:
        return ""
    places = list(dict.fromkeys(str(run["scored"]["data"]) for run in runs))
    split = "hold-out" if report["split"] == "holdout" else "validation"
    return f"The scores are on {split} {report['unit']} from {listing(places)}."


def error_columns(report: Report) -> list[str]:
    return [f"Top-{k} error" for k in ks(report)]


def errors(report: Report, scores: Record) -> list[Cell]:
    return [scores[f"top{k}_error"] for k in ks(report)]


def error_with_interval(scores: Record, k: int) -> Estimate:
    return Estimate(scores[f"top{k}_error"], *scores[f"top{k}_interval"])


def head_cell(name: str, heads: Collection[str]) -> str:
    """A network's only head needs no name."""
    return name if len(heads) > 1 else ""
