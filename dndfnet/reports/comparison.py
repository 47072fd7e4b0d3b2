"""`comparison` in report.json: the tests between two sides, and the settings that part them."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.runs import Entry, Runs
from dndfnet.evaluation.statistics import over_seeds, paired
from dndfnet.evaluation.tally import MEAN
from dndfnet.reports import cautions
from dndfnet.reports.sides import Side


def compare_entries(run: Entry, baseline: Entry, ours: Side, theirs: Side) -> dict[str, Any]:
    """Of two models or ensembles, and of their runs' means where both sides have several."""
    first, second = run.result.tally, baseline.result.tally
    comparison: dict[str, Any] = _paired(first.prediction, second.prediction) | {"means": None}
    # Averaging three heads helps either kind of head, so it must not pass for the forest's gain.
    if {first.predicts_with, second.predicts_with} != {MEAN}:
        comparison["means"] = _paired(first.mean, second.mean)
    has_seeds = min(len(run.members), len(baseline.members)) > 1
    across = across_runs(run, baseline) if has_seeds else None
    outcomes = [direction(comparison[f"top{run.k}"])]
    outcomes += [direction_across(across, run.k)] if across else []
    return comparison | {"across_runs": across} | _settings_and_cautions(ours, theirs, outcomes)


def compare_runs(ours: Side, theirs: Side) -> dict[str, Any]:
    """Of the two sides' mean errors."""
    across = across_runs(ours.runs, theirs.runs)
    return {"across_runs": across} | _settings_and_cautions(
        ours, theirs, [direction_across(across, ours.runs.k)]
    )


def across_runs(ours: Runs, theirs: Runs) -> dict[str, Any]:
    across: dict[str, Any] = {}
    for k in (1, 5):
        test = over_seeds(ours.errors(k), theirs.errors(k))
        across |= {
            f"top{k}_difference": test.difference,
            f"top{k}_interval": test.seed_interval,
            f"top{k}_interval_over_samples": test.sample_interval,
            f"top{k}_interval_over_both": test.interval,
            f"top{k}_is_clear": test.is_clear,
        }
    return across


def direction(test: dict[str, Any]) -> int:
    """−1 if the run's error is clearly the lower, +1 if the baseline's is, or else 0."""
    return int(np.sign(test["difference"])) if test["is_clear"] else 0


def direction_across(across: dict[str, Any], k: int) -> int:
    return direction({key: across[f"top{k}_{key}"] for key in ("difference", "is_clear")})


def differing_settings(ours: Runs, theirs: Runs) -> dict[str, dict[str, Any]]:
    """Those of the first run of each side. A head's own settings are used by its side alone."""
    first, second = ours.first, theirs.first
    values = {
        "run": first.trained_with.result_settings(),
        "baseline": second.trained_with.result_settings(),
    }
    if not (first.training and second.training):  # timm's training is not ours to describe
        values = {side: {"backbone.name": own["backbone.name"]} for side, own in values.items()}
    elif first.training.fingerprint != second.training.fingerprint or (
        first.trained_with.data.root != second.trained_with.data.root
    ):
        values["run"]["data.root"] = first.trained_with.data.root
        values["baseline"]["data.root"] = second.trained_with.data.root
    settings = {}
    for key in values["run"] | values["baseline"]:
        used_by = [side for side, own in values.items() if key in own]
        both = {side: own.get(key) for side, own in values.items()}
        if len(used_by) == 1 or both["run"] != both["baseline"]:
            settings[key] = both | {"used_by": used_by}
    return settings


def _paired(first: Outcomes, second: Outcomes) -> dict[str, Any]:
    tests = {f"top{k}": paired(first.errors(k), second.errors(k)) for k in (1, 5)}
    return {name: asdict(test) | {"is_clear": test.is_clear} for name, test in tests.items()}


def _settings_and_cautions(ours: Side, theirs: Side, outcomes: list[int]) -> dict[str, Any]:
    settings = differing_settings(ours.runs, theirs.runs)
    defeats = [(theirs, ours) if sign < 0 else (ours, theirs) for sign in {*outcomes} - {0}]
    undertrained = [pair for pair in defeats if cautions.is_undertrained(*pair)]
    at_chance = [each for _, winner in defeats for each in cautions.at_chance(winner)]
    return {
        "settings": settings,
        "undertrained": bool(undertrained or at_chance),
        "cautions": [
            *(cautions.undertrained(*pair) for pair in undertrained),
            *at_chance,
            *cautions.on_the_holdout(ours),
            *(each for loser, _ in defeats for each in cautions.unknown_fit(loser)),
            *cautions.unfinished(ours, theirs),
            *cautions.unmatched(ours, theirs, settings),
            *cautions.about_the_method(ours, theirs),
        ],
    }
