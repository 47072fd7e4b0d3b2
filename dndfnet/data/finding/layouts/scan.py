"""What every layout shares while it lists a split."""

import os
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dndfnet import outages
from dndfnet.data.finding.layouts.places import (
    Place,
    is_clutter,
    is_image,
    is_table,
    needs_no_mention,
    split_named,
)
from dndfnet.errors import UserError

LISTING_THREADS = 8  # on a network file system, listing is mostly waiting


class Found(NamedTuple):
    """An image that has no label yet. The fields are those of an index entry."""

    name: str
    size: int
    container: str = ""
    offset: int = 0


@dataclass
class Scan:
    """One listing of a place, which remembers what it looked at so that a change is noticed."""

    place: Place
    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    followed: set[Path] = field(default_factory=set)  # the files that gave the labels
    tables_inside: list[Path] = field(default_factory=list)  # to be compared with the images
    left_out: list[str] = field(default_factory=list)

    def leave_out(self, path: str) -> None:
        """`path` is a file's, or is relative if it names a member of an archive."""
        file = Path(path)
        if not needs_no_mention(file):
            self.left_out.append(path)
        elif is_table(file.name) and file.is_absolute():
            self.tables_inside.append(file)
        elif is_table(file.name) and split_named(file.stem):
            self.left_out.append(path)

    def takes(self, name: str, within: str) -> bool:
        """Whether a member of an archive is an image. Any other is counted."""
        if not is_image(name):
            self.leave_out(f"{within}/{name}")
        return is_image(name)

    def all_notes(self) -> tuple[str, ...]:
        prefix = f"{self.place.folder}/"
        unused = set(self.left_out) - set(map(str, self.followed))
        names = {path.removeprefix(prefix) for path in unused}
        counted = f"Left out of {self.place} as not images, {len(names):,} in all: {a_few(names)}."
        return (*self.notes, counted) if names else tuple(self.notes)

    def watch(self, path: Path) -> bool:
        """Make the index depend on `path`, and say whether it exists."""
        return self.stamps.setdefault(str(path), stamp(path)) is not None

    def list_folder(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of the images and of the subfolders."""
        self.watch(folder)
        images, subfolders = [], []
        with os.scandir(folder) as listing:
            for item in listing:
                if is_clutter(item.name):
                    continue
                broken_link = item.is_symlink() and _is_broken(Path(item))
                if not broken_link and item.is_dir():
                    subfolders.append(item.name)
                elif is_image(item.name) and (broken_link or item.is_file()):
                    images.append(item.name)  # a broken link will be reported as unreadable
                    if broken_link:
                        self.watch(Path(item))
                elif broken_link:
                    self.watch(Path(item))
                    self.notes.append(f"{item.path} is a broken link, and was left out.")
                else:
                    self.leave_out(item.path)
        return sorted(images), sorted(subfolders)

    def images_under(
        self, folder: Path, elsewhere: Set[Path] = frozenset()
    ) -> list[tuple[str, int]]:
        """The relative path and size of each image at any depth.

        Links are followed, unless they lead upwards, to a folder already seen, or `elsewhere`.
        """
        found = []
        seen = {path.resolve() for path in (folder, *folder.parents, *folder.resolve().parents)}
        waiting = [""]
        while waiting:
            prefix = waiting.pop()
            images, subfolders = self.list_folder(folder / prefix)
            found += [(prefix + name, file_size(f"{folder}/{prefix}{name}")) for name in images]
            for name in real_first(folder / prefix, subfolders):
                real = (folder / prefix / name).resolve()
                if real not in seen and real not in elsewhere:
                    seen.add(real)
                    waiting.append(f"{prefix}{name}/")
        return sorted(found)


def _is_broken(link: Path) -> bool:
    """A link that this user may not follow is not broken, and raises PermissionError."""
    try:
        outages.reading(link.stat, link)
    except PermissionError:
        raise
    except OSError:
        return True
    return False


def real_first(folder: Path, names: Iterable[str]) -> list[str]:
    """Links last, so that a folder with two names is known by its own."""
    return sorted(names, key=lambda name: (folder / name).is_symlink())


def stamp(path: Path) -> list[int] | None:
    try:
        status = outages.reading(path.stat, path)
    except OSError:
        return None
    # Copying tools restore the modification time, but cannot restore the change time.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_stamp(path: str) -> tuple[int, int, int, int]:
    """Its size, and what shows whether it has been written or replaced. Zeros if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116  # a Path costs more than the call
    except OSError:
        file = Path(path)
        try:
            status = outages.reading(file.stat, file, among_others=not file.is_symlink())
        except OSError:
            return 0, 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_size(path: str) -> int:
    return file_stamp(path)[0]


def a_few(names: Iterable[str]) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - 3:,} more" if len(ordered) > 3 else ""
    return ", ".join(ordered[:3]) + rest


def damaged_archive(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is damaged or cut short ({reason}). Download or copy it again.")
