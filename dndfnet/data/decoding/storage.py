"""From the place where an image is stored to its RGB pixels."""

import io
import struct
import warnings
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dndfnet import outages
from dndfnet.errors import Denied, Outage
from dndfnet.formats import FORMER_SETTINGS

IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
    *(f".{suffix}" for suffix in FORMER_SETTINGS["data.skip_suffixes"]),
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

# By EXIF orientation. Pillow's exif_transpose also rewrites the block, and fails on odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow would warn of each broken EXIF block in every epoch.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class Location(NamedTuple):
    path: str
    offset: int | None = None  # a byte of a tar, a row of a parquet file, or None for a whole file
    size: int = -1


def read_bytes(location: Location) -> bytes:
    """Raises `Outage` at once if the file may come back, and `Denied` if others may read it.

    Any other error is the image's own.
    """
    path = Path(location.path)
    if location.offset is None:
        try:
            # A link that was already broken when it was indexed has size 0.
            return outages.once(path.read_bytes, path, among_others=location.size != 0)
        except PermissionError as error:
            raise denied(location) from error
    try:
        return outages.once(lambda: _read_from_archive(path, location), path)
    except (FileNotFoundError, PermissionError) as error:  # it holds too many images to skip
        raise Outage(f"Cannot reach {path}: {error.strerror}.") from error


def denied(location: Location) -> Denied:
    return Denied(
        f"You have no permission to read {location.path}. It is not skipped, since others may be "
        "able to read it. Ask its owner for access, and run the same command again. "
        "`dndfnet-data check` lists all such images."
    )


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


def decode(encoded: bytes, as_viewed: bool = False) -> Image.Image:
    return as_rgb(read_header(encoded), as_viewed)


def as_rgb(image: Image.Image, as_viewed: bool) -> Image.Image:
    """As a viewer shows it, or else the stored pixels, which torchvision and timm take."""
    image.load()
    turn = _turn_of(image) if as_viewed else None
    image = _in_eight_bits(image)
    if as_viewed and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def may_look_different(header: Image.Image) -> bool:
    """Whether `as_viewed` can matter for this image."""
    return header.has_transparency_data or _turn_of(header) is not None


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers also pass over a broken block
        return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # converting would clip, where Pillow scales deep colour images
        levels = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode == "F" and levels.max() <= 1:
            levels = np.round(255 * levels)
        elif image.mode.startswith("I;16") or image.format in ("PNG", "PPM") or levels.max() > 255:
            levels = levels // 256
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    return image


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
