"""Decoding and cropping with Pillow. Workers import this, so it stays clear of torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.storage import Location, as_rgb, decode, read_bytes
from dndfnet.errors import Denied, Outage

Failures = dict[int, str]  # position in a job → why that image is unreadable
OTHER_SIZE = "its size differs from that of the other images"
DENIED = "Permission denied"


class Job(NamedTuple):
    """A few images, encoded or already pixels, and the random bits that decide each one's crop."""

    sources: Sequence[Location] | np.ndarray
    random_bits: Sequence[bytes]
    view: View


Renderer = Callable[[Job, np.ndarray], Failures]


def render(job: Job, out: np.ndarray) -> Failures:
    """Fill one row of `out` for each readable image of the job."""
    failures = {}
    for position, source in enumerate(job.sources):
        if reason := render_one(source, job.random_bits[position], job.view, out[position]):
            failures[position] = reason
    return failures


def render_one(
    source: Location | np.ndarray, random_bits: bytes, view: View, out: np.ndarray
) -> str | None:
    """Fill `out`, or return the reason why the image is unreadable."""
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source).convert("RGB")
        else:
            image = decode(read_bytes(source), view.as_viewed)
        if view.crop != "whole":
            _crop(image, view, random_bits, out)
        elif (image.height, image.width) == out.shape[:2]:
            out[:] = np.asarray(image)
        else:
            return OTHER_SIZE
    except Denied:
        return DENIED
    except (MemoryError, Outage):
        raise
    except Exception as error:  # damaged files make Pillow raise errors of many kinds
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    return None


def any_denied(reasons: Iterable[str]) -> bool:
    """Earlier releases stored denied reads, under either of the system's two names for them."""
    return not {DENIED, "Operation not permitted"}.isdisjoint(reasons)


def render_picture(image: Image.Image, view: View) -> np.ndarray:
    """An open image under a view that leaves nothing to chance."""
    out = np.empty(view.shape, np.uint8)
    _crop(as_rgb(image, view.as_viewed), view, b"", out)
    return out


def _crop(image: Image.Image, view: View, random_bits: bytes, out: np.ndarray) -> None:
    (left, top, width, height), resized, windows = view.plan(*image.size, random_bits)
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    image = image.resize(resized, Image.Resampling[view.interpolation.upper()])
    for square, window in zip(out.reshape(-1, *out.shape[-3:]), windows, strict=True):
        part = image
        if part.size != (view.size, view.size):
            part = Image.new("RGB", (view.size, view.size), view.fill)
            part.paste(image, (-window.left, -window.top))
        if window.mirrored:
            part = part.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        square[:] = np.asarray(part)
