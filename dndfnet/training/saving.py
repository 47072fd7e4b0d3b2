"""Saving a checkpoint without holding training up for the disk."""

import resource
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.planning.preflight import host_memory, memory_limit
from dndfnet.runtime.checkpoints import checkpoint_path, list_checkpoints, save_checkpoint
from dndfnet.runtime.distributed import Ranks

_SAFE_SHARE_OF_MEMORY = 0.8


class Saver:
    """Copies the state to host memory, if there is room, and writes that from a thread."""

    def __init__(
        self, folder: Path, config: Config, ranks: Ranks, steps_per_epoch: int = 1
    ) -> None:
        settings = config.checkpoint
        self.folder = folder
        milestone_steps = None
        if settings.keep_every_epochs:
            milestone_steps = settings.keep_every_epochs * steps_per_epoch
        self._periods = [steps for steps in (settings.every_steps, milestone_steps) if steps]
        self._write = partial(
            save_checkpoint, folder, keep=settings.keep, spare_every=milestone_steps
        )
        if ranks.device.type == "cpu":
            self._host_bytes = memory_limit(config, ranks)
        else:
            self._host_bytes = host_memory(config, ranks)
        # Whether a copy of the state fits in host memory. None until the first save finds out.
        self._has_room: bool | None = None if settings.background else False
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[Path] | None = None

    def is_scheduled(self, step: int) -> bool:
        return any(step % period == 0 for period in self._periods)

    def save(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor], wait: bool) -> None:
        self.wait()
        if self._has_room is None:  # asked once, since later peaks include a copy
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            needed = peak + sum(tensor.nbytes for tensor in tensors.values())
            self._has_room = needed < _SAFE_SHARE_OF_MEMORY * self._host_bytes
        if wait or not self._has_room:
            self._write(header, tensors)
            return
        copy = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self._writing = self._thread.submit(self._write, header, copy)

    def has_failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Lets a write finish, and raises its error if it had one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def way_back(self, step: int) -> str:
        """Sets a checkpoint of weights that have just diverged aside. Returns advice."""
        self.wait()
        if (failed := checkpoint_path(self.folder, step)).exists():
            failed.rename(failed.with_suffix(".diverged"))
        saved = list_checkpoints(self.folder)
        advice = "In a new run_dir, try a lower train.lr, a longer warm-up, or train.clip_norm."
        if not saved:
            return f"Nothing sound was saved.\n{advice}"
        return (
            f"The last good checkpoint is {saved[-1]}.\n{advice} "
            "init_from=CHECKPOINT starts it from those weights."
        )

    def close(self) -> None:
        self._thread.shutdown()
