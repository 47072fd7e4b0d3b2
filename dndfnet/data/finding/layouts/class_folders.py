"""One folder a class, with images at any depth: ImageNet's and Tiny ImageNet's train/."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dndfnet.data.finding.index import WORDNET_ID, IndexEntry
from dndfnet.data.finding.layouts.scan import LISTING_THREADS, Scan, a_few, real_first
from dndfnet.errors import UserError


def class_folder_entries(scan: Scan, subfolders: list[str], prefix: str) -> Iterator[IndexEntry]:
    folder = scan.place.folder / prefix
    # A second link to a class's folder is not a second class, nor is a link upwards a class.
    classes: dict[Path, str] = {}
    for name in real_first(folder, subfolders):
        if not folder.resolve().is_relative_to(real := (folder / name).resolve()):
            classes.setdefault(real, name)

    def images_of(name: str) -> list[tuple[str, int]]:
        return scan.images_under(folder / name, elsewhere=classes.keys())

    threads = ThreadPoolExecutor(LISTING_THREADS)
    inner: dict[str, set[str]] = {}
    empty: list[str] = []
    try:
        listings = threads.map(images_of, classes.values())
        for label, images in zip(classes.values(), listings, strict=True):
            if not images:
                empty.append(label)
            inner[label] = {name.rpartition("/")[0] for name, _ in images if "/" in name}
            for name, size in images:
                yield IndexEntry(f"{prefix}{label}/{name}", label, size)
        if 0 < len(empty) < len(classes):
            scan.notes.append(f"Left out of {folder} for holding no image: {a_few(empty)}.")
        note_nested_folders(scan, inner)
    finally:
        threads.shutdown(cancel_futures=True)


def note_nested_folders(scan: Scan, inner: Mapping[str, set[str]]) -> None:
    """`inner` has the paths, within each class's folder, of the folders that hold images.

    The outer folders may instead be splits whose names do not say so, or groups of classes.
    """
    tops = [{path.partition("/")[0] for path in paths} for paths in inner.values() if paths]
    if len(tops) > 1 and len(shared := set.intersection(*tops)) > 1:
        found = f"The folders {a_few(inner)} in {scan.place} all hold {a_few(shared)}."
        fix = "If those are the classes, give the outer folders as data.root and data.val_root."
        if all(map(WORDNET_ID.fullmatch, shared)):
            raise UserError(f"{found} {fix}")
        scan.notes.append(f"{found} The outer ones were taken for the classes. {fix}")
    elif any(len(paths) > 1 for paths in inner.values()):
        nested = [f"{label}/{path}" for label, paths in inner.items() for path in paths]
        scan.notes.append(
            f"{scan.place} can be read in two ways. Its {len(inner):,} outer folders "
            f"({a_few(inner)}) were taken for the classes. If they are groups, and the classes are "
            f"the {len(nested):,} inner folders ({a_few(nested)}), move or link those up."
        )
