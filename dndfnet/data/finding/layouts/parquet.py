"""Hugging Face parquet files, with an image struct and a label in each row."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow
import pyarrow.parquet

from dndfnet.data.decoding.storage import parquet_image_column
from dndfnet.data.finding.index import IndexEntry
from dndfnet.data.finding.layouts.class_lists import with_class_names
from dndfnet.data.finding.layouts.scan import Scan, damaged_archive
from dndfnet.data.finding.layouts.shards import require_every_shard
from dndfnet.errors import UserError

_LABEL_COLUMNS = ("label", "labels", "cls")
_ROWS_AT_A_TIME = 256


def parquet_entries(scan: Scan) -> Iterator[IndexEntry]:
    require_every_shard(scan)
    for archive in scan.place.archives:  # find a bad file now, not after reading all the others
        with _opened(scan, archive) as (file, _, label):
            names = _stored_class_names(file.schema_arrow, label)
    return with_class_names(scan, _rows(scan), names)


def _rows(scan: Scan) -> Iterator[IndexEntry]:
    for archive in scan.place.archives:
        with _opened(scan, archive) as (file, image_column, label_column):
            batches = file.iter_batches(_ROWS_AT_A_TIME, columns=[image_column, label_column])
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image, label = row[image_column] or {}, row[label_column]
                if not isinstance(label, int | str):
                    raise UserError(
                        f"Row {number} of {scan.place.folder / archive} has the label {label!r}, "
                        "and needs an integer or a class name."
                    )
                name = image.get("path") or f"row {number}"
                yield IndexEntry(name, label, len(image.get("bytes") or b""), archive, number)


@contextmanager
def _opened(scan: Scan, archive: str) -> Iterator[tuple[pyarrow.parquet.ParquetFile, str, str]]:
    """The file, and the names of its image and label columns."""
    path = scan.place.folder / archive
    scan.watch(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = file.schema_arrow.names
            image = parquet_image_column(file.schema_arrow)
            label = next((name for name in _LABEL_COLUMNS if name in columns), None)
            if image is None or label is None:
                raise UserError(
                    f"{path} has the columns {', '.join(columns)}, and needs image.bytes and label."
                )
            yield file, image, label
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged_archive(path, error) from error


def _stored_class_names(schema: pyarrow.Schema, label_column: str) -> list[str]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[label_column]["names"]]
    except (KeyError, TypeError, ValueError):
        return []
