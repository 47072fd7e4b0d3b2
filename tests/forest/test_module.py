"""`Forest` on someone else's network."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import timm.utils
import torch

from dndfnet import Forest
from dndfnet.forest.splits import Splits


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(24, 20), torch.arange(24) % 4


def small(**options):
    return Forest(20, 4, **{"trees": 3, "depth": 4, "split_inputs": 6} | options)


def test_the_loss_is_the_mean_of_the_trees_losses_and_the_prediction_their_mean(batch):
    forest, (features, labels) = small(), batch
    each = torch.stack(
        [forest.routing(features, t) @ forest.leaf_distributions(t) for t in range(3)]
    )
    torch.testing.assert_close(forest(features), each.mean(0).log())
    losses = -each[:, torch.arange(24), labels].log()
    torch.testing.assert_close(forest(features, labels), losses.mean())
    torch.testing.assert_close(forest(features, labels, tree=1), losses[1].mean())


def test_an_idle_tree_does_not_move(batch):
    forest = small()
    optimizer = torch.optim.SGD(forest.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    for tree in (None, 1):
        before = copy.deepcopy(forest.state_dict())
        optimizer.zero_grad()
        forest.fit_leaves(*batch, tree=tree)
        forest(*batch, tree=tree).backward()
        optimizer.step()
    moved = {name for name, now in forest.state_dict().items() if not now.equal(before[name])}
    assert moved == {"trees.1.leaves", "trees.1.splits.weight", "trees.1.splits.bias"}


def test_uniform_leaves_are_warned_about_until_they_are_fitted(batch, recwarn):
    forest = small(initial_leaves="uniform")
    with pytest.warns(UserWarning, match="fit_leaves"):
        forest(*batch).backward()
    assert forest.trees[0].splits.weight.grad.abs().max() < 1e-7
    forest.fit_leaves(*batch)
    forest(*batch).backward()
    assert forest.trees[0].splits.weight.grad.abs().max() > 1e-4
    assert not recwarn


@pytest.mark.parametrize(("classes", "depth"), [(4, 2), (5, 6), (40, 3)])
def test_class_blocks_give_every_class_neighbouring_leaves(classes, depth):
    pi = Forest(3, classes, 1, depth).leaf_distributions(0)
    torch.testing.assert_close(pi.sum(1), torch.ones(2**depth))
    left_to_right = [int(f"{position:0{depth}b}"[::-1], 2) for position in range(2**depth)]
    for owned in (pi[left_to_right] > 1 / classes).T:
        positions = owned.nonzero()[:, 0]
        assert len(positions) == positions[-1] - positions[0] + 1


def test_a_class_absent_from_a_fit_can_come_back(batch):
    forest, (features, labels) = small(), batch
    forest.fit_leaves(features[labels < 3], labels[labels < 3])
    before = forest(features, labels)
    assert before.isfinite()
    forest.fit_leaves(features, labels, reset=False)
    assert forest(features, labels) < before / 2


def test_a_leaf_that_nothing_reaches_keeps_its_distribution(batch):
    forest = small(trees=1, depth=1)
    torch.nn.init.constant_(forest.trees[0].splits.bias, 200)
    before = forest.leaf_distributions(0)
    forest.fit_leaves(*batch, reset=False)
    torch.testing.assert_close(forest.leaf_distributions(0)[0], torch.full((4,), 0.25))
    assert forest.leaf_distributions(0)[1].equal(before[1])


def test_each_node_draws_its_own_inputs_evenly():
    mask = small(depth=12).trees[0].splits.mask.numpy()
    chosen = np.unpackbits(mask, axis=1, bitorder="little")
    assert (chosen[:, :20].sum(1) == 6).all()
    assert np.abs(chosen[:, :20].mean(0) - 6 / 20).max() < 0.04
    assert len(np.unique(mask, axis=0)) > 3500


@pytest.mark.parametrize("inputs_per", ["node", "tree"])
def test_a_state_dict_loaded_under_another_seed_predicts_the_same(batch, inputs_per):
    saved, loaded = small(inputs_per=inputs_per), small(inputs_per=inputs_per)
    saved.fit_leaves(*batch)
    assert not loaded(batch[0]).equal(saved(batch[0]))
    loaded.load_state_dict(saved.state_dict())
    assert loaded(batch[0]).equal(saved(batch[0]))


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("how", ["autocast", "half", "bfloat16"])
def test_low_precision_leaves_routing_and_leaves_in_float32(batch, how, kernel):
    forest, (features, labels) = small(kernel=kernel), batch
    leaves, exact = forest.leaf_distributions(0), forest(features, labels)
    if how != "autocast":
        features = getattr(features, how)()
        getattr(forest, how)()
    with torch.autocast("cpu", enabled=how == "autocast"):
        loss = forest(features.requires_grad_(), labels)
        assert forest.routing(features, 0).dtype == forest(features).dtype == torch.float32
    loss.backward()
    assert forest.leaf_distributions(0).equal(leaves)
    assert loss.item() == pytest.approx(exact.item(), rel=0.02)
    assert features.grad.abs().max() > 0


@pytest.mark.parametrize("inputs_per", ["node", "tree"])
def test_held_weights_accumulate_the_gradient_of_the_whole_batch(batch, inputs_per):
    forest, (features, labels) = small(trees=1, inputs_per=inputs_per), batch
    splits = forest.trees[0].splits
    expected = torch.autograd.grad(forest(features, labels), [splits.weight, splits.bias])
    with splits.held():
        for part in torch.arange(24).split(10):
            (forest(features[part], labels[part]) * len(part) / 24).backward()
    torch.testing.assert_close((splits.weight.grad, splits.bias.grad), expected)


@pytest.mark.parametrize(
    "bad", [{"depth": 40}, {"trees": 0}, {"split_inputs": 21}, {"floor": -1}, {"kernel": "c"}]
)
def test_impossible_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        small(**bad)


def test_bad_batches_are_refused_and_leave_the_leaves_alone(batch):
    forest, (features, labels) = small(), batch
    before = forest.leaf_distributions(0)
    for call in (forest, forest.fit_leaves):
        for arguments, cause in [
            ((features, labels + 1), "between 0 and 3"),
            ((features, labels - 1), "between 0 and 3"),
            ((features, labels[:3]), "24 class indices"),
            ((features[:, :3], labels), r"\[batch, 20\]"),
            ((features, labels, 3), "tree must be"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call(*arguments)
    with pytest.raises(ValueError, match="no samples"):
        forest.fit_leaves(features[:0], labels[:0])
    with pytest.raises(ValueError, match="NaN"):
        forest.fit_leaves(features * torch.nan, labels)
    assert forest.leaf_distributions(0).equal(before)


def test_importing_the_forest_loads_none_of_the_harness():
    program = "import sys; from dndfnet import Forest; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "torch" in loaded
    assert not {"hydra", "omegaconf", "wandb", "nvidia.dali", "timm"} & set(loaded)


@pytest.mark.parametrize("inputs_per", ["node", "tree"])
@pytest.mark.parametrize("average", ["ModelEmaV2", "ModelEmaV3"])
def test_averaging_an_unchanged_forest_changes_nothing(batch, inputs_per, average):
    forest = Forest(300, 4, 2, 4, 100, inputs_per=inputs_per)
    features, averaged = torch.randn(24, 300), getattr(timm.utils, average)(forest, decay=0.999)
    for _ in range(5):
        averaged.update(forest)
    torch.testing.assert_close(averaged.module(features), forest(features))


def test_no_samples_give_zero_gradients(batch, kernel, device):
    forest = small(kernel=kernel).to(device)
    forest(*(each[:0].to(device) for each in batch)).backward()
    assert not any(parameter.grad.any() for parameter in forest.parameters())


def test_bytes_can_label_256_classes():
    forest, features, labels = Forest(5, 256, 1, 3), torch.randn(3, 5), torch.tensor([0, 7, 255])
    forest.fit_leaves(features, labels.byte())
    assert forest(features, labels.byte()) == forest(features, labels)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize(("inputs_per", "grad_mode"), [("node", False), ("tree", True)])
def test_torch_export_keeps_the_predictions_at_any_batch_size(batch, inputs_per, grad_mode, routed):
    forest, (features, _) = small(inputs_per=inputs_per, trees=2), batch
    module = forest.routed(2) if routed else forest
    with torch.set_grad_enabled(grad_mode):
        shapes = ({0: torch.export.Dim("n")},)
        program = torch.export.export(module, (features[:3],), dynamic_shapes=shapes).module()
    for rows in (features, features[:1]):
        torch.testing.assert_close(program(rows), module(rows))


@pytest.mark.parametrize("samples", [1, 4, 24])
def test_autograd_is_used_only_for_what_requires_a_gradient(batch, samples):
    forest, features = small().requires_grad_(False), batch[0][:samples]
    with mock.patch.object(Splits, "forward", side_effect=AssertionError):
        fast = forest(features)
    recorded = forest(features.requires_grad_())
    torch.testing.assert_close(fast, recorded)
    assert torch.autograd.grad(recorded[0, 0], features)[0].any()
