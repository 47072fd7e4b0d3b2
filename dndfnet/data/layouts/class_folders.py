"""One folder a class, with images at any depth: ImageNet's and Tiny ImageNet's train/."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dndfnet.data.index import Entry
from dndfnet.data.layouts.scan import Scan, real_first

_LISTING_THREADS = 8  # on a network file system, listing is mostly waiting


def class_folder_entries(scan: Scan, subfolders: list[str]) -> Iterator[Entry]:
    folder = scan.place.folder
    # A second link to a class's folder is not a second class, nor is a link upwards a class.
    classes: dict[Path, str] = {}
    for name in real_first(folder, subfolders):
        if not folder.resolve().is_relative_to(real := (folder / name).resolve()):
            classes.setdefault(real, name)

    def images_of(name: str) -> list[tuple[str, int]]:
        return scan.images_under(folder / name, elsewhere=classes.keys())

    threads = ThreadPoolExecutor(_LISTING_THREADS)
    try:
        listings = threads.map(images_of, classes.values())
        for label, images in zip(classes.values(), listings, strict=True):
            for name, size in images:
                yield Entry(f"{label}/{name}", label, size)
    finally:
        threads.shutdown(cancel_futures=True)
