"""Whether a folder holds the run that is wanted, and how far that has come.

Training, default folders, studies and their status all ask `run_state`, so they cannot disagree.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from dndfnet.config.run import ADJUSTABLE, Config
from dndfnet.errors import UserError, counted
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.identity import Differences, Identity
from dndfnet.runtime.outcome import Outcome
from dndfnet.runtime.records import newest_known
from dndfnet.runtime.run_dir import RunDir

# A "conflict" rules the folder out. With the others it can go on, though not to what a fresh start
# would give: it has had other "adjusted" settings, another "schedule", more steps than "max_steps",
# or a "start" from weights that have changed since.
Kind = Literal["conflict", "adjusted", "schedule", "max_steps", "start"]
_OR_ELSE = "move that folder away, or choose another run_dir."


class Mismatch(NamedTuple):
    kind: Kind
    cause: str  # follows the folder's name
    remedy: str = "Move it away, or choose another run_dir."


@dataclass(frozen=True)
class RunState:
    run: RunDir
    state: Literal["missing", "partial", "finished", "failed"]
    mismatches: list[Mismatch] = field(default_factory=list)
    outcome: Outcome | None = None

    def mismatch(self, *tolerated: Kind) -> Mismatch | None:
        """The gravest one that is not tolerated."""
        others = [found for found in self.mismatches if found.kind not in tolerated]
        return min(others, key=lambda found: found.kind != "conflict", default=None)

    def require(self, *tolerated: Kind) -> None:
        if found := self.mismatch(*tolerated):
            gap = "\n" if "\n" in found.cause else ". "
            raise UserError(f"{self.run.path} {found.cause}{gap}{found.remedy}")


def run_state(
    wanted: Identity, *, checkpoint: Checkpoint | None = None, as_recorded: bool = False
) -> RunState:
    """The state of the folder that the wanted run names.

    With `as_recorded`, the result in trial.json counts, even if the run was extended later.
    """
    run = RunDir(wanted.config.run_dir)
    checkpoint = checkpoint or newest_known(run)
    if not (checkpoint or run.config_file.exists()):
        return RunState(run, "missing", [*_of_foreign_files(run)])
    stored = Identity.read(run, checkpoint, in_full=bool(wanted.samples))
    outcome = _outcome_for(run, wanted.config) if as_recorded else None
    if not (outcome or run.has_trained()):  # any command may take the folder over
        return RunState(run, "missing")

    found = stored.differences(wanted)
    if checkpoint and run.config_file.exists():  # a later command may have saved nothing
        of_the_last_command = Identity(run.read_config()).differences(wanted)
        found = replace(found, settings=of_the_last_command.settings | found.settings)
    if not (checkpoint or outcome):  # it starts again, so it keeps nothing of its inputs
        found = replace(found, samples=False, start=False)
    mismatches = [*_in_settings(found), *_in_inputs(found, stored, wanted)]
    if outcome:
        return RunState(run, "failed" if outcome.failure else "finished", mismatches, outcome)
    if not checkpoint:
        return RunState(run, "partial", mismatches)

    train = wanted.config.train
    total = train.epochs * checkpoint.header["steps_per_epoch"]
    mismatches += _in_steps(run, checkpoint, wanted.config, total)
    is_at_the_end = checkpoint.step >= min(total, train.max_steps or total)
    is_finished = is_at_the_end and not checkpoint.header.get("unlogged")
    return RunState(run, "finished" if is_finished else "partial", mismatches)


def trained_identity(run: RunDir) -> Identity | None:
    """None until the run has a checkpoint or an outcome, since until then it starts anew."""
    checkpoint = newest_known(run)
    return Identity.read(run, checkpoint) if checkpoint or run.outcome_file.exists() else None


def require_unchanged_inputs(wanted: Identity, earlier: Identity, folder: Path) -> None:
    """Refuses a run whose samples, weights or code have changed since the one in `folder`."""
    mismatches = [*_in_inputs(wanted.changes_since(earlier), earlier, wanted)]
    RunState(RunDir(folder), "partial", mismatches).require()


def _of_foreign_files(run: RunDir) -> Iterator[Mismatch]:
    if run.metrics_file.exists() and not run.checkpoints.exists():
        yield Mismatch("conflict", f"has a {run.metrics_file.name} that is not from a dndfnet run")


def _outcome_for(run: RunDir, config: Config) -> Outcome | None:
    """The recorded one, if it is of a run as long as this."""
    outcome = Outcome.read(run, config.train.max_steps)
    if not outcome or outcome.epochs != config.train.epochs:
        return None
    return None if outcome.is_dead and not config.train.stop_if_dead else outcome


def _in_settings(found: Differences) -> Iterator[Mismatch]:
    lines: dict[Kind, str] = {"conflict": "", "adjusted": ""}
    for key, (old, new) in found.settings.items():
        kind: Kind = "adjusted" if key in ADJUSTABLE else "conflict"
        lines[kind] += f"\n  {key}: was {json.dumps(old)}, now {json.dumps(new)}"
    remedy = f"Nothing was changed. Go on with its own values, {_OR_ELSE}"
    for kind, listed in lines.items():
        if listed:
            yield Mismatch(kind, f"holds a run with other settings:{listed}", remedy)


def _in_inputs(found: Differences, stored: Identity, wanted: Identity) -> Iterator[Mismatch]:
    for plugin in found.code:
        cause = f"was trained before the code of {plugin} was edited"
        yield Mismatch("conflict", cause, f"Undo the edit to go on, {_OR_ELSE}")
    if found.samples and stored.samples and wanted.samples:
        then, now = stored.samples, wanted.samples
        cause = (
            f"was trained on other {wanted.config.unit} ({then.count:,} of {len(then.classes)} "
            f"classes) than these ({now.count:,} of {len(now.classes)}): their names, contents or "
            "labels differ"
        )
        yield Mismatch("conflict", cause, f"Give its data.root, {_OR_ELSE}")
    if found.start:
        yield Mismatch("start", "started from other weights")


def _in_steps(run: RunDir, last: Checkpoint, config: Config, total: int) -> Iterator[Mismatch]:
    epochs = config.train.epochs
    if last.step > total:
        cause = f"has been trained past train.epochs={epochs}"
        remedy = f"Give train.epochs={last.config.train.epochs}, {_OR_ELSE}"
        yield Mismatch("conflict", cause, remedy)
    lengths = run.lengths() if run.config_file.exists() else []
    if others := set(lengths) - {epochs}:
        length = counted(max(others), "epoch")
        cause = f"has trained for {length}, on another schedule than that of {epochs}"
        yield Mismatch("schedule", cause)
    if last.step > (config.train.max_steps or math.inf):
        yield Mismatch("max_steps", f"has gone past train.max_steps={config.train.max_steps}")
