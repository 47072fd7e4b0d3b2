"""Images without class folders, labelled by a file beside them or by their own names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dndfnet.data.index import WORDNET_ID, Entry, stem
from dndfnet.data.layouts.devkit import GROUND_TRUTH, VALIDATION_IMAGE, devkit_labels, find_devkit
from dndfnet.data.layouts.label_tables import table_labels
from dndfnet.data.layouts.places import KAGGLE_TREE
from dndfnet.data.layouts.scan import Found, Scan, a_few
from dndfnet.errors import UserError

TINY_TABLE = "val_annotations.txt"
_KAGGLE_TABLE = "LOC_val_solution.csv"


def class_in_name(name: str) -> str | None:
    ids = WORDNET_ID.findall(stem(name))
    return ids[-1] if ids else None


def flat_entries(scan: Scan, images: Sequence[Found]) -> tuple[str, Iterator[Entry]]:
    """Where the labels came from, and the labelled images."""
    stems = [stem(image.name) for image in images]
    named = {name: ids[-1] for name in stems if (ids := WORDNET_ID.findall(name))}
    if 2 * len(named) > len(stems):
        return "class ids in file names", _labelled(scan, images, named, "their names")

    folders = _folders_near(scan.place.folder)
    for name in (TINY_TABLE, _KAGGLE_TABLE):
        for path in (folder / name for folder in folders):
            if scan.watch(path):
                labels = table_labels(path, set(stems))
                return f"labels from {name}", _labelled(scan, images, labels, path)
    if any(map(VALIDATION_IMAGE.fullmatch, stems)) and (devkit := find_devkit(scan, folders)):
        labels = devkit_labels(devkit, stems)
        return "labels from the devkit", _labelled(scan, images, labels, devkit)
    raise UserError(
        f"The images in {scan.place} have no labels. Sort them into one folder a class, or put "
        f"one of these in {scan.place.folder} or the folder above: ILSVRC2012_devkit_t12.tar.gz "
        f"(or its folder, with data/meta.mat and data/{GROUND_TRUTH}), Kaggle's {_KAGGLE_TABLE}, "
        f"or Tiny ImageNet's {TINY_TABLE}."
    )


def _folders_near(folder: Path) -> list[Path]:
    """The folder, the one above, and on up to the top of Kaggle's tree."""
    near = [folder, folder.parent]
    while near[-1].name in KAGGLE_TREE:
        near.append(near[-1].parent)
    return near


def _labelled(
    scan: Scan, images: Sequence[Found], labels: Mapping[str, str], source: object
) -> Iterator[Entry]:
    """An unlabelled image is a stray, unless it is named like the labelled ones."""
    present, unlabelled = set(), []
    for image in images:
        if label := labels.get(key := stem(image.name)):
            present.add(key)
            yield Entry(image.name, label, *image[1:])
        else:
            unlabelled.append(image.name)
    if unlabelled:
        patterns = {_pattern(key) for key in present}
        alike = [name for name in unlabelled if _pattern(stem(name)) in patterns]
        if alike or len(unlabelled) >= len(present):
            raise UserError(
                f"{a_few(alike or unlabelled)} in {scan.place} got no label from {source}. "
                "Get a complete copy of the labels, or move those images away."
            )
        scan.notes.append(f"Left out of {scan.place} for want of a label: {a_few(unlabelled)}.")
    if missing := labels.keys() - present:
        scan.notes.append(
            f"{scan.place} lacks {len(missing):,} of the {len(labels):,} images that {source} "
            f"lists: {a_few(missing)}."
        )


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)
