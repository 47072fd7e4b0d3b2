"""A trained forest that evaluates only the splits on its likeliest paths."""

import copy
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from dndfnet.forest.checks import require_features, require_whole
from dndfnet.forest.kernels import BLOCK_ELEMENTS, NEGLIGIBLE
from dndfnet.forest.modes import is_traced
from dndfnet.forest.paths import Followed, follow
from dndfnet.forest.sparse_leaves import SparseLeaves
from dndfnet.forest.tree import Tree

# Up to this many, all trees go at once. Beyond it the samples occupy the threads, in less memory.
_FEW_SAMPLES = 32


class RoutedTree(nn.Module):
    def __init__(self, tree: Tree) -> None:
        super().__init__()
        shared = {id(tree.splits.transform): tree.splits.transform}  # or its owner would be copied
        self.splits = copy.deepcopy(tree.splits, shared).requires_grad_(False)
        self.leaves = SparseLeaves(tree.leaves)

    def forward(self, features: Tensor, paths: int) -> tuple[Tensor, Tensor]:
        """P(y | x), [samples, classes], and the mass that was dropped, [samples]."""
        if self.suits_the_cpu_kernel(features):
            return _follow_on_the_cpu([self], features, paths)[0]
        pi = self.leaves.dense()
        votes, dropped = [], []
        for block in self._blocks(features, paths):
            followed = self.follow(block, paths)
            with torch.autocast(pi.device.type, enabled=False):
                votes.append(followed.routing @ pi)
            dropped.append(followed.dropped)
        return torch.cat(votes), torch.cat(dropped)

    def suits_the_cpu_kernel(self, features: Tensor) -> bool:
        return self.splits.transform is None and self.splits.suits_the_cpu_kernels(features)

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


def _follow_on_the_cpu(
    trees: list[RoutedTree], features: Tensor, paths: int
) -> list[tuple[Tensor, Tensor]]:
    from dndfnet.forest.kernels import cpu_sparse

    packed = [(t.splits.inputs(features), *t.splits.packed, t.leaves.node_means) for t in trees]
    return cpu_sparse.follow(packed, paths, trees[0].leaves.classes)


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
        votes = self._votes(features)
        total, dropped = next(votes)
        for vote, lost in votes:
            total, dropped = total + vote, dropped + lost
        result = (total / len(self.trees)).clamp_min(NEGLIGIBLE).log()
        return (result, dropped / len(self.trees)) if return_dropped else result

    def _votes(self, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        trees = cast(list[RoutedTree], list(self.trees))
        if trees[0].suits_the_cpu_kernel(features) and len(features) <= _FEW_SAMPLES:
            return iter(_follow_on_the_cpu(trees, features, self.paths))
        return (tree(features, self.paths) for tree in trees)

    def extra_repr(self) -> str:
        return f"paths={self.paths}"
