"""The tables with a line for each pair of rows."""

from collections.abc import Sequence
from typing import Any

from dndfnet.reports.comparison import Pair
from dndfnet.reports.summary import Outline, Report, ks
from dndfnet.reports.table import Cell, Estimate, Table
from dndfnet.reports.words import listing


def gains(outline: Outline, report: Report) -> Table:
    """Each pair's difference in the error that decides, beside the published one."""
    pairs = outline.pairs
    comparable = {record["label"] for record in report["rows"] if record["comparable"]}
    rows: list[list[Cell]] = []
    shows_published = False
    for pair, record in zip(pairs, report["pairs"], strict=True):
        gap = pair.gap()
        is_comparable = {pair.ours.label, pair.theirs.label} <= comparable
        published = record["published"] if is_comparable else None
        shows_published |= bool(published)
        loser = pair.theirs if pair.sign() < 0 else pair.ours
        undertrained = loser.label if record["undertrained"] else None
        difference = Estimate(gap.value, gap.low, gap.high)
        sides = f"{pair.ours.label} − {pair.theirs.label}" if pair.name else None
        unlike = (
            f"different {listing(record['unlike_inputs'])}" if record["unlike_inputs"] else None
        )
        doubts = undertrained, unlike
        rows.append([pair.label, sides, difference, pair.detectable, published, *doubts])

    caption = "Differences in points of error, with 95% intervals, so a gain is negative."
    if any(pair.detectable for pair in pairs):
        caption += " A true difference of the detectable size is found about four times in five."
    if any(record["published"] for record in report["pairs"]) and not shows_published:
        caption += " They are not comparable with the published ones."
    note = (
        f"{caption} An interval covers the choice of samples, and the luck of training where both "
        "rows have several seeds."
    )
    k = pairs[0].ours.k if pairs else 5
    columns = ["Change", "Rows", f"Top-{k} difference", "Detectable", "Published top-5"]
    columns += ["Undertrained", "No verdict"]
    return Table("gain", "The differences", columns, rows, note, caption=caption)


def between_models(report: Report, pairs: Sequence[Pair]) -> Table:
    rows: list[list[Cell]] = []
    for pair in pairs:
        if not pair.is_of_models:
            continue
        tests_by_suffix = {"": pair.comparison}
        has_heads = any(len(row.result.scores.heads) > 1 for row in (pair.ours, pair.theirs))
        if has_heads and pair.comparison["means"]:
            tests_by_suffix[", heads averaged"] = pair.comparison["means"]
        for suffix, tests in tests_by_suffix.items():
            for k in ks(report):
                cells = _mcnemar_cells(tests[f"top{k}"])
                rows.append([_pair_cell(pair, pairs), f"Top-{k}{suffix}", *cells])
    return Table(
        "comparison",
        "The difference between two models",
        ["Pair", "Error", "Difference", "McNemar p", "Only run wrong", "Only baseline wrong"],
        rows,
        "In points: below zero favours the run, which is the first of the two. A paired interval "
        "covers the choice of samples, and not the luck of training.",
    )


def between_means(report: Report, pairs: Sequence[Pair]) -> Table:
    rows: list[list[Cell]] = []
    for k in ks(report):
        for pair in pairs:
            if across := pair.comparison["across_runs"]:
                rows.append([_pair_cell(pair, pairs), f"Top-{k}", *_interval_cells(across, k)])
    note = (
        "In points, with 95% intervals: below zero favours the first of the two. The interval over "
        "seeds holds for these samples, and that over samples for these models. Only that over "
        "both speaks of the methods, and it needs several seeds on each side."
    )
    comparisons = max((pair.comparisons for pair in pairs), default=1)
    if comparisons > 1:
        note += f" They are widened so that those of all {comparisons} pairs hold at once."
    columns = ["Pair", "Error", "Over seeds", "Over samples", "Over both"]
    return Table("over_seeds", "The difference of the mean errors", columns, rows, note)


def _pair_cell(pair: Pair, pairs: Sequence[Pair]) -> str:
    """A report's only pair needs no name."""
    return pair.label if len(pairs) > 1 else ""


def _mcnemar_cells(test: dict[str, Any]) -> list[Cell]:
    difference = Estimate(test["difference"], *test["interval"])
    return [difference, test["mcnemar_p"], test["only_ours_wrong"], test["only_theirs_wrong"]]


def _interval_cells(across: dict[str, Any], k: int) -> list[Cell]:
    has_seeds = across[f"top{k}_detectable"] is not None
    intervals = [
        across[f"top{k}_interval"],
        across[f"top{k}_interval_over_samples"],
        across[f"top{k}_interval_over_both"] if has_seeds else None,
    ]
    difference = across[f"top{k}_difference"]
    return [Estimate(difference, *interval) if interval else None for interval in intervals]
