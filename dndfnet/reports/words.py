"""Putting names and clauses together into sentences."""

from collections.abc import Sequence


def sentence(text: str) -> str:
    """Adds the full stop, and a capital unless the text starts with a row's name."""
    starts_with_a_word = text.startswith(("the ", "there ", "this ", "these "))
    return f"{capitalized(text)}." if starts_with_a_word else f"{text}."


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def listing(items: Sequence[str]) -> str:
    """Gives "a, b and c". Semicolons part the items if commas would be unclear."""
    *first, last = items
    if not first:
        return last
    if len(first) > 1 and any(", " in item or " and " in item for item in items):
        return f"{'; '.join(first)}; and {last}"
    return f"{', '.join(first)} and {last}"
