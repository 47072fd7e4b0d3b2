"""One folder a class, with images at any depth: ImageNet's and Tiny ImageNet's train/."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dndfnet.data.index import Entry
from dndfnet.data.layouts.scan import Scan

_LISTING_THREADS = 8  # on a network file system, listing is mostly waiting


def class_folder_entries(scan: Scan, classes: list[str]) -> Iterator[Entry]:
    threads = ThreadPoolExecutor(_LISTING_THREADS)
    try:
        listings = threads.map(scan.images_under, (scan.place.folder / name for name in classes))
        for label, images in zip(classes, listings, strict=True):
            for name, size in images:
                yield Entry(f"{label}/{name}", label, size)
    finally:
        threads.shutdown(cancel_futures=True)
