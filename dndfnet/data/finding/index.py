"""One table of names, labels and places for the images of a split, whatever its layout."""

import hashlib
import json
import os
import re
import unicodedata
import zipfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dndfnet.data.decoding.storage import Location
from dndfnet.errors import UserError
from dndfnet.files import replacing
from dndfnet.formats import VERSIONS, stamp

MAX_CLASSES = 100_000
WORDNET_ID = re.compile(r"(?<![a-z0-9])n\d{8}(?![a-z0-9])")

_APPENDED_CLASS = re.compile(r"_n\d{8}$")
_COLUMNS = ("name_bytes", "name_ends", "labels", "identities", "container_ids", "offsets", "sizes")


class IndexEntry(NamedTuple):
    """One image, as a layout finds it."""

    name: str  # a path under the index's folder, or a name inside the container
    label: str | int  # a class, or a position in a class list that the data lacks
    size: int  # of the encoded image, in bytes
    container: str = ""  # the tar or parquet file that holds it
    offset: int = 0  # its first byte in a tar, its row in a parquet file


class UnusableIndex(Exception):
    """A stored index is missing, damaged or in an unknown format."""


@dataclass(frozen=True, eq=False)
class Index:
    """Arrays and not objects, so that a million images take 100 MB and load at once."""

    folder: str
    layout: str
    classes: tuple[str, ...]
    numbered: bool  # the data has only integer labels, and `classes` is "0", "1", ...
    notes: tuple[str, ...]  # what the user should be told each time the data is opened
    containers: tuple[str, ...]
    name_bytes: np.ndarray
    name_ends: np.ndarray
    labels: np.ndarray
    identities: np.ndarray
    container_ids: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> str:
        container = self.containers[self.container_ids[row]]
        return f"{container}/{self._own_name(row)}" if container else self._own_name(row)

    def location(self, row: int) -> Location:
        if container := self.containers[self.container_ids[row]]:
            path = f"{self.folder}/{container}"
            return Location(path, int(self.offsets[row]), int(self.sizes[row]))
        return Location(f"{self.folder}/{self._own_name(row)}", None, int(self.sizes[row]))

    def take(self, rows: np.ndarray) -> "Index":
        name_bytes, name_ends = _joined([self._name_bytes(row) for row in rows.tolist()])
        columns = {column: getattr(self, column)[rows] for column in _COLUMNS[2:]}
        return replace(self, name_bytes=name_bytes, name_ends=name_ends, **columns)

    def _own_name(self, row: int) -> str:
        return os.fsdecode(self._name_bytes(row))

    def _name_bytes(self, row: int) -> bytes:
        start = self.name_ends[row - 1] if row else 0
        return self.name_bytes[start : self.name_ends[row]].tobytes()


def stem(name: str) -> str:
    """A file's name without folders, suffix or case, which copies and label files preserve."""
    base = name.rpartition("/")[2]
    return unicodedata.normalize("NFC", base.rpartition(".")[0] or base).lower()


def sorted_classes(classes: Iterable[str]) -> tuple[str, ...]:
    ordered = sorted(classes)
    if all(name.isdecimal() for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def build_index(folder: Path, layout: str, entries: Iterable[IndexEntry]) -> Index:
    """Order the entries by class, then by name, which every layout of one set agrees on."""
    names: list[bytes] = []
    keys: list[bytes] = []
    label_ids: dict[str | int, int] = {}
    container_ids: dict[str, int] = {}
    numbers, identities = array("q"), bytearray()
    for entry in entries:
        key = _APPENDED_CLASS.sub("", stem(entry.name)).encode(errors="surrogateescape")
        names.append(os.fsencode(entry.name))
        keys.append(key)
        # Runs store digests of these, so the recipe can never change.
        identities += hashlib.blake2b(b"%s/%d" % (key, entry.size), digest_size=8).digest()
        label = label_ids.setdefault(entry.label, len(label_ids))
        container = container_ids.setdefault(entry.container, len(container_ids))
        numbers.extend((label, container, entry.offset, entry.size))
    if not names:
        raise UserError(f"There are no images in {folder}. docs/data.md lists the layouts.")

    label_column, container_column, offsets, sizes = np.array(numbers).reshape(-1, 4).T
    classes, positions = _number_classes(folder, list(label_ids))
    labels = positions[label_column]
    order = np.lexsort((sizes, np.array(keys), labels))
    name_bytes, name_ends = _joined([names[row] for row in order])
    return Index(
        folder=str(folder),
        layout=layout,
        classes=classes,
        numbered=all(isinstance(label, int) for label in label_ids),
        notes=(),
        containers=tuple(container_ids),
        name_bytes=name_bytes,
        name_ends=name_ends,
        labels=labels[order].astype("<i4"),
        identities=np.frombuffer(identities, "<u8")[order],
        container_ids=container_column[order].astype("<i4"),
        offsets=offsets[order],
        sizes=sizes[order],
    )


def _number_classes(folder: Path, labels: list[str | int]) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes, and the position of each label among them."""
    if numbers := [label for label in labels if isinstance(label, int)]:
        for number in (min(numbers), max(numbers)):
            if not 0 <= number < MAX_CLASSES:
                raise UserError(
                    f"An image in {folder} has the label {number}, but labels run from 0 to "
                    f"{MAX_CLASSES - 1}. A test split has no labels: use the validation split."
                )
        return tuple(map(str, range(max(numbers) + 1))), np.array(numbers)
    # macOS and Linux spell accented folder names differently.
    names = [unicodedata.normalize("NFC", str(label)) for label in labels]
    classes = sorted_classes(set(names))
    position = {name: number for number, name in enumerate(classes)}
    return classes, np.array([position[name] for name in names])


def _joined(names: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    ends = np.cumsum([len(name) for name in names], dtype="<i8")
    return np.frombuffer(b"".join(names), np.uint8), ends


def save_index(path: Path, index: Index, extra: Any = None) -> None:
    """Write an .npz of the columns, with the other fields and `extra` in a JSON header."""
    fields = {key: value for key, value in vars(index).items() if key not in _COLUMNS}
    header = json.dumps({**stamp("index"), "extra": extra, **fields})
    columns = {column: getattr(index, column) for column in _COLUMNS}
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **columns)


def load_index(path: Path) -> tuple[Index, Any]:
    """The index and its `extra`. The archive's checksums catch a damaged file."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format_version"] != VERSIONS["index"]:
                raise UnusableIndex(f"its format is version {header['format_version']}")
            index = Index(
                folder=header["folder"],
                layout=header["layout"],
                classes=tuple(header["classes"]),
                numbered=header["numbered"],
                notes=tuple(header["notes"]),
                containers=tuple(header["containers"]),
                **{column: stored[column] for column in _COLUMNS},
            )
            return index, header["extra"]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UnusableIndex(str(error)) from error
