"""A trained forest that evaluates only the splits on its likeliest paths."""

import copy
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from dndfnet.forest.checks import require_features, require_whole
from dndfnet.forest.kernels import BLOCK_ELEMENTS, NEGLIGIBLE
from dndfnet.forest.modes import is_traced
from dndfnet.forest.paths import Followed, follow
from dndfnet.forest.sparse_leaves import SparseLeaves
from dndfnet.forest.tree import Tree


class RoutedTree(nn.Module):
    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.splits = copy.deepcopy(tree.splits).requires_grad_(False)
        self.leaves = SparseLeaves(tree.leaves)

    def forward(self, features: Tensor, paths: int) -> tuple[Tensor, Tensor]:
        """P(y | x), [samples, classes], and the mass that was dropped, [samples]."""
        if self.splits.suits_the_cpu_kernels(features):
            from dndfnet.forest.kernels import cpu_sparse

            splits, leaves = self.splits, self.leaves
            return cpu_sparse.follow(
                splits.inputs(features), *splits.packed, paths, leaves.node_means, leaves.classes
            )
        pi, votes, dropped = self.leaves.dense(), [], []
        for block in self._blocks(features, paths):
            followed = self.follow(block, paths)
            with torch.autocast(pi.device.type, enabled=False):
                votes.append(followed.routing @ pi)
            dropped.append(followed.dropped)
        return torch.cat(votes), torch.cat(dropped)

    def follow(self, features: Tensor, paths: int) -> Followed:
        root = torch.ones_like(features[:, :1], dtype=self.leaves.least.dtype)
        splits = self.splits
        return follow(lambda nodes: splits.at(features, nodes), root, splits.depth, paths)

    def _blocks(self, features: Tensor, paths: int) -> Iterable[Tensor]:
        if is_traced():  # blocks would fix the batch size
            return [features]
        leaves = len(self.leaves.least)
        largest = max(leaves, min(paths, leaves) * features.shape[1])
        return features.split(max(1, BLOCK_ELEMENTS // largest))


class RoutedForest(nn.Module):
    """What `Forest.routed` gives.

    At each level of a tree only the `paths` likeliest nodes go on. A node that is dropped votes
    with its mass and the mean distribution of the leaves under it. The true vote of that mass is
    some other distribution, so no probability is wrong by more than the mass that was dropped.

    Attributes:
        paths: How many nodes go on. It may be changed at any time.
    """

    def __init__(self, trees: Iterable[Tree], paths: int) -> None:
        super().__init__()
        require_whole("paths", paths, 1)
        self.paths = paths
        self.trees = nn.ModuleList(map(RoutedTree, trees))
        self.in_features = cast(RoutedTree, self.trees[0]).splits.in_features
        self.eval()

    def forward(
        self, features: Tensor, return_dropped: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Log-probabilities, [batch, classes], and on request the dropped mass, [batch]."""
        require_features(features, self.in_features)
        require_whole("paths", self.paths, 1)
        total, dropped = self.trees[0](features, self.paths)
        for tree in list(self.trees)[1:]:
            vote, lost = tree(features, self.paths)
            total, dropped = total + vote, dropped + lost
        result = (total / len(self.trees)).clamp_min(NEGLIGIBLE).log()
        return (result, dropped / len(self.trees)) if return_dropped else result

    def extra_repr(self) -> str:
        return f"paths={self.paths}"
