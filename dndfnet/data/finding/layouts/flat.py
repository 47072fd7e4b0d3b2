"""Images without class folders, labelled by a file beside them or by their own names."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from dndfnet.data.finding.index import WORDNET_ID, IndexEntry, stem
from dndfnet.data.finding.layouts.class_lists import with_class_names
from dndfnet.data.finding.layouts.devkit import (
    GROUND_TRUTH,
    VALIDATION_IMAGE,
    devkit_labels,
    find_devkit,
)
from dndfnet.data.finding.layouts.label_tables import (
    classes_of_numbers,
    labels_most_of,
    table_labels,
)
from dndfnet.data.finding.layouts.places import (
    MOST_TABLES,
    TABLE_SUFFIXES,
    folders_near,
    is_clutter,
    split_named,
)
from dndfnet.data.finding.layouts.scan import Found, Scan, a_few
from dndfnet.errors import UserError

TINY_TABLE = "val_annotations.txt"
_KAGGLE_TABLE = "LOC_val_solution.csv"
PUBLISHED_TABLES = TINY_TABLE, _KAGGLE_TABLE


def flat_entries(
    scan: Scan, images: Sequence[Found], folder: Path
) -> tuple[str, Iterator[IndexEntry]] | None:
    """Where the labels came from, and the labelled images. None if they have no labels."""
    stems = [stem(image.name) for image in images]
    named = {name: ids[-1] for name in stems if (ids := WORDNET_ID.findall(name))}
    if 2 * len(named) > len(stems):
        return "class ids in file names", _labelled(scan, images, named, "their names")

    folders = folders_near(folder, scan.place.folder)
    published = (each / name for name in PUBLISHED_TABLES for each in folders)
    if path := next(filter(scan.watch, published), None):
        scan.followed.add(path)
        labels = table_labels(path, set(stems), first_word=True)
        return f"labels from {path.name}", _numbers_named(scan, images, labels, path)
    if any(map(VALIDATION_IMAGE.fullmatch, stems)) and (devkit := find_devkit(scan, folders)):
        scan.followed.add(devkit / GROUND_TRUTH)
        labels = devkit_labels(devkit, stems)
        return "labels from the devkit", _labelled(scan, images, labels, devkit)
    if found := _any_table(scan, folders, set(stems)):
        path, labels = found
        scan.followed.add(path)
        return f"labels from {path.name}", _numbers_named(scan, images, labels, path)
    return None


def no_labels(scan: Scan) -> UserError:
    return UserError(
        f"The images in {scan.place} have no labels. Sort them into one folder a class, or put "
        f"one of these in {scan.place.folder} or the folder above: ILSVRC2012_devkit_t12.tar.gz "
        f"(or its folder, with data/meta.mat and data/{GROUND_TRUTH}), Kaggle's {_KAGGLE_TABLE}, "
        "or a .txt or .csv file with an image's name and its class on each line."
    )


def _any_table(
    scan: Scan, folders: Sequence[Path], stems: Set[str]
) -> tuple[Path, dict[str, str]] | None:
    """The nearest text file that names most of the images, and is not the other split's."""
    other = {"train": "val", "val": "train"}.get(scan.place.split or "")
    for folder in folders:
        paths = sorted(p for p in folder.iterdir() if p.suffix.lower() in TABLE_SUFFIXES)
        tables = {
            path: table_labels(path, stems)
            for path in paths[:MOST_TABLES]
            if not is_clutter(path.name) and (not other or split_named(path.stem) != other)
            if path.is_file() and scan.watch(path) and labels_most_of(path, stems)
        }
        if tables:
            (path, labels), *others = tables.items()
            if rivals := [rival for rival, theirs in others if theirs != labels]:
                raise UserError(f"{path} and {rivals[0]} both label {scan.place}. Move one away.")
            return path, labels
    return None


def _numbers_named(
    scan: Scan, images: Sequence[Found], labels: Mapping[str, str], table: Path
) -> Iterator[IndexEntry]:
    """Caffe's lists have numbers. Its train.txt says which folder or class id each stands for."""
    entries = _labelled(scan, images, labels, table)
    if not labels or not all(map(str.isdecimal, labels.values())):
        return entries
    training = table.with_name(f"train{table.suffix}")
    names = classes_of_numbers(training) if scan.watch(training) else {}
    if names.keys() >= set(map(int, labels.values())):
        return (entry._replace(label=names[int(entry.label)]) for entry in entries)
    return with_class_names(scan, (entry._replace(label=int(entry.label)) for entry in entries))


def _labelled(
    scan: Scan, images: Sequence[Found], labels: Mapping[str, str], source: object
) -> Iterator[IndexEntry]:
    """An unlabelled image is a stray, unless it is named like the labelled ones."""
    present, unlabelled = set(), []
    for image in images:
        if label := labels.get(key := stem(image.name)):
            present.add(key)
            yield IndexEntry(image.name, label, *image[1:])
        else:
            unlabelled.append(image.name)
    if unlabelled:
        patterns = {_pattern(key) for key in present}
        alike = [name for name in unlabelled if _pattern(stem(name)) in patterns]
        if alike or len(unlabelled) >= len(present):
            raise UserError(
                f"{a_few(alike or unlabelled)} in {scan.place} got no label from {source}. "
                "Get a complete copy of the labels, saved as UTF-8, or move those images away."
            )
        scan.notes.append(f"Left out of {scan.place} for want of a label: {a_few(unlabelled)}.")
    if missing := labels.keys() - present:
        scan.notes.append(
            f"{scan.place} lacks {len(missing):,} of the {len(labels):,} images that {source} "
            f"lists: {a_few(missing)}."
        )


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)
