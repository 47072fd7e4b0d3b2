"""The samples that a run trains on or is scored on: images, or vectors in their place."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dndfnet.data.index import Index

Resizing = dict[str, str | int | float]


@dataclass(frozen=True, eq=False)
class Pixels:
    """Decoded images, one for each row of an index."""

    array: np.ndarray | Path
    resizing: Resizing | None = None  # what has been done to them; None for nothing
    unreadable: dict[int, str] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image."""
        return _opened(self.array).shape[1:]

    def take(self, rows: np.ndarray) -> np.ndarray:
        return _opened(self.array)[rows]


@dataclass(frozen=True, eq=False)
class Vectors:
    """Rows of float32, which a head takes without a backbone."""

    array: np.ndarray | Path
    positions: np.ndarray  # in `array`, of each row of an index
    unreadable: dict[int, str] = field(default_factory=dict)  # by position

    def take(self, rows: np.ndarray) -> np.ndarray:
        return _opened(self.array)[self.positions[rows]]


def _opened(array: np.ndarray | Path) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    # Mapped anew each time, or every page ever read would count as this process's memory.
    return np.asarray(np.load(array, mmap_mode="r", allow_pickle=False))


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Some rows of an index, with labels that are positions in `classes`."""

    classes: tuple[str, ...]
    labels: np.ndarray
    index: Index
    rows: np.ndarray
    pixels: Pixels | None = None
    vectors: Vectors | None = None  # if given, they are loaded in place of the images

    @classmethod
    def whole(
        cls, index: Index, pixels: Pixels | None = None, vectors: Vectors | None = None
    ) -> "ImageSet":
        labels = index.labels.astype(np.int64)
        rows = np.arange(len(index), dtype=np.int32)
        return cls(index.classes, labels, index, rows, pixels, vectors)

    @property
    def width(self) -> int | None:
        """Of a vector; None for images."""
        return _opened(self.vectors.array).shape[1] if self.vectors else None

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, i: int) -> str:
        return self.index.name(int(self.rows[i]))

    def select(self, chosen: np.ndarray) -> "ImageSet":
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
