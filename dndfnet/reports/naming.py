"""What a report calls its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dndfnet.config.registry import head_in_words, the_head
from dndfnet.config.run import as_typed
from dndfnet.errors import UserError
from dndfnet.evaluation.rows import Row
from dndfnet.reports.cautions import listing


def named(rows: Sequence[Row], names: Sequence[str] = ()) -> list[Row]:
    """Without the user's `names`, the kind of head is enough where it tells the rows apart."""
    if names:
        return [called(row, name) for row, name in zip(rows, names, strict=True)]
    by_head = len({row.head for row in rows}) == len(rows)
    found: list[Row] = []
    for row in rows:
        others = len(row.runs) - 1
        name = f"{row.first.name} and {others} more" if others else row.first.name
        if found and name == found[0].name:  # two runs may have one name, in different folders
            name += " (baseline)"
        label, subject = name, f"the {'models' if others else 'model'} {name}"
        if by_head and row.first.saved:
            label, subject = capitalized(head_in_words(row.head)), the_head(row.head)
        found.append(replace(row, name=name, label=label, subject=subject))
    return [*map(marked, found)]


def described(rows: Sequence[Row]) -> list[Row]:
    """By their `values`, as in "the forest with depth 6"."""
    keys = [*dict.fromkeys(key for row in rows for key in row.values)]

    def describe(row: Row) -> Row:
        traits = phrases(row.values, keys)
        return replace(
            row,
            name=row.name or " ".join(f"{k}={as_typed(v)}" for k, v in row.values.items()),
            label=label(row.values or {"head": row.head}, keys),
            subject=the_head(row.head) + (f" with {listing(traits)}" if traits else ""),
        )

    return [*map(describe, rows)]


def marked(row: Row) -> Row:
    """So that a table or a verdict that is copied out of its report still says so."""
    if (temperature := row.first.temperature) == 1:
        return row
    mark = f" (temperature={temperature:g})"
    return replace(row, name=row.name + mark, label=row.label + mark, subject=row.subject + mark)


def called(row: Row, name: str, subject: str = "") -> Row:
    return replace(row, name=name, label=name, subject=subject or name)


def word(key: str, among: Sequence[str]) -> str:
    """A key without its group, unless only that says what it is."""
    last = key.rpartition(".")[2]
    is_plain = last not in ("name", "root") and sum(k.split(".")[-1] == last for k in among) < 2
    return (last if is_plain else key).replace(".", " ").replace("_", " ")


def phrases(values: Mapping[str, Any], among: Sequence[str]) -> list[str]:
    """Such as "10 trees" and "depth 6", for all but the head."""
    return [
        f"{value} tree{'s' * (value > 1)}"
        if key == "forest.trees"
        else f"{word(key, among)} {as_typed(value)}"
        for key, value in values.items()
        if key != "head"
    ]


def label(values: Mapping[str, Any], among: Sequence[str]) -> str:
    head = [head_in_words(values["head"])] if "head" in values else []
    return capitalized(", ".join(head + phrases(values, among)))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def require_names(names: Sequence[str], count: int, of: Sequence[str] = ()) -> None:
    if (names and len(set(names)) != count) or len(names) not in (0, count):
        order = f", in this order: {'; '.join(of)}" if of else ""
        raise UserError(f"names needs {count} different names here, as in 'names=[A,B]'{order}.")
