"""Training over each class's own nodes gives what the dense kernels and float64 give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dndfnet.forest import by_class, fitting, reference
from dndfnet.forest.by_class import Support
from dndfnet.forest.fitting import LEAST_SHARE, fit_tree
from dndfnet.forest.sharding import shard_by_class
from tests.forest.test_leaf_properties import QUICK
from tests.forest.test_parity import assert_close, float64_logits, random_case
from tests.helpers import ON_A_GPU, always_by_class, assert_same_run, succeed
from tests.processes import Job
from tests.training.test_catching_up import DRAWN

DEVICES = pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
CASES = {
    "depth": st.integers(1, 9),
    "classes": st.integers(2, 9),
    "seed": st.integers(0, 999),
    "inputs_per": st.sampled_from(["node", "tree"]),
    "room": st.sampled_from([1, 3000, 1 << 21]),
}


def sparse_case(depth, classes, seed, on="cpu", samples=40, **options):
    """Each leaf holds one or two classes. The first class has most samples, and the last none."""
    forest, features, _ = random_case(depth, samples, classes, seed, on, **options)
    tree = forest.trees[0]
    shares = torch.zeros(classes, 2**depth)
    shares.scatter_(0, torch.randint(classes, (2, 2**depth)), torch.rand(2, 2**depth) + 0.01)
    tree.leaves.copy_(shares * ((1 - tree.floor) / shares.sum(0)) + tree.floor / classes)
    return forest, features, torch.randint(-4, classes - 1, (samples,)).clamp_min(0)


@DEVICES
@QUICK
@given(**CASES, scale=st.sampled_from([1, 30]))
def test_loss_and_gradients(monkeypatch, on, depth, classes, seed, inputs_per, room, scale):
    always_by_class(monkeypatch, room)
    forest, features, y = sparse_case(depth, classes, seed, on, inputs_per=inputs_per)
    tree = forest.trees[0]
    tree.splits.weight.data *= scale
    f, sources = float64_logits(forest, features)
    pi = forest.leaf_distributions(0).cpu()
    f.backward(reference.split_gradient(f.detach(), pi, y) / len(y))

    tree.support = Support.of(tree.leaves, y)
    assert tree.support
    loss = tree.loss(features, y)
    loss.backward()
    assert_close(loss, reference.loss(f.detach(), pi, y).mean())
    for ours, theirs in zip((features, *forest.parameters()), sources, strict=True):
        assert_close(ours.grad, theirs.grad, atol=2e-6 * scale)


def float64_fit(f, pi, y, floor, scouts, iterations):
    """The rule of docs/method.md, sample by sample."""
    classes, pi = pi.shape[1], (pi - floor / pi.shape[1]).clamp_min(0).double()
    for label in range(classes):
        for logits in f[y == label][:scouts]:
            leaf = 0
            for level in range(f.shape[1].bit_length()):
                leaf += 2**level * int(logits[2**level - 1 + leaf] < 0)
            pi[leaf, label] = max(pi[leaf, label], LEAST_SHARE)
    for _ in range(iterations):
        pi = reference.leaf_update(f, pi, y).nan_to_num()
    kept = pi * (pi > LEAST_SHARE)
    return (1 - floor) * kept / kept.sum(1, keepdim=True) + floor / classes, pi


@DEVICES
@QUICK
@given(**CASES, cache=st.sampled_from([0, 4000, 1 << 20]), is_sparse=st.booleans())
def test_the_leaf_fit(monkeypatch, on, depth, classes, seed, inputs_per, room, cache, is_sparse):
    forest, features, y = sparse_case(depth, classes, seed, on, inputs_per=inputs_per)
    f, before = float64_logits(forest, features)[0].detach(), forest.leaf_distributions(0).cpu()
    expected, undropped = float64_fit(f, before, y, 1e-5, scouts=2, iterations=5)
    with monkeypatch.context() as patch:
        if is_sparse:
            always_by_class(patch, room)
        patch.delattr(fitting, "_Dense" if is_sparse else "_ByClass")
        shard = shard_by_class(features.detach(), y, classes, None)
        fit_tree(forest.trees[0], shard, 5, reset=False, cache_bytes=cache, scouts=2)

    ours, reached = forest.leaf_distributions(0).cpu(), undropped.sum(1) > 0
    assert_close(ours[reached], expected[reached])
    assert ours[~reached].equal(before[~reached])
    # What dropping can change.
    exact = (1 - 1e-5) * undropped + 1e-5 / classes
    assert ((expected - exact)[reached].abs() <= LEAST_SHARE * (1 + classes * exact[reached])).all()


def test_a_class_that_one_batch_lacked_returns_with_the_next():
    forest, features, _ = random_case(6, samples=60, classes=3, init_scale=5)
    tree, features, labels = forest.trees[0], features.detach(), torch.arange(60) % 3
    fit_tree(tree, shard_by_class(features, labels % 2, 3, None), 20, reset=True, scouts=4)
    assert tree.leaves[2].max() == 1e-5 / 3
    fit_tree(tree, shard_by_class(features, labels, 3, None), 20, reset=False, scouts=4)
    assert tree.leaves[2].max() > 0.5


def test_the_leaves_decide_and_a_users_forest_needs_no_setting(monkeypatch):
    forest, features, labels = sparse_case(12, 100, 0, samples=4000)
    labels = torch.arange(4000) % 100
    leaves = forest.trees[0].leaves
    assert Support.of(leaves, labels)
    assert not Support.of(leaves, labels[:500]) and not Support.of(
        leaves + leaves.flip(1).cumsum(1), labels
    )

    walks, walk = [], by_class.walk
    monkeypatch.setattr(by_class, "walk", lambda *given: walks.append(1) or walk(*given))
    loss = forest(features, labels)
    ours = torch.autograd.grad(loss, [features, *forest.parameters()])
    dense = sum(forest(x, y) for x, y in zip(features.split(500), labels.split(500), strict=True))
    assert walks == [1]
    torch.testing.assert_close(loss, dense / 8)
    torch.testing.assert_close(
        ours, torch.autograd.grad(dense / 8, [features, *forest.parameters()])
    )


def test_saturated_splits_stay_finite_and_a_nan_reaches_the_loss(monkeypatch):
    always_by_class(monkeypatch)
    forest, features, labels = sparse_case(8, 9, 0, floor=0)
    bias = forest.trees[0].splits.bias
    bias.data = 100 * bias.sign()
    loss = forest(features, labels)
    loss.backward()
    for tensor in (loss, features.grad, bias.grad):
        assert tensor.isfinite().all()
        assert (tensor[tensor != 0].abs() >= torch.finfo(torch.float32).tiny).all()
    bias.data[0] = torch.nan
    assert forest(features, labels).isnan()


def by_class_command(*arguments):
    always_by_class(pytest.MonkeyPatch())
    walks, walk = [], by_class.walk
    by_class.walk = lambda *given: walks.append(1) or walk(*given)
    succeed(*arguments)
    return len(walks)


def test_a_network_learns_the_same_by_class_on_any_ranks_and_after_a_stop(small, tmp_path):
    train = ["train", *small, *DRAWN, "forest.scouts=2", "train.batch_size=21", "train.epochs=3"]
    succeed(*train, f"run_dir={tmp_path}/dense")
    train.append(f"run_dir={tmp_path}/sparse")
    assert all(Job(3, by_class_command, *train, "train.max_steps=2").results())
    assert all(Job(1, by_class_command, *train).results())
    assert_same_run(tmp_path / "sparse", tmp_path / "dense", tolerance=5e-3)
