"""What a report calls its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dndfnet.config.registry import head_in_words, the_head
from dndfnet.config.run import as_typed
from dndfnet.errors import UserError
from dndfnet.evaluation.rows import Row
from dndfnet.reports.words import capitalized, listing


def named(rows: Sequence[Row], names: Sequence[str] = ()) -> list[Row]:
    """Gives the rows the user's `names`, or else those of their heads, or of their runs."""
    if names:
        return [called(row, name) for row, name in zip(rows, names, strict=True)]
    by_head = len({row.head for row in rows}) == len(rows)
    found: list[Row] = []
    for row in rows:
        others = len(row.runs) - 1
        name = f"{row.first.place} and {others} more" if others else row.first.place
        if found and name == found[0].name:  # two runs may have one name, in different folders
            name += " (baseline)"
        label, subject = name, f"the {'models' if others else 'model'} {name}"
        if by_head and row.first.saved:
            label, subject = capitalized(head_in_words(row.head)), the_head(row.head)
        found.append(replace(row, name=name, label=label, subject=subject))
    return [marked(row) for row in found]


def described(rows: Sequence[Row]) -> list[Row]:
    """Names the rows by their `values`, as in "the forest with depth 6"."""
    keys = list(dict.fromkeys(key for row in rows for key in row.values))

    def describe(row: Row) -> Row:
        traits = phrases(row.values, keys)
        return replace(
            row,
            name=row.name or " ".join(f"{k}={as_typed(v)}" for k, v in row.values.items()),
            label=label(row.values or {"head": row.head}, keys),
            subject=the_head(row.head) + (f" with {listing(traits)}" if traits else ""),
        )

    return [describe(row) for row in rows]


def marked(row: Row) -> Row:
    """Adds any temperature to a row's names, so that a table that is copied out still has it."""
    if (temperature := row.first.temperature) == 1:
        return row
    mark = f" (temperature={temperature:g})"
    return replace(row, name=row.name + mark, label=row.label + mark, subject=row.subject + mark)


def called(row: Row, name: str, subject: str = "") -> Row:
    return replace(row, name=name, label=name, subject=subject or name)


def word(key: str, among: Sequence[str]) -> str:
    """Gives a key in words. It keeps its group only if it would be unclear without."""
    last = key.rpartition(".")[2]
    namesakes = [other for other in among if other.rpartition(".")[2] == last]
    needs_its_group = last in ("name", "root") or len(namesakes) > 1
    return (key if needs_its_group else last).replace(".", " ").replace("_", " ")


def phrases(values: Mapping[str, Any], among: Sequence[str]) -> list[str]:
    """Gives each value but the head in words, such as "10 trees" and "depth 6"."""
    found = []
    for key, value in values.items():
        if key == "forest.trees":
            found.append("1 tree" if value == 1 else f"{value} trees")
        elif key != "head":
            found.append(f"{word(key, among)} {as_typed(value)}")
    return found


def label(values: Mapping[str, Any], among: Sequence[str]) -> str:
    head = [head_in_words(values["head"])] if "head" in values else []
    return capitalized(", ".join(head + phrases(values, among)))


def require_names(names: Sequence[str], count: int, of: Sequence[str] = ()) -> None:
    if names and not len(names) == len(set(names)) == count:
        order = f", in this order: {'; '.join(of)}" if of else ""
        raise UserError(f"names needs {count} different names here, as in 'names=[A,B]'{order}.")
