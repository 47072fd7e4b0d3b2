"""From the place where an image is stored to its RGB pixels."""

import io
import warnings
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from dndfnet import outages
from dndfnet.config.data import LATER_SUFFIXES
from dndfnet.errors import Outage

IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
    *(f".{suffix}" for suffix in LATER_SUFFIXES),
)
# Not all of Pillow's: it hands some, such as EPS, to other programs.
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "WEBP",
    "TIFF",
    "PPM",
    "GIF",
    "AVIF",
    "JPEG2000",
    "QOI",
    "PCX",
    "TGA",
)

# Pillow would warn of each broken EXIF block in every epoch. Only the pixels are used.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class Location(NamedTuple):
    path: str
    offset: int | None = None  # a byte of a tar, a row of a parquet file, or None for a whole file
    size: int = -1


def read_bytes(location: Location) -> bytes:
    """Raises `Outage` at once if the file may come back. Any other error is the image's own."""
    path = Path(location.path)
    if location.offset is None:
        # A link that was already broken when it was indexed has size 0.
        return outages.once(path.read_bytes, path, among_others=location.size != 0)
    try:
        return outages.once(lambda: _read_from_archive(path, location), path)
    except (FileNotFoundError, PermissionError) as error:  # it holds too many images to skip
        raise Outage(f"Cannot reach {path}: {error.strerror}.") from error


def _read_from_archive(path: Path, location: Location) -> bytes:
    assert location.offset is not None
    if path.suffix.lower() == ".parquet":
        return _read_parquet_row(path, location.offset)
    with path.open("rb") as file:
        file.seek(location.offset)
        return file.read(location.size)


def read_header(encoded: bytes) -> Image.Image:
    """The image with its size and mode known, and its pixels not yet decoded."""
    if not encoded:
        raise ValueError("the file is empty")
    try:
        return Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("not an image, or its header is damaged") from None


def decode(encoded: bytes) -> Image.Image:
    """EXIF rotation is ignored, as it is by torchvision and timm."""
    return as_rgb(read_header(encoded))


def as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode[0] in "IF":  # converting would clip, where Pillow scales deep colour images
        levels = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode == "F" and levels.max() <= 1:
            levels = np.round(255 * levels)
        elif image.mode.startswith("I;16") or image.format in ("PNG", "PPM") or levels.max() > 255:
            levels = levels // 256
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def parquet_image_column(schema: Any) -> str | None:
    """The column that is a Hugging Face image: a struct with the file's `bytes`."""
    for field in schema:
        if any(field.type.field(i).name == "bytes" for i in range(field.type.num_fields)):
            return str(field.name)
    return None


def _read_parquet_row(path: Path, row: int) -> bytes:
    version = path.stat().st_mtime_ns
    starts = _row_group_starts(path, version)
    group = bisect_right(starts, row) - 1
    return _row_group(path, version, group)[row - starts[group]].as_py() or b""


@lru_cache(maxsize=4096)
def _row_group_starts(path: Path, _version: int) -> list[int]:
    import pyarrow.parquet  # slow to import, and most workers never need it

    metadata = pyarrow.parquet.read_metadata(path)
    return [0, *accumulate(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))]


@lru_cache(maxsize=4)
def _row_group(path: Path, _version: int, group: int) -> Any:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        column = f"{parquet_image_column(file.schema_arrow)}.bytes"
        return file.read_row_group(group, [column], use_threads=False).flatten().column(0)
