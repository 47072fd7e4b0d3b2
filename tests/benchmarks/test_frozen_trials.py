"""A trial on stored features is the run that train.py makes, and each idea does what it says."""

import pytest
import torch

from benchmarks.study import frozen, ideas
from benchmarks.study.trial import Workshop, run_trial
from dndfnet.cli.overrides import run_config
from dndfnet.errors import UserError
from dndfnet.runtime.ranks import Ranks
from dndfnet.training.state import begin
from tests.helpers import SMALL, command, report

FROZEN = [*SMALL, "backbone.frozen=true", "backbone.taps=1"]


@pytest.mark.parametrize("head", ["head=softmax", "head=forest", "forest.leaf_schedule=epoch"])
def test_stored_features_give_the_result_of_train_py(head, pictures, tmp_path):
    overrides = [*FROZEN, head, f"data.root={pictures}", f"run_dir={tmp_path / 'run'}"]
    assert command("train", *overrides, "evaluate=true").status == 0
    expected = report(tmp_path / "run")
    for _ in ("computes the features", "reads them"):
        result = frozen.run(run_config(overrides))
        assert result["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-3)
        assert result["top1_error"] == expected["top1_error"]


def test_other_weights_do_not_reuse_the_features(pictures, tmp_path):
    for seed in (0, 1):
        where = [f"data.root={pictures}", f"run_dir={tmp_path / 'run'}"]
        frozen.run(run_config([*FROZEN, *where, f"seed={seed}"]))
    assert len(list(tmp_path.glob("features_*"))) == 4


def test_the_study_runs_a_frozen_trial_with_ideas(pictures, tmp_path):
    result = run_trial([*FROZEN, "ideas=similar_blocks"], Workshop(pictures, tmp_path))
    assert (result["steps"], result["images"]) == (6, 5)


@pytest.mark.parametrize(
    ("override", "named", "message"),
    [("data.flip=true", [], "needs data.flip=False"), ("seed=0", ["luck"], "takes similar_blocks")],
)
def test_what_cannot_be_replayed_is_refused(override, named, message):
    with pytest.raises(UserError, match=message):
        frozen.run(run_config([*FROZEN, override]), named)


@pytest.fixture
def trainer():
    return begin(
        run_config([*FROZEN, "train.weight_decay=0"]), 4, Ranks(torch.device("cpu"))
    ).trainer


def test_similar_classes_share_a_side_of_the_root(trainer):
    means = torch.tensor([[5.0, 5.0, 5.0], [-5.0, -5.0, -5.0], [5.1, 5.0, 5.0], [-5.1, -5.0, -5.0]])
    ideas.similar_blocks(trainer, means, torch.arange(4))
    for tree in trainer.network.trees:
        owners = tree.leaves.argmax(0)
        assert owners.bincount().tolist() == [2, 2, 2, 2]
        assert set(owners[::2].tolist()) in ({0, 2}, {1, 3})  # even leaves lie to the left


def test_scattering_moves_leaves_along_with_their_counts(trainer):
    tree = trainer.network.trees[0]
    before = tree.leaves.clone()
    ideas.scattered_leaves(trainer, None, None)
    assert not torch.equal(tree.leaves, before)
    assert torch.equal(tree.leaves.sort(1).values, before.sort(1).values)
    torch.testing.assert_close(tree.running_counts / tree.running_counts.sum(0), tree.leaves)


def test_each_level_moves_root_two_times_as_far_as_the_one_above(trainer):
    ideas.rate_by_level(trainer, None, None)
    bias = trainer.network.trees[0].splits.bias
    bias.grad = torch.ones_like(bias)
    trainer.optimizer.step(0.1)
    torch.testing.assert_close(-bias.detach(), torch.tensor([1, 2**0.5, 2**0.5, 2, 2, 2, 2]))
