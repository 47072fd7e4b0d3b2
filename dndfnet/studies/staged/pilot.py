"""What a pilot hands on: each head's best settings, and any objection to the full runs.

Both follow from the hold-out alone, so the validation samples decide nothing.
"""

from typing import Any

import numpy as np

from dndfnet.config.run import as_typed
from dndfnet.data.splits import open_dataset
from dndfnet.evaluation.statistics import margin
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.sweep_dir import SweepDir


def has_a_dead_head(sweep: SweepDir) -> bool:
    return any(not (sweep.unfinished(head) or sweep.scored(head)) for head in sweep.plan.trials)


def is_over(sweep: SweepDir) -> bool:
    if any(map(sweep.unfinished, sweep.plan.trials)):
        return False
    return has_a_dead_head(sweep) or sweep.is_finished()


def outcome_of(sweep: SweepDir, gate: float | None) -> dict[str, Any]:
    learnt = [head for head in sweep.plan.trials if sweep.scored(head)]
    errors = {head: _errors(sweep, head) for head in learnt}
    winners = {head: sweep.winner(head).settings for head in learnt}
    return {
        "winners": {
            head: [f"{key}={as_typed(value)}" for key, value in settings.items()]
            for head, settings in winners.items()
        },
        "errors": {head: {f"top{k}": each[k] for k in each} for head, each in errors.items()},
        "objection": _objection(sweep, errors, gate) if gate else None,
        "warnings": [
            f"In the pilot, {key}={as_typed(winners[head][key])} won, which is the {edge} value "
            "that was tried."
            for head in learnt
            for key, edge in sweep.edges(head).items()
        ],
    }


def _errors(sweep: SweepDir, head: str) -> dict[int, float]:
    """The winner's, as a mean over those of its seeds that learnt."""
    winner, folders = sweep.winner(head), sweep.folders_of_seeds(head).values()
    ended = [each for folder in folders if (each := sweep.outcome(winner, folder)) and each.errors]
    return {k: float(np.mean([each.errors[k] for each in ended])) for k in (1, 5)}


def _objection(sweep: SweepDir, errors: dict[str, dict[int, float]], gate: float) -> str | None:
    (head, control, *_), k = sweep.plan.trials, sweep.plan.k
    if dead := [each for each in (head, control) if each not in errors]:
        return f"the {dead[0]} is dead, as none of its trials learnt."
    data = RunDir(sweep.folder / sweep.winner(head).name).read_config().data
    labels = open_dataset(data, "holdout").labels
    guess = 100 * (1 - np.bincount(labels).max() / len(labels))
    if errors[head][1] >= guess - margin(len(labels), guess):
        return (
            f"the {head} is dead, as its best settings have {errors[head][1]:.1f}% top-1 error on "
            f"the hold-out, and a guess has {guess:.1f}%."
        )
    ours, theirs = errors[head][k], errors[control][k]
    if ours > gate * theirs and ours - theirs > margin(len(labels), ours, theirs):
        return (
            f"the {head} is clearly behind the {control}, at {ours:.1f}% top-{k} error against "
            f"{theirs:.1f}% on {len(labels):,} held-out samples."
        )
    return None
