"""`train.statistics_samples`: all but a part of the batch goes through the backbone once."""

import numpy as np
import pytest
import torch

import dndfnet
from dndfnet.config import registry
from dndfnet.config.training import TrainConfig
from dndfnet.data.sampler import Sampler
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.planning.shapes import Shapes
from dndfnet.training.step import TrainingStep
from tests.helpers import assert_same_run, metrics, succeed
from tests.processes import succeed_on

LENET = ["experiment=paper", "backbone.name=lenet", "backbone.taps=1", "data.image_size=28"]
LENET += ["device=cpu", "data.workers=0", "forest.trees=1", "forest.depth=4", "train.epochs=3"]
LENET += ["train.batch_size=21", "train.micro_batch_size=5", "train.statistics_samples=6"]
LENET += ["forest.catch_up_turns=1", "forest.scouts=2", "train.eval_train_images=0"]
LENET += ["network.standardize_features=true", "forest.catch_up_steps=3", "forest.fit_when=after"]
LENET += ["forest.fit_from=last"]


@pytest.mark.parametrize(
    ("override", "twice"),
    [
        ("head=forest", [21, 6, 6]),  # a tree that catches up needs all of the batch first
        ("head=softmax", [6, 6, 6]),
        ("train.statistics_samples=null", [21, 21, 21]),
        ("forest.fit_when=before", [21, 21, 21]),
        ("network.normalize_features=true", [21, 21, 21]),
        ("train.micro_batch_size=21", [0, 0, 0]),
    ],
)
def test_only_the_measured_samples_pass_twice_as_planned(
    pictures, tmp_path, monkeypatch, override, twice
):
    passes, forward, step = [], Network.raw_features, TrainingStep.run

    def counted(network, images):
        passes[-1] += len(images)
        return forward(network, images)

    def one_step(*arguments):
        passes.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(Network, "raw_features", counted)
            return step(*arguments)

    monkeypatch.setattr(TrainingStep, "run", one_step)
    succeed("train", *LENET, override, f"data.root={pictures}", f"run_dir={tmp_path}")
    assert passes == [21 + each for each in twice]
    assert Shapes(run_config([*LENET, override]), 21, 3, 1).second_passes == twice[-1] / 21


def test_ranks_micro_batches_and_stops_do_not_change_the_run(pictures, tmp_path):
    train = ["train", *LENET, f"data.root={pictures}"]
    succeed(*train, "train.micro_batch_size=21", f"run_dir={tmp_path}/one")
    succeed_on(4, *train, "train.micro_batch_size=2", f"run_dir={tmp_path}/many")
    assert_same_run(tmp_path / "many", tmp_path / "one", tolerance=1e-3)
    succeed(*train, f"run_dir={tmp_path}/whole")
    for stop in (2, "null"):
        succeed(*train, f"train.max_steps={stop}", f"run_dir={tmp_path}/pieces")
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")
    succeed(*train, "train.statistics_samples=null", f"run_dir={tmp_path}/all")
    assert metrics(tmp_path / "all")[-1]["loss"] != metrics(tmp_path / "whole")[-1]["loss"]


@pytest.mark.parametrize("ranks", [1, 3, 12, 40])
def test_the_same_samples_are_measured_on_any_ranks_and_each_class_keeps_its_order(ranks):
    labels, train = np.random.default_rng(0).integers(5, size=30), run_config(LENET).train
    batch, measured, others = Sampler(30, train).batch(0), [], []
    for sampler in (Sampler(30, train, 0, rank, ranks, labels) for rank in range(ranks)):
        parts, count = sampler.micro_batches(batch), sampler.measured(batch)
        measured += [index for part in parts[:count] for index in part]
        others += [index for part in parts[count:] for index in part]
        assert sum(map(len, parts)) in (len(batch) // ranks, -(-len(batch) // ranks))
    assert measured == sorted(batch[:6], key=labels.__getitem__)
    assert others == sorted(batch[6:], key=labels.__getitem__)


@pytest.mark.parametrize("ranks", [1, 3, 7, 12, 64])
@pytest.mark.parametrize("images", [12_812, 12_101])  # with 12,101 two batches share the last
@pytest.mark.parametrize("statistics_samples", [20, 600, None])
def test_a_rank_sees_at_most_six_sizes_of_micro_batch(ranks, images, statistics_samples):
    labels = np.random.default_rng(0).integers(100, size=images)
    defaults = TrainConfig(**TrainConfig.defaults())
    sizes = {"batch_size": 1000, "epochs": 3, "statistics_samples": statistics_samples}
    for micro_batch_size in (7, 50, 128):
        train = defaults.model_copy(update=sizes | {"micro_batch_size": micro_batch_size})
        for rank in {0, ranks // 2, ranks - 1}:
            sampler = Sampler(images, train, 0, rank, ranks, labels)
            seen = {len(request.indices) for request in sampler.requests(0)}
            assert len(seen) <= 6 and max(seen) <= micro_batch_size


def test_what_may_compare_a_micro_batchs_samples_keeps_them_mixed(monkeypatch):
    for table in ("HEADS", "_SETTINGS", "_CODE"):
        for name in ("same_loss", "own_loss"):
            monkeypatch.setitem(getattr(registry, table), name, None)  # and so removed afterwards

    @dndfnet.register_head("same_loss")
    class Same(dndfnet.ForestHead):
        pass

    @dndfnet.register_head("own_loss")
    class Own(dndfnet.ForestHead):
        def loss(self, features, labels):
            return super().loss(features, labels) + torch.pdist(features).mean()

    def is_by_class(*overrides):
        return Network(run_config([*LENET, *overrides]), 3).passes.measures_a_part

    assert is_by_class("head=same_loss") and is_by_class("backbone.name=googlenet")
    assert not is_by_class("head=own_loss")
    assert not is_by_class("backbone.name=googlenet", "backbone.batch_norm=true")
    assert not is_by_class("backbone.name=test_convnext", "data.image_size=32")
