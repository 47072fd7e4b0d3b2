"""A trained `paper` network in use, exact and routed."""

from functools import partial

import torch

from benchmarks.speed.steps import SOFTMAX, network_of
from benchmarks.speed.timing import Bench, Case, Race, race
from benchmarks.speed.trees import OURS
from dndfnet.forest.products import linear
from dndfnet.models.network import Network

EXACT, DENSE = "exact sum", "with dense matrices"
CLASSES_A_LEAF = 50


def _trained(bench: Bench, *overrides: str) -> Network:
    """Each leaf has random classes, which spreads them over more nodes than training does."""
    network = network_of(bench, "experiment=paper", *overrides)[0].eval().requires_grad_(False)
    for tree in network.trees:
        size = CLASSES_A_LEAF, tree.leaves.shape[1]
        tree.leaves.scatter_(0, torch.randint(bench.classes, size, device=bench.device), 1.0)
        tree.leaves.div_(tree.leaves.sum(0))
    return network


def _features(bench: Bench, network: Network, samples: int) -> list[torch.Tensor]:
    return [torch.randn(samples, width, device=bench.device) for width in network.widths]


def whole_model(bench: Bench) -> Race:
    image = torch.randint(256, (1, 100, 100, 3), dtype=torch.uint8, device=bench.device)
    ways = {OURS: _trained(bench).follow_only(16), SOFTMAX: _trained(bench, "head=softmax")}
    return race(bench, 31, {way: Case(partial(each, image)) for way, each in ways.items()})


def forests(bench: Bench) -> Race:
    network = _trained(bench)
    features, exact = _features(bench, network, bench.batch), network.heads
    ways = {OURS: network.follow_only(16).heads, EXACT: exact}
    calls = {way: partial(_votes, heads, features) for way, heads in ways.items()}
    return race(bench, 3, {way: Case(call) for way, call in calls.items()})


def one_image(bench: Bench) -> Race:
    network = _trained(bench)
    features = _features(bench, network, 1)

    def dense() -> None:
        for head, seen in zip(network.heads, features, strict=True):
            for tree in head.trees:
                linear(
                    tree.kernels.route(tree.splits.logits(seen, tree.splits.matrix())), tree.leaves
                )

    return race(
        bench, 5, {OURS: Case(partial(_votes, network.heads, features)), DENSE: Case(dense)}
    )


def _votes(heads: list, features: list[torch.Tensor]) -> object:
    return [head.probabilities(seen) for head, seen in zip(heads, features, strict=True)]
