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
    # Within a class, samples count in the order of their rows, but those marked here come last.
    is_late: Tensor | None = None

    def first_of_each_class(self, count: int) -> Tensor:
        """Returns the rows of each class's first `count` samples, on the host."""
        keys = self.labels if self.is_late is None else 2 * self.labels + self.is_late
        rows = keys.argsort(stable=True)
        labels = self.labels[rows]
        place_in_class = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        return rows[place_in_class < count]

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def share(self, leaves: Tensor) -> None:
        """Gives every rank the rows of `leaves` that the others fitted."""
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
    labels: Tensor,
    classes: int,
    group: dist.ProcessGroup | None,
    like: Tensor,
    leading: int | None = None,
) -> Callable[[Tensor], ClassShard]:
    """Returns a function that deals any features of these samples to the ranks.

    Each rank gets a run of classes, and about as many samples as the others. `like` has the device.
    Within a class, the samples count rank after rank. With `leading`, each rank's first so many
    come before all the other samples.
    """
    # In order of class, a row of π and of the counts stays in cache for all of its samples.
    labels, order = labels.cpu().sort(stable=True)
    is_late = order >= (len(labels) if leading is None else leading)
    order = to_device_of(like, order)
    if group is None:
        every_class = slice(0, classes)

        def keep(features: Tensor) -> ClassShard:
            in_order = features.index_select(0, order)
            return ClassShard(in_order, labels, every_class, [every_class], None)

        return keep

    # Who holds how many of each class says who sends what, for one wait of the host.
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    holdings = labels.new_zeros(ranks, classes, 2)  # of leading samples, and of late ones
    holdings[rank] = (2 * labels + is_late).bincount(minlength=2 * classes).view(classes, 2)
    holdings = to_device_of(like, holdings)
    dist.all_reduce(holdings, group=group)
    holdings = holdings.cpu()

    all_classes = _even_runs(holdings.sum((0, 2)), ranks)
    rank_classes = all_classes[rank]
    sending = [int(holdings[rank, run].sum()) for run in all_classes]
    arriving = holdings[:, rank_classes].flatten(1)
    receiving = arriving.sum(1).tolist()
    keys = torch.cat([torch.repeat_interleave(counts) for counts in arriving])

    def deal(features: Tensor) -> ClassShard:
        received = features.new_empty(sum(receiving), features.shape[1])
        dist.all_to_all_single(received, features.index_select(0, order), receiving, sending, group)
        return ClassShard(received, keys // 2, rank_classes, all_classes, group, keys % 2 == 1)

    return deal


def _even_runs(class_sizes: Tensor, ranks: int) -> list[slice]:
    """Cuts the classes into a run for each rank, with about as many samples in each."""
    samples_before = class_sizes.cumsum(0) - class_sizes
    even_cuts = torch.arange(ranks) * class_sizes.sum() // ranks
    edges = [*torch.searchsorted(samples_before, even_cuts).tolist(), len(class_sizes)]
    return [slice(start, stop) for start, stop in pairwise(edges)]
