"""Telling the layouts apart by what a place holds."""

from collections.abc import Iterator
from itertools import chain

from dndfnet.data.index import Entry, stem
from dndfnet.data.layouts.class_folders import class_folder_entries
from dndfnet.data.layouts.devkit import VALIDATION_IMAGE
from dndfnet.data.layouts.flat import TINY_TABLE, class_in_name, flat_entries
from dndfnet.data.layouts.scan import Found, Scan, a_few, file_size
from dndfnet.data.layouts.tars import tar_entries
from dndfnet.errors import UserError


def recognise(scan: Scan) -> tuple[str, Iterator[Entry]]:
    """The layout's name, and its entries in any order."""
    folder, archives = scan.place.folder, scan.place.archives
    if archives and archives[0].lower().endswith(".parquet"):
        from dndfnet.data.layouts.parquet import parquet_entries  # pyarrow is slow to import

        return "parquet", parquet_entries(scan)
    if archives:
        return tar_entries(scan)

    loose, subfolders = scan.list_folder(folder)
    if "images" in subfolders and (len(subfolders) == 1 or scan.watch(folder / TINY_TABLE)):
        subfolders.remove("images")
        loose += [f"images/{name}" for name in scan.list_folder(folder / "images")[0]]
    in_folders = class_folder_entries(scan, subfolders)
    if not loose:
        return "class folders", in_folders
    if first := next(in_folders, None):
        _refuse_half_sorted(scan, loose)
        scan.notes.append(f"Left out of {folder} for being in no class folder: {a_few(loose)}.")
        return "class folders", chain([first], in_folders)
    labels, entries = flat_entries(scan, [Found(n, file_size(f"{folder}/{n}")) for n in loose])
    return f"a flat folder, {labels}", entries


def _refuse_half_sorted(scan: Scan, loose: list[str]) -> None:
    unsorted = [
        name
        for name in loose
        if VALIDATION_IMAGE.match(stem(name)) or class_in_name(name) or name.startswith("images/")
    ]
    if unsorted:
        raise UserError(
            f"{scan.place} has class folders and also loose images ({a_few(unsorted)}), as if "
            "sorting had stopped halfway. Move all the images into class folders, or all out."
        )
