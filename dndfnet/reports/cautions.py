"""Reasons why a difference in error may not mean what it seems to, each as a sentence."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import entr

from dndfnet.config.model import ForestConfig
from dndfnet.config.run import as_typed
from dndfnet.evaluation.rows import Row
from dndfnet.evaluation.statistics import margin
from dndfnet.reports.curves import Curve, history
from dndfnet.reports.words import listing, sentence


def _training_error(row: Row) -> float | None:
    known = [run.training_errors[row.k] for run in row.runs if run.training_errors]
    return float(np.mean(known)) if len(known) == len(row.runs) else None


def poor_fit(loser: Row, winner: Row, at_its_best_rate: bool) -> Iterator[str]:
    """Says so if the loser's training error is above the winner's error on unseen samples."""
    fit = _training_error(loser)
    held_out = 100 * float(winner.errors(winner.k).mean())
    if fit is None or fit <= held_out:
        return
    config = loser.first.trained_with
    errors = (
        f"it has {fit:.2f}% top-{loser.k} error on its own training {config.unit}, where "
        f"{winner.subject} has {held_out:.2f}% on held-out ones"
    )
    if at_its_best_rate:
        state = "fits poorly even at its best rate"
        fix = "More train.epochs may help it"
    else:
        rate = config.result_settings()[config.rate_key]
        state = "is undertrained"
        fix = (
            f"Try another {config.rate_key} than {rate:g}, a higher one first, or more train.epochs"
        )
    yield sentence(f"{loser.subject} {state}: {errors}. {fix}")


def at_chance(winner: Row) -> Iterator[str]:
    """Asks for both a log-loss and an error near chance's, as overfitting can spoil the first."""
    result = winner.result
    shares = np.bincount(result.labels) / len(result.labels)
    # A guess can follow the classes' sizes, but cannot know which of its classes are scored.
    share_scored = np.count_nonzero(shares) / (result.among or len(result.classes))
    chance_loss = entr(shares).sum() - np.log(share_scored)
    chance_error = 1 - shares.max() * share_scored
    if winner.log_loss >= chance_loss and winner.errors(1).mean() > 0.75 * chance_error:
        fix = ", and try more train.epochs" if winner.first.saved else ""
        yield sentence(f"{winner.subject} is hardly better than chance. Check the data{fix}")


def on_the_holdout(row: Row) -> Iterator[str]:
    if row.result.split == "holdout":
        yield "These scores are on the hold-out. If that helped to choose a run, give split=val."


def unknown_fit(loser: Row) -> Iterator[str]:
    if loser.first.saved and _training_error(loser) is None:
        yield sentence(
            f"{loser.subject} may not have fitted its training samples: its log has no error on "
            "them, and they could not be read"
        )


def about_tuning(*rows: Row) -> Iterator[str]:
    for row in rows:
        tuning = row.tuning
        if not tuning:
            continue
        for key, edge in tuning.edges.items():
            value = f"{key}={as_typed(tuning.settings[key])}"
            fix = "Add values beyond it"
            if key == row.first.config.rate_key:
                fix = f"Give {value} to centre the grid there"
            yield (
                f"The best trial of {row.subject} lies at the edge of its grid: {value} is the "
                f"{edge} value that was tried. {fix}."
            )
        if "forest.trees" in tuning.settings:
            forest = row.first.config.forest
            counts = [trial["settings"]["forest.trees"] for trial in tuning.trials]
            tried = [forest.model_copy(update={"trees": count}) for count in counts]
            yield from trees_take_turns((forest, row.first.step) for forest in tried)
    if len({row.tuning.count for row in rows if row.tuning}) > 1:
        yield "The heads were not tuned equally; the sweep's command, run again, evens them out."


def about_training(*rows: Row) -> Iterator[str]:
    yield from _unfinished(rows)
    for row in rows:
        if row.failed_seeds:
            yield (
                f"{row.failed_seeds} of the {row.failed_seeds + len(row.runs)} seeds of "
                f"{row.subject} failed to learn and are left out, which flatters it."
            )
        leaves, classes = 2**row.first.config.forest.depth, len(row.first.classes)
        if row.has_trees and leaves < classes:
            yield sentence(
                f"{row.subject} is held back by its depth: a tree has {leaves:,} leaves for "
                f"{classes:,} classes, so it cannot give each class a leaf"
            )
        yield from _past_its_best(row)


def _past_its_best(row: Row) -> Iterator[str]:
    """Says so if the mean of the runs' logged errors ended clearly above its lowest."""
    logs = [history(run) for run in row.runs]
    samples = max(logs[0].get("held_out_samples", {}).values(), default=len(row.result.labels))
    for k in dict.fromkeys((row.k, 1)):
        curve = Curve.of(logs, f"held_out_top{k}_error")
        if not curve.epochs:
            continue
        errors = curve.values.mean(0)
        best, last = errors.min(), errors[-1]
        if last - best > margin(samples, last):
            yield sentence(
                f"{row.subject} got worse as it trained: its held-out top-{k} error was "
                f"{best:.2f}% at epoch {curve.epochs[errors.argmin()]:g}, and {last:.2f}% at "
                f"epoch {curve.epochs[-1]:g}. Try {_against_overfitting(row)}"
            )
            return


def _against_overfitting(row: Row) -> str:
    if not row.has_trees:
        return "a higher train.weight_decay"
    return "a lower forest.max_norm" if row.first.config.forest.max_norm else "forest.max_norm=2"


def _unfinished(rows: Sequence[Row]) -> Iterator[str]:
    early = [
        f"{run.name} is only at step {run.step:,} of {run.total_steps:,}"
        for row in rows
        for run in row.runs
        if run.step < run.total_steps
    ]
    if early:
        yield f"Training has not ended: {listing(early)}."


def trees_take_turns(forests: Iterable[tuple[ForestConfig, int]]) -> Iterator[str]:
    """Says so if forests of different sizes gave each tree a different number of steps.

    Each forest comes with the steps of its run.
    """
    steps = {
        forest.trees: forest.steps_a_tree(run_steps)
        for forest, run_steps in forests
        if forest.steps_a_tree(forest.trees) == 1  # a tree has one step in a round of all trees
    }
    if len(steps) > 1:
        few, many = min(steps), max(steps)
        yield (
            "The number of trees is confounded with their training, since they take turns: a tree "
            f"had {steps[few]:,.1f} steps with forest.trees={few} and {steps[many]:,.1f} with "
            f"forest.trees={many}. Under forest.trees_per_step=all, each has every step."
        )


def unmatched(ours: Row, theirs: Row, settings: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Names the settings whose effect would pass for that of the head, or of one another."""
    shared = [key for key, both in settings.items() if len(both["used_by"]) == 2]
    intended = {"head", "seed", "experiment", *ours.values, *theirs.values}
    tunings = [row.tuning for row in (ours, theirs) if row.tuning]
    intended |= {key for tuning in tunings for key in tuning.settings}
    others = sorted(set(shared) - intended, key=lambda key: (not key.startswith("train."), key))
    if "head" in shared and len(tunings) < 2:
        of_the_heads = [
            f"{key}={as_typed(value)}"
            for config in (ours.first.trained_with, theirs.first.trained_with)
            for key in (config.rate_key, f"{config.head}.label_smoothing")
            if (value := config.result_settings().get(key))
        ]
        yield (
            f"Each head has settings of its own, such as {listing(of_the_heads)}, and these runs "
            "alone do not show that both were tuned equally well; the report of sweep=fair does."
        )
    if "head" in shared and others:
        yield f"The runs differ, besides the head, in {listing(others)}."
    elif len(others) > 1:
        yield f"The runs differ in several settings at once: {listing(others)}."
    for row in (ours, theirs):
        of_runs = [run.setting for run in row.runs]
        keys = sorted({key for setting in of_runs for key in setting} - {"step"})
        varied = [key for key in keys if len({repr(setting.get(key)) for setting in of_runs}) > 1]
        if varied:
            yield f"The runs of {row.subject} differ in more than the seed: {listing(varied)}."


def about_the_method(ours: Row, theirs: Row) -> Iterator[str]:
    if any(len({run.config.seed for run in row.runs}) == 1 for row in (ours, theirs)):
        two = "two " if len(ours.runs) == len(theirs.runs) == 1 else ""
        yield (
            f"This speaks of these {two}models and not of the methods, for which each side needs "
            "several seeds."
        )
