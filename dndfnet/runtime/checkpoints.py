"""Checkpoint files: a NumPy .npz archive with one array a tensor, and a JSON header.

Nothing in it is pickled, every member has a checksum, and tensors pass through memory one at a
time, so saving or loading 8 GB needs no second copy of the model.
"""

import hashlib
import json
import logging
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dndfnet.errors import FailedToLearn, UserError
from dndfnet.files import replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HEADER = "header.json"


class DamagedCheckpoint(UserError):
    pass


def _damaged(path: Path, cause: Exception) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"The checkpoint {path} is damaged ({cause}).")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: dict[str, Any]
    digest: str  # of the tensors, from their checksums

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read the header, after checking the whole file against its checksums."""
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read(_HEADER))
                version = header["format_version"]
                if broken := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum for {broken}")
                sums = [(m.filename, m.CRC) for m in archive.infolist() if m.filename != _HEADER]
        except (PermissionError, FileNotFoundError) as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except (zipfile.BadZipFile, OSError, EOFError, KeyError, ValueError, RuntimeError) as error:
            raise _damaged(path, error) from error
        if version != FORMAT_VERSION:
            raise UserError(
                f"{path} has checkpoint format {version}, and this dndfnet reads up to "
                f"{FORMAT_VERSION}. Upgrade dndfnet."
            )
        return cls(path, header, hashlib.sha256(repr(sums).encode()).hexdigest()[:16])

    @property
    def step(self) -> int:
        return self.header["step"]

    @torch.no_grad()
    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        with np.load(self.path, allow_pickle=False) as archive:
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
    paths = (path for path in folder.glob("*") if re.fullmatch(r"step-\d+\.npz", path.name))
    return sorted(paths, key=_step_of)


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.npz"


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
    tensors: Mapping[str, Tensor],
    keep: int,
    spare_every: int | None = None,
) -> Path:
    """Older checkpoints are removed only after the new one is whole.

    Those whose step is a multiple of `spare_every` are never removed.
    """
    path = checkpoint_path(folder, header["step"])
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, json.dumps({"format_version": FORMAT_VERSION, **header}))
            for name, tensor in tensors.items():
                array = tensor.detach().cpu().contiguous().numpy()
                if array.size and not np.isfinite([array.min(), array.max()]).all():
                    raise FailedToLearn(
                        f"Step {header['step']} was not saved, because {name} is no longer "
                        "finite. Earlier checkpoints are intact. Try a lower train.lr."
                    )
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    except OSError as error:
        raise UserError(
            f"Could not save {path}: {error.strerror}. Earlier checkpoints are intact. "
            "Make room and run the same command again."
        ) from error
    for old in list_checkpoints(folder)[:-keep]:
        if not spare_every or _step_of(old) % spare_every:
            old.unlink()
    return path
