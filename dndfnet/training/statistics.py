"""Measuring the heads' features over all ranks, for the network's standardizers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dndfnet.data.loading import Batch
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.ranks import Ranks

# Below this share of its mean square, a variance is the rounding of a constant.
_ROUNDING = 1e-13


@torch.no_grad()
def set_statistics(network: Network, parts: Iterable[Sequence[Tensor]], ranks: Ranks) -> Tensor:
    """Each part has every head's raw features of some samples. Gives all ranks' sample count."""
    count = torch.zeros(1, dtype=torch.float64, device=ranks.device)
    sums = [count.new_zeros(2, width) for width in network.widths]
    for part in parts:
        count += len(part[0])
        for total, features in zip(sums, part, strict=True):
            features = features.double()
            total += torch.stack([features.sum(0), features.square().sum(0)])
    ranks.sum_([count, *sums])
    count = count.clamp_min(1)
    for standardizer, total in zip(network.standardizers, sums, strict=True):
        mean, mean_square = total / count
        variance = mean_square - mean**2
        standardizer.mean.copy_(mean)
        standardizer.variance.copy_(variance * (variance > _ROUNDING * mean_square))
    return count.float()


@torch.no_grad()
def measure(network: Network, batches: Iterable[Batch], precision: str, ranks: Ranks) -> None:
    """Set the statistics to those of these samples, as the network sees them when it predicts."""
    network.eval()
    with autocast(ranks.device, precision):
        readable = (send(batch.images, ranks.device) for batch in batches if len(batch.labels))
        set_statistics(network, map(network.raw_features, readable), ranks)
