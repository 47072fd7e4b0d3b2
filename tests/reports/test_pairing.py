"""Seeds are paired by how their runs were made, and the paired interval keeps its level."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks import pairing
from dndfnet.evaluation.rows import Row
from dndfnet.evaluation.statistics import over_seeds, paired_interval
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.reports.pairing import partners


def test_the_interval_is_students_on_the_differences():
    theirs = np.array([30.0, 36.0, 33.0])
    ours = theirs + np.array([2.0, 2.05, 1.65])
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired_interval(ours, theirs) == pytest.approx(tuple(expected))
    assert paired_interval(theirs + 1, theirs) is None

    our_errors, their_errors = (np.arange(2000) < 20 * side[:, None] for side in (ours, theirs))
    found = over_seeds(our_errors * 1.0, their_errors[::-1] * 1.0, partners=[2, 1, 0])
    assert found.seed_interval == pytest.approx(tuple(expected)) and found.is_clear
    assert not over_seeds(our_errors * 1.0, their_errors * 1.0).is_clear


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_both_intervals_keep_their_level_whether_or_not_seeds_are_correlated(correlation):
    # Of 600 studies, a true 5% gives under 6.5% nineteen times in twenty.
    assert max(pairing.claims(3, correlation, gain=0, studies=600)) <= 6.5


def test_pairing_gains_power_where_seeds_are_correlated():
    found = pairing.claims(3, 0.9, pairing.GAIN, studies=200)
    assert found.paired > found.welch + 10


def row(overrides, seeds=(0, 1, 2), width=None, samples="all", start=""):
    config = run_config(overrides.split()).for_vectors(width)
    runs = []
    for seed in seeds:
        checkpoint = SimpleNamespace(digest=f"{overrides} {seed} {samples} {start}")
        saved = SimpleNamespace(checkpoint=checkpoint)
        identity = SimpleNamespace(samples=SimpleNamespace(fingerprint=samples), start=start)
        trained_with = config.model_copy(update={"seed": seed})
        runs.append(SimpleNamespace(saved=saved, identity=identity, trained_with=trained_with))
    return Row(runs, [None] * len(runs))


@pytest.mark.parametrize(
    ("change", "width", "are_paired"),
    [
        ("head=softmax", None, True),
        ("head=softmax", 12, False),
        ("forest.depth=3", 12, False),
        ("forest.max_norm=2 train.lr=0.1", 12, True),
        ("backbone.width=0.1", None, False),
    ],
)
def test_seeds_are_paired_if_they_begin_with_the_same_weights(change, width, are_paired):
    shared = "backbone.width=0.05 forest.trees=1 forest.depth=2"
    rows = row(shared, width=width), row(f"{shared} {change}", (2, 0, 1), width)
    assert partners(*rows) == ([1, 2, 0] if are_paired else None)

    def first_weights(side):
        torch.manual_seed(0)
        network = Network(side.first.trained_with, 3)
        return [weights.tolist() for weights in network.shared_parameters() or network.parameters()]

    assert (first_weights(rows[0]) == first_weights(rows[1])) == are_paired


def test_other_batches_or_seeds_are_not_paired_but_the_same_checkpoints_always_are():
    ours = row("")
    assert partners(ours, row("train.batch_size=7")) is None
    assert partners(ours, row("", samples="fewer")) is None
    assert partners(ours, row("", start="other weights")) is None
    for seeds in [(0, 1), (0, 1, 3), (0, 1, 2, 3)]:
        assert partners(ours, row("head=softmax", seeds)) is None
    assert partners(replace(ours, results=[None]), ours) is None  # an ensemble is one model

    one_seed = Row([row(f"train.lr={rate}", [0]).first for rate in (1, 2)], [None] * 2)
    assert partners(one_seed, replace(one_seed, runs=one_seed.runs[::-1])) == [1, 0]
