"""Updating a tree's leaves with its splits held fixed: eq. 12 of the supplement."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.forest.leaves import divide_by_mass, store
from dndfnet.forest.sharding import ClassShard
from dndfnet.forest.tree import Tree

ROUTING_CACHE_BYTES = 1280 << 20  # holds one rank's share of a published step


@torch.no_grad()
def fit_tree(
    tree: Tree,
    shard: ClassShard,
    iterations: int,
    reset: bool,
    cache_bytes: int = ROUTING_CACHE_BYTES,
) -> None:
    classes, leaves = tree.leaves.shape
    if reset:
        tree.leaves.fill_(1 / classes)
    pi = tree.leaves[shard.classes].clone()
    counts = torch.empty_like(pi)

    # μ does not change between iterations: keep what fits, and route the rest again each time.
    kept = cache_bytes // (leaves * pi.element_size())
    cached = list(_routed(tree, shard, slice(0, kept)))
    for remaining in reversed(range(iterations)):
        counts.zero_()
        for mu, labels in chain(cached, _routed(tree, shard, slice(kept, None))):
            tree.kernels.add_counts(mu, labels, pi, counts)
        mass = shard.sum_over_ranks(counts.sum(0))
        if remaining:
            pi, counts = divide_by_mass(counts, mass), pi

    store(tree.leaves[shard.classes], counts, mass, tree.floor, classes)
    shard.share(tree.leaves)


def _routed(tree: Tree, shard: ClassShard, samples: slice) -> Iterator[tuple[Tensor, Tensor]]:
    labels = shard.labels[samples]
    if len(labels):
        for mu in tree.routing_blocks(shard.features[samples]):
            yield mu, labels[: len(mu)]
            labels = labels[len(mu) :]


@torch.no_grad()
def refresh_tree(tree: Tree, counts: Tensor, decay: float) -> None:
    """The online schedule: set the leaves from running class counts, then let those fade."""
    store(tree.leaves, counts, counts.sum(0), tree.floor, len(counts))
    torch.threshold_(counts.mul_(decay), NEGLIGIBLE, 0.0)
