"""Lists and tables beside a split that were not followed, and would choose or label otherwise."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dndfnet.data.finding.index import Index, stem
from dndfnet.data.finding.layouts.class_lists import read_class_list
from dndfnet.data.finding.layouts.flat import PUBLISHED_TABLES
from dndfnet.data.finding.layouts.label_tables import numbered_rows, whole_number, wordnet_ids
from dndfnet.data.finding.layouts.places import Part, is_image, split_named, tables_near
from dndfnet.data.finding.layouts.scan import Scan, a_few
from dndfnet.errors import UserError

Listed = list[tuple[int, list[str]]]  # an image's row of the index, and the cells beside its name


def notes_on_unfollowed(scan: Scan, index: Index) -> Iterator[str]:
    split = scan.place.split
    tables = [
        path
        for path in sorted({*tables_near(scan.place), *scan.tables_inside} - scan.followed)
        if not split or split_named(path.stem) in (None, split)
    ]
    if not tables:
        return
    rows_by_key = _rows_by_key(index)
    for path in tables:
        scan.watch(path)
        try:
            difference = _difference(path, index, rows_by_key, split)
        except (UserError, PermissionError):
            difference = "cannot be read as a table"
        if difference:
            yield (
                f"{path} {difference}. It is not followed: every image in {scan.place} is used, "
                f"with its class as in this layout: {index.layout}. To follow the file, sort or "
                "remove images as it says; otherwise move it away."
            )


def _difference(
    path: Path, index: Index, rows_by_key: dict[str, int], split: Part | None
) -> str | None:
    listed = _listed_images(path, rows_by_key, split)
    if not listed:
        if split_named(path.stem):
            return "is named after a split, and names none of its images"
        if absent := _classes_not_listed(path, index):
            return f"lists classes, as data.classes=FILE takes them, but not {a_few(absent)}"
        return None
    differences = []
    if (count := len({row for row, _ in listed})) < len(index):
        differences.append(f"lists {count:,} of the {len(index):,} images")
    if rows := _labelled_otherwise(listed, index):
        names = a_few(map(index.name, rows))
        differences.append(f"has a column that differs from the class for {len(rows):,} ({names})")
    return ", and ".join(differences)


def _rows_by_key(index: Index) -> dict[str, int]:
    """An image is known by its stem, or with its folder too if several have that stem."""
    stems = [stem(index.name(row)) for row in range(len(index))]
    counts = Counter(stems)
    return {
        name if counts[name] == 1 else f"{_folders(index.name(row))[-1]}/{name}": row
        for row, name in enumerate(stems)
    }


def _folders(name: str) -> list[str]:
    return ["", *_plain(name).split("/")[:-1]]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _listed_images(path: Path, rows_by_key: dict[str, int], split: Part | None) -> Listed:
    listed = []
    for _, cells in numbered_rows(path):
        # Without a suffix, a number is more likely a label than an image, unless it comes first.
        files = [at for at, cell in enumerate(cells) if is_image(cell)]
        words = [at for at, cell in enumerate(cells) if at == 0 or not cell.isdecimal()]
        for at in files or words:
            name, others = cells[at].replace("\\", "/"), cells[:at] + cells[at + 1 :]
            if (row := _row_of(name, others, rows_by_key, split)) is not None:
                # The published tables also have boxes, which say nothing of the class.
                ids = wordnet_ids(others)[:1] if path.name in PUBLISHED_TABLES else []
                listed.append((row, ids or others))
                break
    return listed


def _row_of(
    name: str, others: Sequence[str], rows_by_key: dict[str, int], split: Part | None
) -> int | None:
    *above, folder = _folders(name)
    if split and above and split_named(above[-1]) not in (None, split):
        return None
    keys = [stem(name), *(f"{_plain(each)}/{stem(name)}" for each in (folder, *others))]
    return next((rows_by_key[key] for key in keys if key in rows_by_key), None)


def _labelled_otherwise(listed: Listed, index: Index) -> set[int]:
    columns = defaultdict(list)
    for row, cells in listed:
        for column, cell in enumerate(cells):
            number = whole_number(cell)
            columns[column].append((row, _plain(cell) if number is None else str(number)))
    return {row for column in columns.values() for row in _disagreeing(column, index)}


def _disagreeing(column: list[tuple[int, str]], index: Index) -> list[int]:
    """A column agrees if it names the classes, or gives each a value of its own."""
    label_of = {_plain(name): label for label, name in enumerate(index.classes)}
    values = {value for _, value in column}
    if len(values) == 1 and not values <= label_of.keys():  # such as the split's name
        return []
    label_of = {value: label for value, label in label_of.items() if value in values}
    taken = set(label_of.values())
    pairs = Counter((value, int(index.labels[row])) for row, value in column)
    for (value, label), _ in pairs.most_common():
        if value not in label_of and label not in taken:
            label_of[value] = label
            taken.add(label)
    return [row for row, value in column if label_of.get(value) != index.labels[row]]


def _classes_not_listed(path: Path, index: Index) -> list[str]:
    """Empty unless most of the file's lines are classes of the index."""
    listed = {_plain(name) for name in read_class_list(path)}
    absent = [name for name in index.classes if _plain(name) not in listed]
    return absent if 2 * (len(index.classes) - len(absent)) > len(listed) else []
