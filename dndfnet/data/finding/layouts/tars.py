"""Tar files, read where they lie. A member's name is never used as a path."""

import os
import tarfile
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import IO

from dndfnet.data.finding.index import IndexEntry
from dndfnet.data.finding.layouts.class_folders import note_nested_folders
from dndfnet.data.finding.layouts.class_lists import with_class_names
from dndfnet.data.finding.layouts.flat import flat_entries, no_labels
from dndfnet.data.finding.layouts.places import is_clutter, is_image, split_named
from dndfnet.data.finding.layouts.scan import Found, Scan, damaged_archive
from dndfnet.data.finding.layouts.shards import require_every_shard
from dndfnet.errors import UserError

_MEMBERS_TO_RECOGNISE = 20

_Members = Generator[tuple[tarfile.TarInfo, tarfile.TarFile], None, None]


def tar_entries(scan: Scan) -> tuple[str, Iterator[IndexEntry]]:
    with closing(_members(scan, scan.place.archives[0])) as members:
        first = [member.name.lower() for member, _ in islice(members, _MEMBERS_TO_RECOGNISE)]
    if any(name.endswith(".tar") for name in first):
        return "a tar of class tars", _nested_entries(scan)
    if any(name.endswith(".cls") for name in first):
        require_every_shard(scan)
        return "WebDataset shards", with_class_names(scan, _webdataset_entries(scan))

    images = [
        Found(member.name, member.size, archive, member.offset_data)
        for archive in scan.place.archives
        for member, _ in _members(scan, archive)
        if scan.takes(member.name, within=archive)
    ]
    folders = _class_folders([image.name for image in images], scan)
    if len(set(folders)) > 1 and all(folders):
        note_nested_folders(scan, _inner_folders(images, folders))
        entries = (
            IndexEntry(i.name, name, *i[1:]) for i, name in zip(images, folders, strict=True)
        )
        return "a tar of class folders", entries
    if not (labelled := flat_entries(scan, images, scan.place.folder)):
        raise no_labels(scan)
    return f"a tar of images, {labelled[0]}", labelled[1]


def _class_folders(names: list[str], scan: Scan) -> list[str]:
    """For each member, the first folder in its path that not all of them share."""
    paths = [[part for part in name.split("/")[:-1] if part.strip(".")] for name in names]
    levels = zip(*paths, strict=False)
    shared = len([*takewhile(lambda level: len(set(level)) == 1, levels)])
    first, last = [(path[shared:] or [""])[0] for path in paths], [["", *p][-1] for p in paths]
    if {"train", "val"} <= {*map(split_named, set(first))} and first != last:
        raise UserError(f"{scan.place} holds both splits. Unpack it, or make a tar of each.")
    # Several archives may each wrap their classes in a folder of their own.
    is_nested = len(scan.place.archives) == 1 and len(set(last)) > 1
    return first if is_nested or set(last) == {"images"} else last


def _inner_folders(images: list[Found], classes: list[str]) -> dict[str, set[str]]:
    inner: dict[str, set[str]] = {name: set() for name in classes}
    for image, name in zip(images, classes, strict=True):
        path = image.name.split("/")[:-1]
        if below := path[path.index(name) + 1 :]:
            inner[name].add("/".join(below))
    return inner


def _nested_entries(scan: Scan) -> Iterator[IndexEntry]:
    for archive in scan.place.archives:
        for outer, tar in _members(scan, archive):
            if outer.name.lower().endswith(".tar") and (file := tar.extractfile(outer)):
                label = outer.name.rpartition("/")[2][: -len(".tar")]
                for inner, _ in _members_of(file, scan.place.folder / archive / f"{label}.tar"):
                    if scan.takes(inner.name, within=f"{archive}/{label}.tar"):
                        offset = outer.offset_data + inner.offset_data
                        yield IndexEntry(inner.name, label, inner.size, archive, offset)
            else:
                scan.leave_out(f"{archive}/{outer.name}")


def _webdataset_entries(scan: Scan) -> Iterator[IndexEntry]:
    """The members of one sample share their name up to its first dot."""
    for archive in scan.place.archives:
        images: dict[str, tarfile.TarInfo] = {}
        labels: dict[str, bytes] = {}
        for member, tar in _members(scan, archive):
            folder, _, name = member.name.rpartition("/")
            key = f"{folder}/{name.partition('.')[0]}"
            if is_image(name):
                if images.setdefault(key, member) is not member:
                    scan.leave_out(f"{archive}/{member.name}")
            elif name.lower().endswith(".cls") and (file := tar.extractfile(member)):
                labels[key] = file.read(100)
        for key, image in images.items():
            try:
                label = int(labels.pop(key))
            except (KeyError, ValueError):
                raise UserError(
                    f"{image.name} in {scan.place.folder / archive} has no .cls member that "
                    "holds an integer. Write the shard again with one for each image."
                ) from None
            yield IndexEntry(image.name, label, image.size, archive, image.offset_data)
        if labels:
            raise UserError(
                f"{next(iter(labels)).lstrip('/')}.cls in {scan.place.folder / archive} has no "
                "image. Write the shard again with one for each label."
            )


def _members(scan: Scan, archive: str) -> _Members:
    path = scan.place.folder / archive
    scan.watch(path)
    with path.open("rb") as file:
        yield from _members_of(file, path)


def _members_of(file: IO[bytes], path: Path) -> _Members:
    """The regular files of an uncompressed tar, each wholly present."""
    try:
        length = file.seek(0, os.SEEK_END)
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.offset_data + member.size > length:
                    raise damaged_archive(path, f"it ends inside {member.name}")
                if any(is_clutter(part) for part in member.name.split("/") if part.strip(".")):
                    continue
                if member.isfile():
                    yield member, tar
                elif (member.islnk() or member.issym()) and is_image(member.name):
                    raise UserError(
                        f"{member.name} in {path} is a link, not an image. Make the archive "
                        "again with `tar --dereference --hard-dereference`."
                    )
            # tarfile stops without a word at a header that is damaged or cut off.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise damaged_archive(path, "it has no proper end")
    except tarfile.TarError as error:
        raise damaged_archive(path, f"{error}; it must be a tar without compression") from error
