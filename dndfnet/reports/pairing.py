"""Which runs of two rows share their luck, so that their errors are compared pair by pair.

It follows from how the runs were made, and never from their errors: choosing the narrower of two
intervals would claim wins that are not there. `python -m benchmarks.pairing` gives the level and
the power of both.
"""

from collections.abc import Callable
from typing import Any

from dndfnet.evaluation.rows import Row, Run

# The settings that decide what the first random numbers of a seed are drawn for.
_BELOW_THE_HEAD = (
    "backbone.name",
    "backbone.width",
    "backbone.batch_norm",
    "backbone.taps",
    "backbone.inputs",
    "backbone.pretrained",
    "network.star_links",
    "network.side_layers",
)
_OF_A_FOREST = ("forest.trees", "forest.depth", "forest.split_inputs", "forest.inputs_per")
_ONLY_OF_TRAINING = ("lr_multiplier", "label_smoothing", "voters_per_step")  # in another head


def partners(ours: Row, theirs: Row) -> list[int] | None:
    """Gives the place of each of our runs' partner in `theirs`, or None unless all have one.

    Partners read the same checkpoint, or have the same first weights and order of samples.
    """
    for row in (ours, theirs):
        has_seeds = len(row.results) == len(row.runs) > 1
        if not (has_seeds and all(run.saved for run in row.runs)):
            return None
    return _matched(ours, theirs, _checkpoint) or _matched(ours, theirs, _luck)


def _matched(ours: Row, theirs: Row, key: Callable[[Run], object]) -> list[int] | None:
    our_keys = [key(run) for run in ours.runs]
    their_keys = [key(run) for run in theirs.runs]
    places = [their_keys.index(found) for found in our_keys if found in their_keys]
    is_one_to_one = len(set(places)) == len(our_keys) == len(their_keys)
    return places if is_one_to_one else None


def _checkpoint(run: Run) -> str:
    assert run.saved
    return run.saved.checkpoint.digest


def _luck(run: Run) -> tuple[object, ...]:
    """Equal for runs that begin with the same weights, and get the same batches."""
    identity, config = run.identity, run.trained_with
    assert identity.samples
    order = config.seed, identity.samples.fingerprint, config.train.batch_size
    return order, identity.start, _drawn_weights(run)


def _drawn_weights(run: Run) -> dict[str, Any]:
    """A backbone that learns is drawn before its heads. Without one, the head is all there is."""
    config = run.trained_with
    settings = config.result_settings()
    keys = list(_BELOW_THE_HEAD)
    if config.backbone.frozen or config.backbone.inputs:
        if config.has_trees:  # a subclass draws what the stock forest does
            keys += _OF_A_FOREST
        else:
            of_the_head = [key for key in settings if key.startswith(f"{config.head}.")]
            keys += ["head", *(key for key in of_the_head if not key.endswith(_ONLY_OF_TRAINING))]
    return {key: settings[key] for key in keys}
