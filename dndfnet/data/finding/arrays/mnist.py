"""MNIST, from its four IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock

from dndfnet.data.finding.arrays.rows import index_rows
from dndfnet.data.image_set import ImageSet, Pixels
from dndfnet.errors import UserError

_UNSIGNED_BYTES = 8  # IDX's code for that type


def mnist(root: str | None, split: str, cache: Path) -> ImageSet:
    folder, prefix = Path(root or _downloaded(cache)), "train" if split == "train" else "t10k"
    images = _read_idx(_find(folder, f"{prefix}-images", 3), 3)
    labels = _read_idx(_find(folder, f"{prefix}-labels", 1), 1)
    if len(images) != len(labels):
        raise UserError(
            f"{folder} has {len(images):,} {prefix} images and {len(labels):,} labels for them. "
            "Download the files again."
        )
    index = index_rows(folder, "IDX", prefix, labels.tolist(), images)
    return ImageSet.whole(index, Pixels(images[index.offsets]))


def _downloaded(cache: Path) -> Path:
    from torchvision.datasets import MNIST

    try:
        with FileLock(cache / "mnist.lock"):  # every rank gets here
            MNIST(cache, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download MNIST to {cache}: {str(error).splitlines()[0].rstrip(':')}. "
            "Give the folder of its four IDX files as data.root=DIR."
        ) from error
    return cache


def _find(folder: Path, stem: str, dimensions: int) -> Path:
    """Under the names that the original site, torchvision and unpacking tools give it."""
    for place in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for path in sorted(place.glob(f"{stem}[-.]idx{dimensions}-ubyte*")):
            if path.is_file() and path.name.endswith(("ubyte", "ubyte.gz")):
                return path
    raise UserError(
        f"There is no {stem}-idx{dimensions}-ubyte or its .gz in {folder}. Give the folder of "
        "MNIST's four IDX files as data.root=DIR, or leave data.root out to download them."
    )


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, _UNSIGNED_BYTES, dimensions]):
            raise ValueError("it does not begin as an IDX file does")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values):,} values of {math.prod(shape):,}")
    except (gzip.BadGzipFile, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged: {error}. Download it again.") from error
    return values.reshape(shape)
