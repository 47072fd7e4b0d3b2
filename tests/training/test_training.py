"""What a run learns and logs, in one process."""

import shutil

import numpy as np
import pytest
import torch

import dndfnet
from dndfnet.data.randomness import dropout
from dndfnet.data.sampler import Sampler
from dndfnet.launch.settings import run_config
from dndfnet.training.optimizer import learning_rate
from tests.helpers import (
    NO_BATCH_NORM,
    ON_VECTORS,
    assert_same_run,
    final_tensors,
    metrics,
    refusal,
    succeed,
    vector_arrays,
    write_vectors,
)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "head=softmax softmax.lr_multiplier=1",
        "precision=bfloat16 forest.inputs_per=node forest.trees_per_step=one",
        "forest.initial_leaves=uniform forest.kernel=torch",
        "forest.initial_leaves=uniform forest.leaf_schedule=epoch forest.trees_per_step=one",
        "forest.initial_leaves=uniform forest.leaf_schedule=batch forest.inputs_per=node",
    ],
)
def test_every_schedule_learns(small, tmp_path, overrides):
    longer = ["train.epochs=25", "train.batch_size=21", "train.micro_batch_size=21"]
    succeed(
        "train", *small, *longer, "train.eval_every=25", *overrides.split(), f"run_dir={tmp_path}"
    )
    rows = metrics(tmp_path)
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    assert rows[-1]["held_out_top1_error"] <= 20


def test_the_log_has_each_step_and_the_scores_of_each_epoch(small, tmp_path):
    output = succeed("train", *small, f"run_dir={tmp_path}")
    rows = metrics(tmp_path)
    assert [(row["step"], "held_out_loss" in row) for row in rows] == [
        (step, step % 3 == 0) for step in range(1, 7)
    ]
    assert 0 < rows[2]["leaf_entropy/head0"] < np.log2(3)
    assert sum(rows[2]["split_histogram"]) == pytest.approx(1, abs=1e-4)
    assert output.count("held-out top-1") == 2
    assert "\r" not in output
    assert "warning" not in output


def test_the_logged_errors_are_those_of_the_saved_model(tmp_path):
    arrays = vector_arrays(classes=12, train=10, val=10, separation=0.7)
    data, brief = write_vectors(tmp_path / "x.npz", **arrays), "train.epochs=2"
    run = dndfnet.train("experiment=probe", *ON_VECTORS, data, brief, f"run_dir={tmp_path}/run")
    for split, name in (("val", "held_out"), ("train", "train")):
        ranked = dndfnet.load(run)(arrays[f"x_{split}"]).argsort(descending=True).numpy()
        for k in (1, 5):
            wrong = (ranked[:, :k] != arrays[f"y_{split}"][:, None]).all(1)
            assert 0 < wrong.sum() < len(wrong)
            assert metrics(run)[-1][f"{name}_top{k}_error"] == pytest.approx(100 * wrong.mean())


@pytest.mark.parametrize("head", ["head=softmax", "forest.leaf_schedule=batch"])
def test_uneven_micro_batches_give_the_gradient_of_one_batch(small, tmp_path, head):
    common = [*small, *NO_BATCH_NORM, head, "forest.trees_per_step=one", "forest.inputs_per=node"]
    # No batch of one image: leaves fit it perfectly, and its loss is mostly float32's rounding.
    common += ["train.batch_size=8"]
    for size in (3, 8):
        succeed("train", *common, f"train.micro_batch_size={size}", f"run_dir={tmp_path}/{size}")
    assert_same_run(tmp_path / "3", tmp_path / "8", tolerance=1e-3)


def test_only_the_drawn_tree_of_each_forest_moves(small, tmp_path):
    paper_like = ["forest.trees=4", "forest.trees_per_step=one", "forest.leaf_schedule=batch"]
    states = []
    for steps in (4, 5):
        succeed("train", *small, *paper_like, f"train.max_steps={steps}", f"run_dir={tmp_path}")
        states.append(final_tensors(tmp_path))
    moved = [
        name
        for name in states[0]
        if ".trees." in name and (states[0][name] != states[1][name]).any()
    ]
    # Of one tree in each forest: its leaves, and its weights and biases with their momentum.
    assert (
        len({name.split("/")[1].rsplit(".splits")[0].removesuffix(".leaves") for name in moved})
        == 3
    )
    assert len(moved) == 3 * 5


def test_a_frozen_backbone_from_another_run_stays_as_it_was(small, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    succeed("train", *small, "head=softmax", f"run_dir={first}")
    reuse = [f"backbone.init_from={first}", "backbone.frozen=true", "seed=5"]
    succeed("train", *small, *reuse, f"run_dir={second}")
    before, after = final_tensors(first), final_tensors(second)
    names = [name for name in before if name.startswith("network/backbone.")]
    assert len(names) > 10
    assert all(np.array_equal(before[name], after[name]) for name in names)
    other = refusal("train", *small, *reuse, "backbone.name=test_byobnet", f"run_dir={tmp_path}/x")
    assert "backbone.name=test_resnet" in other


def test_a_diverging_run_stops_and_sets_the_failed_weights_aside(small, tmp_path):
    wild = [*NO_BATCH_NORM, "head=softmax", "train.lr=1e12", "checkpoint.every_steps=1"]
    message = refusal("train", *small, *wild, f"run_dir={tmp_path}")
    assert "diverged" in message
    assert "Nothing sound was saved." in message
    assert [file.name for file in tmp_path.glob("checkpoints/step-*")] == ["step-00000001.diverged"]
    assert all(np.isfinite(row["loss"]) for row in metrics(tmp_path))


def test_unreadable_training_images_are_named_and_skipped_within_a_budget(
    small, pictures, tmp_path
):
    data = shutil.copytree(pictures, tmp_path / "data")
    for name in ("red/2_0.png", "red/2_1.png"):
        (data / "train" / name).write_bytes(b"")
    arguments = [*small, f"data.root={data}", f"run_dir={tmp_path}/run"]
    assert "data.max_unreadable=1" in (
        message := refusal("train", *arguments, "data.max_unreadable=1")
    )
    assert "2_0.png" in message
    assert "Continuing from step" in succeed("train", *arguments, "data.max_unreadable=2")
    assert len(metrics(tmp_path / "run")) == 6


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("precision=bfloat16", "no bfloat16"),
        ("train.micro_batch_size=1", "batch norm has no statistics"),
        ("backbone.frozen=true", "random weights"),
    ],
)
def test_doubtful_settings_are_warned_about(small, tmp_path, monkeypatch, override, warning):
    monkeypatch.setattr("dndfnet.training.setting_warnings.has_bfloat16", lambda _: False)
    assert warning in succeed("train", *small, override, "train.max_steps=1", f"run_dir={tmp_path}")


def test_the_published_run_has_13000_steps_dealt_evenly():
    config = run_config(["experiment=paper"]).train
    orders = [Sampler(1_281_167, config, 0, rank, 12) for rank in range(12)]
    assert orders[0].total_steps == 13_000
    assert len(orders[0].batch(25)) == 81_167
    shares = [np.concatenate(order.micro_batches(order.batch(0))) for order in orders]
    assert {len(share) for share in shares} == {8333, 8334}
    epoch = np.concatenate([orders[0].batch(step) for step in range(13, 26)])
    assert np.array_equal(np.sort(epoch), np.arange(1_281_167))
    assert not np.array_equal(epoch[:100_000], np.concatenate(shares))


def test_rates_follow_their_schedules():
    baseline = run_config(["experiment=baseline"]).train
    rates = [learning_rate(baseline, step, 10) for step in (0, 79, 80, 160)]
    assert rates == pytest.approx([0.01, 0.01, 0.0096, 0.009216])
    cosine = run_config(["train.lr=1", "train.epochs=5", "train.warmup_epochs=1"]).train
    rates = [learning_rate(cosine, step, 10) for step in (0, 4, 9, 30, 50)]
    assert rates == pytest.approx([0.1, 0.5, 1, 0.5, 0])


def test_dropout_masks_are_independent_and_belong_to_their_image():
    ones, indices = torch.ones(400, 1000), torch.arange(400)
    masks = dropout(ones, 0.7, 123, indices)
    assert masks.mean() == pytest.approx(1, abs=0.01)
    assert masks[7:9].equal(dropout(ones[:2], 0.7, 123, indices[7:9]))
    both = torch.cat([masks, dropout(ones, 0.7, 99_999, indices)])
    for table, limit in ((both, 0.17), (both.T, 0.2)):  # over five standard errors
        assert table.corrcoef().fill_diagonal_(0).abs().max() < limit
