"""Telling samples apart by what they hold, without reading a large set of images."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from dndfnet import outages
from dndfnet.data.dataset import Dataset
from dndfnet.data.decoding.storage import read_bytes
from dndfnet.data.finding.index_cache import cache_folder
from dndfnet.files import write_file

_MOST_IMAGES, _MOST_BYTES = 5000, 250_000_000
_KIND = np.uint64(0xFF)  # a digest's lowest byte says whether it is of a file, or of which crop


def contents(images: Dataset, cache_dir: str | None, of: np.ndarray | None = None) -> np.ndarray:
    """A digest of each sample that is read, and 0 for the rest.

    `of` marks those to read. By default all are, or an even spread of a large set of images.
    """
    chosen = _affordable(images) if of is None else np.flatnonzero(of)
    digests = np.zeros(len(images), np.uint64)
    if not len(chosen):
        return digests
    some = images.select(chosen)
    file = cache_folder(cache_dir) / f"contents-v2-{some.version}.npy"
    try:
        digests[chosen] = np.load(file, allow_pickle=False)
    except (OSError, EOFError, ValueError):
        form = b"pixels %a" % images.pixels.resizing if images.pixels else b""
        order, kind = some.storage_order(), bytes([zlib.crc32(form) % 255 + 1 if form else 0])
        found = (
            kind + hashlib.blake2b(content, digest_size=7).digest() if content else bytes(8)
            for content in _read(images, some.rows[order])
        )
        digests[chosen[order]] = np.frombuffer(b"".join(found), "<u8")
        with suppress(OSError):  # that costs only time
            write_file(file, partial(np.save, arr=digests[chosen]))
    return digests


def comparable(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where both samples were read, and in the same form."""
    return (first != 0) & (second != 0) & ((first & _KIND) == (second & _KIND))


def differ(first: np.ndarray, second: np.ndarray) -> bool:
    """For two sets with one fingerprint."""
    return bool((comparable(first, second) & (first != second)).any())


def among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As np.isin, which takes a second for a million."""
    ordered = np.sort(others)
    return np.searchsorted(ordered, digests, "right") > np.searchsorted(ordered, digests)


def _affordable(images: Dataset) -> np.ndarray:
    if images.vectors or (images.pixels and isinstance(images.pixels.array, np.ndarray)):
        return np.arange(len(images))
    size = np.prod(images.pixels.shape) if images.pixels else images.index.sizes.mean()
    count = min(len(images), _MOST_IMAGES, int(_MOST_BYTES / (size + 1)) + 1)
    if count < len(images) and images.index.layout == "parquet":  # slow in any other order
        return images.storage_order()[:count]
    return np.linspace(0, len(images) - 1, count).round().astype(int)


def _read(images: Dataset, rows: np.ndarray) -> Iterator[bytes]:
    """Empty for a sample that is unreadable."""
    if array := images.vectors or images.pixels:
        for part in np.array_split(rows, len(rows) // 256 + 1):
            block = outages.patiently(partial(array.take, part))
            block = block.astype(np.float64) + 0.0 if images.vectors else block  # -0 becomes 0
            for row, sample in zip(part.tolist(), block, strict=True):
                yield b"" if row in array.unreadable else sample.tobytes()
        return
    for row in rows.tolist():
        try:
            yield outages.patiently(partial(read_bytes, images.index.location(row)))
        except OSError:
            yield b""
