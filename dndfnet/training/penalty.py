"""The gradient of a forest's penalty, which is a function of the whole batch's mean routing.

No micro-batch knows that mean. So one pass through the trees finds it, and a second carries the
penalty's slope at it back through each micro-batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dndfnet.models.forest_head import ForestHead
from dndfnet.runtime.device import autocast
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.first_pass import Samples


def add_penalty_gradient(
    forest: ForestHead,
    micro_batches: Sequence[Samples],
    head_input: Callable[[Tensor, Tensor], Tensor],
    *,
    weight_a_sample: float,
    reaches_the_features: bool,
    ranks: Ranks,
    precision: str,
) -> Tensor | None:
    """Adds this rank's share to the forest's gradient. Returns ∂penalty/∂features, if there is one.

    Args:
        forest: Its active trees are penalised.
        micro_batches: All of this rank's samples.
        head_input: Standardizes raw features, and drops some out by the samples' indices.
        weight_a_sample: The weight in the step's loss that each sample's log-loss has.
        reaches_the_features: Whether the features' gradient is wanted.
    """
    trees = forest.active_trees

    def summed_routing(samples: Samples) -> Tensor:
        """Sums μ over the samples: [trees, leaves]."""
        with autocast(ranks.device, precision):
            features = head_input(samples.features, samples.indices)
            routing = (torch.cat(list(tree.routing_blocks(features))) for tree in trees)
            return torch.stack([mu.sum(0) for mu in routing])

    # The first pass: the mean of μ over the samples of all ranks.
    total = trees[0].like_leaves.new_zeros(len(trees), 2**forest.depth)
    count = total.new_full((1,), sum(len(samples.rows) for samples in micro_batches))
    with torch.no_grad():
        for samples in micro_batches:
            total += summed_routing(samples)
    ranks.sum_([total, count])
    mean = (total / count.clamp_min(1)).requires_grad_()

    penalties = [forest.penalty(tree, mu).sum() for tree, mu in zip(trees, mean, strict=True)]
    penalty = torch.stack(penalties).mean()
    forest.log("penalty", penalty)
    if penalty.requires_grad:
        # Every rank has the whole penalty, and the ranks' gradients will be summed.
        (penalty * (count[0] * (weight_a_sample / ranks.size))).backward()
    if mean.grad is None:  # it depends only on weights, or on nothing
        return None

    # The second pass: each sample's μ moves the mean by 1 / count.
    slope = mean.grad * (ranks.size / count)
    gradients = []
    for samples in micro_batches:
        samples.features.requires_grad_(reaches_the_features)
        (summed_routing(samples) * slope).sum().backward()
        if samples.features.grad is not None:
            gradients.append(samples.features.grad)
    return torch.cat(gradients) if gradients else None
