"""How images flow through the trees: the splits' outputs, and the mass that reaches each leaf."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dndfnet.forest.tree import Tree
from dndfnet.runtime.ranks import Ranks

SPLIT_BINS = 20


class TreeUse:
    """A `Watcher` for a pass over some images."""

    def __init__(self, trees: Sequence[Tree], device: torch.device) -> None:
        self._split_counts = torch.zeros(SPLIT_BINS, dtype=torch.float64, device=device)
        self._leaf_mass = {
            tree: self._split_counts.new_zeros(tree.leaves.shape[1]) for tree in trees
        }

    def __call__(self, tree: Tree, logits: Tensor, mu: Tensor) -> None:
        self._split_counts += torch.histc(logits.sigmoid(), SPLIT_BINS, 0, 1)
        self._leaf_mass[tree] += mu.sum(0).nan_to_num()

    def sum_over(self, ranks: Ranks) -> None:
        ranks.sum_([self._split_counts, *self._leaf_mass.values()])

    def split_histogram(self) -> list[float]:
        """The share of all outputs d_n in each bin from 0 to 1, as in the paper's figure 3."""
        return (self._split_counts / self._split_counts.sum().clamp_min(1)).tolist()

    def leaves_in_use(self, tree: Tree, share: float = 0.99) -> int:
        """The fewest leaves that together take `share` of the images' mass."""
        cumulative = self._leaf_mass[tree].sort(descending=True).values.cumsum(0)
        return int((cumulative < share * cumulative[-1]).sum()) + 1
