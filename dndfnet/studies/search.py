"""sweep.json: a fair sweep's trials, and the winners that follow from their outcomes.

The jobs of an array, eval.py and the status all work those out from the same files, so they agree.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from dndfnet.config.registry import the_head
from dndfnet.errors import UserError
from dndfnet.evaluation.statistics import margin
from dndfnet.formats import read_stored, write_stored
from dndfnet.runtime.checkpoints import newest_header
from dndfnet.runtime.outcome import Outcome
from dndfnet.runtime.run_dir import RunDir

PLAN_FILE = "sweep.json"


class Trial(BaseModel):
    name: str  # of its folder
    settings: dict[str, Any]  # those that are tuned
    is_grown: bool = False  # added because a winner lay at an edge


def stem_of(name: str) -> str:
    """What the folders of one trial's seeds share."""
    return re.sub(r"_seed-\d+$", "", name)


class Plan(BaseModel):
    k: int  # the lowest top-k error wins
    seeds: list[int]  # the trials have the first
    growth: int  # the most trials that each variant may grow by
    max_steps: int | None = None  # if they are cut short, an edge means nothing
    variants: dict[str, dict[str, Any]]  # the settings that set each apart
    are_named: bool = False  # by the user, and not after those settings
    trials: dict[str, list[Trial]]  # of each variant
    fingerprint: str  # of the training samples
    holdout_per_class: int
    # What the trials are scored on, which the first versions do not say.
    holdout_sizes: list[int] | None = None
    holdout_fingerprint: str | None = None
    holdout_contents: str | None = None  # the samples' digests, in hex

    @property
    def all_trials(self) -> list[Trial]:
        return [trial for trials in self.trials.values() for trial in trials]


@dataclass(frozen=True)
class Search:
    """A sweep's plan, with its trials' outcomes as they were when they were first asked for."""

    folder: Path
    plan: Plan

    @classmethod
    def open(cls, folder: Path) -> "Search | None":
        """None if the folder is not that of a fair sweep."""
        remedy = "Remove it, and run the sweep again."
        plan = read_stored("sweep", folder / PLAN_FILE, Plan.model_validate, remedy)
        return plan and cls(folder, plan)

    def save(self) -> None:
        write_stored("sweep", self.folder / PLAN_FILE, self.plan.model_dump(mode="json"))

    def subject(self, variant: str) -> str:
        return the_head(variant) if self.plan.variants[variant] == {"head": variant} else variant

    @cached_property
    def outcomes(self) -> dict[str, Outcome | None]:
        """By the trials' names. One that has not ended has None."""
        return {trial.name: self._outcome(trial.name) for trial in self.plan.all_trials}

    def _outcome(self, name: str) -> Outcome | None:
        return Outcome.read(RunDir(self.folder / name), self.plan.max_steps)

    def scored(self, variant: str) -> list[tuple[Trial, Outcome]]:
        """The trials that learnt, best first: by error, and then by log-loss."""
        ended = [(trial, self.outcomes[trial.name]) for trial in self.plan.trials[variant]]
        learnt = [(trial, outcome) for trial, outcome in ended if outcome and not outcome.failure]
        return sorted(learnt, key=lambda pair: (pair[1].errors[self.plan.k], pair[1].log_loss))

    def winner(self, variant: str) -> Trial:
        return self.scored(variant)[0][0]

    def dead_variants(self) -> list[str]:
        """Once all the trials have ended, those of which none learnt."""
        if not all(self.outcomes.values()):
            return []
        return [variant for variant in self.plan.trials if not self.scored(variant)]

    def edges(self, variant: str) -> dict[str, str]:
        """The tuned numbers of which the winner has the "lowest" or the "highest"."""
        edges = {}
        for key, value in self.winner(variant).settings.items():
            tried = [trial.settings.get(key) for trial in self.plan.trials[variant]]
            numbers: list[Any] = [other for other in tried if type(other) in (int, float)]
            # No setting goes below zero.
            if value in numbers and value and value in (min(numbers), max(numbers)):
                edges[key] = "highest" if value == max(numbers) else "lowest"
        return edges

    def open_edges(self, variant: str) -> dict[str, str]:
        """Those that a grid grows beyond. A whole number is a size, which would change the cost."""
        settings = self.winner(variant).settings
        return {k: edge for k, edge in self.edges(variant).items() if type(settings[k]) is float}

    @property
    def grown(self) -> int:
        return sum(trial.is_grown for trial in next(iter(self.plan.trials.values())))

    def needs_to_grow(self) -> bool:
        if self.grown >= self.plan.growth or self.plan.max_steps:
            return False
        if not all(self.outcomes.values()) or self.dead_variants():
            return False
        return any(map(self.open_edges, self.plan.trials))

    def has_winners(self) -> bool:
        return all(self.outcomes.values()) and not (self.dead_variants() or self.needs_to_grow())

    def seeds(self, variant: str) -> dict[int, tuple[RunDir, Outcome | None]]:
        """The winner's runs. The winning trial is itself that of the first seed."""
        first, *others = self.plan.seeds
        winner = self.winner(variant).name
        names = {first: winner} | {seed: f"{stem_of(winner)}_seed-{seed}" for seed in others}
        return {
            seed: (RunDir(self.folder / name), self._outcome(name)) for seed, name in names.items()
        }

    def is_finished(self) -> bool:
        return self.has_winners() and all(
            outcome for variant in self.plan.trials for _, outcome in self.seeds(variant).values()
        )

    def has_ended(self) -> bool:
        return bool(self.dead_variants()) or self.is_finished()

    def has_found_the_rate(self, variant: str, key: str) -> bool:
        """False if the log-loss is still falling at either end of the rates that were tried."""
        # A rate at which every trial diverged is the worst of all.
        best = {trial.settings.get(key, 0): math.inf for trial in self.plan.trials[variant]}
        for trial, outcome in self.scored(variant):
            rate = trial.settings.get(key, 0)
            best[rate] = min(best[rate], outcome.log_loss or 0)
        losses = [best[rate] for rate in sorted(best)]
        if len(losses) == 1:
            return False
        # A head that is too weak for the data is a little less noisy at each lower rate.
        return losses[-1] > min(losses[:-1]) and losses[0] > 0.99 * min(losses[1:])

    def mean_errors(self, variant: str) -> dict[int, float]:
        """The winner's top-1 and top-5 errors on the hold-out, over its seeds that learnt."""
        outcomes = [outcome for _, outcome in self.seeds(variant).values()]
        errors = [outcome.errors for outcome in outcomes if outcome and outcome.errors]
        return {k: float(np.mean([of_a_seed[k] for of_a_seed in errors])) for k in (1, 5)}

    def objection(self, gate: float) -> str | None:
        """Says why longer runs would be wasted: the first side is dead, or clearly behind.

        Only the final errors on the hold-out decide. A pilot is small, so both sides may overfit.
        """
        first, control, *_ = self.plan.trials
        if dead := self.dead_variants():
            return f"{self.subject(dead[0])} is dead, as none of its trials learnt."
        ours, theirs = self.mean_errors(first), self.mean_errors(control)
        sizes = self._holdout_sizes()
        samples = sum(sizes)
        guess = 100 * (1 - max(sizes) / samples)
        if ours[1] >= guess - margin(samples, guess):
            return (
                f"{self.subject(first)} is dead, as its best settings have {ours[1]:.1f}% top-1 "
                f"error on the hold-out, and a guess has {guess:.1f}%. With {samples:,} samples, "
                "that is not clearly better."
            )

        def is_clearly_behind(k: int) -> bool:
            is_clear = ours[k] - theirs[k] > margin(samples, ours[k], theirs[k])
            return is_clear and ours[k] > gate * theirs[k]

        # Among a pilot's few classes the top-5 error says little, so top-1 has to agree.
        k = self.plan.k
        if is_clearly_behind(k) and is_clearly_behind(1):
            return (
                f"{self.subject(first)} is clearly behind {self.subject(control)}, at "
                f"{ours[k]:.1f}% top-{k} error against {theirs[k]:.1f}% on the {samples:,} "
                "samples of the hold-out."
            )
        return None

    def _holdout_sizes(self) -> list[int]:
        """Where the plan does not have them, every class is taken to be large enough."""
        if self.plan.holdout_sizes:
            return self.plan.holdout_sizes
        any_run = RunDir(self.folder / self.winner(next(iter(self.plan.trials))).name)
        checkpoint = newest_header(any_run.checkpoints)
        classes = len(checkpoint.header["classes"]) if checkpoint else 2
        return [self.plan.holdout_per_class] * classes


def refuse_a_sweep(path: Path) -> None:
    """Where one run is wanted."""
    if (search := Search.open(path)) and search.is_finished():
        winners = " or ".join(str(path / search.winner(each).name) for each in search.plan.trials)
        raise UserError(f"{path} is a sweep. Give one of its winners: {winners}")
