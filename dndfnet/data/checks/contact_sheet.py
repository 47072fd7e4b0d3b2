"""A page of labelled images, on which a person sees at a glance whether the labels are right."""

import textwrap
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dndfnet.data.dataset import Dataset
from dndfnet.data.decoding.batches import Batcher, Request, default_decoder
from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.views import is_cropped
from dndfnet.data.finding.class_names import class_names
from dndfnet.data.finding.layouts.places import Part

_ROWS = 12
_COLUMNS = 4  # of each split
_SIDE = 96
_CELL = _SIDE + 4
_CAPTION_WIDTH = 170
_HEADING_HEIGHT = 28
_GAP = 20
_THUMBNAIL = View(
    "resize", _SIDE, "bilinear", crop_fraction=1, min_crop_area=1, flip=False, as_viewed=True
)


def contact_sheet(splits: Mapping[Part, Dataset]) -> Image.Image:
    """A row for each of some classes, with the splits side by side so that a mismatch shows."""
    last = list(splits.values())[-1]
    classes = [last.classes[label] for label in _spread(np.unique(last.labels), _ROWS)]
    block = _COLUMNS * _CELL + _GAP
    size = _CAPTION_WIDTH + len(splits) * block, _HEADING_HEIGHT + len(classes) * _CELL
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(size=15)

    for number, part in enumerate(splits):
        pen.text((_CAPTION_WIDTH + number * block, 5), part, "black", font)
    for row, (name, readable) in enumerate(zip(classes, class_names(classes), strict=True)):
        top = _HEADING_HEIGHT + row * _CELL
        lines = textwrap.wrap(readable, 19, max_lines=3) + [name] * (readable != name)
        caption = "\n".join(lines).encode(errors="replace").decode()
        pen.multiline_text((8, top + 8), caption, "black", font)
        for number, images in enumerate(splits.values()):
            for column, thumbnail in enumerate(_thumbnails(images, name)):
                sheet.paste(thumbnail, (_CAPTION_WIDTH + number * block + column * _CELL, top))
    return sheet


def _thumbnails(images: Dataset, name: str) -> list[Image.Image]:
    if name not in images.classes:
        return []
    chosen = _spread(np.flatnonzero(images.labels == images.classes.index(name)), _COLUMNS)
    packed = is_cropped(images)
    shape = images.pixels.shape if images.pixels and packed else _THUMBNAIL.shape
    batcher = Batcher(images, _THUMBNAIL, shape, skips_denied=True)
    with (
        default_decoder(images, workers=0) as decoder,
        batcher.batches([Request(0, chosen)], decoder) as batches,
    ):
        return [Image.fromarray(pixels).resize((_SIDE, _SIDE)) for pixels in next(batches).pixels]


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]
