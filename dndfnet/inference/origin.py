"""What a run is made from: its inputs as they are now, and each sample that its weights saw."""

import io
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.data.contents import among, contents
from dndfnet.data.splits import Dataset, open_dataset
from dndfnet.errors import Outage, UserError
from dndfnet.files import read_bytes, write_file
from dndfnet.formats import stamp, upgraded
from dndfnet.inference.saved_run import SavedRun
from dndfnet.inference.starting_weights import parent_of, start_of
from dndfnet.runtime.identity import Identity, Samples
from dndfnet.runtime.run_dir import RunDir


def identity_of(config: Config, images: Dataset | None) -> Identity:
    """Of the run that these settings would train now. Without `images`, its inputs are unknown."""
    if images is None:
        return Identity.of(config)
    config = config.for_vectors(images.width)
    samples = Samples(images.fingerprint, len(images), images.classes)
    samples = samples.with_contents(contents(images, config.data.cache_dir))
    return replace(Identity.of(config), samples=samples, start=start_of(config))


@dataclass(frozen=True)
class Origin:
    """A run's identity, with its samples and then those of the runs whose weights it began with."""

    identity: Identity
    names: np.ndarray
    contents: np.ndarray  # 0 where a sample was not read

    @classmethod
    def of(cls, images: Dataset, config: Config) -> "Origin":
        names = names_of(images)
        read = contents(images, config.data.cache_dir)
        parent = parent_of(config)
        if parent and (earlier := origin_of(parent, config.data)):
            new = ~among(earlier.names ^ earlier.contents, names ^ read)
            names = np.concatenate([names, earlier.names[new]])
            read = np.concatenate([read, earlier.contents[new]])
        return cls(identity_of(config, images), names, read)

    def save(self, run: RunDir) -> None:
        """Writes identity.json and origin.npz, once the network has been built."""
        identity = replace(self.identity, code=Identity.of(self.identity.config).code)
        if not (identity.start or run.has_trained()):  # timm may only now have fetched its weights
            identity = replace(identity, start=start_of(identity.config))
        identity.save(run)
        assert identity.samples
        arrays = stamp("origin")
        arrays["fingerprint"] = identity.samples.fingerprint
        arrays["names"] = self.names
        arrays["contents"] = self.contents
        write_file(run.origin_file, lambda file: np.savez(file, **arrays))

    @classmethod
    def read(cls, saved: SavedRun) -> "Origin | None":
        """None if the checkpoint has no sound record beside it."""
        path = saved.directory.origin_file
        faults = FileNotFoundError, zipfile.BadZipFile, EOFError, KeyError, ValueError
        with suppress(*faults), np.load(io.BytesIO(read_bytes(path))) as file:
            stored = upgraded("origin", file, path)
            if str(stored["fingerprint"]) == saved.fingerprint:
                return cls(saved.identity, stored["names"], stored["contents"])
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
            places = {"run_dir": str(saved.directory.path), "data": there}
            return Origin.of(images, saved.config.model_copy(update=places))
    return None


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
