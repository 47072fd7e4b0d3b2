"""Putting names and clauses together into sentences."""

from collections.abc import Sequence

_MOST_NAMED = 4


def sentence(text: str) -> str:
    """Adds the full stop, and a capital unless the text starts with a row's name."""
    starts_with_a_word = text.startswith(("the ", "there ", "this ", "these "))
    return f"{capitalized(text)}." if starts_with_a_word else f"{text}."


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def listing(items: Sequence[str]) -> str:
    """Gives "a, b and c". A long list ends in the number of items that are left."""
    if len(items) > _MOST_NAMED + 1:
        items = [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED} more"]
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"
