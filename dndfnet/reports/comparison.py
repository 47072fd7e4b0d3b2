"""`comparison` in report.json: the tests between two sides, and the settings that part them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.runs import Run, Side
from dndfnet.evaluation.statistics import over_seeds, paired
from dndfnet.evaluation.tally import MEAN
from dndfnet.reports import cautions

Comparison = dict[str, Any]


class Tuning(NamedTuple):
    """How a side's settings were chosen."""

    trials: int
    found_the_rate: bool
    failed_seeds: int
    cautions: list[str]


def compare(
    ours: Side, theirs: Side, *, as_models: bool = False, tuned: Mapping[str, Tuning] | None = None
) -> Comparison:
    """Of the runs' mean errors. `tuned` has each head's part in a fair sweep.

    The intervals then allow for comparing the first head with each of the others.
    `as_models` compares two models or ensembles, and the means only if both sides have several.
    """
    comparison = _of_models(ours, theirs) if as_models else {}
    signs = {direction(comparison[f"top{ours.k}"])} if as_models else set()
    comparison["across_runs"] = None
    if not as_models or min(len(ours.runs), len(theirs.runs)) > 1:
        comparison["across_runs"] = _of_means(ours, theirs, len(tuned) - 1 if tuned else 1)
        signs.add(direction_across(comparison["across_runs"], ours.k))

    notes, is_unsettled = [], False
    defeats = [(theirs, ours) if sign < 0 else (ours, theirs) for sign in signs - {0}]
    for loser, winner in defeats:
        lost, won = (tuned[loser.head], tuned[winner.head]) if tuned else (None, None)
        # With its best rate inside the grid, a poor fit is the head's own doing.
        is_excused = bool(lost and lost.found_the_rate)
        poor_fit = [*cautions.poor_fit(loser, winner, at_its_best_rate=is_excused)]
        at_chance = [*cautions.at_chance(winner)]
        notes += poor_fit + at_chance
        is_unsettled |= bool(at_chance or (poor_fit and not is_excused))
        # A win by more trials, or by its lucky seeds alone, settles nothing either.
        is_unsettled |= bool(lost and won and (won.trials > lost.trials or won.failed_seeds))

    settings = _differing_settings(ours.first, theirs.first)
    notes += cautions.on_the_holdout(ours)
    notes += (note for loser, _ in defeats for note in cautions.unknown_fit(loser))
    if tuned:
        notes += (note for each in tuned.values() for note in each.cautions)
        notes += cautions.unequal_tuning([each.trials for each in tuned.values()])
    notes += cautions.about_training(ours, theirs)
    notes += () if tuned else cautions.unmatched(ours, theirs, settings)
    notes += cautions.about_the_method(ours, theirs)
    return comparison | {"settings": settings, "undertrained": is_unsettled, "cautions": notes}


def direction(test: dict[str, Any]) -> int:
    """−1 if the run's error is clearly the lower, +1 if the baseline's is, or else 0."""
    return int(np.sign(test["difference"])) if test["is_clear"] else 0


def direction_across(across: dict[str, Any], k: int) -> int:
    return direction({key: across[f"top{k}_{key}"] for key in ("difference", "is_clear")})


def _of_models(ours: Side, theirs: Side) -> Comparison:
    def tests(first: Outcomes, second: Outcomes) -> dict[str, Any]:
        found = {f"top{k}": paired(first.errors(k), second.errors(k)) for k in (1, 5)}
        return {name: asdict(test) | {"is_clear": test.is_clear} for name, test in found.items()}

    first, second = ours.result.scores, theirs.result.scores
    # Averaging three heads helps any kind of head, so it must not pass for the gain of one kind.
    both_average = first.predicts_with == second.predicts_with == MEAN
    means = None if both_average else tests(first.mean, second.mean)
    return tests(first.prediction, second.prediction) | {"means": means}


def _of_means(ours: Side, theirs: Side, comparisons: int) -> dict[str, Any]:
    across: dict[str, Any] = {}
    for k in (1, 5):
        test = over_seeds(ours.errors(k), theirs.errors(k), comparisons)
        across |= {
            f"top{k}_difference": test.difference,
            f"top{k}_interval": test.seed_interval,
            f"top{k}_interval_over_samples": test.sample_interval,
            f"top{k}_interval_over_both": test.interval,
            f"top{k}_is_clear": test.is_clear,
        }
    return across


def _differing_settings(ours: Run, theirs: Run) -> dict[str, dict[str, Any]]:
    """A head's own settings are used by its side alone."""
    configs = {"run": ours.trained_with, "baseline": theirs.trained_with}
    values = {side: config.result_settings() for side, config in configs.items()}
    if not (ours.saved and theirs.saved):  # timm's training is not ours to describe
        values = {side: {"backbone.name": own["backbone.name"]} for side, own in values.items()}
    elif ours.saved.fingerprint != theirs.saved.fingerprint or (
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
