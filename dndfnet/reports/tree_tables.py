"""The tables about a forest's trees: how many are needed, and how much of each is used."""

from collections.abc import Sequence

import numpy as np

from dndfnet.evaluation.rows import Row
from dndfnet.reports.records import Record, error_columns, errors, head_cell, shown_runs
from dndfnet.reports.summary import Report
from dndfnet.reports.table import Cell, Table


def by_number(report: Report, records: Sequence[Record], rows: Sequence[Row]) -> Table:
    """The error when only the first few trees vote, or the first members of another head."""
    lines = [
        [record["label"], point["trees"], *errors(report, point)]
        for record in records
        for point in record["by_trees"]
    ]
    if all(row.has_trees for row in rows if row.result.scores.by_forest_size):
        voters, column = "trees", "Trees a forest"
    else:
        voters, column = "members", "Members a head"
    columns = ["Run", column, *error_columns(report)]
    return Table("trees", f"Error against the number of {voters} used", columns, lines)


def leaves_in_use(records: Sequence[Record]) -> Table:
    rows: list[list[Cell]] = []
    for run in shown_runs(records):
        for head, used in run["leaves_in_use"].items():
            counts = [2 ** _depth(run), min(used), round(np.median(used)), max(used)]
            rows.append([run["name"], head_cell(head, run["leaves_in_use"]), *counts])
    return Table(
        "tree_use",
        "How much of each tree is used",
        ["Run", "Head", "Leaves", "Fewest used", "Median", "Most used"],
        rows,
        "The number of leaves that take 99% of the scored samples' mass, over a forest's trees.",
    )


def by_level(records: Sequence[Record]) -> Table:
    """One row a level, with a run's forests side by side."""
    runs = [run for run in shown_runs(records) if run["by_level"]]
    heads = sorted({head for run in runs for head in run["by_level"]})
    rows: list[list[Cell]] = []
    for run in runs:
        forests = [run["by_level"].get(head) for head in heads]
        for level in range(_depth(run)):
            crisp = [100 * forest["crisp"][level] if forest else None for forest in forests]
            in_use = [round(forest["in_use"][level]) if forest else None for forest in forests]
            branches = 2 ** (level + 1)
            rows.append([run["name"], level, *crisp, branches, *in_use])
    suffixes = [f", {head}" if len(heads) > 1 else "" for head in heads]
    crisp_columns = [f"Crisp %{suffix}" for suffix in suffixes]
    use_columns = [f"In use{suffix}" for suffix in suffixes]
    return Table(
        "levels",
        "The trees, level by level",
        ["Run", "Level", *crisp_columns, "Branches", *use_columns],
        rows,
        "Level 0 is the root. Crisp is the per cent of its split outputs below 0.05 or above 0.95. "
        "In use is how many of its branches take 99% of the scored samples' mass, as a mean over "
        "the trees; the last level's branches are the leaves. Crisp splits with very few branches "
        "in use are a collapse; no crisp splits and every branch in use is a tree that has learnt "
        "little.",
    )


def _depth(run: Record) -> int:
    """The depth that was scored. A result that has no levels is a stock forest's."""
    depths = [len(levels["crisp"]) for levels in run["by_level"].values()]
    return depths[0] if depths else run["config"]["forest"]["depth"]
