"""The mean and variance of each head's features, over the samples of all ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dndfnet.config.limits import FEWEST_TO_STANDARDIZE
from dndfnet.data.loading import Batch
from dndfnet.errors import UserError
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks


def require_enough_samples(network: Network, batch_size: int) -> None:
    if network.passes.standardizes_by_batch and batch_size < FEWEST_TO_STANDARDIZE:
        raise UserError(
            f"A batch of {batch_size} is too small to standardize features by. "
            f"Give at least train.batch_size={FEWEST_TO_STANDARDIZE}, or "
            "network.standardize_features=false."
        )


@torch.no_grad()
def measure_statistics(
    network: Network, batches: Iterable[Batch], precision: str, ranks: Ranks
) -> None:
    """Sets the statistics to those of these samples, as the network sees them when it predicts."""
    network.eval()
    with autocast(ranks.device, precision):
        readable = (send(batch.images, ranks.device) for batch in batches if len(batch.labels))
        set_statistics(network, map(network.raw_features, readable), ranks)


@torch.no_grad()
def set_statistics(
    network: Network, micro_batches: Iterable[Sequence[Tensor]], ranks: Ranks
) -> Tensor:
    """Each micro-batch has every head's raw features. Returns the number of all ranks' samples."""
    widths = network.widths
    # For each rank: its count, mean and variance. Sums of squares would cancel at a large offset.
    moments = torch.zeros(ranks.size, 3, sum(widths), dtype=torch.float64, device=ranks.device)
    rank_moments = moments[ranks.rank]
    for features in micro_batches:
        count = len(features[0])
        if not count:
            continue
        variance, mean = torch.var_mean(torch.cat(list(features), 1).double(), 0, correction=0)
        new_moments = torch.stack([torch.full_like(mean, count), mean, variance])
        rank_moments.copy_(_pooled(torch.stack([rank_moments, new_moments])))
    ranks.sum_([moments])
    counts, means, variances = _pooled(moments)
    for standardizer, mean, variance in zip(
        network.standardizers, means.split(widths), variances.split(widths), strict=True
    ):
        standardizer.set(mean, variance)
    return counts[:1].clamp_min(1).float()


def _pooled(moments: Tensor) -> Tensor:
    """Joins the count, mean and variance of several groups, given as [groups, 3, features]."""
    counts, means, variances = moments.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp_min(1)
    # Measured from the largest group's mean, so that equal means pool to exactly that.
    origin = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = origin + (shares * (means - origin)).sum(0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    return torch.stack([count, mean, variance])
