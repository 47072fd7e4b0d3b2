"""Text files of labels, as they were published or as a spreadsheet saved them again."""

import csv
import re
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import webencodings

from dndfnet.data.finding.index import WORDNET_ID, stem
from dndfnet.data.finding.layouts.places import is_image
from dndfnet.errors import UserError

_MAX_BYTES = 200_000_000
# A spreadsheet may write 490 as 490.00 or 490,0, and 1000 as 1,000, 1.000 or 1 000.
_NUMBER = re.compile(r"(\d+|1[.,\s'’]000)([.,]00?)?")
_WITH_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+0\d")  # as numpy.savetxt writes any number
_LABEL_HEADING = re.compile(
    r"((true|gt)\W?)?(label|class|category|target|synset|wnid|gt|ground\W?truth)(e?s)?"
    r"(\W?(id|idx|index|name))?"
)
_SPACED_NAME = re.compile(r"""^([^"]*? [^"]*?\.[A-Za-z]\w{2,3})(?= )""")


def text_lines(content: bytes) -> list[str]:
    """UTF-8, or UTF-16 after a byte order mark. A title in another encoding does no harm."""
    return webencodings.decode(content, "utf-8")[0].splitlines()


def require_decoded(path: Path, names: Iterable[str]) -> None:
    if garbled := next((name for name in names if "\ufffd" in name or "\0" in name), None):
        raise UserError(
            f"{path} is in another encoding than UTF-8, so {garbled[:40]!r} cannot be read. "
            "Save it as UTF-8."
        )


def whole_number(text: str) -> int | None:
    if _WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    number = _NUMBER.fullmatch(text)
    return int(re.sub(r"\D", "", number[1])) if number else None


def read_label_file(path: Path) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES // 10**6} MB, too large for a label file.")
    return path.read_bytes()


def labels_most_of(path: Path, images: Set[str]) -> bool:
    if path.stat().st_size > _MAX_BYTES:
        return False
    try:
        rows = [cells for cells in _rows(path) if len(cells) > 1]
    except UserError:  # it is no table
        return False
    return 2 * len({_key(cell) for cells in rows for cell in cells} & images) > len(images)


def classes_of_numbers(path: Path) -> dict[int, str]:
    """From rows such as `n01440764/n01440764_18.JPEG 0`. Empty unless they all agree."""
    names: dict[int, str] = {}
    for cells in _rows(path):
        if len(cells) > 1 and (number := whole_number(cells[-1])) is not None:
            folder = cells[-2].replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
            ids = WORDNET_ID.findall(cells[-2].lower())
            name = ids[-1] if ids else folder
            if not name or names.setdefault(number, name) != name:
                return {}
    return names if len(set(names.values())) == len(names) > 1 else {}


def _key(cell: str) -> str:
    return stem(cell.replace("\\", "/"))


def table_labels(path: Path, images: Set[str], first_word: bool = False) -> dict[str, str]:
    """The class of each image stem, from rows that hold an image's name and then its class.

    Rows are known by their content, so titles and added columns do not matter. Where several
    columns could be the class, a heading must say which.
    """
    labels: dict[str, str] = {}
    absent: dict[str, str] = {}
    without_id: dict[str, int] = {}
    columns: list[int] = []
    for line, row in numbered_rows(path):
        cells = [*filter(None, row)]
        keys = [*map(_key, cells)]
        # A row's number or label may look like the name of an image such as 7.jpg.
        files = [at for at, cell in enumerate(cells) if is_image(cell)]
        at = next((at for at in files or range(len(cells)) if keys[at] in images), None)
        others = [cell for position, cell in enumerate(cells) if position != at]
        ids = wordnet_ids(others)
        if at is None:
            if not (labels or files or ids) and len(cells) > 1:
                columns = _label_columns(row)
            if ids or (files and len(cells) > 1):  # the row of an image that is not there
                absent[keys[files[0] if files else 0]] = ids[0] if ids else "0"
            continue
        if not ids:
            without_id[keys[at]] = line
        if len(cells) == 1:
            raise UserError(f"{path}, line {line}: {cells[at]} has no class. Get a fresh copy.")
        named = [cell for column, cell in enumerate(row) if column in columns and cell in others]
        choices = wordnet_ids(named) or ids or named[:1] or _beside(cells, at)
        if len(set(choices)) > 1:
            raise UserError(
                f"{path}, line {line}: the class of {cells[at]} could be {choices[0]} or "
                f"{choices[-1]}. Head the right column, and no other, with the word label."
            )
        label = choices[0]
        if (number := whole_number(label := label.split()[0] if first_word else label)) is not None:
            label = str(number)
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
    require_decoded(path, labels.values())
    words = [key for key, label in labels.items() if not label.isdecimal()]
    if 0 < len(words) < len(labels) / 2:
        raise UserError(
            f"{path}, line {without_id[words[0]]}: {labels[words[0]]!r} is not a number, as the "
            "other labels are. Correct it."
        )
    return absent | labels


def wordnet_ids(cells: Sequence[str]) -> list[str]:
    """The first WordNet id of each cell that has one."""
    return [found[0] for cell in cells if (found := WORDNET_ID.search(cell.lower()))]


def _beside(cells: Sequence[str], at: int) -> list[str]:
    """The cell next to the image's name. If that is a number, so could any later number be."""
    numbers = [cell for cell in cells[at + 1 :] if whole_number(cell) is not None]
    beside = cells[at + 1 if at + 1 < len(cells) else at - 1]
    return numbers if beside in numbers else [beside]


def _label_columns(heading: Sequence[str]) -> list[int]:
    words = (cell.lower().replace("_", " ") for cell in heading)
    return [column for column, word in enumerate(words) if _LABEL_HEADING.fullmatch(word)]


def _rows(path: Path) -> list[list[str]]:
    """Each line's cells that are not empty."""
    return [[*filter(None, row)] for _, row in numbered_rows(path)]


def numbered_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each line's number and all its cells."""
    lines = text_lines(read_label_file(path))
    # The separator is the first mark that most lines have. A space is also found inside cells.
    filled = [line for line in lines if line.strip()]
    common = (mark for mark in "\t;,|" if 2 * sum(mark in line for line in filled) > len(filled))
    mark = next(common, " ")
    if mark == " ":  # as in Caffe's lists, where an image's name may have spaces of its own
        lines = [_SPACED_NAME.sub(r'"\1"', line.strip(), count=1) for line in lines]
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    try:
        return [(reader.line_num, [re.sub(r"^[\s']+|[\s']+$", "", c) for c in r]) for r in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Get a fresh copy.") from error
