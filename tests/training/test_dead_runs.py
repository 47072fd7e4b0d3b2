"""The published recipe does not collapse, and a run that is dead all the same is stopped."""

import numpy as np
import pytest

from tests.helpers import (
    ON_VECTORS,
    SMALL,
    checkpoints,
    metrics,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_class_folders,
    write_vectors,
)

FORMER_PRESET = [
    "network.standardize_features=false",
    "forest.fit_from=uniform",
    "forest.init_scale=1",
    "forest.lr_multiplier=10",
    "forest.level_gain=1",
    "forest.fit_when=before",
    "forest.max_norm=null",
]
PAPER_ON_VECTORS = ["experiment=paper", *ON_VECTORS, "train.batch_size=100", "train.eval_every=5"]


def test_googlenet_with_one_tree_learns_where_the_former_preset_collapses(tmp_path):
    root = write_class_folders(tmp_path / "data", classes="abcdef", train=7, val=(5,))
    common = ["experiment=paper", "device=cpu", f"data.root={root}", "data.image_size=32"]
    common += ["data.workers=0", "forest.trees=1", "forest.depth=4", "train.batch_size=42"]
    common += ["train.epochs=14", "train.warmup_epochs=2", "train.eval_every=14"]
    common += ["train.eval_train_images=0", "backbone.width=0.25"]
    succeed("train", *common, f"run_dir={tmp_path}/now")
    output = succeed("train", *common, *FORMER_PRESET, f"run_dir={tmp_path}/former")
    now, former = (metrics(tmp_path / name)[-1] for name in ("now", "former"))
    assert now["held_out_top1_error"] < 20 and now["in_use_by_level/head2"][-1] >= 6
    assert former["held_out_top1_error"] > 30 and former["in_use_by_level/head2"][-1] < 6
    assert "may collapse" in output


def test_a_run_on_one_repeated_image_is_saved_and_stopped_and_can_be_told_to_go_on(tmp_path):
    root = write_class_folders(tmp_path / "data")
    files = sorted(root.glob("train/*/*"))
    for file in files[1:]:
        file.write_bytes(files[0].read_bytes())
    common = ["experiment=paper", *SMALL, "backbone.name=test_convnext", "data.image_size=32"]
    common += ["data.workers=0", "network.side_layers=false", "train.batch_size=21"]
    common += ["train.micro_batch_size=21", "train.epochs=24", "train.eval_every=100"]
    common += [f"data.root={root}", f"run_dir={tmp_path}/run"]
    succeed("train", *common, "train.max_steps=12")  # the count lasts from one job to the next
    output = refusal("train", *common)  # status 1, which Slurm's script does not requeue
    assert "no head has had a gradient for 20 steps" in output and "the samples differ" in output
    assert "warning: head2's tree 1 has had no gradient" in output
    assert checkpoints(tmp_path / "run")[-1].stem == "step-00000020"
    assert "Finished at step 24" in succeed("train", *common, "train.stop_if_dead=false")


@pytest.mark.parametrize("head", ["forest", "softmax"])
def test_a_run_on_labels_that_mean_nothing_is_warned_and_then_stopped(tmp_path, head):
    root = write_vectors(tmp_path / "noise.npz", **vector_arrays(separation=0, val=200))
    common = [*PAPER_ON_VECTORS, root, f"head={head}", "train.epochs=200", "train.warmup_epochs=20"]
    output = refusal("train", *common, f"run_dir={tmp_path}/run")
    assert "warning: head0 has scored no better than chance since step" in output
    assert "no head has scored better than chance" in output
    # 40 steps of warm-up, the first scoring after them, and then 100 steps.
    assert metrics(tmp_path / "run")[-1]["step"] == 150


def test_features_with_a_large_mean_stop_the_former_preset_which_names_the_cure(tmp_path):
    arrays = {key: a + 1000 * key.startswith("x") for key, a in vector_arrays().items()}
    common = [*PAPER_ON_VECTORS, write_vectors(tmp_path / "far.npz", **arrays), "train.epochs=80"]
    output = refusal("train", *common, *FORMER_PRESET, f"run_dir={tmp_path}/former")
    assert "Try network.standardize_features=true" in output
    succeed("train", *common, f"run_dir={tmp_path}/now")
    assert metrics(tmp_path / "now")[-1]["held_out_top1_error"] < 10


@pytest.mark.parametrize(
    "overrides",
    [
        "head=softmax train.lr=1e-6 train.warmup_epochs=90",  # at chance through a long warm-up
        "train.lr=30 forest.lr_multiplier=3 train.weight_decay=0",  # fitted, so no gradient
        "forest.trees=90 forest.leaf_schedule=online",  # each first draw has no gradient
    ],
)
def test_a_healthy_run_is_left_alone(tmp_path, overrides):
    separation = 0 if "softmax" in overrides else 30
    root = write_vectors(tmp_path / "v.npz", **vector_arrays(separation=separation))
    common = [*PAPER_ON_VECTORS, root, "train.epochs=100", "train.eval_every=10"]
    output = succeed("train", *common, *overrides.split(), f"run_dir={tmp_path}/run")
    assert "has had no" not in output and "chance since" not in output
    assert ("ended with no head better than chance" in output) == (separation == 0)
    if "softmax" not in overrides:
        assert min(row["gradient_norm"] for row in metrics(tmp_path / "run")) < 1e-4


@pytest.mark.parametrize(
    "kept", [{"train": [1, 0.03], "val": [1, 1]}, {"train": [1, 1], "val": [1, 0]}]
)
def test_other_class_shares_in_the_held_out_set_do_not_pass_for_chance(tmp_path, kept):
    arrays = vector_arrays(classes=2, train=400, val=200, separation=0.9)
    for split, shares in kept.items():
        labels = arrays[f"y_{split}"]
        chosen = np.random.default_rng(0).random(len(labels)) < np.take(shares, labels)
        arrays |= {key: array[chosen] for key, array in arrays.items() if key.endswith(split)}
    common = [*PAPER_ON_VECTORS, write_vectors(tmp_path / "v.npz", **arrays), "head=softmax"]
    common += ["train.batch_size=800", "train.micro_batch_size=800", "train.epochs=140"]
    assert "chance" not in succeed("train", *common, f"run_dir={tmp_path}/run")


def test_each_level_s_crisp_splits_and_branches_in_use_match_a_direct_count(tmp_path):
    import torch

    import dndfnet

    root = write_vectors(tmp_path / "v.npz")
    succeed(
        "train",
        *ON_VECTORS,
        root,
        "forest.init_scale=6",
        "evaluate=true",
        f"run_dir={tmp_path}/run",
    )
    network = dndfnet.load(tmp_path / "run").network
    (features,) = network.features(torch.tensor(vector_arrays()["x_val"]).float())
    crisp, in_use = np.zeros((2, 4))
    for tree in network.trees:
        left, reach = tree.splits(features).double().sigmoid().numpy(), np.ones((120, 1))
        for level in range(4):
            d = left[:, 2**level - 1 : 2 ** (level + 1) - 1]
            reach = np.hstack([reach * d, reach * (1 - d)])
            crisp[level] += np.mean((d < 0.05) | (d > 0.95)) / 2
            in_use[level] += (np.sum(np.sort(reach.mean(0))[::-1].cumsum() < 0.99) + 1) / 2
    row, reported = metrics(tmp_path / "run")[-1], report(tmp_path / "run")["runs"][0]["by_level"]
    for key, expected in (("crisp", crisp), ("in_use", in_use)):
        assert row[f"{key}_by_level/head0"] == pytest.approx(expected, abs=1e-5)
        assert reported["head0"][key] == pytest.approx(expected, abs=1e-5)
    assert "level by level" in (tmp_path / "run/eval/report.html").read_text()
