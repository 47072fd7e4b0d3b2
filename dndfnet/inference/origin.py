"""What a run was made from: its samples, and those of the runs whose weights it began with."""

import io
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.data.contents import among, contents
from dndfnet.data.splits import Dataset, open_dataset
from dndfnet.errors import Outage, UserError
from dndfnet.files import read_bytes, write_file
from dndfnet.formats import stamp, upgraded
from dndfnet.inference.saved_run import SavedRun, is_weights_file
from dndfnet.models.weights_file import file_digest
from dndfnet.runtime.run_dir import RunDir


@dataclass(frozen=True)
class Origin:
    fingerprint: str  # of the run's own samples, which come first in the arrays
    start: str  # a digest of the weights that it began with, if those are a run's or a file's
    names: np.ndarray
    contents: np.ndarray  # 0 where a sample was not read

    @classmethod
    def of(cls, images: Dataset, data: DataConfig, config: Config) -> "Origin":
        names, read = names_of(images), contents(images, data.cache_dir)
        if (parent := parent_of(config)) and (earlier := origin_of(parent, data)):
            new = ~among(earlier.names ^ earlier.contents, names ^ read)
            names = np.concatenate([names, earlier.names[new]])
            read = np.concatenate([read, earlier.contents[new]])
        return cls(images.fingerprint, start_of(config), names, read)

    def save(self, run: RunDir) -> None:
        arrays = stamp("origin") | vars(self)
        write_file(run.origin_file, lambda file: np.savez(file, **arrays))

    @classmethod
    def read(cls, saved: SavedRun) -> "Origin | None":
        """None if the checkpoint has no sound one beside it, as in the first releases."""
        path = saved.directory.origin_file
        faults = FileNotFoundError, zipfile.BadZipFile, EOFError, KeyError, ValueError
        with suppress(*faults), np.load(io.BytesIO(read_bytes(path))) as file:
            stored = upgraded("origin", file, path)
            if (fingerprint := str(stored["fingerprint"])) == saved.fingerprint:
                return cls(fingerprint, str(stored["start"]), stored["names"], stored["contents"])
        return None


def names_of(images: Dataset) -> np.ndarray:
    """A digest of each sample's name, length and class."""
    classes = np.array([zlib.crc32(ascii(name).encode()) for name in images.classes], np.uint64)
    return images.index.identities[images.rows] ^ classes[images.labels]


def origin_of(saved: SavedRun, data: DataConfig) -> Origin | None:
    """Without a record, the samples are looked for in the run's place for them, and in `data`'s."""
    if origin := Origin.read(saved):
        return origin
    for root in dict.fromkeys((saved.config.data.root, data.root)):
        there = saved.config.data.model_copy(update={"root": root, "cache_dir": data.cache_dir})
        images = training_samples(there, saved.classes)
        if images and images.fingerprint == saved.fingerprint:
            here = saved.config.model_copy(update={"run_dir": str(saved.directory.path)})
            return Origin.of(images, there, here)
    return None


def parent_of(config: Config) -> SavedRun | None:
    """The run that its first weights came from, as it is now. None if that is gone."""
    path = config.init_from or config.backbone.init_from
    if not path or Path(path).resolve() == Path(config.run_dir).resolve():
        return None
    return SavedRun.glance(path)


def start_of(config: Config) -> str:
    """A digest of the weights that it would begin with now. Empty if they are gone, or timm's."""
    if (path := config.backbone.init_from) and is_weights_file(Path(path)):
        return file_digest(Path(path))
    return parent.checkpoint.digest if (parent := parent_of(config)) else ""


def training_samples(data: DataConfig, classes: tuple[str, ...] | None = None) -> Dataset | None:
    """None if they are not there."""
    if data.root and not Path(data.root).exists():
        return None
    try:
        return open_dataset(data.model_copy(update={"stage_dir": None}), "train", classes)
    except Outage:
        raise
    except UserError:
        return None
