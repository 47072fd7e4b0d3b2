"""A trained network, as one checkpoint holds it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from dndfnet.config.run import ADJUSTABLE, Config, differences
from dndfnet.errors import UserError
from dndfnet.models.network import Network
from dndfnet.runtime.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    list_checkpoints,
    newest_header,
    newest_sound_checkpoint,
    step_of,
)
from dndfnet.runtime.device import layout_for
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.records import newest_if_gone, recorded_checkpoint, recorded_steps
from dndfnet.runtime.run_dir import RunDir, places_of


def stored_tensors(module: nn.Module, within: str = "") -> dict[str, Tensor]:
    """The tensors of the network, or of its part `within`, under their names in a checkpoint.

    They share the module's memory, so that a checkpoint can be loaded straight into them.
    """
    tensors = module.state_dict(prefix=f"network/{within}", keep_vars=True)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def is_weights_file(path: Path) -> bool:
    """An export or another program's file, and not one of our checkpoints under any name."""
    return path.is_file() and path.suffix != ".npz" and not SavedRun.glance(path)


def weights_are_gone(run: RunDir, step: int, need: str) -> UserError:
    return UserError(
        f"{run.path} no longer has its weights of step {step}, but only their stored results. "
        f"{need}, so restore its checkpoints folder, or move the run away and train it again."
    )


def _gone(run: RunDir, step: int | None) -> Checkpoint | None:
    """The checkpoint of that step, or else the newest, if only its record is left."""
    if step is None:
        return newest_if_gone(run)
    is_there = checkpoint_path(run.checkpoints, step).exists()
    return None if is_there else recorded_checkpoint(run, step)


@dataclass(frozen=True)
class SavedRun:
    directory: RunDir
    checkpoint: Checkpoint

    @classmethod
    def open(cls, path: str | Path, step: int | None = None) -> "SavedRun":
        """`path` is a checkpoint, or a run directory: at `step`, or else at its newest."""
        path = Path(path)
        if is_weights_file(path):
            raise UserError(
                f"{path} is not a run or a checkpoint of dndfnet's. If it is an exported model, "
                "give its run. backbone.init_from takes the backbone of any file of weights."
            )
        if path.is_file():
            inside_a_run = path.parent.name == "checkpoints"
            return cls(RunDir(path.parents[inside_a_run]), Checkpoint.open(path))
        if not path.exists():
            several = ", or several as 'run=[A,B]'" if "," in str(path) else ""
            raise UserError(
                f"{path} does not exist. Give the run_dir that training printed{several}."
            )
        run = RunDir(path)
        if gone := _gone(run, step):
            raise weights_are_gone(run, gone.step, "This needs them")
        if step is None:
            if checkpoint := newest_sound_checkpoint(run.checkpoints):
                return cls(run, checkpoint)
            if scored := recorded_steps(run):
                raise UserError(
                    f"{path} has no checkpoint, and its last was never scored. Restore its "
                    f"checkpoints folder. For a report of an earlier step, give "
                    f"checkpoint={scored[-1]} to dndfnet-eval."
                )
            if inner := next(path.glob(f"*/{run.checkpoints.name}"), None):
                raise UserError(
                    f"{path} holds several runs. Give one, such as {inner.parent}\n"
                    "Given a fair sweep, dndfnet-export names its winners."
                )
            raise UserError(f"{path} has no checkpoint. Give a run that has saved one.")
        if not (chosen := checkpoint_path(run.checkpoints, step)).exists():
            kept = ", ".join(file.name for file in list_checkpoints(run.checkpoints)) or "none"
            raise UserError(f"{path} has no checkpoint of step {step}. It has {kept}.")
        return cls(run, Checkpoint.open(chosen))

    @classmethod
    def open_for_a_report(cls, path: str | Path, step: int | None = None) -> "SavedRun":
        """As `open`, but the record of a scored checkpoint stands in once that is deleted."""
        path = Path(path)
        run = RunDir(path)
        if path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+\.npz", path.name):
            run, step = RunDir(path.parents[1]), step_of(path)
        gone = None if path.is_file() else _gone(run, step)
        return cls(run, gone) if gone else cls.open(path, step)

    @classmethod
    def glance(cls, path: str | Path) -> "SavedRun | None":
        """At the newest checkpoint, without reading its tensors. None if there is none."""
        path = Path(path)
        if not path.is_file():
            newest = newest_header(RunDir(path).checkpoints)
            return cls(RunDir(path), newest) if newest else None
        with suppress(DamagedCheckpoint):
            folder = path.parents[path.parent.name == "checkpoints"]
            return cls(RunDir(folder), Checkpoint.open(path, check=False))
        return None

    @cached_property
    def config(self) -> Config:
        """With the data where the run's last command said that it is."""
        config = self.checkpoint.config
        if self.directory.config_file.exists():
            with suppress(UserError):  # a checkpoint is whole without it
                last = self.directory.read_config()
                if differences(config, last).keys() <= ADJUSTABLE:
                    data = config.data.model_copy(update=places_of(last.data))
                    return config.model_copy(update={"data": data})
        return config

    @cached_property
    def identity(self) -> Identity:
        return replace(Identity.read(self.directory, self.checkpoint), config=self.config)

    @property
    def fingerprint(self) -> str:
        """Of the training samples."""
        return self.checkpoint.header["training_fingerprint"]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.checkpoint.header["classes"])

    def network(self, device: torch.device, config: Config | None = None) -> Network:
        if not self.checkpoint.has_weights:
            raise weights_are_gone(self.directory, self.checkpoint.step, "This needs them")
        config = config or self.config
        network = Network(config, len(self.classes)).lay_out(layout_for(device, config))
        self.checkpoint.load_into(stored_tensors(network))
        return network.to(device).eval()
