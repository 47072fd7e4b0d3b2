"""A fair sweep on disk: its plan, each trial's outcome, and the winners that follow from them.

The jobs of an array and eval.py all work the winners out from the same files, so they agree.
"""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.files import write_json

FORMAT_VERSION = 1
PLAN_FILE, OUTCOME_FILE = "sweep.json", "trial.json"


class _Stored(BaseModel):
    format_version: int = FORMAT_VERSION


class Trial(BaseModel):
    name: str  # of its folder
    settings: dict[str, Any]  # those that are tuned
    digest: str  # of all its settings but the seed


class Outcome(_Stored):
    """How a trial ended: with scores on the hold-out, or with a failure to learn."""

    digest: str  # tells it from what the same folder gave under train.max_steps
    errors: dict[int, float] = {}  # by k
    log_loss: float | None = None
    failure: str | None = None


class SweepPlan(_Stored):
    k: int  # the lowest top-k error wins
    seeds: list[int]  # the trials have the first
    holdout_per_class: int
    fingerprint: str  # of the training samples
    trials: dict[str, list[Trial]]  # of each head


def digest_of(config: Config) -> str:
    settings = config.result_settings() | {"seed": None, "train.max_steps": config.train.max_steps}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


class Search:
    def __init__(self, folder: Path, plan: SweepPlan) -> None:
        self.folder, self.plan = folder, plan

    @classmethod
    def open(cls, folder: Path) -> "Search | None":
        """None if the folder is not that of a fair sweep."""
        plan = _read(SweepPlan, folder / PLAN_FILE)
        return cls(folder, plan) if plan else None

    def save(self) -> None:
        write_json(self.folder / PLAN_FILE, self.plan.model_dump(mode="json"))

    def record(self, config: Config, **outcome: Any) -> None:
        stored = Outcome(digest=digest_of(config), **outcome).model_dump(mode="json")
        write_json(Path(config.run_dir, OUTCOME_FILE), stored)

    def outcome(self, trial: Trial) -> Outcome | None:
        found = _read(Outcome, self.folder / trial.name / OUTCOME_FILE)
        return found if found and found.digest == trial.digest else None

    def unfinished(self, head: str) -> list[Trial]:
        return [trial for trial in self.plan.trials[head] if not self.outcome(trial)]

    def scored(self, head: str) -> list[tuple[Trial, Outcome]]:
        """The trials that learnt, best first: by error, and then by log-loss."""
        ended = [(trial, self.outcome(trial)) for trial in self.plan.trials[head]]
        learnt = [(trial, outcome) for trial, outcome in ended if outcome and not outcome.failure]
        return sorted(learnt, key=lambda each: (each[1].errors[self.plan.k], each[1].log_loss))

    def winner(self, head: str) -> Trial:
        if not (scored := self.scored(head)):
            raise UserError(
                f"No trial of the {head} learnt; {OUTCOME_FILE} in each one's folder says why. "
                f"Check the data, and try a lower train.lr or {head}.lr_multiplier."
            )
        return scored[0][0]

    def folders_of_seeds(self, head: str) -> dict[int, Path]:
        """The winning trial is itself the run of the first seed."""
        first, *others = self.plan.seeds
        name = self.winner(head).name
        stem = name.removesuffix(f"_seed-{first}")
        return {first: self.folder / name} | {s: self.folder / f"{stem}_seed-{s}" for s in others}

    def is_finished(self) -> bool:
        heads = self.plan.trials
        return not any(map(self.unfinished, heads)) and all(
            all(self._outcomes_of_seeds(head).values()) for head in heads
        )

    def finished_runs(self) -> dict[str, list[Path]]:
        """Of each head's winner, less the seeds that failed to learn."""
        if not self.is_finished():
            raise UserError(
                f"The fair sweep in {self.folder} has not finished. Run its training command again."
            )
        ended = {head: self._outcomes_of_seeds(head).items() for head in self.plan.trials}
        return {
            head: [folder for folder, outcome in own if outcome and not outcome.failure]
            for head, own in ended.items()
        }

    def _outcomes_of_seeds(self, head: str) -> dict[Path, Outcome | None]:
        folders = self.folders_of_seeds(head).values()
        return {folder: self.outcome(self.run_of(head, folder)) for folder in folders}

    def run_of(self, head: str, folder: Path) -> Trial:
        """The winner, as trained in one of its seeds' folders."""
        return self.winner(head).model_copy(update={"name": folder.name})

    def edges(self, head: str) -> dict[str, str]:
        """The tuned numbers of which the winner has the "lowest" or the "highest"."""
        edges = {}
        for key, value in self.winner(head).settings.items():
            tried = [trial.settings[key] for trial in self.plan.trials[head]]
            numbers = [each for each in tried if type(each) in (int, float)]
            # No setting goes below zero.
            if value in numbers and value and value in (min(numbers), max(numbers)):
                edges[key] = "highest" if value == max(numbers) else "lowest"
        return edges

    def has_found_the_rate(self, head: str) -> bool:
        """False if the log-loss is still falling at either end of the rates that were tried."""
        key, best = f"{head}.lr_multiplier", dict[float, float]()
        for trial, outcome in self.scored(head):
            rate = trial.settings.get(key, 0)
            best[rate] = min(best.get(rate, math.inf), outcome.log_loss or 0)
        losses = [best[rate] for rate in sorted(best)]
        if len(losses) == 1:
            return False
        # A head that is too weak for the data is a little less noisy at each lower rate.
        return losses[-1] > min(losses[:-1]) and losses[0] > 0.99 * min(losses[1:])


S = TypeVar("S", bound=_Stored)


def _read(kind: type[S], path: Path) -> S | None:
    if not path.is_file():
        return None
    content = path.read_bytes()
    try:
        if _Stored.model_validate_json(content).format_version > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer dndfnet. Upgrade dndfnet.")
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Remove it, and run the sweep again.") from error
