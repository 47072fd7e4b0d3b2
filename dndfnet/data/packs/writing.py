"""Writing a pack, in a way that can be stopped at any moment and continued."""

import hashlib
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import TypeVar

import numpy as np

from dndfnet import outages
from dndfnet.config.data import DataConfig
from dndfnet.data.dataset import Dataset, Resizing
from dndfnet.data.decoding.batches import Batcher, default_decoder, in_requests
from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.rendering import OTHER_SIZE
from dndfnet.data.decoding.storage import decode, may_look_different, read_bytes, read_header
from dndfnet.data.decoding.views import resizing_of, spelt_out, view_of
from dndfnet.data.finding.index import save_index
from dndfnet.data.finding.layouts.places import Part, is_clutter
from dndfnet.data.image_bar import image_bar
from dndfnet.data.packs import reading as packs
from dndfnet.data.packs.reading import Manifest, Pack, PartRecord
from dndfnet.data.splits import open_everything
from dndfnet.errors import LoadingFailed, UserError
from dndfnet.files import locked

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 5
_BYTES_A_REQUEST = 32 << 20
_INDEX_BYTES_AN_IMAGE = 128
_SIZES_SAMPLED, _LOOKS_SAMPLED = 50, 1000

T = TypeVar("T")


@dataclass(frozen=True)
class _Task:
    part: Part
    images: Dataset
    view: View
    order: np.ndarray
    record: PartRecord


def write_pack(config: DataConfig, out: Path, stop: Event | None = None) -> Pack:
    """Decode the images that `config` selects into `out`, or go on doing so, until a `stop`."""
    tasks = [_plan(part, images, config) for part, images in open_everything(config).items()]
    parts = {task.part: task.record for task in tasks}
    manifest = Manifest(parts=parts)
    try:
        with _locked(out):
            pack = _continued(out, tasks) if packs.is_pack(out) else Pack(out, manifest)
            _require_space(pack)
            pack.save()
            for task in tasks:
                _write_part(pack, task, config.workers, stop or Event())
            return pack
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Put that right and run the same command "
            "again; it continues where it stopped."
        ) from error


def require_same_pack(config: DataConfig, out: Path) -> None:
    _continued(out, [_plan(part, each, config) for part, each in open_everything(config).items()])


def _plan(part: Part, images: Dataset, config: DataConfig) -> _Task:
    if images.pixels:
        raise UserError(f"{images.index.folder} is decoded already. Pack the original files.")
    view = replace(view_of(config, "train" if part == "train" else "eval"), flip=False)
    height = width = view.size
    if view.crop in ("random", "window"):  # those must come from all of the original's pixels
        view = replace(view, crop="whole")
        height, width = _common_size(images, view)
    resizing = resizing_of(view)
    if not any(
        _sampled(images, _LOOKS_SAMPLED, lambda each: may_look_different(read_header(each)))
    ):
        del resizing["as_viewed"]  # so that the pack serves either value
    order = images.storage_order()
    source = hashlib.sha256(json.dumps(images.classes).encode() + order.astype("<i8").tobytes())
    record = PartRecord(
        shape=(len(images), height, width, 3),
        resizing=resizing or None,
        fingerprint=images.fingerprint,
        source=source.hexdigest()[:32],
        origin=config.val_root if part == "val" and config.val_root else config.root,
    )
    return _Task(part, images, view, order, record)


def _sampled(images: Dataset, count: int, read: Callable[[bytes], T]) -> Iterator[T]:
    for row in images.rows[:: max(1, len(images) // count)].tolist():
        try:
            yield read(outages.patiently(partial(read_bytes, images.index.location(row))))
        except LoadingFailed:
            raise
        except Exception:  # it is named when its turn comes
            continue


def _common_size(images: Dataset, view: View) -> tuple[int, int]:
    sizes = {
        *_sampled(images, _SIZES_SAMPLED, lambda each: decode(each, view.as_viewed).size[::-1])
    }
    if len(sizes) != 1:
        raise _sizes_differ(images)
    return sizes.pop()


def _sizes_differ(images: Dataset) -> UserError:
    return UserError(
        "A random data.train_crop needs each image at its own size, and those in "
        f"{images.index.folder} are not all of one size, so no array can hold them. Train from "
        "the original files, or pack into a new folder with data.train_crop=resize or center."
    )


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    in_use = out.is_file() or any(not is_clutter(path.name) for path in out.glob("*"))
    if in_use and not packs.is_pack(out):
        raise UserError(f"out={out} is in use and is not a pack. Give a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    outages.remember(out)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(out / ".lock", seconds=0))
        except BlockingIOError:
            raise UserError(f"Another process is packing into {out}. Wait for it to end.") from None
        yield


def _continued(out: Path, tasks: list[_Task]) -> Pack:
    pack = Pack.read(out)
    for task in tasks:
        record = pack.manifest.parts.get(task.part)
        if record and _made_with(record) != _made_with(task.record):
            difference = f"other settings ({spelt_out(_made_with(record))})"
        elif (
            record is None
            or len(tasks) != len(pack.manifest.parts)
            or (record.fingerprint, record.source) != (task.record.fingerprint, task.record.source)
        ):
            difference = "other images"
        else:
            record.origin = task.record.origin  # they may have moved
            continue
        raise UserError(f"{out} holds a pack of {difference}. Delete it, or choose another folder.")
    return pack


def _made_with(record: PartRecord) -> Resizing:
    return {"as_viewed": "false"} | (record.resizing or {})


def _require_space(pack: Pack) -> None:
    needed = sum(
        (record.shape[0] - record.done) * (math.prod(record.shape[1:]) + _INDEX_BYTES_AN_IMAGE)
        for record in pack.manifest.parts.values()
    )
    if needed > (free := shutil.disk_usage(pack.folder).free):
        raise UserError(
            f"The pack needs {needed / 1e9:,.2f} GB, and {pack.folder} has {free / 1e9:,.2f} GB "
            "free. Give an out=DIR with more room, a smaller data.image_size, or a subset."
        )


def _write_part(pack: Pack, task: _Task, workers: int, stop: Event) -> None:
    record = pack.manifest.parts[task.part]
    if stop.is_set():
        return
    log.info(
        f"{task.part}: {len(task.images):,} images, {math.prod(record.shape) / 1e9:,.2f} GB, "
        f"{spelt_out(record.resizing)}" + (f"; {record.done:,} already done" if record.done else "")
    )
    if record.done == 0:
        _start_part(pack, task)
    path = packs.PackedPart(pack.folder, task.part, record).checked_array()
    # What an earlier start could not read is tried again, as it may only have been out of reach.
    again = np.array(sorted(record.unreadable), dtype=np.int64)
    if record.done == len(task.images) and not len(again):
        return
    image_bytes = math.prod(record.shape[1:])
    first_byte = path.stat().st_size - len(task.images) * image_bytes
    wanted = np.concatenate([again, task.order[record.done :]])
    requests = in_requests(wanted, min(256, _BYTES_A_REQUEST // image_bytes + 1))
    done, saved_at = record.done - len(again), time.monotonic()
    unreadable = dict(record.unreadable)

    # Plain writes, because a memory map answers a full disk with SIGBUS.
    with (
        path.open("r+b") as file,
        default_decoder(task.images, workers) as decoder,
        Batcher(task.images, task.view, record.shape[1:]).batches(requests, decoder) as batches,
        image_bar(f"Packing {task.part}", len(task.images), done) as bar,
    ):

        def save_progress() -> None:
            file.flush()
            os.fsync(file.fileno())
            record.done, record.unreadable = max(done, record.done), dict(unreadable)
            pack.save()
            outages.note_progress()

        try:
            for batch in batches:
                for i, pixels in zip(batch.indices.tolist(), batch.pixels, strict=True):
                    file.seek(first_byte + i * image_bytes)
                    file.write(pixels.data)
                    unreadable.pop(i, None)
                for image in batch.unreadable:
                    if image.reason == OTHER_SIZE:
                        raise _sizes_differ(task.images)
                    unreadable[image.index] = image.reason
                done += len(batch.indices) + len(batch.unreadable)
                bar.update(done - bar.n)
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    save_progress()
                    saved_at = time.monotonic()
                if stop.is_set():
                    break
        finally:
            save_progress()


def _start_part(pack: Pack, task: _Task) -> None:
    images = task.images
    still_numbers = images.classes == tuple(map(str, range(len(images.classes))))
    index = replace(
        images.index.take(images.rows),
        folder="",  # a pack can be moved, and does not need its source
        classes=images.classes,
        labels=images.labels.astype("<i4"),
        numbered=images.index.numbered and still_numbers,
    )
    save_index(packs.index_path(pack.folder, task.part), index)
    array = packs.array_path(pack.folder, task.part)
    np.lib.format.open_memmap(array, "w+", np.uint8, task.record.shape)
