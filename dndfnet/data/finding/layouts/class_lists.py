"""Lists of classes: a user's choice of them, and the names of labels that are only numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dndfnet.data.finding.index import WORDNET_ID, IndexEntry, stem
from dndfnet.data.finding.layouts.label_tables import (
    read_label_file,
    require_decoded,
    text_lines,
    wordnet_ids,
)
from dndfnet.data.finding.layouts.places import is_below_root
from dndfnet.data.finding.layouts.scan import Scan, a_few
from dndfnet.data.finding.matching import as_imagenet_ids
from dndfnet.errors import UserError

CLASS_LIST = "classes.txt"
_HEADING = re.compile(r"(class|label|category|name)(e?s)?([ _]names?)?", re.IGNORECASE)
_LIKE_AN_ID = re.compile(r"n\d{6}", re.IGNORECASE)
_REMARK = re.compile(r"sep=|#(?!\d)", re.IGNORECASE)
_BACKGROUND = re.compile(r"\W*(0\W+)?(background|dummy)\W*", re.IGNORECASE)


def class_in_name(name: str) -> str | None:
    ids = WORDNET_ID.findall(stem(name))
    return ids[-1] if ids else None


def read_class_list(path: Path) -> list[str]:
    """One class a line. Where they are WordNet ids, whatever stands beside them is dropped."""
    lines = text_lines(read_label_file(path))
    cells = (line.strip().strip(" \t,;") for line in lines if not _REMARK.match(line))
    names = [cell.strip('"').replace('""', '"').strip() for cell in cells]
    names = [name for name in names if name.strip("{}[]")]
    ids = wordnet_ids(names)
    if 2 * len(ids) > len(names):
        # Only a heading may lack an id: dropping any later line would shift the labels.
        headings, rows = names[: -len(ids)], names[-len(ids) :]
        rows = [*filter(_LIKE_AN_ID.search, headings), *rows]
        if odd := [name for name in rows if not WORDNET_ID.search(name.lower())]:
            raise UserError(f"{path}: {odd[0]!r} is not a class id such as n01440764. Correct it.")
        return WORDNET_ID.findall(names[0].lower()) if len(names) == 1 else ids
    require_decoded(path, names)
    return names


def with_class_names(
    scan: Scan, entries: Iterable[IndexEntry], stored_names: Sequence[str] = ()
) -> Iterator[IndexEntry]:
    """Replace integer labels by classes, if the data says anywhere which they are."""
    listed = list(entries)
    most = max((entry.label for entry in listed if isinstance(entry.label, int)), default=None)
    names = {}
    if most is not None:
        names = (
            listed_names(scan, most) or _from_metadata(stored_names) or _from_files(scan, listed)
        )
    for entry in listed:
        if not names or isinstance(entry.label, str):
            yield entry
        elif entry.label in names:
            yield entry._replace(label=names[entry.label])
        else:
            raise UserError(
                f"{entry.name} in {scan.place.folder / entry.container} has the label "
                f"{entry.label}, but the class list runs from 0 to {len(names) - 1}. Check "
                f"{CLASS_LIST} if there is one. A test split has no labels."
            )


def listed_names(scan: Scan, most: int) -> dict[int, str]:
    """What a classes.txt beside the place calls the labels, which go up to `most`."""
    folder = scan.place.folder
    folders = [folder, folder.parent] if is_below_root(folder) else [folder]
    path = next((f / CLASS_LIST for f in folders if scan.watch(f / CLASS_LIST)), None)
    if path is None or not (names := read_class_list(path)):
        return {}
    are_ids = all(map(WORDNET_ID.fullmatch, names))
    if len(set(names)) < len(names) and (ids := as_imagenet_ids(names[-1000:])):
        # TensorFlow's list counts from a class for the background. Any other extra line is a title.
        counts_from_one = len(names) == 1001 and _BACKGROUND.fullmatch(names[0])
        return dict(enumerate(ids, start=1 if counts_from_one else 0))
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"{path} names a class twice: {a_few(twice)}. Give each label a name of its own."
        )
    spare = 0 if are_ids else len(names) - 1 - most
    # A validation split may simply lack the last classes, and a subset may lack many.
    if spare > 0 and (_HEADING.fullmatch(names[0]) or (spare < 3 and scan.place.split != "val")):
        raise UserError(
            f"{path} has {len(names):,} lines for the labels 0 to {most}. If {names[0]!r} is a "
            f"heading, delete it, as it would shift every name. If no image is of {names[-1]!r}, "
            "delete that."
        )
    if spare > 0:
        scan.notes.append(
            f"{path} has {len(names):,} lines, and the labels in {scan.place} go only to {most}. "
            f"Label 0 was taken for {names[0]!r}. If that is a heading, delete it."
        )
    return dict(enumerate(names))


def _from_metadata(names: Sequence[str]) -> dict[int, str]:
    """The Hub's ImageNet lists descriptions in place of the ids."""
    if len(set(names)) == len(names) and all(map(WORDNET_ID.fullmatch, names)):
        return dict(enumerate(names))
    informative = len(set(names)) == len(names) and list(names) != [*map(str, range(len(names)))]
    return dict(enumerate(as_imagenet_ids(names) or (names if informative else ())))


def _from_files(scan: Scan, entries: Sequence[IndexEntry]) -> dict[int, str]:
    """Names such as n01440764_18.JPEG show what the numbers mean."""
    names: dict[int, str] = {}
    for entry in entries:
        name = class_in_name(entry.name)
        if not name or isinstance(entry.label, str) or names.setdefault(entry.label, name) != name:
            return {}
    if len(set(names.values())) < len(names):
        return {}
    in_label_order = [names[label] for label in sorted(names)]
    if in_label_order != sorted(in_label_order):
        # The other split may have only the numbers, and would be read in sorted order.
        raise UserError(
            f"The labels in {scan.place.folder} do not follow the sorted order of the class ids "
            f"in the images' names. Put a {CLASS_LIST} there, with one id a line in label order."
        )
    return names
