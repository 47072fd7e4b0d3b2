"""No batch size, and no scrap at an epoch's end, ruins the leaves."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import dndfnet
from dndfnet.data.sampler import Sampler
from dndfnet.forest.fitting import fit_tree
from dndfnet.forest.sharding import shard_by_class
from dndfnet.launch.settings import run_config
from tests.helpers import (
    assert_same_run,
    final_tensors,
    metrics,
    refusal,
    report,
    vector_arrays,
    write_vectors,
)
from tests.processes import succeed_on

pytestmark = pytest.mark.without_figures

FOREST = ["experiment=probe", "device=cpu", "forest.trees=2", "forest.depth=6"]
FOREST += ["train.eval_every=100", "train.eval_train_images=0", "train.micro_batch_size=2000"]
BY_BATCH = [*FOREST, "forest.leaf_schedule=batch"]
USUAL = run_config([]).train


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def digits():
    x, y = load_digits(return_X_y=True)
    rows = {"x_train": x[:1400], "y_train": y[:1400], "x_val": x[1400:], "y_val": y[1400:]}
    return write_vectors("digits.npz", **rows)


def error(*overrides):
    return metrics(dndfnet.train(*overrides))[-1]["held_out_top1_error"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 400), st.integers(1, 120), st.integers(1, 5))
def test_an_epoch_takes_each_sample_once_in_batches_of_at_least_half_the_size(samples, size, ranks):
    train = USUAL.model_copy(update={"batch_size": size, "micro_batch_size": 7})
    samplers = [Sampler(samples, train, 0, rank, ranks) for rank in range(ranks)]
    batches = [
        np.concatenate([part for own in samplers for part in own.micro_batches(own.batch(step))])
        for step in range(-(-samples // size))
    ]
    assert np.array_equal(np.concatenate(batches), samplers[0].epoch(0))
    assert all(min(size, samples) / 2 <= len(batch) <= size for batch in batches)


@pytest.mark.parametrize("scouts", [None, 2])
def test_a_fit_with_a_memory_is_a_mean_in_which_light_leaves_count_for_less(scouts):
    torch.manual_seed(0)
    features, labels, ends = torch.randn(30, 5), torch.arange(30) % 2, []
    for memory in (3.0, 0.0):
        torch.manual_seed(1)
        forest = dndfnet.Forest(5, 3, trees=1, depth=3, floor=0)
        before = forest.trees[0].leaves.double()
        shard = shard_by_class(features, labels, 3, None)
        fit_tree(forest.trees[0], shard, 1, reset=False, scouts=scouts, memory=memory)
        ends.append(forest.trees[0].leaves.double())
    joint = forest.routing(features, 0).detach().double() * before[labels]
    mass = (joint / joint.sum(1, keepdim=True)).sum(0)
    earlier = 3 * torch.maximum(mass, mass.mean())
    expected = (earlier * before + mass * ends[1]) / (earlier + mass)
    torch.testing.assert_close(ends[0], expected, atol=1e-5, rtol=0)


def test_five_samples_left_over_do_no_harm(digits):
    errors = [error(*BY_BATCH, digits, f"train.batch_size={size}") for size in (279, 280)]
    assert max(errors) < 15 and abs(errors[0] - errors[1]) < 2


def test_nor_do_those_that_a_fair_sweeps_hold_out_leaves_over(digits):
    own = "sweep=fair", "sweep.rates=1", "sweep.seeds=2", "data.holdout_per_class=20"
    sweep = dndfnet.train(*BY_BATCH, digits, *own, "train.batch_size=239", "evaluate=true")
    assert report(sweep)["chosen"]["forest"]["top1_error"] < 15


def test_a_batch_of_two_samples_a_class_learns_as_a_large_one_does(digits):
    assert error(*BY_BATCH, digits, "train.epochs=6", "train.batch_size=20") < 15


def test_a_class_that_most_batches_lack_keeps_its_leaves():
    arrays = vector_arrays(classes=3, train=200, separation=5)
    kept = (arrays["y_train"] < 2) | (np.cumsum(arrays["y_train"] == 2) <= 4)
    arrays |= {key: arrays[key][kept] for key in ("x_train", "y_train")}
    own = write_vectors("rare.npz", **arrays), "train.batch_size=40", "train.weight_decay=0"
    run = dndfnet.train(*BY_BATCH, *own)
    leaves = final_tensors(run)["network/classifiers.0.forest.trees.0.leaves"]
    assert leaves[2].max() > 0.2
    assert dndfnet.evaluate(run)["per_class"][2]["top1_error"] < 50


@pytest.mark.parametrize("case", range(12))
def test_one_more_sample_in_a_batch_changes_the_error_by_no_more_than_noise(case):
    random = np.random.default_rng(case)
    size, batches, over = random.integers(20, 150), random.integers(3, 6), random.integers(1, 3)
    arrays = vector_arrays(classes=5, train=200, val=200, separation=2.0, seed=case)
    arrays |= {key: arrays[key][: size * batches + over] for key in ("x_train", "y_train")}
    schedule = ["batch", "batch", "epoch", "online"][case % 4]
    own = [*FOREST, write_vectors("v.npz", **arrays), f"forest.leaf_schedule={schedule}"]
    own += ["train.epochs=8", "forest.online_refresh=100", "forest.lr_multiplier=10"]
    # One leaves a scrap of one or two samples, and the other a nearly full batch.
    errors = [error(*own, f"train.batch_size={each}") for each in (size, size + 1)]
    assert max(errors) < 30 and abs(errors[0] - errors[1]) < 3


@pytest.mark.parametrize(("ranks", "size"), [(2, 66), (3, 199)])
def test_ranks_do_not_change_a_run_that_has_a_scrap(ranks, size, tmp_path):
    own = [*BY_BATCH, write_vectors(tmp_path / "v.npz"), f"train.batch_size={size}"]
    one = dndfnet.train(*own, "train.epochs=2")
    succeed_on(ranks, "train", *own, "train.epochs=2", f"run_dir={tmp_path}/many")
    assert_same_run(tmp_path / "many", one, tolerance=1e-3)


def test_features_are_not_standardized_by_a_single_sample(small):
    said = refusal("train", *small, "network.standardize_features=true", "train.batch_size=1")
    assert "at least train.batch_size=3" in said
