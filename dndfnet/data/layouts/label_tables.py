"""Text files of labels, as they were published or as a spreadsheet saved them again."""

import csv
import re
from collections.abc import Set
from pathlib import Path

import charset_normalizer

from dndfnet.data.index import WORDNET_ID, stem
from dndfnet.errors import UserError

_MAX_BYTES = 200_000_000


def text_lines(content: bytes) -> list[str]:
    return str(charset_normalizer.from_bytes(content).best() or "").splitlines()


def read_label_file(path: Path) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES // 10**6} MB, too large for a label file.")
    return path.read_bytes()


def table_labels(path: Path, images: Set[str]) -> dict[str, str]:
    """The class of each image stem, from rows that hold an image's name and then its class.

    Rows are known by their content, so titles, headers and added columns do not matter.
    """
    labels: dict[str, str] = {}
    without_id: dict[str, int] = {}
    for line, cells in _rows(path):
        keys = [stem(cell.replace("\\", "/")) for cell in cells]
        at = next((at for at, key in enumerate(keys) if key in images), None)
        others = [cell for position, cell in enumerate(cells) if position != at]
        wordnet_id = WORDNET_ID.search(" ".join(others).lower())
        if at is None:
            if wordnet_id:  # the row of an image that is not there
                labels[keys[0]] = wordnet_id[0]
            continue
        if not wordnet_id:
            without_id[keys[at]] = line
        if not wordnet_id and at + 1 == len(cells):
            raise UserError(f"{path}, line {line}: {cells[at]} has no class. Get a fresh copy.")
        label = wordnet_id[0] if wordnet_id else cells[at + 1].split()[0]
        if labels.setdefault(keys[at], label) != label:
            raise UserError(
                f"{path}, line {line}: {cells[at]} is {label} here and {labels[keys[at]]} on an "
                "earlier line. Delete the wrong row."
            )
    if 0 < len(without_id) < len(labels):
        key, line = next(iter(without_id.items()))
        raise UserError(
            f"{path}, line {line}: {labels[key]!r} is not a class id such as n01440764. "
            "Correct it, or get a fresh copy."
        )
    return labels


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each line's number and its cells that are not empty."""
    lines = text_lines(read_label_file(path))
    # The separator is the first mark that most lines have. A space is also found inside cells.
    filled = [line for line in lines if line.strip()]
    common = (mark for mark in "\t;,|" if 2 * sum(mark in line for line in filled) > len(filled))
    reader = csv.reader(lines, delimiter=next(common, " "), skipinitialspace=True)
    try:
        return [
            (
                reader.line_num,
                [text for cell in row if (text := re.sub(r"^[\s']+|[\s']+$", "", cell))],
            )
            for row in reader
        ]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Get a fresh copy.") from error
