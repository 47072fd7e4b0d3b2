"""A pass through the backbone alone, for what needs all of a batch: leaves and statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dndfnet.data.loading import Batch
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch


@dataclass(frozen=True)
class FirstPass:
    features: list[Tensor]  # of each head, on this rank; at least float32, and not yet standardized
    labels: Tensor  # on the host, as are the samples' indices
    indices: Tensor
    sizes: list[int]  # of the micro-batches
    measured: int  # how many of those, from the first on, the statistics were set from
    count: Tensor | None  # of the samples that they were set from, on all ranks
    graphs: list[list[Tensor]]  # each micro-batch's features, if their activations were kept


def first_pass(
    network: Network,
    batches: Iterable[Batch],
    precision: str,
    ranks: Ranks,
    clock: Stopwatch,
    measured: int | None = None,
    keeps_graphs: bool = False,
) -> FirstPass:
    """The first `measured` micro-batches set the statistics, or all do.

    If it `keeps_graphs`, this is the training pass too.
    """
    device = ranks.device
    network.train()  # scoring leaves it in eval mode
    encode = network.raw_features if keeps_graphs else network.features_for_leaves
    graphs: list[list[Tensor]] = []
    parts = [[torch.empty(0, width, device=device) for width in network.widths]]
    labels = [torch.empty(0, dtype=torch.int64)]
    indices = labels.copy()
    for batch in batches:
        own = parts[0]
        if len(batch.labels):
            with clock("backbone"), autocast(device, precision):
                own = [_widened(each) for each in encode(send(batch.images, device))]
        graphs += [own] * keeps_graphs
        parts.append([each.detach() for each in own])
        labels.append(batch.labels)
        indices.append(batch.indices)
    sizes = [len(each) for each in labels[1:]]
    measured, count = len(sizes[:measured]), None
    if network.standardizes_by_batch:
        with clock("communication"):
            count = set_statistics(network, parts[: 1 + measured], ranks)
    features = [torch.cat(of_head) for of_head in zip(*parts, strict=True)]
    return FirstPass(
        features, torch.cat(labels), torch.cat(indices), sizes, measured, count, graphs
    )


@torch.no_grad()
def set_statistics(network: Network, parts: Iterable[Sequence[Tensor]], ranks: Ranks) -> Tensor:
    """Each part has every head's raw features of some samples. Gives all ranks' sample count."""
    widths = network.widths
    # For each rank: its count, mean and variance. Sums of squares would cancel at a large offset.
    moments = torch.zeros(ranks.size, 3, sum(widths), dtype=torch.float64, device=ranks.device)
    own = moments[ranks.rank]
    for part in parts:
        if count := len(part[0]):
            variance, mean = torch.var_mean(torch.cat(list(part), 1).double(), 0, correction=0)
            of_part = torch.stack([torch.full_like(mean, count), mean, variance])
            own.copy_(_pooled(torch.stack([own, of_part])))
    ranks.sum_([moments])
    counts, means, variances = _pooled(moments)
    for standardizer, mean, variance in zip(
        network.standardizers, means.split(widths), variances.split(widths), strict=True
    ):
        standardizer.set(mean, variance)
    return counts[:1].clamp_min(1).float()


def _pooled(moments: Tensor) -> Tensor:
    """The count, mean and variance of several groups together, from [groups, 3, features]."""
    counts, means, variances = moments.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp_min(1)
    # Measured from the largest group's mean, so that equal means pool to exactly that.
    origin = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = origin + (shares * (means - origin)).sum(0)
    return torch.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)])


@torch.no_grad()
def measure_statistics(
    network: Network, batches: Iterable[Batch], precision: str, ranks: Ranks
) -> None:
    """Set the statistics to those of these samples, as the network sees them when it predicts."""
    network.eval()
    with autocast(ranks.device, precision):
        readable = (send(batch.images, ranks.device) for batch in batches if len(batch.labels))
        set_statistics(network, map(network.raw_features, readable), ranks)


def _widened(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))
