"""One image's likeliest classes, in each form that dndfnet-predict writes."""

import json
from collections.abc import Callable
from typing import NamedTuple

from dndfnet.reports.table import csv_lines


class Guess(NamedTuple):
    label: str  # as the data set spells it
    name: str
    probability: float


def _text(file: str, guesses: list[Guess]) -> str:
    lines = (
        f"  {share:6.1%}  {name if name == label else f'{name} ({label})'}\n"
        for label, name, share in guesses
    )
    return f"{file}\n{''.join(lines)}"


def _csv(file: str, guesses: list[Guess]) -> str:
    return csv_lines([file, rank, *guess] for rank, guess in enumerate(guesses, 1))


def _json_line(file: str, guesses: list[Guess]) -> str:
    top = [{"class": label, "name": name, "probability": share} for label, name, share in guesses]
    return json.dumps({"file": file, "top": top}) + "\n"


# For each format, its heading and what it writes of an image.
FORMATS: dict[str, tuple[str, Callable[[str, list[Guess]], str]]] = {
    "text": ("", _text),
    "csv": (csv_lines([["file", "rank", "class", "name", "probability"]]), _csv),
    "jsonl": ("", _json_line),
}
