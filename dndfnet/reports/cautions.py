"""Reasons why a difference in error may not mean what it seems to, each as a sentence."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import entropy

from dndfnet.config.run import as_typed
from dndfnet.reports.sides import Side, setting_of

_MOST_NAMED = 4


def sentence(text: str) -> str:
    """A name at its start keeps its case."""
    return f"T{text[1:]}." if text.startswith(("the ", "this ", "these ")) else f"{text}."


def listing(items: Sequence[str]) -> str:
    if len(items) > _MOST_NAMED + 1:
        items = [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def training_error(side: Side) -> float | None:
    errors = [member.training_errors for member in side.runs.members]
    known = [each[side.runs.k] for each in errors if each]
    return float(np.mean(known)) if len(known) == len(errors) else None


def held_out_error(side: Side) -> float:
    return 100 * float(side.runs.errors(side.runs.k).mean())


def is_undertrained(loser: Side, winner: Side) -> bool:
    fit = training_error(loser)
    return fit is not None and fit > held_out_error(winner)


def poor_fit(loser: Side, winner: Side) -> str:
    return (
        f"it has {training_error(loser):.2f}% top-{loser.runs.k} error on its own training "
        f"{loser.runs.first.config.unit}, where {winner.subject} has {held_out_error(winner):.2f}% "
        "on held-out ones"
    )


def undertrained(loser: Side, winner: Side) -> str:
    config = loser.runs.first.trained_with
    key = f"{config.head}.lr_multiplier"
    return sentence(
        f"{loser.subject} is undertrained: {poor_fit(loser, winner)}. Try another {key} than "
        f"{config.result_settings()[key]:g}, a higher one first, or more train.epochs"
    )


def at_chance(winner: Side) -> Iterator[str]:
    """Overfitting alone can spoil the log-loss, so the error must be near chance's too."""
    labels = winner.runs.member_results[0].labels
    shares = np.bincount(labels) / len(labels)
    losses = [result.tally.prediction.log_loss() for result in winner.runs.member_results]
    guessing = 1 - shares.max()
    if np.mean(losses) >= entropy(shares) and winner.runs.errors(1).mean() > 0.75 * guessing:
        yield sentence(
            f"{winner.subject} is undertrained too, and hardly better than chance. Check the data, "
            "and try more train.epochs"
        )


def on_the_holdout(side: Side) -> Iterator[str]:
    if side.runs.member_results[0].about.split == "holdout":
        yield "These scores are on the hold-out. If that helped to choose a run, give split=val."


def unknown_fit(loser: Side) -> Iterator[str]:
    if loser.runs.first.training and training_error(loser) is None:
        yield sentence(
            f"{loser.subject} may not have fitted its training samples: its log has no error on "
            "them, and they could not be read"
        )


def unfinished(*sides: Side) -> Iterator[str]:
    early = [
        f"{member.name} is only at step {training.step:,} of {training.total_steps:,}"
        for side in sides
        for member in side.runs.members
        if (training := member.training) and training.step < training.total_steps
    ]
    if early:
        yield f"Training has not ended: {listing(early)}."


def unmatched(ours: Side, theirs: Side, settings: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Settings whose effect would pass for that of the head, or of one another."""
    shared = [key for key, both in settings.items() if len(both["used_by"]) == 2]
    others = sorted(
        set(shared) - {"head", "seed", "experiment"},
        key=lambda key: (not key.startswith("train."), key),
    )
    if "head" in shared:
        yield from _heads_own(ours, theirs)
        if others:
            yield f"The runs differ, besides the head, in {listing(others)}."
    elif len(others) > 1:
        yield f"The runs differ in several settings at once: {listing(others)}."
    for side in (ours, theirs):
        own = [setting_of(member) for member in side.runs.members]
        keys = {key for each in own for key in each} - {"step"}
        if varied := sorted(k for k in keys if len({repr(each.get(k)) for each in own}) > 1):
            yield f"The runs of {side.subject} differ in more than the seed: {listing(varied)}."


def _heads_own(ours: Side, theirs: Side) -> Iterator[str]:
    values = (
        ours.runs.first.trained_with.result_settings()
        | theirs.runs.first.trained_with.result_settings()
    )
    keys = [key for key in values if key.endswith(".lr_multiplier")]
    keys += ["softmax.label_smoothing"] if values["softmax.label_smoothing"] else []
    own = listing([f"{key}={as_typed(values[key])}" for key in keys])
    yield (
        f"Each head has settings of its own, such as {own}, and these runs alone do not show that "
        "both were tuned equally well; the report of sweep=fair does."
    )


def about_the_method(ours: Side, theirs: Side) -> Iterator[str]:
    seeds = [{member.trained_with.seed for member in side.runs.members} for side in (ours, theirs)]
    if min(map(len, seeds)) == 1:
        two = "two " if len(ours.runs.members) == len(theirs.runs.members) == 1 else ""
        yield (
            f"This speaks of these {two}models and not of the methods, for which each side needs "
            "several seeds."
        )
