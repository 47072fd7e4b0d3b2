"""Vectors and their labels from an .npz file.

The rows are checked once and copied to the cache, as float32 unless that would blur a column.
"""

import hashlib
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dndfnet.data.dataset import Dataset, Vectors
from dndfnet.data.finding.arrays.rows import index_rows
from dndfnet.data.finding.index import MAX_CLASSES, Index, UnusableIndex, load_index, save_index
from dndfnet.errors import UserError
from dndfnet.files import locked, replacing
from dndfnet.formats import VERSIONS

MAX_WIDTH = 100_000
_ARRAYS = ("x_train", "y_train", "x_val", "y_val")
_VALUES_AT_A_TIME = 1 << 20


def is_npz(root: str) -> bool:
    return root.lower().endswith(".npz")


def vectors(path: Path, split: str, cache: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            missing = [name for name in _ARRAYS if name not in members]
            if any(name.endswith(split) for name in missing):  # scoring needs only its own two
                raise UserError(
                    f"{path} lacks {', '.join(missing)}; it has {', '.join(list(members)[:8])}. "
                    "Save it with np.savez(path, x_train=…, y_train=…, x_val=…, y_val=…)."
                )
            x, y = members[f"x_{split}"], members[f"y_{split}"]
            content = [(member.filename, member.CRC, member.file_size) for member in (x, y)]
            key = hashlib.sha256(repr(content).encode()).hexdigest()[:24]
            copy = cache / f"vectors-v{VERSIONS['vectors']}-{key}.npy"
            if (index := _index_beside(copy)) is None:
                index = _convert(path, archive, x, y, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path} is damaged, or not an .npz file ({error}). Save it again."
        ) from error
    whole = Dataset.whole(replace(index, folder=str(path)), vectors=Vectors(copy, index.offsets))
    return replace(whole, stamp=copy.name)


def _index_beside(copy: Path) -> Index | None:
    try:
        np.load(copy, mmap_mode="r")
        return load_index(copy.with_suffix(".npz"))[0]
    except (UnusableIndex, OSError, EOFError, ValueError):
        return None


def _convert(
    path: Path, archive: zipfile.ZipFile, x: zipfile.ZipInfo, y: zipfile.ZipInfo, copy: Path
) -> Index:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with (
            locked(copy.with_suffix(".lock")),
            tempfile.TemporaryDirectory(dir=copy.parent) as work,
        ):
            if (index := _index_beside(copy)) is not None:  # another rank made it meanwhile
                return index
            rows, names = (_Array(path, archive, member, Path(work)) for member in (x, y))
            samples, width = _shape_of_rows(rows)
            labels = _labels(names, samples)
            kind = _type_for(rows)
            with replacing(copy) as file:
                header = {"descr": kind, "fortran_order": False, "shape": (samples, width)}
                np.lib.format.write_array_header_1_0(file, header)

                def written() -> Iterator[np.ndarray]:
                    for block in _blocks(rows):
                        file.write(block.astype(kind).data)
                        yield from block.astype("<f4")  # of which runs store checksums

                index = index_rows(path, "vectors", rows.name, labels, written())
            save_index(copy.with_suffix(".npz"), index)
            return index
    except OSError as error:
        raise UserError(
            f"Cannot copy the vectors to {copy.parent}: {error.strerror}. "
            "Set data.cache_dir to a writable folder with room for them."
        ) from error


class _Array:
    """One member, unpacked so that it can be mapped whatever its compression and order."""

    def __init__(
        self, path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path
    ) -> None:
        self.name = member.filename.removesuffix(".npy")
        self._title, self._file = f"{self.name} in {path}", archive.extract(member, folder)

    def mapped(self) -> np.ndarray:
        try:
            return np.asarray(np.load(self._file, mmap_mode="r", allow_pickle=False))
        except ValueError as error:
            if "Python objects" not in str(error):
                raise self.fault(f"is damaged ({error}). Save it again") from error
            raise self.fault(
                "holds pickled Python objects, which are never loaded. Ragged rows and pandas' "
                "text columns are saved that way. Give all rows one length and save "
                "x.astype('float32'), and save text labels as y.astype(str)"
            ) from error

    def fault(self, complaint: str) -> UserError:
        return UserError(f"{self._title} {complaint}.")


def _shape_of_rows(rows: _Array) -> tuple[int, int]:
    array = rows.mapped()
    if array.dtype.kind not in "biuf":
        raise rows.fault(f"is of type {array.dtype}. Save real numbers, as x.astype('float32')")
    if array.ndim != 2 or not array.size:
        raise rows.fault(
            f"has shape {list(array.shape)}. Save one row a sample, as x.reshape(len(x), -1)"
        )
    if array.shape[1] > MAX_WIDTH:
        raise rows.fault(f"has {array.shape[1]:,} columns. Keep at most {MAX_WIDTH:,}")
    return len(array), array.shape[1]


def _type_for(rows: _Array) -> str:
    """float64 if rounding would move a value by a thousandth of its column's spread."""
    low: Any = np.inf
    high: Any = -np.inf
    error: Any = 0.0
    for block in _blocks(rows):
        low, high = np.minimum(low, block.min(0)), np.maximum(high, block.max(0))
        error = np.maximum(error, np.abs(block - block.astype("<f4")).max(0))
    return "<f8" if ((high > low) & (error > 1e-3 * (high - low))).any() else "<f4"


def _blocks(rows: _Array) -> Iterator[np.ndarray]:
    samples, width = rows.mapped().shape
    size = max(1, _VALUES_AT_A_TIME // width)
    for start in range(0, samples, size):
        with np.errstate(over="ignore"):
            block = np.array(rows.mapped()[start : start + size], "<f8", order="C")
            faults = np.argwhere(~np.isfinite(block.astype("<f4")))
        if len(faults):
            row, column = start + faults[0, 0], faults[0, 1]
            raise rows.fault(
                f"has {rows.mapped()[row, column]} in row {row}, column {column}, which is not "
                "finite in float32. Replace such values, or leave their rows out"
            )
        yield block


def _labels(names: _Array, samples: int) -> list[str]:
    labels = names.mapped()
    if labels.shape not in ((samples,), (samples, 1)):
        raise names.fault(
            f"has shape {list(labels.shape)}, for {samples:,} rows. Save one label a row; "
            "one-hot rows become labels by y.argmax(1)"
        )
    labels = labels.ravel()
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="backslashreplace")
    if labels.dtype.kind not in "biuU":
        raise names.fault("is neither whole numbers nor text. Save each row's class")
    if len(np.unique(labels)) > MAX_CLASSES:
        raise names.fault(f"has more than {MAX_CLASSES:,} classes. Save each row's class")
    return labels.astype(str).tolist()
