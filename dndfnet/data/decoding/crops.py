"""Which pixels of an image the network sees. Both loaders carry out the plans made here."""

import hashlib
import math
import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

_RANDOM_CROP_TRIES = 10
_MAX_ASPECT = 4 / 3
_MAX_RESIZED_PIXELS = 100_000_000


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Window(NamedTuple):
    left: int
    top: int
    mirrored: bool


class Crop(NamedTuple):
    """Cut `box` from the image, resize it, and take a square of the view's size at each window."""

    box: Box
    resized: tuple[int, int]  # width, height
    windows: tuple[Window, ...]


def sample_bits(seed: int, epoch: int, index: int) -> bytes:
    """All the randomness of one sample: a hash, so that there is no state to save or share."""
    return hashlib.blake2b(b"%d %d %d" % (seed, epoch, index)).digest()


@dataclass(frozen=True)
class View:
    # "whole" does not resize, and "ten_squashed" takes the ten crops from "squash".
    crop: Literal[
        "resize", "center", "squash", "border", "random", "window", "ten", "ten_squashed", "whole"
    ]
    size: int
    interpolation: str
    crop_fraction: float
    min_crop_area: float
    flip: bool
    fill: tuple[int, int, int] = (0, 0, 0)  # where a window reaches past the picture
    as_viewed: bool = False  # upright, and with transparency over white

    @property
    def has_ten_crops(self) -> bool:
        return self.crop in ("ten", "ten_squashed")

    @property
    def shape(self) -> tuple[int, ...]:
        square = (self.size, self.size, 3)
        return (10, *square) if self.has_ten_crops else square

    def mirrors(self, random_bits: bytes) -> bool:
        return self.flip and random_bits[-1] >= 128

    def plan(self, width: int, height: int, random_bits: bytes) -> Crop:
        whole = Box(0, 0, width, height)
        if self.crop in ("resize", "random"):
            box = self._random_box(width, height, random_bits) if self.crop == "random" else whole
            return Crop(box, (self.size, self.size), (Window(0, 0, self.mirrors(random_bits)),))

        # Each rounding from here on is the one that timm and torchvision make.
        shorter = math.floor(self.size / self.crop_fraction)
        longer = int(shorter * max(width, height) / min(width, height))
        if self.crop in ("squash", "window", "ten_squashed"):
            longer = shorter
        elif self.crop == "border":
            shrinking = max(width, height) / shorter
            longer, shorter = shorter, max(1, round(min(width, height) / shrinking))
        if shorter * longer > _MAX_RESIZED_PIXELS:
            raise ValueError(f"{width}×{height} pixels is too narrow a shape for a centre crop")
        resized = (shorter, longer) if width <= height else (longer, shorter)
        right, bottom = resized[0] - self.size, resized[1] - self.size
        centre = [round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in (right, bottom)]
        if not self.has_ten_crops:
            left, top = centre
            if self.crop == "window" and right > 0:
                left, top = (draw % (right + 1) for draw in struct.unpack_from("<2I", random_bits))
            return Crop(whole, resized, (Window(left, top, self.mirrors(random_bits)),))
        five = [(0, 0), (right, 0), (0, bottom), (right, bottom), (centre[0], centre[1])]
        plain = [Window(left, top, False) for left, top in five]
        mirrored = [Window(right - left, top, True) for left, top in five]
        return Crop(whole, resized, (*plain, *mirrored))

    def _random_box(self, width: int, height: int, random_bits: bytes) -> Box:
        """Inception's crop: a uniform share of the area, at a log-uniform aspect ratio."""
        uniform = (draw / 65536 for draw in struct.unpack("<32H", random_bits))
        for _ in range(_RANDOM_CROP_TRIES):
            area = width * height * (self.min_crop_area + (1 - self.min_crop_area) * next(uniform))
            aspect = _MAX_ASPECT ** (2 * next(uniform) - 1)
            across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < across <= width and 0 < down <= height:
                left = int(next(uniform) * (width - across + 1))
                top = int(next(uniform) * (height - down + 1))
                return Box(left, top, across, down)
        across = min(width, round(height * _MAX_ASPECT))
        down = min(height, round(width * _MAX_ASPECT))
        return Box((width - across) // 2, (height - down) // 2, across, down)
