"""What keeps a tree from getting worse over its 1,300 turns, and what shows it if it does."""

import json

import numpy as np
import pytest
import torch

import dndfnet
from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.data.loading import Batch
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.step import TrainingStep
from tests.helpers import ON_VECTORS, drawn_figures, metrics, vector_arrays, write_vectors


def trees_after_a_step(*overrides):
    """The drawn tree's weights and biases, and an idle one's weights."""
    own = ["forest.trees=2", "forest.depth=4", "forest.init_scale=0.6", *overrides]
    own += ["forest.fit_when=before"]  # or the first step has no gradient
    config = run_config(["experiment=paper", *own]).for_vectors(12)
    torch.manual_seed(0)
    batch = Batch(torch.randn(90, 12), torch.arange(90) % 3, torch.arange(90), [])
    network = Network(config, 3)
    training = TrainingStep(network, config, Ranks(torch.device("cpu")))
    training.run(0, [batch], batch.labels.numpy(), rate=0.05)
    (drawn,) = network.heads[0].active
    splits, idle = (network.trees[number].splits for number in (drawn, 1 - drawn))
    return [each.detach().double().numpy() for each in (splits.weight, splits.bias, idle.weight)]


def test_a_step_shortens_just_those_splits_that_are_past_their_levels_bound():
    weight, bias, idle = trees_after_a_step("forest.max_norm=null")
    bounds = np.array([0.25] + [0.5] * 2 + [0.75] * 4 + [1.0] * 8)[:, None]
    norms = np.linalg.norm(weight, axis=1, keepdims=True)
    assert (norms > bounds).any() and (norms < bounds).any()
    expected = weight * np.minimum(1, bounds / norms), bias, idle
    for ours, exact in zip(trees_after_a_step("forest.max_norm=1"), expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-6)


@pytest.mark.parametrize("experiment", ["paper", "modern", "tiny", "probe", "finetune", "demo"])
def test_a_short_run_has_the_long_ones_schedule(experiment):
    long = run_config([f"experiment={experiment}"]).train
    short = run_config([f"experiment={experiment}", "train.epochs=1"]).train
    steps = range(0, 130 * long.epochs, 7)
    rates = [learning_rate(short, step, 130 * long.epochs) for step in steps]
    assert rates == pytest.approx([learning_rate(long, step, 130) for step in steps])


def test_a_warm_up_in_epochs_wins_over_the_presets_share():
    assert run_config(["experiment=paper"]).train.warmup == 20
    assert run_config(["experiment=paper", "train.warmup_epochs=0"]).train.warmup == 0


def test_leaves_are_fitted_after_the_step_so_that_they_cannot_reward_memorising():
    """On noise, leaves that have seen a batch know its labels and no others'."""
    losses = {}
    for when in ("before", "after"):
        own = "forest.trees=1", "forest.depth=8", "forest.init_scale=9", "forest.max_norm=null"
        own += "network.dropout=[0,0,0]", "forest.fit_from=uniform", f"forest.fit_when={when}"
        config = run_config(["experiment=paper", *own]).for_vectors(12)
        torch.manual_seed(0)
        training = TrainingStep(Network(config, 4), config, Ranks(torch.device("cpu")))
        for step in range(2):
            batch = Batch(torch.randn(60, 12), torch.arange(60) % 4, torch.arange(60), [])
            losses[when] = training.run(step, [batch], batch.labels.numpy(), rate=0.0).loss
        assert training.network.heads[0].loss(batch.images, batch.labels) < np.log(4) / 2
    assert losses["before"] < np.log(4) / 2 < np.log(4) < losses["after"]


@pytest.mark.parametrize(("better_by", "is_named"), [(1.0, False), (12.0, True)])
def test_a_report_says_when_the_error_ended_clearly_above_its_best(better_by, is_named, tmp_path):
    data = write_vectors(tmp_path / "v.npz", **vector_arrays(val=100, separation=1))
    own = "train.epochs=3", "train.eval_every=1", f"run_dir={tmp_path}/run"
    run = dndfnet.train("experiment=probe", *ON_VECTORS, data, *own)
    rows = metrics(run)
    first, second, last = (row for row in rows if "held_out_loss" in row)
    end = first["held_out_top1_error"] = last["held_out_top1_error"]
    best = second["held_out_top1_error"] = end - better_by
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    said = (
        f"The forest got worse as it trained: its held-out top-1 error was {best:.2f}% at epoch 2, "
        f"and {end:.2f}% at epoch 3. Try forest.max_norm=2."
    )
    assert dndfnet.evaluate(run)["cautions"] == [said] * is_named


@pytest.mark.parametrize("classes", [1000, 30])
def test_the_papers_entropy_is_drawn_beside_ours_on_all_of_imagenets_classes(classes, tmp_path):
    arrays = vector_arrays(classes, train=1, val=1, width=4)
    names = np.array([*imagenet_classes()])
    arrays |= {key: names[arrays[key]] for key in ("y_train", "y_val")}
    own = ["forest.trees=1", "forest.depth=3", "train.epochs=1", f"run_dir={tmp_path}/run"]
    run = dndfnet.train("experiment=probe", write_vectors(tmp_path / "v.npz", **arrays), *own)
    with drawn_figures() as figures:
        dndfnet.evaluate(run)
    lines = {line.get_gid(): line.get_xydata() for line in figures["leaf_entropy"].axes[0].lines}
    published = lines.get("The paper, by eye", np.empty(0)).tolist()
    assert published == ([[100, 8.6]] if classes == 1000 else [])
