"""Checkpoint files: a NumPy .npz archive with one array a tensor, and a JSON header.

Nothing in it is pickled, every member has a checksum, and tensors pass through memory one at a
time, so saving or loading 8 GB needs no second copy of the model.
"""

import errno
import hashlib
import json
import logging
import re
import weakref
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from dndfnet import outages
from dndfnet.config.run import Config
from dndfnet.errors import FailedToLearn, UserError
from dndfnet.files import write_file
from dndfnet.formats import stamp, upgraded

if TYPE_CHECKING:  # a header is read without torch
    from torch import Tensor

log = logging.getLogger(__name__)

_HEADER = "header.json"
_WRONG_CONTENTS = (zipfile.BadZipFile, EOFError, KeyError, ValueError, RuntimeError)


class DamagedCheckpoint(UserError):
    pass


def _damaged(path: Path, cause: Exception) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"The checkpoint {path} is damaged ({cause}).")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: dict[str, Any]
    digest: str  # of the tensors, from their checksums
    size: int  # in bytes
    has_weights: bool = True  # False if only its record is left
    _file: IO[bytes] | None = field(default=None, compare=False)

    @classmethod
    def open(cls, path: Path, check: bool = True) -> "Checkpoint":
        """Read the header, after checking the whole file against its checksums."""

        def verify() -> tuple[dict[str, Any], list[tuple[str, int]], int]:
            try:
                with zipfile.ZipFile(path) as archive:
                    header = json.loads(archive.read(_HEADER))
                    if check and (broken := archive.testzip()):
                        raise zipfile.BadZipFile(f"wrong checksum for {broken}")
                    members = [each for each in archive.infolist() if each.filename != _HEADER]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                raise zipfile.BadZipFile("it points outside itself") from error
            sums = [(each.filename, each.CRC) for each in members]
            return upgraded("checkpoint", header, path), sums, path.stat().st_size

        try:
            header, sums, size = outages.parsing(verify, path, _WRONG_CONTENTS)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except _WRONG_CONTENTS as error:
            raise _damaged(path, error) from error
        return cls(path, header, hashlib.sha256(repr(sums).encode()).hexdigest()[:16], size)

    @property
    def step(self) -> int:
        return self.header["step"]

    @cached_property
    def config(self) -> Config:
        try:
            return Config.from_stored(self.header["config"])
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{self.path} has settings that this dndfnet does not know. Upgrade dndfnet."
            ) from error

    def held_open(self) -> "Checkpoint":
        """It can then be loaded even after a run that is still training has removed it."""
        if not self.has_weights:
            return self
        file = outages.reading(lambda: self.path.open("rb"), self.path)
        held = replace(self, _file=file)
        weakref.finalize(held, file.close)
        return held

    def load_into(self, tensors: Mapping[str, "Tensor"]) -> None:
        if self._file:
            with suppress(OSError, zipfile.BadZipFile):  # the handle may have gone stale
                self._file.seek(0)
                return self._load(self._file, tensors)
        load = partial(self._load, self.path, tensors)
        try:
            return outages.parsing(load, self.path, (zipfile.BadZipFile,))
        except FileNotFoundError as error:
            raise UserError(f"{self.path} has just been removed. Try again.") from error

    def _load(self, source: Path | IO[bytes], tensors: Mapping[str, "Tensor"]) -> None:
        import torch

        with torch.no_grad(), np.load(source, allow_pickle=False) as archive:
            for name, tensor in tensors.items():
                try:
                    stored = archive.get(name)
                except ValueError as error:
                    raise _damaged(self.path, error) from error
                if stored is None or stored.shape != tensor.shape:
                    raise UserError(
                        f"{self.path} does not fit this network: it has no {name} of shape "
                        f"{list(tensor.shape)}. Use the settings that it was trained with."
                    )
                tensor.copy_(torch.from_numpy(stored))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    try:
        files = outages.reading(lambda: [*folder.iterdir()], folder / "*")  # glob hides errors
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((f for f in files if re.fullmatch(r"step-\d+\.npz", f.name)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.npz"


def newest_header(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that opens, without reading its tensors."""
    for path in reversed(list_checkpoints(folder)):
        with suppress(DamagedCheckpoint):
            return Checkpoint.open(path, check=False)
    return None


def newest_sound_checkpoint(folder: Path) -> Checkpoint | None:
    """None if there are no checkpoints; an error if there are only damaged ones."""
    damage: list[str] = []
    for path in reversed(list_checkpoints(folder)):
        try:
            checkpoint = Checkpoint.open(path)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning(f"{' '.join(damage)} Using {path.name} instead.")
        return checkpoint
    if damage:
        raise UserError(
            f"{' '.join(damage)} There is no earlier one. Restore a copy, or use a new run_dir."
        )
    return None


def save_checkpoint(
    folder: Path,
    header: Mapping[str, Any],
    tensors: Mapping[str, "Tensor"],
    keep: int,
    spare_every: int | None = None,
) -> Path:
    """Older checkpoints are removed only after the new one has been read back and found sound.

    Those whose step is a multiple of `spare_every` are never removed.
    """
    path = checkpoint_path(folder, header["step"])

    def write(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, json.dumps({**stamp("checkpoint"), **header}))
            for name, tensor in tensors.items():
                array = tensor.detach().cpu().contiguous().numpy()
                if array.size and not np.isfinite([array.min(), array.max()]).all():
                    raise FailedToLearn(
                        f"Step {header['step']} was not saved, because {name} is no longer "
                        "finite. Earlier checkpoints are intact. In a new run_dir, try a lower "
                        "train.lr; init_from=RUN starts it from the last of them."
                    )
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    try:
        write_file(path, write)
    except OSError as error:
        raise UserError(
            f"Could not save {path}: {error.strerror}. Earlier checkpoints are intact. "
            "Make room and run the same command again."
        ) from error
    outages.note_progress()
    older = list_checkpoints(folder)[:-keep]
    if surplus := [old for old in older if not spare_every or step_of(old) % spare_every]:
        Checkpoint.open(path)
    for old in surplus:
        with suppress(OSError):  # the next save tries again
            old.unlink()
    return path
