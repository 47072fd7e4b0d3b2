"""trial.json: how a run ended when a study trained it. Training it further changes nothing here."""

import hashlib
import json
import os
import shutil
from contextlib import suppress

from pydantic import BaseModel

from dndfnet.config.run import Config
from dndfnet.errors import FailedToLearn, NotLearning
from dndfnet.files import replacing_path
from dndfnet.formats import FORMER_SETTINGS, read_stored, write_stored
from dndfnet.runtime.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    list_checkpoints,
)
from dndfnet.runtime.metrics_log import read_metrics, read_steps
from dndfnet.runtime.run_dir import RunDir

_KEPT_CHECKPOINT = "trial.npz"  # a second name for the scored one, which pruning leaves alone
# The added settings that existed when digests were first stored. It never grows.
_ALWAYS_IN_DIGEST = {
    "forest.fit_from",
    "forest.level_gain",
    "init_from",
    "network.standardize_features",
    "train.optimizer",
    "train.weight_decay_samples",
}


def digest_of(config: Config) -> str:
    """Of all but the seed. A setting at its former value is left out, so adding one is free."""
    settings = {
        key: value
        for key, value in config.result_settings().items()
        if key in _ALWAYS_IN_DIGEST or FORMER_SETTINGS.get(key, ...) != value
    }
    settings |= {"seed": None, "train.max_steps": config.train.max_steps}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


class Outcome(BaseModel):
    """Scores on the held-out samples, or a failure to learn."""

    digest: str  # tells it from what the same folder gave under train.max_steps
    errors: dict[int, float] = {}  # by k
    log_loss: float | None = None
    failure: str | None = None
    is_dead: bool = False  # and so could go on under train.stop_if_dead=false
    # The checkpoint that was scored, and its digest. Version 1 has neither.
    step: int | None = None
    weights: str | None = None

    @classmethod
    def read(cls, run: RunDir, digest: str | None = None) -> "Outcome | None":
        """None if there is none, or if it is of other settings than the `digest`'s."""
        remedy = "Remove it, and repeat the training command."
        found = read_stored("outcome", run.outcome_file, cls.model_validate, remedy)
        return found if found and digest in (None, found.digest) else None

    def checkpoint(self, run: RunDir) -> Checkpoint | None:
        """The one that was scored, unless it is gone."""
        steps = [self.step] if self.step else []
        if not steps:  # it is the one that has its score in the log
            rows = read_metrics(run.metrics_file)
            steps = [row["step"] for row in rows if row.get("held_out_loss") == self.log_loss]
        paths = [checkpoint_path(run.checkpoints, step) for step in steps]
        for path in (*paths, run.checkpoints / _KEPT_CHECKPOINT):
            found = Checkpoint.open(path, check=False) if path.exists() else None
            if found and found.step in steps and self.weights in (None, found.digest):
                return found
        return None


def record_outcome(config: Config, failure: FailedToLearn | None = None) -> None:
    run = RunDir(config.run_dir)
    outcome = Outcome(digest=digest_of(config.for_vectors(run.read_config().backbone.inputs)))
    if failure:
        outcome.failure = str(failure).splitlines()[0]
        outcome.is_dead = isinstance(failure, NotLearning)
    else:
        _keep(last := Checkpoint.open(list_checkpoints(run.checkpoints)[-1]))
        outcome.step, outcome.weights = last.step, last.digest
        for row in read_steps(run.metrics_file, [last.step]):
            if "held_out_loss" in row:
                outcome.errors = {k: row[f"held_out_top{k}_error"] for k in (1, 5)}
                outcome.log_loss = row["held_out_loss"]
    write_stored("outcome", run.outcome_file, outcome.model_dump(mode="json"))


def keep_scored_checkpoint(run: RunDir) -> None:
    """Of an outcome of version 1, before more training can prune it."""
    outcome = Outcome.read(run)
    if outcome and not (outcome.failure or (run.checkpoints / _KEPT_CHECKPOINT).exists()):
        with suppress(OSError, DamagedCheckpoint):
            if checkpoint := outcome.checkpoint(run):
                _keep(checkpoint)


def _keep(checkpoint: Checkpoint) -> None:
    with replacing_path(checkpoint.path.with_name(_KEPT_CHECKPOINT)) as partial:
        try:
            os.link(checkpoint.path, partial)
        except OSError:  # not every file system has links
            shutil.copyfile(checkpoint.path, partial)
