"""Decoding and cropping with NVIDIA DALI, to the same plans as with Pillow.

DALI gets only whole, baseline JPEGs that need no turning. Pillow takes every other file, and any
job on which DALI fails, so both loaders find the same images unreadable, for the same reasons.
"""

import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from PIL import Image

from dndfnet.data.decoding.batches import Decoder
from dndfnet.data.decoding.crops import Crop, View
from dndfnet.data.decoding.rendering import Failures, Job, render, render_one
from dndfnet.data.decoding.storage import Location, may_look_different, read_bytes, read_header
from dndfnet.data.decoding.threads import DaemonThreads
from dndfnet.errors import UserError

log = logging.getLogger(__name__)

_IMAGES_A_JOB = 64
_PIPELINES = 2  # one decodes while the other's files are read
_END_OF_IMAGE = 0xD9
_FILTERS = {
    "bilinear": types.DALIInterpType.INTERP_LINEAR,
    "bicubic": types.DALIInterpType.INTERP_CUBIC,
}


@contextmanager
def dali_decoder(view: View, workers: int, gpu: int | None) -> Iterator[Decoder]:
    pipelines = min(workers, _PIPELINES)
    threads = max(1, -(-workers // _PIPELINES))
    own = threading.local()

    def render_with_dali(job: Job, out: np.ndarray) -> Failures:
        prepared = list(readers.map(_prepare, job.sources, job.random_bits, [view] * len(out)))
        ordinary = {position: ready for position, ready in enumerate(prepared) if ready}
        if ordinary:
            if getattr(own, "pipeline", None) is None:
                own.pipeline = _build_pipeline(view, threads, gpu)
            try:
                pixels = _run(own.pipeline, list(ordinary.values()))
            except RuntimeError as error:
                own.pipeline = None  # it cannot be used after an error
                failures = render(job, out)
                if not failures:
                    log.warning(f"DALI failed on images that Pillow then decoded: {error}")
                return failures
            out[list(ordinary)] = pixels.reshape(-1, *view.shape)
        reasons = {
            position: render_one(
                job.sources[position], job.random_bits[position], view, out[position]
            )
            for position in range(len(out))
            if position not in ordinary
        }
        return {position: reason for position, reason in reasons.items() if reason}

    readers = DaemonThreads(max(1, workers))
    try:
        yield Decoder(render_with_dali, pipelines, _IMAGES_A_JOB)
    finally:
        readers.shutdown(wait=False)


def try_dali(view: View, gpu: int | None) -> None:
    """Decode one JPEG. In training, Pillow would quietly take over from a DALI that cannot."""
    Image.new("RGB", (64, 64), "grey").save(encoded := io.BytesIO(), "JPEG")
    try:
        _run(_build_pipeline(view, 1, gpu), [(encoded.getvalue(), view.plan(64, 64, b""))])
    except RuntimeError as error:
        raise UserError(
            f"DALI cannot decode here: {' '.join(str(error).split())[:300]}\nInstall the build "
            "for this driver's CUDA, dali-cuda12 or dali-cuda13, or give data.loader=torch."
        ) from error


def _prepare(location: Location, random_bits: bytes, view: View) -> tuple[bytes, Crop] | None:
    """The bytes and the plan of an ordinary JPEG, or None for a file to leave to Pillow."""
    try:
        encoded = read_bytes(location)
        header = read_header(encoded)
        if view.as_viewed and may_look_different(header):
            return None
        if header.format == "JPEG" and header.mode != "CMYK" and _is_whole(encoded, header):
            plan = view.plan(*header.size, random_bits)
            return (encoded, plan) if min(plan.resized) >= view.size else None  # no padding here
    except Exception:  # Pillow meets it again, and reports it
        return None
    return None


def _is_whole(jpeg: bytes, header: Any) -> bool:
    """Whether the pixel data is one scan, which runs unbroken to the end-of-image marker.

    DALI makes up the rest of a JPEG that is cut short or has a stray marker; Pillow refuses it.
    """
    scan = np.frombuffer(jpeg, np.uint8, offset=header.fp.tell())
    after_ff = scan[1:][scan[:-1] == 0xFF]
    is_restart = (after_ff >= 0xD0) & (after_ff <= 0xD7)
    markers = after_ff[(after_ff != 0) & ~is_restart]
    return len(markers) > 0 and markers[0] == _END_OF_IMAGE


def _build_pipeline(view: View, threads: int, gpu: int | None) -> Any:
    pipeline = Pipeline(_IMAGES_A_JOB, threads, device_id=gpu, prefetch_queue_depth=1)
    with pipeline:
        encoded, box, resized, windows = (
            fn.external_source(name=name) for name in ("encoded", "box", "resized", "windows")
        )
        image: Any = fn.decoders.image(
            encoded,
            device="cpu" if gpu is None else "mixed",
            output_type=types.DALIImageType.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,  # as libjpeg does for Pillow
        )
        image = fn.slice(image, start=box[:2], shape=box[2:], axis_names="WH")
        image = fn.resize(
            image, size=resized, interp_type=_FILTERS[view.interpolation], antialias=True
        )
        squares = []
        for number in range(10 if view.has_ten_crops else 1):
            square = fn.slice(
                image, start=windows[number, :2], shape=[view.size] * 2, axis_names="WH"
            )
            squares.append(fn.flip(square, horizontal=windows[number, 2]))
        pipeline.set_outputs(fn.stack(*squares))
    pipeline.build()
    return pipeline


def _run(pipeline: Any, images: list[tuple[bytes, Crop]]) -> np.ndarray:
    plans = [plan for _, plan in images]
    inputs = {
        "encoded": [np.frombuffer(encoded, np.uint8) for encoded, _ in images],
        "box": np.array([plan.box for plan in plans], np.int32),
        "resized": np.array([plan.resized[::-1] for plan in plans], np.float32),
        "windows": np.array([plan.windows for plan in plans], np.int32),
    }
    (squares,) = pipeline.run(**inputs)
    return squares.as_cpu().as_array()
