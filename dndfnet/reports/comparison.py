"""A pair of rows: the tests between them, and the settings that part them."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.rows import Row, Run
from dndfnet.evaluation.statistics import over_seeds, paired
from dndfnet.evaluation.tally import MEAN
from dndfnet.reports import cautions
from dndfnet.reports.pairing import partners
from dndfnet.runtime.identity import Identity

Comparison = dict[str, Any]


class Gap(NamedTuple):
    """One error less another, in points, with its interval."""

    label: str
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+z.2f} points, 95% interval {self.low:+z.2f} to {self.high:+z.2f}"


@dataclass(frozen=True)
class Pair:
    """`ours` less `theirs`. The intervals of so many `comparisons` hold all at once."""

    ours: Row
    theirs: Row
    name: str = ""
    comparisons: int = 1

    @property
    def label(self) -> str:
        return self.name or f"{self.ours.label} − {self.theirs.label}"

    @property
    def is_of_models(self) -> bool:
        """Otherwise it is of the runs' mean errors."""
        return self.ours.is_one_model and self.theirs.is_one_model

    @cached_property
    def unlike_inputs(self) -> list[str]:
        """In words, the inputs in which the sides differ, if those rule a verdict out.

        Two heads must have had the same ones. One head may be compared across samples or weights
        that the settings choose, but not across those that changed under the same name.
        """
        if not all(run.saved for run in (*self.ours.runs, *self.theirs.runs)):
            return []  # timm's training is not ours to describe
        is_of_heads = self.ours.head != self.theirs.head
        compare = Identity.differences_in_inputs if is_of_heads else Identity.changes_since
        words: list[str] = []
        for row, rival in ((self.ours, self.theirs), (self.theirs, self.ours)):
            for run in row.runs:
                # Each seed may have weights of its own, as long as the other side has them too.
                unlike = [compare(run.identity, other.identity).inputs for other in rival.runs]
                fewest = min(unlike, key=len)
                words += fewest
        return [*dict.fromkeys(words)]

    @cached_property
    def comparison(self) -> Comparison:
        """As in report.json. Two ensembles are compared both as models and by their runs."""
        ours, theirs, count = self.ours, self.theirs, self.comparisons
        tests, across, signs = {}, None, set()
        if self.is_of_models:
            tests = _of_models(ours, theirs, count)
            signs.add(direction(tests[f"top{ours.k}"]))
            if ours.ensemble and theirs.ensemble:
                across = _of_means(ours, theirs, count)
        else:
            across = _of_means(ours.as_one_model(), theirs.as_one_model(), count)
        if across:
            signs.add(direction_across(across, ours.k))

        notes, is_unsettled = [], False
        defeats = [(theirs, ours) if sign < 0 else (ours, theirs) for sign in signs - {0}]
        if self.unlike_inputs:
            defeats = []
            notes.append(
                f"There is no verdict, as the runs of {ours.subject} and of {theirs.subject} had "
                f"different {cautions.listing(self.unlike_inputs)}. Train both from the same."
            )
        for loser, winner in defeats:
            lost, won = loser.tuning, winner.tuning
            # With its best rate inside the grid, a poor fit is the head's own doing.
            is_excused = bool(lost and lost.found_the_rate)
            poor_fit = [*cautions.poor_fit(loser, winner, at_its_best_rate=is_excused)]
            at_chance = [*cautions.at_chance(winner)]
            notes += poor_fit + at_chance
            is_unsettled |= bool(at_chance or (poor_fit and not is_excused))
            # A win by more trials, or by its lucky seeds alone, settles nothing either.
            is_unsettled |= bool(lost and won and won.count > lost.count)
            is_unsettled |= bool(winner.failed_seeds)

        settings = _differing_settings(ours.first, theirs.first)
        notes += cautions.on_the_holdout(ours)
        notes += (note for loser, _ in defeats for note in cautions.unknown_fit(loser))
        notes += cautions.about_tuning(ours, theirs)
        notes += cautions.about_training(ours, theirs)
        notes += cautions.unmatched(ours, theirs, settings)
        notes += cautions.about_the_method(ours, theirs)
        found = {"across_runs": across, "settings": settings, "undertrained": is_unsettled}
        return tests | found | {"unlike_inputs": self.unlike_inputs, "cautions": notes}

    def gap(self, of_means: bool = False) -> Gap:
        """In the error that decides."""
        k = self.ours.k
        if self.is_of_models and not of_means:
            test = self.comparison[f"top{k}"]
            return Gap(self.label, test["difference"], *test["interval"])
        across = self.comparison["across_runs"]
        return Gap(self.label, across[f"top{k}_difference"], *across[f"top{k}_interval_over_both"])

    def sign(self, of_means: bool = False) -> int:
        if self.is_of_models and not of_means:
            return direction(self.comparison[f"top{self.ours.k}"])
        return direction_across(self.comparison["across_runs"], self.ours.k)

    @property
    def detectable(self) -> float | None:
        """Only with several seeds on both sides."""
        across = self.comparison["across_runs"]
        return across and across[f"top{self.ours.k}_detectable"]


def direction(test: dict[str, Any]) -> int:
    """−1 if the run's error is clearly the lower, +1 if the baseline's is, and 0 for a tie."""
    return int(np.sign(test["difference"])) if test["is_clear"] else 0


def direction_across(across: dict[str, Any], k: int) -> int:
    return direction({key: across[f"top{k}_{key}"] for key in ("difference", "is_clear")})


def _of_models(ours: Row, theirs: Row, comparisons: int) -> Comparison:
    def tests(first: Outcomes, second: Outcomes) -> dict[str, Any]:
        found = {f"top{k}": paired(first.errors(k), second.errors(k), comparisons) for k in (1, 5)}
        return {name: asdict(test) | {"is_clear": test.is_clear} for name, test in found.items()}

    first, second = ours.result.scores, theirs.result.scores
    # Averaging three heads helps any kind of head, so it must not pass for the gain of one kind.
    both_average = first.predicts_with == second.predicts_with == MEAN
    means = None if both_average else tests(first.mean, second.mean)
    return tests(first.prediction, second.prediction) | {"means": means}


def _of_means(ours: Row, theirs: Row, comparisons: int) -> dict[str, Any]:
    of_our_runs = partners(ours, theirs)
    across: dict[str, Any] = {"seeds_are_paired": of_our_runs is not None}
    has_seeds = min(len(ours.results), len(theirs.results)) > 1
    for k in (1, 5):
        test = over_seeds(ours.errors(k), theirs.errors(k), comparisons, of_our_runs)
        across |= {
            f"top{k}_difference": test.difference,
            f"top{k}_interval": test.seed_interval,
            f"top{k}_interval_over_samples": test.sample_interval,
            f"top{k}_interval_over_both": test.interval,
            f"top{k}_is_clear": test.is_clear,
            f"top{k}_detectable": test.detectable if has_seeds else None,
        }
    return across


def _differing_settings(ours: Run, theirs: Run) -> dict[str, dict[str, Any]]:
    """A head's own settings are used by its side alone."""
    configs = {"run": ours.trained_with, "baseline": theirs.trained_with}
    values = {side: config.result_settings() for side, config in configs.items()}
    if not (ours.saved and theirs.saved):  # timm's training is not ours to describe
        values = {side: {"backbone.name": own["backbone.name"]} for side, own in values.items()}
    elif ours.identity.differences_in_inputs(theirs.identity).samples or (
        ours.trained_with.data.root != theirs.trained_with.data.root
    ):
        for side, config in configs.items():
            values[side]["data.root"] = config.data.root
    settings = {}
    for key in values["run"] | values["baseline"]:
        used_by = [side for side, own in values.items() if key in own]
        both = {side: own.get(key) for side, own in values.items()}
        if len(used_by) == 1 or both["run"] != both["baseline"]:
            settings[key] = both | {"used_by": used_by}
    return settings
