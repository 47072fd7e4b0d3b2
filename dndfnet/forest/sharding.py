"""Samples regrouped so that each rank holds whole classes.

Classes meet in eq. 12 only through each leaf's normaliser. Once a rank has all the samples of
its classes, an iteration sums one number a leaf over the ranks rather than all of π.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from dndfnet.forest.by_class import to_device_of


@dataclass(frozen=True)
class ClassShard:
    features: Tensor
    labels: Tensor  # on the host, and counted from the start of `classes`
    classes: slice
    all_classes: list[slice]  # of each rank
    group: dist.ProcessGroup | None

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def share(self, leaves: Tensor) -> None:
        """Give every rank the rows of `leaves` that the others fitted."""
        if self.group is None:
            return
        for rank, rows in enumerate(self.all_classes):
            if rows.stop > rows.start:
                dist.broadcast(leaves[rows], dist.get_global_rank(self.group, rank), self.group)


def shard_by_class(
    features: Tensor, labels: Tensor, classes: int, group: dist.ProcessGroup | None
) -> ClassShard:
    return dealer(labels, classes, group, like=features)(features)


def dealer(
    labels: Tensor, classes: int, group: dist.ProcessGroup | None, like: Tensor
) -> Callable[[Tensor], ClassShard]:
    """For any features of these samples: deals runs of classes, with about as many to each rank."""
    # In order of class, a row of π and of the counts stays in cache for all of its samples.
    labels, order = labels.cpu().sort(stable=True)
    order = to_device_of(like, order)
    if group is None:
        every_class = slice(0, classes)
        return lambda x: ClassShard(
            x.index_select(0, order), labels, every_class, [every_class], None
        )
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    # Who holds how many of each class says who sends what, for one wait of the host.
    holdings = labels.new_zeros(ranks, classes)
    holdings[rank] = labels.bincount(minlength=classes)
    holdings = to_device_of(like, holdings)
    dist.all_reduce(holdings, group=group)
    holdings = holdings.cpu()
    everywhere = holdings.sum(0)
    before = everywhere.cumsum(0) - everywhere
    even_cuts = torch.arange(ranks) * everywhere.sum() // ranks
    edges = [*torch.searchsorted(before, even_cuts).tolist(), classes]
    all_classes = [slice(start, stop) for start, stop in pairwise(edges)]
    mine = all_classes[rank]
    sending = [int(holdings[rank, rows].sum()) for rows in all_classes]
    receiving = holdings[:, mine].sum(1).tolist()
    labels = torch.cat([torch.repeat_interleave(counts) for counts in holdings[:, mine]])

    def deal(features: Tensor) -> ClassShard:
        received = features.new_empty(sum(receiving), features.shape[1])
        dist.all_to_all_single(received, features.index_select(0, order), receiving, sending, group)
        return ClassShard(received, labels, mine, all_classes, group)

    return deal
