"""Updating a tree's leaves with its splits held fixed: eq. 12 of the supplement."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dndfnet.forest import by_class
from dndfnet.forest.by_class import Block, Support, rows_of, to_device_of
from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.forest.leaves import divide_by_mass, store
from dndfnet.forest.sharding import ClassShard
from dndfnet.forest.tree import Tree

Rule = Callable[[Tensor], Tensor]  # on [classes, leaves]

ROUTING_CACHE_BYTES = 1280 << 20  # holds one rank's share of a published step
# A class leaves a leaf of which it has less than this share, and enters one with this share.
LEAST_SHARE = 1e-6
# Of the cache: few launches, and yet a piece finds room on a GPU that is nearly full.
_ELEMENTS_A_PIECE = 1 << 26


@torch.no_grad()
def fit_tree(
    tree: Tree,
    shard: ClassShard,
    iterations: int,
    reset: bool,
    cache_bytes: int = ROUTING_CACHE_BYTES,
    scouts: int | None = None,
    memory: float = 0.0,
    rule: Rule | None = None,
) -> None:
    """Fits a tree's leaves to the samples of all ranks, of which `shard` has this rank's.

    Args:
        tree: Its splits stay as they are.
        shard: All the samples of some classes.
        iterations: How often eq. 12 is applied.
        reset: If true, the fit starts from uniform leaves, and otherwise from the present ones.
        cache_bytes: The memory for routing that is kept between the iterations.
        scouts: The update multiplies, so a class needs some share of a leaf before it can grow
            there. With None, the floor gives it that in every leaf. With a number, it has only its
            present leaves and the likeliest leaf of that many of its samples, and negligible
            shares are dropped.
        memory: The present leaves count as this many fits, and the result is the mean of all.
        rule: Replaces each iteration's counts, of all classes and ranks, before their division.
    """
    classes = len(tree.leaves)
    floor = tree.floor / classes
    pi = tree.leaves[shard.classes]  # a view of this rank's classes
    earlier_pi = pi.clone() if memory else None
    if reset:
        tree.leaves.fill_(1 / classes)
    with nullcontext() if scouts is None else tree.splits.held():
        if scouts is None:
            update: _Dense | _ByClass = _Dense(tree, shard, pi.clone(), cache_bytes)
        else:
            _enter(tree, shard, scouts, floor + LEAST_SHARE)
            is_stock = not (rule or tree.splits.transform)
            support = Support.of(pi, shard.labels, floor) if is_stock else None
            if support:
                update = _ByClass(tree, shard, support, cache_bytes)
            else:
                update = _Dense(tree, shard, (pi - floor).clamp_min_(0), cache_bytes)
        counts, reached = _iterate(update, shard, iterations, rule)

    mass = reached
    if scouts is not None:
        divide_by_mass(counts, update.of_entries(reached))
        torch.threshold_(counts, LEAST_SHARE, 0.0)
        mass = shard.sum_over_ranks(update.mass(counts))
    store(pi, update.table(counts), mass, tree.floor, classes)
    if earlier_pi is not None:
        # A leaf that these samples hardly reach has little to learn from them.
        earlier_mass = memory * reached.clamp_min(reached.mean().clamp_min(NEGLIGIBLE))
        pi.lerp_(earlier_pi, earlier_mass / (earlier_mass + reached))
        if scouts is not None:
            pi.masked_fill_(pi < floor + LEAST_SHARE, floor)
    shard.share(tree.leaves)


def _iterate(
    update: "_Dense | _ByClass", shard: ClassShard, iterations: int, rule: Rule | None
) -> tuple[Tensor, Tensor]:
    """Returns the last iteration's sums of ξ, and each leaf's total over all ranks."""
    pi, counts = update.start, torch.empty_like(update.start)
    for remaining in reversed(range(iterations)):
        update.count(pi, counts.zero_())
        if rule:
            table = counts.new_zeros(shard.all_classes[-1].stop, counts.shape[1])
            table[shard.classes] = counts
            counts.copy_(rule(shard.sum_over_ranks(table))[shard.classes])
        mass = shard.sum_over_ranks(update.mass(counts))
        if remaining:
            divide_by_mass(counts, update.of_entries(mass))
            pi, counts = counts, pi  # the old π lends its memory to the next counts
    return counts, mass


def _enter(tree: Tree, shard: ClassShard, scouts: int, probability: float) -> None:
    """Gives each class at least `probability` in the leaves that its first samples reach.

    A scout takes the likelier side of each split.
    """
    pi, splits = tree.leaves[shard.classes], tree.splits
    on_host = shard.first_of_each_class(scouts)
    rows = to_device_of(pi, on_host)
    labels = to_device_of(pi, shard.labels[on_host])
    inputs = splits.inputs(shard.features[rows])
    matrix = splits.matrix()
    leaf = torch.zeros_like(labels)
    for level in range(tree.depth):
        width = 2**level
        node = leaf + (width - 1)
        f = matrix.index_select(0, node).mul_(inputs).sum(1) + splits.bias[node]
        turns_right = splits.transformed(f[:, None], node[:, None])[:, 0] < 0
        leaf.add_(turns_right, alpha=width)
    pi[labels, leaf] = pi[labels, leaf].clamp_min(probability)


class _Dense:
    """π is [classes, leaves]. μ does not change, so what the cache can hold of it is kept."""

    def __init__(self, tree: Tree, shard: ClassShard, start: Tensor, cache_bytes: int) -> None:
        self.tree = tree
        self.start = start
        leaves = start.shape[1]
        labels = to_device_of(start, shard.labels)
        kept = min(len(labels), cache_bytes // (leaves * start.element_size()))
        self.uncached = shard.features[kept:], labels[kept:]
        self.cached: list[tuple[Tensor, Tensor]] = []
        size = max(1, _ELEMENTS_A_PIECE // leaves)
        for first in range(0, kept, size):
            samples = slice(first, min(first + size, kept))
            piece = start.new_empty(len(labels[samples]), leaves)
            for mu, rows in self._routed(shard.features[samples], piece):
                rows.copy_(mu)
            self.cached.append((piece, labels[samples]))

    def count(self, pi: Tensor, counts: Tensor) -> None:
        for mu, labels in chain(self.cached, self._routed(*self.uncached)):
            self.tree.kernels.add_counts(mu, labels, pi, counts)

    def mass(self, counts: Tensor) -> Tensor:
        return counts.sum(0)

    def of_entries(self, mass: Tensor) -> Tensor:
        return mass

    def table(self, counts: Tensor) -> Tensor:
        return counts

    def _routed(self, features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each block's μ, with the same samples' `rows`."""
        if not len(features):
            return
        for mu in self.tree.routing_blocks(features):
            yield mu, rows[: len(mu)]
            rows = rows[len(mu) :]


class _ByClass:
    """π is a support's entries. Eq. 12 never revives a zero, so they are all that it needs."""

    def __init__(self, tree: Tree, shard: ClassShard, support: Support, cache_bytes: int) -> None:
        self.support = support
        self.start = support.excess
        self.inputs = tree.splits.inputs(shard.features)
        self.matrix = tree.splits.matrix()
        self.bias = tree.splits.bias
        self.uncached: list[Block] = []
        routed = []
        for block in support.blocks(shard.labels, self.inputs.shape[1]):
            cache_bytes -= block.repeats.numel() * self.start.element_size()
            if cache_bytes < 0:
                self.uncached.append(block)
            else:
                routed.append(self._routed(block))
        self.cached = list(_joined(routed))

    def count(self, pi: Tensor, counts: Tensor) -> None:
        for entries, mu in chain(self.cached, map(self._routed, self.uncached)):
            with torch.autocast(mu.device.type, enabled=False):
                probability = torch.bmm(rows_of(pi, entries).mT, mu).clamp_min_(NEGLIGIBLE)
                growth = torch.bmm(probability.reciprocal_(), mu.mT)
            counts.index_add_(0, entries.flatten(), growth.flatten())
        torch.threshold_(counts.mul_(pi), NEGLIGIBLE, 0.0)

    def mass(self, counts: Tensor) -> Tensor:
        return counts.new_zeros(2**self.support.depth).index_add_(0, self.support.leaves, counts)

    def of_entries(self, mass: Tensor) -> Tensor:
        return mass[self.support.leaves]

    def table(self, counts: Tensor) -> Tensor:
        support = self.support
        table = counts.new_zeros(len(support.least), 2**support.depth)
        return table.index_put_((support.classes, support.leaves), counts)

    def _routed(self, block: Block) -> tuple[Tensor, Tensor]:
        weights = rows_of(self.matrix, block.nodes)
        decisions = by_class.log_decisions(block, self.inputs, weights, self.bias)
        return block.entries, by_class.routing(block, decisions)


def _joined(blocks: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pads blocks of entries and μ with zeros and joins them, so an iteration takes few calls.

    It empties `blocks` as it goes, to free their memory.
    """
    while blocks:
        shapes = np.array([mu.shape for _, mu in blocks])
        # The shape of the first block, of the first two when joined, and so on.
        classes = shapes[:, 0].cumsum()
        largest = np.maximum.accumulate(shapes[:, 1:])
        room = by_class.elements_a_block(blocks[0][1].device)
        count = max(1, int((classes * largest.prod(1) <= room).sum()))
        leaves, samples = largest[count - 1].tolist()
        taken = blocks[:count]
        del blocks[:count]
        entries = [pad(block, (0, leaves - block.shape[1])) for block, _ in taken]
        routing = [pad(mu, (0, samples - mu.shape[2], 0, leaves - mu.shape[1])) for _, mu in taken]
        yield torch.cat(entries), torch.cat(routing)


@torch.no_grad()
def refresh_tree(tree: Tree, counts: Tensor, decay: float, rule: Rule | None = None) -> None:
    """Sets the leaves from the online schedule's running class counts, and lets those fade."""
    weights = rule(counts.clone()) if rule else counts
    store(tree.leaves, weights, weights.sum(0), tree.floor, len(counts))
    torch.threshold_(counts.mul_(decay), NEGLIGIBLE, 0.0)
