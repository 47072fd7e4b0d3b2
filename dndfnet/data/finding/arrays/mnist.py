"""MNIST, as LeCun, Keras, Kaggle, OpenML and Hugging Face hand it out."""

import io
import math
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from dndfnet.data.dataset import Dataset, Pixels
from dndfnet.data.finding.arrays.copies import (
    TABLE,
    File,
    content_of,
    files_at,
    named,
    read_table,
    reading,
)
from dndfnet.data.finding.arrays.rows import index_rows
from dndfnet.errors import UserError
from dndfnet.files import locked

_SIDE = 28
_SAMPLES, _TRAINING = 70_000, 60_000
_UNSIGNED_BYTES = 8  # IDX's code for that type
_GIVE = (
    "Give data.root as the folder of MNIST's four IDX files or of a training and a test table, "
    "as mnist.npz or as one table of all 70,000, or leave it out to download them."
)

Samples = tuple[np.ndarray, np.ndarray]


def mnist(root: str | Path | None, split: str, cache: Path) -> Dataset:
    path = Path(root or _downloaded(cache)).expanduser()
    part = "train" if split == "train" else "t10k"
    images, labels = _read(path, part)
    if labels.shape != images.shape[:1]:
        raise UserError(
            f"{path} has {len(images):,} {part} images and {labels.size:,} labels for them. "
            "Download the files again."
        )
    index = index_rows(path, "MNIST", part, labels.tolist(), images)
    return Dataset.whole(index, Pixels(images[index.offsets]))


def is_keras_mnist(path: Path) -> bool:
    """Whether an .npz file holds MNIST's images, and not vectors. It reads only a header."""
    unreadable = suppress(OSError, KeyError, ValueError, zipfile.BadZipFile)
    with unreadable, zipfile.ZipFile(path) as archive, archive.open("x_test.npy") as array:
        np.lib.format.read_magic(array)
        return np.lib.format.read_array_header_1_0(array)[0][1:3] == (_SIDE, _SIDE)
    return False


def _read(path: Path, part: str) -> Samples:
    places = ".", "raw", "MNIST/raw", "mnist"
    # Some unpackers give each file a folder of its own name.
    files = files_at(path, *places[1:], *(f"{place}/*ubyte*" for place in places))
    images, labels = (
        named(files, rf"{part}-{kind}[-.]idx\d-ubyte(\.gz)?") for kind in ("images", "labels")
    )
    if images and labels:
        return _read_idx(images, 3), _read_idx(labels, 1)
    part = "test" if part == "t10k" else part
    if file := named(files, r".*\.npz" if files == [path] else r"mnist\.npz"):
        return _read_npz(file, part)
    if file := named(files, rf"{part}-00000-of-00001\.parquet"):
        return _read_pictures(file)
    if files != [path] and (file := named(files, rf"(.*[-_])?{part}{TABLE}")):
        return _read_table(file)
    if file := named(files, f".*{TABLE}" if files == [path] else f"mnist(_784)?{TABLE}"):
        rows, classes = _read_table(file)
        if len(rows) != _SAMPLES:
            raise UserError(f"{file} has {len(rows):,} samples. {_GIVE}")
        own = slice(_TRAINING) if part == "train" else slice(_TRAINING, None)
        return rows[own], classes[own]
    raise UserError(f"There are no {part} images with labels in {path}. {_GIVE}")


def _downloaded(cache: Path) -> Path:
    from torchvision.datasets import MNIST

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache / "mnist.lock"):  # every rank gets here
            MNIST(cache, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download MNIST to {cache}: {str(error).splitlines()[0].rstrip(':')}. "
            "Give the folder of its four IDX files as data.root=DIR."
        ) from error
    return cache


def _read_idx(file: File, dimensions: int) -> np.ndarray:
    content = content_of(file)
    with reading(file):
        if content[:4] != bytes([0, 0, _UNSIGNED_BYTES, dimensions]):
            raise ValueError("it does not begin as an IDX file does")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values):,} values of {math.prod(shape):,}")
    return values.reshape(shape)


def _read_npz(file: File, part: str) -> Samples:
    with reading(file), np.load(io.BytesIO(content_of(file)), allow_pickle=False) as arrays:
        if not {f"x_{part}", f"y_{part}"} <= set(arrays):
            raise UserError(f"{file} lacks x_{part} or y_{part}. {_GIVE}")
        images, labels = arrays[f"x_{part}"], arrays[f"y_{part}"].ravel()
        images = images.reshape(len(images), _SIDE, _SIDE)
    for name, array in ((f"x_{part}", images), (f"y_{part}", labels)):
        if array.dtype.kind not in "iuf" or (array != array.clip(0, 255).round()).any():
            raise UserError(f"{name} in {file} is not integers from 0 to 255. Save it unscaled.")
    return np.ascontiguousarray(images, np.uint8), labels.astype(np.uint8)


def _read_table(file: File) -> Samples:
    rows, labels = read_table(file, width=_SIDE**2, top=255, classes=10)
    return rows.reshape(-1, _SIDE, _SIDE), labels


def _read_pictures(file: File) -> Samples:
    from pyarrow import parquet

    with reading(file):
        table = parquet.ParquetFile(io.BytesIO(content_of(file))).read()
        if not {"image", "label"} <= set(table.column_names):
            return _read_table(file)
        pictures = (Image.open(io.BytesIO(cell["bytes"])) for cell in table["image"].to_pylist())
        images = np.stack([np.array(each.convert("L")) for each in pictures])
        return images, table["label"].to_numpy()
