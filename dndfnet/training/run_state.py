"""Whether a folder holds the run that is wanted, and how far that has come.

Training, default folders, studies and their status all ask `run_state`, so they cannot disagree.
It needs torch only to compare samples.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from dndfnet.config.registry import plugin_code
from dndfnet.config.run import ADJUSTABLE, Config, differences
from dndfnet.errors import UserError, counted
from dndfnet.runtime.checkpoints import Checkpoint, newest_header
from dndfnet.runtime.outcome import Outcome, digest_of
from dndfnet.runtime.run_dir import RunDir

if TYPE_CHECKING:
    from dndfnet.data.dataset import Dataset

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
        return next((each for each in self.mismatches if each.kind not in tolerated), None)

    def require(self, *tolerated: Kind) -> None:
        if found := self.mismatch(*tolerated):
            gap = "\n" if "\n" in found.cause else ". "
            raise UserError(f"{self.run.path} {found.cause}{gap}{found.remedy}")


def run_state(
    config: Config,
    samples: "Dataset | None" = None,
    *,
    checkpoint: Checkpoint | None = None,
    as_recorded: bool = False,
) -> RunState:
    """From the folder's settings and steps, and given the training `samples`, from its inputs too.

    With `as_recorded`, a run for which a study has recorded an outcome counts as it was then.
    """
    run = RunDir(config.run_dir)
    checkpoint = checkpoint or newest_header(run.checkpoints)
    stored = [checkpoint.config] if checkpoint else []
    stored += [run.read_config()] if run.config_file.exists() else []
    if not stored:
        is_foreign = run.metrics_file.exists() and not run.checkpoints.exists()
        cause = f"has a {run.metrics_file.name} that is not from a dndfnet run"
        return RunState(run, "missing", [Mismatch("conflict", cause)] * is_foreign)
    config = config.for_vectors(samples.width if samples else stored[0].backbone.inputs)
    outcome = Outcome.read(run, digest_of(config)) if as_recorded else None
    if outcome and outcome.is_dead and not config.train.stop_if_dead:
        outcome = None
    if not (outcome or run.has_trained()):  # any command may take the folder over
        return RunState(run, "missing")

    mismatches = [*_in_settings(stored, config), *_in_code(run, config)]
    if checkpoint and samples:
        mismatches += _in_inputs(run, checkpoint, config, samples)
    if outcome:
        return RunState(run, "failed" if outcome.failure else "finished", mismatches, outcome)
    if not checkpoint:  # it starts again from step 0
        return RunState(run, "partial", mismatches)
    total = config.train.epochs * checkpoint.header["steps_per_epoch"]
    mismatches += _in_steps(run, checkpoint, config, total)
    is_at_the_end = checkpoint.step >= min(total, config.train.max_steps or total)
    is_finished = is_at_the_end and not checkpoint.header.get("unlogged")
    mismatches.sort(key=lambda each: each.kind != "conflict")
    return RunState(run, "finished" if is_finished else "partial", mismatches)


def _in_settings(stored: list[Config], config: Config) -> Iterator[Mismatch]:
    changed = {
        key: f"\n  {key}: was {json.dumps(old)}, now {json.dumps(new)}"
        for each in reversed(stored)
        for key, (old, new) in differences(each, config).items()
    }
    remedy = f"Nothing was changed. Give those settings to go on, {_OR_ELSE}"
    kind: Kind
    for kind in ("conflict", "adjusted"):
        if lines := [
            changed[key] for key in changed if (key in ADJUSTABLE) == (kind == "adjusted")
        ]:
            yield Mismatch(kind, f"holds a run with other settings:{''.join(lines)}", remedy)


def _in_code(run: RunDir, config: Config) -> Iterator[Mismatch]:
    for plugin, digest in plugin_code(config.head, config.backbone.name).items():
        for start in run.read_provenance()["starts"][-1:]:
            if start.get("code", {}).get(plugin, digest) != digest:
                cause = f"was trained before the code of {plugin} was edited"
                yield Mismatch("conflict", cause, f"Undo the edit to go on, {_OR_ELSE}")


def _in_steps(run: RunDir, last: Checkpoint, config: Config, total: int) -> Iterator[Mismatch]:
    epochs, lengths = config.train.epochs, run.lengths() if run.config_file.exists() else []
    if last.step > total:
        cause = f"has been trained past train.epochs={epochs}"
        yield Mismatch(
            "conflict", cause, f"Give train.epochs={last.config.train.epochs}, {_OR_ELSE}"
        )
    if others := set(lengths) - {epochs}:
        length = counted(max(others), "epoch")
        cause = f"has trained for {length}, on another schedule than that of {epochs}"
        yield Mismatch("schedule", cause)
    if last.step > (config.train.max_steps or math.inf):
        yield Mismatch("max_steps", f"has gone past train.max_steps={config.train.max_steps}")


def _in_inputs(
    run: RunDir, last: Checkpoint, config: Config, samples: "Dataset"
) -> Iterator[Mismatch]:
    from dndfnet.data.contents import contents, differ
    from dndfnet.inference.origin import Origin, start_of
    from dndfnet.inference.saved_run import SavedRun

    saved = SavedRun(run, last)
    origin = Origin.read(saved)
    if (saved.classes, saved.fingerprint) != (samples.classes, samples.fingerprint) or (
        origin and differ(origin.contents[: len(samples)], contents(samples, config.data.cache_dir))
    ):
        cause = (
            f"was trained on other {config.unit} ({last.header['training_images']:,} of "
            f"{len(saved.classes)} classes) than these ({len(samples):,} of "
            f"{len(samples.classes)}): their names, contents or labels differ"
        )
        yield Mismatch("conflict", cause, f"Give its data.root, {_OR_ELSE}")
    if origin and origin.start and start_of(config) not in ("", origin.start):
        yield Mismatch("start", "started from other weights")
