"""What is kept of a checkpoint that has been scored, so that reports outlive its weights.

A record is eval/records/step-N.json. It gives a `Checkpoint` that has everything but tensors.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dndfnet.formats import read_stored, stamp, upgraded, write_stored
from dndfnet.runtime.checkpoints import (
    Checkpoint,
    checkpoint_path,
    list_checkpoints,
    newest_header,
    step_of,
)
from dndfnet.runtime.metrics_log import last_logged_step
from dndfnet.runtime.run_dir import RunDir


class Record(BaseModel):
    header: dict[str, Any]
    digest: str
    size: int
    starts: int  # how many commands had trained the run by then
    newest_until: int  # the last logged step at which the run had no later checkpoint
    # Those that the log lacks, by a digest of how the network was built and then by k.
    training_errors: dict[str, dict[int, float]] = {}


def record(run: RunDir, checkpoint: Checkpoint, **training_errors: dict[int, float]) -> None:
    """Writes the checkpoint's record, unless that is up to date or it is not one of the run's."""
    if not checkpoint.has_weights or checkpoint.path.parent != run.checkpoints:
        return
    earlier = read_record(run, checkpoint.step)
    if earlier and earlier.digest == checkpoint.digest:
        training_errors = earlier.training_errors | training_errors
    has_a_later = any(step_of(file) > checkpoint.step for file in list_checkpoints(run.checkpoints))
    now = Record(
        header=stamp("checkpoint") | checkpoint.header,
        digest=checkpoint.digest,
        size=checkpoint.size,
        starts=len(run.read_provenance()["starts"]),
        newest_until=checkpoint.step if has_a_later else last_logged_step(run.metrics_file),
        training_errors=training_errors,
    )
    if now != earlier:
        write_stored("record", _path(run, checkpoint.step), now.model_dump(mode="json"))


def read_record(run: RunDir, step: int) -> Record | None:
    """None if there is none, or if the run has since gone back and taken that step again."""
    found = read_stored("record", _path(run, step), Record.model_validate, "Remove it.")
    later_starts = run.read_provenance()["starts"][found.starts :] if found else []
    return None if any(start["step"] < step for start in later_starts) else found


def recorded_checkpoint(run: RunDir, step: int) -> Checkpoint | None:
    found = read_record(run, step)
    if found is None:
        return None
    header = upgraded("checkpoint", found.header, _path(run, step))
    path = checkpoint_path(run.checkpoints, step)
    return Checkpoint(path, header, found.digest, found.size, has_weights=False)


def recorded_steps(run: RunDir) -> list[int]:
    files = run.records.glob("step-*[0-9].json")
    return sorted(step for step in map(step_of, files) if read_record(run, step))


def newest_if_gone(run: RunDir) -> Checkpoint | None:
    """The run's newest checkpoint, if only its record is left."""
    saved = max(map(step_of, list_checkpoints(run.checkpoints)), default=-1)
    step = max(map(step_of, run.records.glob("step-*[0-9].json")), default=-1)
    found = read_record(run, step) if step > saved else None
    if found is None or last_logged_step(run.metrics_file) > max(step, found.newest_until):
        return None
    return recorded_checkpoint(run, step)


def newest_known(run: RunDir) -> Checkpoint | None:
    """The run's newest checkpoint, with or without its weights. It reads no tensors."""
    return newest_if_gone(run) or newest_header(run.checkpoints)


def _path(run: RunDir, step: int) -> Path:
    return checkpoint_path(run.records, step).with_suffix(".json")
