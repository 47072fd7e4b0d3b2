"""trial.json: how a run ended when a study trained it. Training it further changes nothing here."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from dndfnet.config.run import Config
from dndfnet.errors import FailedToLearn, NotLearning
from dndfnet.files import replacing_path
from dndfnet.formats import read_stored, write_stored
from dndfnet.runtime.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    list_checkpoints,
)
from dndfnet.runtime.metrics_log import read_steps
from dndfnet.runtime.records import newest_if_gone, recorded_checkpoint
from dndfnet.runtime.run_dir import RunDir

_KEPT_CHECKPOINT = "trial.npz"  # a second name for the scored one, which pruning leaves alone


class Outcome(BaseModel):
    """A run's scores on the held-out samples, or its failure to learn."""

    epochs: int  # that the run was to have
    is_whole: bool = False  # False if train.max_steps or a failure ended it before them
    errors: dict[int, float] = {}  # by k
    log_loss: float | None = None
    failure: str | None = None
    is_dead: bool = False  # and so could go on under train.stop_if_dead=false
    step: int | None = None  # of the checkpoint that was scored
    weights: str | None = None  # that checkpoint's digest, if it is known

    @classmethod
    def read(cls, run: RunDir, max_steps: int | None) -> "Outcome | None":
        """None if there is none, or if the run would end at another step under `max_steps`."""
        outcome = _stored_outcome(run)
        if outcome is None or outcome.failure:
            return outcome
        if max_steps and outcome.step and max_steps <= outcome.step:
            return outcome if max_steps == outcome.step else None
        return outcome if outcome.is_whole else None

    def checkpoint(self, run: RunDir) -> Checkpoint | None:
        """The one that was scored, or its record. None if both are gone."""
        if self.step is None:
            return None
        usual = checkpoint_path(run.checkpoints, self.step)
        for path in filter(Path.exists, (usual, run.checkpoints / _KEPT_CHECKPOINT)):
            found = Checkpoint.open(path, check=False)
            if found.step == self.step and self.weights in (None, found.digest):
                return found
        recorded = recorded_checkpoint(run, self.step)
        return recorded if recorded and self.weights in (None, recorded.digest) else None


def _stored_outcome(run: RunDir) -> Outcome | None:
    remedy = "Remove it, and repeat the training command."
    return read_stored("outcome", run.outcome_file, Outcome.model_validate, remedy)


def record_outcome(config: Config, failure: FailedToLearn | None = None) -> None:
    run = RunDir(config.run_dir)
    outcome = Outcome(epochs=config.train.epochs)
    if failure:
        outcome.failure = str(failure).splitlines()[0]
        outcome.is_dead = isinstance(failure, NotLearning)
    else:
        last = newest_if_gone(run) or Checkpoint.open(list_checkpoints(run.checkpoints)[-1])
        _keep(last)
        outcome.step = last.step
        outcome.weights = last.digest
        outcome.is_whole = last.step == outcome.epochs * last.header["steps_per_epoch"]
        for row in read_steps(run.metrics_file, [last.step]):
            if "held_out_loss" in row:
                outcome.errors = {k: row[f"held_out_top{k}_error"] for k in (1, 5)}
                outcome.log_loss = row["held_out_loss"]
    write_stored("outcome", run.outcome_file, outcome.model_dump(mode="json"))


def keep_scored_checkpoint(run: RunDir) -> None:
    """Gives it its second name, if that is missing, before more training can prune it."""
    outcome = _stored_outcome(run)
    if outcome and not (outcome.failure or (run.checkpoints / _KEPT_CHECKPOINT).exists()):
        with suppress(OSError, DamagedCheckpoint):
            if checkpoint := outcome.checkpoint(run):
                _keep(checkpoint)


def _keep(checkpoint: Checkpoint) -> None:
    if not checkpoint.has_weights:
        return
    with replacing_path(checkpoint.path.with_name(_KEPT_CHECKPOINT)) as partial:
        try:
            os.link(checkpoint.path, partial)
        except OSError:  # not every file system has links
            shutil.copyfile(checkpoint.path, partial)
