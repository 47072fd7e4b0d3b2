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
    """The update multiplies, so a class needs some share of a leaf before it can grow there.

    Without `scouts`, the floor gives it that in every leaf. With them, it has only its present
    leaves and the likeliest leaf of that many of its samples, and negligible shares are dropped.
    With a `memory`, the present leaves count as that many such fits, and the result is the mean.
    A `rule` replaces each iteration's counts, of all classes and ranks, before their division.
    """
    classes = len(tree.leaves)
    before = tree.leaves[shard.classes].clone() if memory else None
    if reset:
        tree.leaves.fill_(1 / classes)
    own, floor = tree.leaves[shard.classes], tree.floor / classes
    with nullcontext() if scouts is None else tree.splits.held():
        if scouts is None:
            update: _Dense | _ByClass = _Dense(tree, shard, own.clone(), cache_bytes)
        else:
            _enter(tree, shard, scouts, floor + LEAST_SHARE)
            is_stock = not (rule or tree.splits.transform)
            if is_stock and (support := Support.of(own, shard.labels, floor)):
                update = _ByClass(tree, shard, support, cache_bytes)
            else:
                update = _Dense(tree, shard, (own - floor).clamp_min_(0), cache_bytes)
        counts, mass = _iterate(update, shard, iterations, rule)
    reached = mass
    if scouts is not None:
        torch.threshold_(divide_by_mass(counts, update.of_entries(mass)), LEAST_SHARE, 0.0)
        mass = shard.sum_over_ranks(update.mass(counts))
    store(own, update.table(counts), mass, tree.floor, classes)
    if before is not None:
        # A leaf that these samples hardly reach has little to learn from them.
        earlier = memory * reached.clamp_min(reached.mean().clamp_min(NEGLIGIBLE))
        own.lerp_(before, earlier / (earlier + reached))
        if scouts is not None:
            own.masked_fill_(own < floor + LEAST_SHARE, floor)
    shard.share(tree.leaves)


def _iterate(
    update: "_Dense | _ByClass", shard: ClassShard, iterations: int, rule: Rule | None
) -> tuple[Tensor, Tensor]:
    """The last iteration's sums of ξ, and each leaf's total over all ranks."""
    pi, counts = update.start, torch.empty_like(update.start)
    for remaining in reversed(range(iterations)):
        update.count(pi, counts.zero_())
        if rule:
            table = counts.new_zeros(shard.all_classes[-1].stop, counts.shape[1])
            table[shard.classes] = counts
            counts.copy_(rule(shard.sum_over_ranks(table))[shard.classes])
        mass = shard.sum_over_ranks(update.mass(counts))
        if remaining:
            pi, counts = divide_by_mass(counts, update.of_entries(mass)), pi
    return counts, mass


def _enter(tree: Tree, shard: ClassShard, scouts: int, probability: float) -> None:
    """Follow the likelier side of each split, for the first samples of each class."""
    labels, order = shard.labels.sort(stable=True)
    is_scout = torch.arange(len(labels)) - torch.searchsorted(labels, labels) < scouts
    own, splits = tree.leaves[shard.classes], tree.splits
    labels, order = (to_device_of(own, each[is_scout]) for each in (labels, order))
    inputs, matrix = splits.inputs(shard.features[order]), splits.matrix()
    leaf = torch.zeros_like(labels)
    for width in (2**level for level in range(tree.depth)):
        node = leaf + (width - 1)
        f = matrix.index_select(0, node).mul_(inputs).sum(1) + splits.bias[node]
        leaf.add_(splits.transformed(f[:, None], node[:, None])[:, 0] < 0, alpha=width)
    own[labels, leaf] = own[labels, leaf].clamp_min(probability)


class _Dense:
    """π is [classes, leaves]. μ does not change, so what the cache can hold of it is kept."""

    def __init__(self, tree: Tree, shard: ClassShard, start: Tensor, cache_bytes: int) -> None:
        self.tree, self.start = tree, start
        kept = cache_bytes // (start.shape[1] * start.element_size())
        labels = to_device_of(start, shard.labels)
        self.cached: list[tuple[Tensor, Tensor]] = []
        self.rest = shard.features[kept:], labels[kept:]
        size = max(1, _ELEMENTS_A_PIECE // start.shape[1])
        for first in range(0, min(kept, len(labels)), size):
            own = slice(first, min(first + size, kept))
            piece = start.new_empty(len(labels[own]), start.shape[1])
            for mu, rows in self._routed(shard.features[own], piece):
                rows.copy_(mu)
            self.cached.append((piece, labels[own]))

    def count(self, pi: Tensor, counts: Tensor) -> None:
        for mu, labels in chain(self.cached, self._routed(*self.rest)):
            self.tree.kernels.add_counts(mu, labels, pi, counts)

    def mass(self, counts: Tensor) -> Tensor:
        return counts.sum(0)

    def of_entries(self, mass: Tensor) -> Tensor:
        return mass

    def table(self, counts: Tensor) -> Tensor:
        return counts

    def _routed(self, features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block's μ, with the same samples' `rows`."""
        for mu in self.tree.routing_blocks(features) if len(features) else ():
            yield mu, rows[: len(mu)]
            rows = rows[len(mu) :]


class _ByClass:
    """π is a support's entries. Eq. 12 never revives a zero, so they are all that it needs."""

    def __init__(self, tree: Tree, shard: ClassShard, support: Support, cache_bytes: int) -> None:
        self.support, self.start = support, support.excess
        splits = tree.splits
        self.operands = splits.inputs(shard.features), splits.matrix(), splits.bias
        self.cached: list[tuple[Tensor, Tensor]] = []
        self.rest: list[Block] = []
        for block in support.blocks(shard.labels, self.operands[0].shape[1]):
            cache_bytes -= block.repeats.numel() * self.start.element_size()
            if cache_bytes < 0:
                self.rest.append(block)
            else:
                self.cached.append(self._routed(block))
        self.cached = [*_joined(self.cached)]

    def count(self, pi: Tensor, counts: Tensor) -> None:
        for entries, mu in chain(self.cached, map(self._routed, self.rest)):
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
        inputs, matrix, bias = self.operands
        decisions = by_class.log_decisions(block, inputs, rows_of(matrix, block.nodes), bias)
        return block.entries, by_class.routing(block, decisions)


def _joined(blocks: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """μ is small, so blocks are padded with zeros and joined. An iteration then takes few calls."""
    while blocks:
        shapes = np.array([mu.shape for _, mu in blocks])
        classes, largest = shapes[:, 0].cumsum(), np.maximum.accumulate(shapes[:, 1:])
        room = by_class.elements_a_block(blocks[0][1].device)
        count = max(1, int((classes * largest.prod(1) <= room).sum()))
        (leaves, samples), some = largest[count - 1].tolist(), blocks[:count]
        del blocks[:count]
        yield (
            torch.cat([pad(entries, (0, leaves - entries.shape[1])) for entries, _ in some]),
            torch.cat([pad(x, (0, samples - x.shape[2], 0, leaves - x.shape[1])) for _, x in some]),
        )


@torch.no_grad()
def refresh_tree(tree: Tree, counts: Tensor, decay: float, rule: Rule | None = None) -> None:
    """The online schedule: set the leaves from running class counts, then let those fade."""
    weights = rule(counts.clone()) if rule else counts
    store(tree.leaves, weights, weights.sum(0), tree.floor, len(counts))
    torch.threshold_(counts.mul_(decay), NEGLIGIBLE, 0.0)
