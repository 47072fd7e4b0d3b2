"""The samples that a run trains on or is scored on: images, or vectors in their place."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dndfnet import outages
from dndfnet.data.finding.index import Index
from dndfnet.errors import LoadingFailed, Outage

Resizing = dict[str, str | int | float]


@dataclass(frozen=True, eq=False)
class Pixels:
    """Decoded images, one for each row of an index."""

    array: np.ndarray | Path
    resizing: Resizing | None = None  # what has been done to them; None for nothing
    unreadable: dict[int, str] = field(default_factory=dict)
    origin: str | None = None  # the root of the files that they were decoded from
    part: str | None = None  # the split that those files are in

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image."""
        return _shape(self.array)[1:]

    def take(self, rows: np.ndarray) -> np.ndarray:
        return _rows(self.array, rows)


@dataclass(frozen=True, eq=False)
class Vectors:
    """Rows of floats, which a head takes without a backbone."""

    array: np.ndarray | Path
    positions: np.ndarray  # in `array`, of each row of an index
    unreadable: dict[int, str] = field(default_factory=dict)  # by position

    def take(self, rows: np.ndarray) -> np.ndarray:
        return _rows(self.array, self.positions[rows])


def _shape(array: np.ndarray | Path) -> tuple[int, ...]:
    if isinstance(array, np.ndarray):
        return array.shape
    return outages.reading(lambda: _header(array), array, among_others=True).shape


def _header(path: Path) -> np.memmap:
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _rows(array: np.ndarray | Path, rows: np.ndarray) -> np.ndarray:
    """Plain reads, because a memory map answers an I/O error with SIGBUS."""
    if isinstance(array, np.ndarray):
        return array[rows]
    try:
        stored = _header(array)
        taken = np.empty((len(rows), *stored.shape[1:]), stored.dtype)
        size = stored.strides[0]
        with array.open("rb", buffering=0) as file:
            for place, row in zip(taken, rows.tolist(), strict=True):
                if os.preadv(file.fileno(), [place.data], stored.offset + row * size) != size:
                    raise LoadingFailed(f"{array} has been cut short. Make it again.")
    except OSError as error:
        raise Outage(f"Cannot reach {array}: {error.strerror}.") from error
    return taken


@dataclass(frozen=True, eq=False)
class Dataset:
    """Some rows of an index, with labels that are positions in `classes`."""

    classes: tuple[str, ...]
    labels: np.ndarray
    index: Index
    rows: np.ndarray
    pixels: Pixels | None = None
    vectors: Vectors | None = None  # if given, they are loaded in place of the images
    assumptions: tuple[str, ...] = ()  # that a report must state, such as what the labels mean
    stamp: str = ""  # changes when one of its files does, unless the fingerprint would show that

    @classmethod
    def whole(
        cls, index: Index, pixels: Pixels | None = None, vectors: Vectors | None = None
    ) -> "Dataset":
        labels = index.labels.astype(np.int64)
        rows = np.arange(len(index), dtype=np.int32)
        return cls(index.classes, labels, index, rows, pixels, vectors)

    @property
    def width(self) -> int | None:
        """Of a vector; None for images."""
        return _shape(self.vectors.array)[1] if self.vectors else None

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, i: int) -> str:
        return self.index.name(int(self.rows[i]))

    def select(self, chosen: np.ndarray) -> "Dataset":
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def storage_order(self) -> np.ndarray:
        """Indices in the order that reads each archive once, from start to end."""
        return np.lexsort((self.index.offsets[self.rows], self.index.container_ids[self.rows]))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of each image's name, length and label, but not of its place or layout."""
        digest = hashlib.sha256(self.index.identities[self.rows].data)
        digest.update(self.labels.astype("<i4").data)
        return digest.hexdigest()[:32]

    @cached_property
    def version(self) -> str:
        """A digest of these very samples, in their files as they are now."""
        digest = hashlib.sha256(ascii((self.fingerprint, self.stamp, self.classes)).encode())
        digest.update(self.rows.astype("<i4").data)
        return digest.hexdigest()[:24]
