"""Following a few paths, against a float64 walk that visits one node at a time."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dndfnet import Forest
from dndfnet.forest.explanation import likeliest_paths
from dndfnet.forest.kernels import cpu_sparse

KINDS = [
    {"split_inputs": 5},
    {"split_inputs": 5, "inputs_per": "tree"},
    {"split_inputs": None},
]


def trained(seed=0, depth=5, scale=3.0, **options):
    torch.manual_seed(seed)
    forest = Forest(13, 7, 2, depth, init_scale=scale, **{"split_inputs": 5} | options)
    for tree in forest.trees:
        torch.nn.init.normal_(tree.splits.bias)
    features = torch.randn(40, 13)
    forest.fit_leaves(features, torch.arange(40) % 7)
    return forest, features[:9]


def by_hand(forest, x, paths):
    votes, dropped = np.zeros(forest.classes), 0.0
    for number, tree in enumerate(copy.deepcopy(forest).double().trees):
        left = tree.splits(x.double()[None])[0].sigmoid().tolist()
        pi, reached = forest.leaf_distributions(number).double().numpy(), [(1.0, 0)]
        for width in 2 ** np.arange(forest.depth):
            reached.sort(reverse=True)
            for mass, slot in reached[paths:]:
                votes += mass * pi[slot::width].mean(0)
                dropped += mass
            reached = [
                child
                for mass, slot in reached[:paths]
                for d in [left[width - 1 + slot]]
                for child in ((mass * d, slot), (mass * (1 - d), slot + width))
            ]
        votes += sum(mass * pi[leaf] for mass, leaf in reached)
    return votes / len(forest.trees), dropped / len(forest.trees)


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("paths", [1, 3])
def test_a_dropped_node_votes_with_the_mean_of_its_leaves(kernel, kind, paths):
    forest, features = trained(kernel=kernel, **kind)
    found, dropped = forest.routed(paths)(features, return_dropped=True)
    votes, lost = zip(*(by_hand(forest, x, paths) for x in features), strict=True)
    np.testing.assert_allclose(found.exp(), votes, rtol=1e-4)
    np.testing.assert_allclose(dropped, lost, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("paths", [32, 10**12])
def test_as_many_paths_as_leaves_give_the_exact_sum(kernel, kind, paths):
    forest, features = trained(kernel=kernel, **kind)
    found, dropped = forest.routed(paths)(features, return_dropped=True)
    torch.testing.assert_close(found, forest(features), rtol=0, atol=2e-5)
    assert not dropped.any()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 999),
    st.integers(1, 7),
    st.integers(1, 20),
    st.sampled_from([0.1, 2, 50]),
    st.sampled_from(["auto", "torch"]),
)
def test_the_dropped_mass_bounds_the_error(seed, depth, paths, scale, kernel):
    forest, features = trained(seed, depth, scale, kernel=kernel)
    found, dropped = forest.routed(paths)(features, return_dropped=True)
    exact = forest.double()(features.double()).exp()
    assert ((found.exp() - exact).abs().sum(1) / 2 <= dropped + 2e-5).all()
    torch.testing.assert_close(found.exp().sum(1), torch.ones(9), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("width", "inputs"), [(3, 1), (9, 8), (64, 9), (77, 76), (1040, 500)])
def test_packed_weights_give_the_dense_product(width, inputs):
    torch.manual_seed(0)
    splits, features = Forest(width, 2, 1, 6, inputs).trees[0].splits, torch.randn(3, width)
    found = cpu_sparse.logits(features, *splits.packed)
    torch.testing.assert_close(found, splits.double()(features.double()).float())


def test_a_sample_gets_the_same_votes_alone_and_in_a_large_batch():
    routed, features = trained()[0].routed(3), torch.randn(100, 13)
    assert torch.equal(routed(features), torch.cat([routed(row[None]) for row in features]))


def test_it_is_a_copy_that_can_be_saved_and_halved():
    (forest, features), (other, _) = trained(), trained(seed=1)
    before, routed = forest(features), forest.routed(4)
    expected = routed(features)
    assert forest(features).equal(before) and forest.trees[0].splits.weight.requires_grad
    torch.nn.init.zeros_(forest.trees[0].splits.weight)
    assert routed(features).equal(expected)

    loaded = other.routed(4)
    assert not loaded(features).equal(expected)
    loaded.load_state_dict(routed.state_dict())
    assert loaded(features).equal(expected)
    assert loaded(features[:0]).shape == (0, 7)
    halved = loaded.half()(features.half())
    torch.testing.assert_close(halved.exp(), expected.exp(), rtol=0, atol=0.01)


@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_a_nan_spoils_only_its_own_sample(kernel):
    forest, features = trained(kernel=kernel)
    features[0] = torch.nan
    assert forest.routed(2)(features).isnan().all(1).tolist() == [True] + [False] * 8


@pytest.mark.parametrize("paths", [0, -1, 1.5, "4", True])
def test_impossible_paths_are_named(paths):
    with pytest.raises(ValueError, match="paths must be"):
        trained()[0].routed(paths)


@pytest.mark.parametrize("routed", [False, True])
def test_the_likeliest_paths_multiply_out_to_their_leaves(routed):
    forest, features = trained()
    tree = (forest.routed() if routed else forest).trees[1]
    mu, pi = forest.routing(features, 1).detach(), forest.leaf_distributions(1)
    for own, paths in zip(mu, likeliest_paths(tree, features, 3, 16), strict=True):
        assert [path.leaf for path in paths] == own.topk(3).indices.tolist()
        for path in paths:
            sides, shares = zip(*path.turns, strict=True)
            assert path.leaf == sum(2**k for k, side in enumerate(sides) if side == "right")
            assert [np.prod(shares), path.probability] == pytest.approx(
                own[[path.leaf] * 2].tolist(), 1e-4
            )
            torch.testing.assert_close(path.distribution, pi[path.leaf])
