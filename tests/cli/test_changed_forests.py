"""What a subclass of ForestHead overrides works on any ranks, or is refused before it trains."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import nll_loss, one_hot

import dndfnet
from dndfnet.config import registry
from tests.helpers import ON_VECTORS, assert_same_run, refusal, succeed, write_vectors
from tests.processes import Job, real_command

ONLINE, DRAWN = "forest.leaf_schedule=online", "forest.trees_per_step=one"
BATCH = "forest.leaf_schedule=batch"


class OfTheMean(dndfnet.ForestHead):
    def loss(self, features, labels):
        return nll_loss(self(features), labels)


class Twice(dndfnet.ForestHead):
    def loss(self, features, labels):
        return super().loss(features, labels) + super().loss(features / 2, labels)


class Smoothing(dndfnet.ForestHead):
    def loss(self, features, labels):
        return super().loss(features, 0.1 / 4 + 0.9 * one_hot(labels, 4))


class Mixing(dndfnet.ForestHead):
    def loss(self, features, labels):
        return super().loss(features, labels) + features.mean(0).square().mean()


class Dropping(dndfnet.ForestHead):
    def loss(self, features, labels):
        return super().loss(torch.nn.functional.dropout(features, 0.1), labels)


class Noisy(dndfnet.ForestHead):
    def split_logits(self, logits, nodes):
        return logits + torch.randn_like(logits) if self.training else logits


class NoisyAtFirst(dndfnet.ForestHead):
    def split_logits(self, logits, nodes):
        return logits + torch.randn_like(logits) * (0.3 - self.progress).clamp_min(0)


class NoisyPenalty(dndfnet.ForestHead):
    def penalty(self, tree, routing):
        return routing.square().sum() * np.random.default_rng().random()


class NoisyLeaves(dndfnet.ForestHead):
    def leaf_rule(self, counts):
        return counts + torch.rand_like(counts)


class Shaken(dndfnet.ForestHead):
    def constrain(self):
        for tree in self.active_trees:
            tree.splits.weight.data.add_(torch.randn_like(tree.splits.weight), alpha=0.01)


class Faster(dndfnet.ForestHead):
    lr_multiplier = 3.0


class Decaying(dndfnet.ForestHead):
    def loss(self, features, labels):
        norms = [tree.splits.weight.square().mean() for tree in self.active_trees]
        return super().loss(features, labels) + sum(norms)


@pytest.fixture(autouse=True)
def registrations_are_undone():
    with (
        mock.patch.dict(registry.HEADS),
        mock.patch.dict(registry._SETTINGS),
        mock.patch.dict(registry._CODE),
        mock.patch.object(registry, "_FORESTS", set(registry._FORESTS)),
    ):
        yield


@pytest.fixture
def train(tmp_path):
    data = write_vectors(tmp_path / "x.npz")
    return ["train", "experiment=probe", *ON_VECTORS, data, "train.epochs=1", "head=own"]


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        (OfTheMean, [ONLINE], "fits the leaves under forest.leaf_schedule=online"),
        (Twice, [ONLINE], "each sample once"),
        (Smoothing, [ONLINE], "each sample once"),
        (OfTheMean, [BATCH, DRAWN], "trees that this step does not train"),
        (Mixing, [], "not a plain mean"),
        (Dropping, [], "loss draws random numbers"),
        (Noisy, [], "draw nothing"),
        (NoisyAtFirst, [], "split_logits draws random numbers"),
        (NoisyPenalty, [], "penalty draws random numbers"),
        (NoisyLeaves, [], "leaf_rule draws random numbers"),
        (Shaken, [], "constrain draws random numbers"),
        (Faster, [], "Give forest.lr_multiplier"),
    ],
)
def test_what_would_go_wrong_is_refused(head, settings, message, train, tmp_path):
    dndfnet.register_head("own")(head)
    assert message in refusal(*train, *settings, f"run_dir={tmp_path}/run")
    assert not (tmp_path / "run/config.yaml").exists()


@pytest.mark.parametrize("kind", ["sweep=fair", "--multirun"])
def test_a_sweep_is_refused_before_its_other_side_trains(kind, train, tmp_path):
    dndfnet.register_head("own")(Noisy)
    said = refusal(*train, kind, "head=forest,own", f"run_dir={tmp_path}/sweep")
    assert said.count("draw nothing") == 1 and not (tmp_path / "sweep").exists()


def with_the_head(head, *arguments):
    dndfnet.register_head("own")(head)
    return real_command(*arguments).status


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (Decaying, [ONLINE, "forest.online_refresh=50"]),
        (Decaying, [BATCH, DRAWN]),
        (OfTheMean, [BATCH]),
    ],
)
def test_a_loss_that_is_accepted_gives_one_run_on_any_ranks(head, settings, train, tmp_path):
    dndfnet.register_head("own")(head)
    succeed(*train, *settings, f"run_dir={tmp_path}/one")
    divided = [*train, *settings, "train.micro_batch_size=7", f"run_dir={tmp_path}/two"]
    assert Job(2, with_the_head, head, *divided).results() == [0, 0]
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-3)
