"""Changes to the forest that the study tries on frozen features, and that dndfnet does not offer.

Each alters a new trainer in place, given the training images' features and labels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dndfnet.forest.tree import Tree
from dndfnet.training.step import Trainer


def similar_blocks(trainer: Trainer, features: Tensor, labels: Tensor) -> None:
    """Give similar classes neighbouring blocks of leaves, in another order for each tree."""
    standardized = (features - features.mean(0)) / features.std(0).clamp_min(1e-6)
    means = torch.stack([standardized[labels == label].mean(0) for label in labels.unique()])

    def ordered(classes: Tensor) -> Tensor:
        if len(classes) < 3:
            return classes
        centred = means[classes] - means[classes].mean(0)
        along = centred @ (centred.T @ torch.randn(len(classes)))  # favours wide directions
        return torch.cat([ordered(half) for half in classes[along.argsort()].chunk(2)])

    for tree in trainer.network.trees:
        blocks = _classes_from_the_left(tree)
        leaves = torch.empty_like(tree.leaves)
        leaves[ordered(torch.arange(len(means)))] = tree.leaves[blocks]
        _start_from(tree, leaves)


def scattered_leaves(trainer: Trainer, features: Tensor, labels: Tensor) -> None:
    """Spread each class's leaves over the tree, so that the lowest splits have a target too."""
    for tree in trainer.network.trees:
        _start_from(tree, tree.leaves[:, torch.randperm(tree.leaves.shape[1])])


def rate_by_level(trainer: Trainer, features: Tensor, labels: Tensor) -> None:
    """A split sees half as many images as its parent, so give it √2 times the rate."""
    nodes = torch.arange(1, 2**trainer.config.forest.depth, device=trainer.ranks.device)
    factor, update = 2 ** (nodes.log2().floor() / 2), trainer.optimizer.step

    def scaled_update(rate: float) -> None:
        for parameter in (each for tree in trainer.network.trees for each in tree.parameters()):
            if parameter.grad is not None:
                parameter.grad.view(len(factor), -1).mul_(factor[:, None])
        update(rate)

    trainer.optimizer.step = scaled_update  # type: ignore[method-assign]


def _classes_from_the_left(tree: Tree) -> Tensor:
    depth = tree.leaves.shape[1].bit_length() - 1
    leaf = torch.arange(2**depth, device=tree.leaves.device)
    position = sum((leaf >> level & 1) << (depth - 1 - level) for level in range(depth))
    return (tree.leaves * position).sum(1).div(tree.leaves.sum(1)).argsort()


def _start_from(tree: Tree, leaves: Tensor) -> None:
    if (counts := tree.running_counts) is not None:
        counts.copy_(leaves * (counts.sum() / leaves.sum()))
    tree.leaves.copy_(leaves)


IDEAS: dict[str, Callable[[Trainer, Tensor, Tensor], None]] = {
    idea.__name__: idea for idea in (similar_blocks, scattered_leaves, rate_by_level)
}
