"""The likeliest paths of a sample through one tree."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dndfnet.forest.paths import nodes_above
from dndfnet.forest.routed import RoutedTree
from dndfnet.forest.tree import Tree


@dataclass(frozen=True)
class TreePath:
    """The way from the root to one leaf."""

    leaf: int
    probability: float  # μ, the product of the turns' probabilities
    turns: list[tuple[str, float]]  # "left" or "right", with its probability
    distribution: Tensor  # the leaf's π, [classes]


@torch.no_grad()
def likeliest_paths(
    tree: Tree | RoutedTree, features: Tensor, count: int, paths: int | None = None
) -> list[list[TreePath]]:
    """Up to `count` for each sample, likeliest first. A routed tree follows `paths` of them."""
    if isinstance(tree, RoutedTree):
        assert paths
        reached, mass, *_ = tree.follow(features, paths)
        pi = tree.leaves.dense()
    else:
        mass, pi = torch.cat(list(tree.routing_blocks(features))), tree.leaves.T
        reached = torch.arange(len(pi), device=pi.device).expand_as(mass)
    mass, order = mass.topk(min(count, mass.shape[1]))
    leaves = reached.gather(1, order)
    nodes, right = nodes_above(leaves, tree.splits.depth)
    f = tree.splits.at(features, nodes.flatten(1)).view_as(nodes)
    shares = torch.where(right, -f, f).float().sigmoid()

    def path(sample: int, rank: int) -> TreePath:
        sides = ("right" if turn else "left" for turn in right[sample, rank].tolist())
        turns = list(zip(sides, shares[sample, rank].tolist(), strict=True))
        leaf = int(leaves[sample, rank])
        return TreePath(leaf, float(mass[sample, rank]), turns, pi[leaf].clone())

    return [[path(i, rank) for rank in range(leaves.shape[1])] for i in range(len(leaves))]
