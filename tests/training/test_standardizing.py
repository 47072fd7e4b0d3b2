"""Features standardized over the global batch, which keeps the published recipe alive."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

from dndfnet.data.loading import Batch
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.feature_statistics import set_statistics
from dndfnet.training.step import TrainingStep
from tests.helpers import (
    NO_BATCH_NORM,
    SMALL,
    assert_same_run,
    final_tensors,
    metrics,
    succeed,
    vector_arrays,
    write_vectors,
)
from tests.processes import succeed_on

STANDARDIZED = [*NO_BATCH_NORM, "network.standardize_features=true"]


def loss_in_float64(network, images, labels, measured):
    """The whole batch at once, under plain autograd."""
    total = 0
    tapped = network.backbone(network.backbone.standardize(images).double())
    for number, (neck, head) in enumerate(zip(network.necks, network.heads, strict=True)):
        x = neck(tapped[: number + 1])
        variance = x[:measured].var(0, correction=0)
        z = (x - x[:measured].mean(0)) / ((variance + variance.mean()) / 2 + 1e-5).sqrt()
        voters = (
            torch.stack(list(head.members(z))) if head.trees else head.linear(z).softmax(1)[None]
        )
        total -= network.loss_weights[number] * voters[:, range(len(z)), labels].log().mean()
    return total


@pytest.mark.parametrize(
    ("head", "when"), [("forest", "before"), ("forest", "after"), ("softmax", "after")]
)
@pytest.mark.parametrize(
    ("sizes", "measured"), [([9], None), ([4, 0, 1, 4], None), ([0, 4, 1, 0, 4], 2)]
)
def test_the_gradient_is_that_of_the_whole_batch_in_float64(head, when, sizes, measured):
    settings = [f"head={head}", f"train.micro_batch_size={max(sizes)}", "network.dropout=[0,0,0]"]
    settings += ["forest.leaf_schedule=batch", "forest.reference_trees=2"]
    config = run_config([*SMALL, *STANDARDIZED, *settings, f"forest.fit_when={when}"])
    torch.manual_seed(0)
    network = Network(config, 3)
    initial_leaves = [tree.leaves.double() for tree in network.trees]
    images, labels = torch.randint(256, (9, 32, 32, 3), dtype=torch.uint8), torch.arange(9) % 3
    images //= (1 + torch.arange(9, dtype=torch.uint8))[:, None, None, None]
    parts = (each.split(sizes) for each in (images, labels, torch.arange(9)))
    training_step = TrainingStep(network, config, Ranks(torch.device("cpu")))
    training_step.optimizer.step = lambda rate: None
    batches = [Batch(*part, []) for part in zip(*parts, strict=True)]
    result = training_step.run(0, batches, labels.numpy(), 0, measured=measured)

    reference = copy.deepcopy(network).double()
    reference.zero_grad()
    for tree, leaves in zip(reference.trees, initial_leaves, strict=True):
        tree.leaves = leaves if when == "after" else tree.leaves
    loss = loss_in_float64(reference, images, labels, sum(sizes[:measured]))
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    ours, exact = (
        torch.cat([p.grad.flatten() for p in n.parameters()]) for n in (network, reference)
    )
    assert (ours - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("schedule", ["batch", "epoch"])
def test_ranks_micro_batches_and_stops_do_not_change_the_run(small, tmp_path, schedule):
    common = [*small, *STANDARDIZED, f"forest.leaf_schedule={schedule}", "train.batch_size=11"]
    succeed("train", *common, "train.micro_batch_size=11", f"run_dir={tmp_path}/one")
    succeed_on(
        3,
        "train",
        *common,
        "train.micro_batch_size=3",
        "train.max_steps=1",
        f"run_dir={tmp_path}/many",
    )
    succeed("train", *common, f"run_dir={tmp_path}/many")
    assert_same_run(tmp_path / "many", tmp_path / "one", tolerance=5e-3)


def test_a_checkpoint_holds_the_statistics_of_its_own_weights(small, pictures, tmp_path):
    import dndfnet

    succeed(
        "train", *small, *STANDARDIZED, "train.lr=0.5", "train.max_steps=2", f"run_dir={tmp_path}"
    )
    model = dndfnet.load(tmp_path)
    images = torch.stack([model.preprocess(Image.open(f)) for f in pictures.glob("train/*/*")])
    for features in model.network.features(images.permute(0, 2, 3, 1)):
        assert features.mean(0).abs().max() < 1e-3
        assert 0.3 < features.var(0, correction=0).mean() <= 1


def test_frozen_features_are_measured_once_on_the_whole_training_set(small, tmp_path):
    common = [*small, *STANDARDIZED, "backbone.frozen=true", f"run_dir={tmp_path}"]
    means = []
    for steps in (1, 3):
        succeed("train", *common, f"train.max_steps={steps}")
        means.append(final_tensors(tmp_path)["network/standardizing.2.mean"])
    np.testing.assert_array_equal(*means)
    assert np.abs(means[0]).max() > 0 and len(metrics(tmp_path)) == 3


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"), [(1.7e9, 400, "f4"), (1.7e9, 1e-3, "f8"), (0, 1e-25, "f4")]
)
def test_a_column_is_standardized_at_any_offset_and_scale(offset, scale, dtype):
    network = Network(run_config(["experiment=probe"]).for_vectors(2), 2)
    column = offset + scale * np.random.default_rng(0).normal(size=100)
    rows = torch.from_numpy(np.stack([column, np.full(100, offset + 0.1)], 1).astype(dtype))
    set_statistics(network, map(network.raw_features, rows.split(33)), Ranks(torch.device("cpu")))
    exact = rows[:, 0].double()
    expected = (exact - exact.mean()) / exact.std(correction=0)
    rows[:, 1] *= 1e6  # what was constant in training counts for nothing, whatever comes later
    (features,) = network.features(rows)
    assert (features[:, 0] - expected).abs().max() < 1e-3
    assert not features[:, 1].any()


def test_a_column_of_timestamps_does_no_harm(tmp_path):
    random, arrays = np.random.default_rng(0), vector_arrays()
    for name in ("x_train", "x_val"):
        arrays[name][:, 0] = 1.7e9 + random.uniform(0, 1500, len(arrays[name]))
    data = write_vectors(tmp_path / "stamped.npz", **arrays)
    succeed("train", "experiment=probe", "head=softmax", data, f"run_dir={tmp_path}/run")
    assert metrics(tmp_path / "run")[-1]["held_out_top1_error"] < 5
