"""What a report calls the sides that it compares."""

from collections.abc import Sequence
from dataclasses import replace

from dndfnet.errors import UserError
from dndfnet.evaluation.runs import Side


def named(sides: Sequence[Side], names: Sequence[str] = ()) -> list[Side]:
    """Without the user's `names`, the kind of head is enough where it tells the sides apart."""
    if names:
        return [called(side, name) for side, name in zip(sides, names, strict=True)]
    by_head = len({side.head for side in sides}) == len(sides)
    found: list[Side] = []
    for side in sides:
        others = len(side.runs) - 1
        name = f"{side.first.name} and {others} more" if others else side.first.name
        if found and name == found[0].name:  # two runs may have one name, in different folders
            name += " (baseline)"
        label, subject = name, f"the {'models' if others else 'model'} {name}"
        if by_head and side.first.saved:
            head = spelt(side.head)
            label, subject = capitalized(head), f"the {head}"
        found.append(replace(side, name=name, label=label, subject=subject))
    return [*map(marked, found)]


def marked(side: Side) -> Side:
    """So that a table or a verdict that is copied out of its report still says so."""
    if (temperature := side.first.temperature) == 1:
        return side
    mark = f" (temperature={temperature:g})"
    return replace(
        side, name=side.name + mark, label=side.label + mark, subject=side.subject + mark
    )


def called(side: Side, name: str, subject: str = "") -> Side:
    return replace(side, name=name, label=name, subject=subject or name)


def spelt(head: str) -> str:
    """A name without a vowel is an abbreviation."""
    return head if {*head} & {*"aeiouy"} else head.upper()


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def require_names(names: Sequence[str], count: int, of: Sequence[str] = ()) -> None:
    if (names and len(set(names)) != count) or len(names) not in (0, count):
        order = f", in this order: {'; '.join(of)}" if of else ""
        raise UserError(f"names needs {count} different names here, as in 'names=[A,B]'{order}.")
