"""The table that says when, where and by what each run was trained and scored."""

from collections.abc import Iterator, Sequence

from dndfnet.reports.records import Record, shown_runs
from dndfnet.reports.table import Table, display, time_unit


def provenance(records: Sequence[Record]) -> Table:
    rows = [[run["name"], *fact] for run in shown_runs(records) for fact in _facts(run)]
    return Table("provenance", "Provenance", ["Run", "What", "Detail"], rows)


def _facts(run: Record) -> Iterator[tuple[str, str]]:
    for source in run["pretraining"]:
        yield "Started from", source
    if training := run["training"]:
        unit, per_hour = time_unit([training["hours"]])
        time = f"{display(per_hour * training['hours'])} {unit}"
        yield "Checkpoint", f"Step {training['step']:,}, after {time} in steps"
        yield from _circumstances("Trained", training["starts"])
    yield "Scored set", run["scored"]["data"]
    yield from _circumstances("Scored", [run["scored"]])


def _circumstances(event: str, starts: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """A run that was continued has several starts. What they share is said once."""
    facts = {
        "at": [start["time"] for start in starts[:1]],
        "by": [start["command"] for start in starts],
        "on": [f"{start['ranks']} × {start['hardware']}" for start in starts],
        "from commit": [start["commit"] or "unknown" for start in starts],
        "with": [" ".join(version) for start in starts for version in start["versions"].items()],
    }
    for preposition, values in facts.items():
        if values:
            yield f"{event} {preposition}", "; ".join(dict.fromkeys(values))
