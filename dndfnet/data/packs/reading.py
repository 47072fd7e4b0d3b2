"""Reading a pack: images decoded once into an array. docs/data.md describes the format."""

import hashlib
import logging
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from dndfnet import outages
from dndfnet.data.dataset import Dataset, Pixels, Resizing
from dndfnet.data.finding.index import UnusableIndex, load_index
from dndfnet.data.finding.layouts.places import Part
from dndfnet.errors import UserError
from dndfnet.files import locked, replacing_path
from dndfnet.formats import read_stored, write_stored

log = logging.getLogger(__name__)

MANIFEST = "dndfnet-pack.json"


class PartRecord(BaseModel):
    """What the manifest says of one split."""

    shape: tuple[int, int, int, int]
    resizing: Resizing | None  # None: the images have their own size
    fingerprint: str
    source: str  # a digest of the classes and of the order in which the images are written
    origin: str | None = None  # where the original files were; the first packs do not say
    done: int = 0  # how many have been written
    unreadable: dict[int, str] = {}


class Manifest(BaseModel):
    parts: dict[Part, PartRecord]


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def array_path(folder: Path, part: Part) -> Path:
    return folder / f"{part}.npy"


def index_path(folder: Path, part: Part) -> Path:
    return folder / f"{part}.index.npz"


@dataclass(frozen=True)
class Pack:
    folder: Path
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> "Pack":
        remedy = "Copy it again, or pack into a new folder."
        return cls(folder, read_stored("pack", folder / MANIFEST, Manifest.model_validate, remedy))

    def save(self) -> None:
        write_stored("pack", self.folder / MANIFEST, self.manifest.model_dump(mode="json"))

    @property
    def is_finished(self) -> bool:
        return all(record.done >= record.shape[0] for record in self.manifest.parts.values())

    def parts(self) -> dict[Part, "PackedPart"]:
        records = self.manifest.parts
        if not self.is_finished:
            raise UserError(
                f"The pack {self.folder} is unfinished. Run the same `dndfnet-data pack` command "
                "again to continue it."
            )
        return {part: PackedPart(self.folder, part, record) for part, record in records.items()}


@dataclass(frozen=True)
class PackedPart:
    folder: Path
    part: Part
    record: PartRecord

    def open(self, stage_dir: str | None) -> Dataset:
        path = index_path(self.folder, self.part)
        try:
            index, _ = load_index(path)
        except UnusableIndex as error:
            raise _damaged(path, str(error)) from error
        array = self.checked_array()
        if stage_dir:
            array = self._staged(array, Path(stage_dir).expanduser())
        record = self.record
        images = Dataset.whole(
            replace(index, folder=str(self.folder), layout="pack"),
            Pixels(array, record.resizing, record.unreadable, record.origin, self.part),
        )
        if images.fingerprint != record.fingerprint:
            raise _damaged(path, "it belongs to another pack")
        return images

    def checked_array(self) -> Path:
        path = array_path(self.folder, self.part)
        try:
            opening = partial(np.load, path, mmap_mode="r", allow_pickle=False)
            array = outages.reading(opening, path, among_others=True)
        except (OSError, EOFError, ValueError) as error:
            raise _damaged(path, str(error)) from error
        if (array.shape, array.dtype) != (self.record.shape, np.uint8):
            raise _damaged(path, "it belongs to another pack")
        return path

    def _staged(self, array: Path, stage_dir: Path) -> Path:
        """The first rank of a node to come copies the array, and the others wait for it."""
        size, written = array.stat().st_size, array.stat().st_mtime_ns
        key = hashlib.sha256(f"{self.record.model_dump_json()} {written}".encode())
        copy = stage_dir / f"dndfnet-{self.part}-{key.hexdigest()[:24]}.npy"
        try:
            stage_dir.mkdir(parents=True, exist_ok=True)
            with locked(copy.with_suffix(".lock")):
                if copy.exists() and copy.stat().st_size == size:
                    return copy
                with replacing_path(copy) as unfinished:  # which clears up after a killed copy
                    if (free := shutil.disk_usage(stage_dir).free) < size:
                        raise OSError(f"{free / 1e9:.1f} GB free, {size / 1e9:.1f} GB needed")
                    log.info(f"Copying {array} to {stage_dir}")
                    shutil.copyfile(array, unfinished)
                return copy
        except OSError as error:
            # The same pixels, only slower: no reason to lose a place in the queue.
            log.warning(f"Cannot copy to data.stage_dir={stage_dir} ({error}). Reading {array}.")
            return array


def _damaged(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is missing or damaged ({reason}). Copy it again, or pack into a new folder."
    )
