"""An index for samples that are the rows of an array."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dndfnet.data.finding.index import Index, IndexEntry, build_index


def index_rows(
    source: Path, layout: str, name: str, labels: Iterable[object], rows: Iterable[np.ndarray]
) -> Index:
    """The index's `offsets` are the rows' numbers."""
    entries = (
        # A checksum stands in for a file's size, so that fingerprints follow the content.
        IndexEntry(f"{name}[{number:08d}]", str(label), zlib.crc32(row.data), offset=number)
        for number, (label, row) in enumerate(zip(labels, rows, strict=True))
    )
    return build_index(source, layout, entries)
