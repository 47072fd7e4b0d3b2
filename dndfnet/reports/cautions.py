"""Reasons why a difference in error may not mean what it seems to, each as a sentence."""

from collections import defaultdict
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

_MOST_RUNS_NAMED = 5


def _aimed(row: Row, key: str) -> str:
    """Gives the override that changes a setting of the row. In a study it names the stage."""
    stage = row.facts.get("trained_in")
    return f"stages.{stage}.{key}" if stage else key


def _aimed_at_its_search(row: Row, key: str) -> str:
    pilot = row.facts.get("tuned_by")
    return f"stages.{pilot}.{key}" if pilot else key


def _anew(row: Row) -> str:
    """A study or a sweep refuses other settings for the runs that it has."""
    return ", in a new run_dir" if row.tuning or "stage" in row.facts else ""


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
        f"it has {fit:.2f}% top-{loser.k} error on its own training {config.unit}, which is more "
        "than its rival has on unseen ones"
    )
    epochs = _aimed(loser, "train.epochs")
    if at_its_best_rate:
        state = "fits poorly even at its best rate"
        fix = f"Try more {epochs}"
    else:
        key, rate = _aimed(loser, config.rate_key), config.result_settings()[config.rate_key]
        state = "is undertrained"
        fix = f"Try another {key} than {rate:g}, a higher one first, or more {epochs}"
    yield sentence(f"{loser.subject} {state}: {errors}. {fix}{_anew(loser)}")


def at_chance(winner: Row) -> Iterator[str]:
    """Asks for both a log-loss and an error near chance's, as overfitting can spoil the first."""
    result = winner.result
    shares = np.bincount(result.labels) / len(result.labels)
    # A guess can follow the classes' sizes, but cannot know which of its classes are scored.
    share_scored = np.count_nonzero(shares) / (result.among or len(result.classes))
    chance_loss = entr(shares).sum() - np.log(share_scored)
    chance_error = 1 - shares.max() * share_scored
    if winner.log_loss >= chance_loss and winner.errors(1).mean() > 0.75 * chance_error:
        fix = ""
        if winner.first.saved:
            fix = f", and try more {_aimed(winner, 'train.epochs')}{_anew(winner)}"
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
    yield from _at_the_edge(rows)
    for row in rows:
        tuning = row.tuning
        if not tuning:
            continue
        if "forest.trees" in tuning.settings:
            forest = row.first.config.forest
            counts = [trial["settings"]["forest.trees"] for trial in tuning.trials]
            tried = [forest.model_copy(update={"trees": count}) for count in counts]
            yield from trees_take_turns((forest, row.first.step) for forest in tried)
    if len({row.tuning.count for row in rows if row.tuning}) > 1:
        yield "The heads were not tuned equally; the sweep's command, run again, evens them out."


def _at_the_edge(rows: Sequence[Row]) -> Iterator[str]:
    """Rows whose winners lie at the same edge share a sentence."""
    by_fact = defaultdict(list)
    for row in rows:
        if not row.tuning:
            continue
        for key, edge in row.tuning.edges.items():
            value = as_typed(row.tuning.settings[key])
            override = _aimed_at_its_search(row, key)
            fix = f"Give {override} a list with values beyond it"
            if key == row.first.config.rate_key:
                fix = f"Give {override}={value} to centre the grid there"
            if "stage" in row.facts:  # a sweep can go on, but a study has trained on its winners
                fix += _anew(row)
            by_fact[f"{key}={value} is the {edge} value that was tried. {fix}"].append(row.subject)
    for fact, subjects in by_fact.items():
        whose = listing(subjects) if len(subjects) == 1 else f"each of {listing(subjects)}"
        if len(subjects) == len(rows) > 2:
            whose = f"each of the {len(rows)} sides"
        yield f"The best trial of {whose} lies at the edge of its grid: {fact}."


def about_training(*rows: Row) -> Iterator[str]:
    if runs := unfinished(*rows):
        yield f"Training has not ended: {runs}."
    yield from _too_shallow(rows)
    for row in rows:
        if row.failed_seeds:
            yield (
                f"{row.failed_seeds} of the {row.failed_seeds + len(row.runs)} seeds of "
                f"{row.subject} failed to learn and are left out, which flatters it."
            )
        yield from _past_its_best(row)


def _too_shallow(rows: Sequence[Row]) -> Iterator[str]:
    by_size = defaultdict(list)
    for row in rows:
        leaves, classes = 2**row.first.config.forest.depth, len(row.first.classes)
        if row.has_trees and leaves < classes:
            by_size[leaves, classes].append(row.subject)
    for (leaves, classes), subjects in by_size.items():
        verb = "is held back by its" if len(subjects) == 1 else "are held back by their"
        yield sentence(
            f"{listing(subjects)} {verb} depth: a tree has {leaves:,} leaves for {classes:,} "
            "classes, so it cannot give each class a leaf"
        )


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
                f"epoch {curve.epochs[-1]:g}. Try {_against_overfitting(row)}{_anew(row)}"
            )
            return


def _against_overfitting(row: Row) -> str:
    if row.has_trees and not row.first.config.forest.max_norm:
        return f"{_aimed(row, 'forest.max_norm')}=2"
    return f"a higher {_aimed(row, 'train.weight_decay')}"


def unfinished(*rows: Row) -> str:
    """Says which of the rows' runs stopped before their last step. It is empty if none did."""
    early = [
        f"{run.place} is only at step {run.step:,} of {run.total_steps:,}"
        for row in rows
        for run in row.runs
        if run.step < run.total_steps
    ]
    if len(early) > _MOST_RUNS_NAMED:
        return f"{early[0]}, and {len(early) - 1} more runs have steps left"
    return listing(early) if early else ""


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
