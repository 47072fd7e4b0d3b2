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
        # The upper edge of each bin as a logit, which spares a sigmoid for every output.
        self._edges = torch.linspace(0, 1, SPLIT_BINS + 1, device=device)[1:].logit()
        self._below = torch.zeros(SPLIT_BINS, dtype=torch.float64, device=device)
        self._leaf_mass = {tree: self._below.new_zeros(tree.leaves.shape[1]) for tree in trees}

    def __call__(self, tree: Tree, logits: Tensor, mu: Tensor) -> None:
        self._below += tree.kernels.count_below(logits, self._edges)
        self._leaf_mass[tree] += mu.sum(0).nan_to_num()

    def sum_over(self, ranks: Ranks) -> None:
        ranks.sum_([self._below, *self._leaf_mass.values()])

    def split_histogram(self) -> list[float]:
        """The share of all outputs d_n in each bin from 0 to 1, as in the paper's figure 3."""
        counts = self._below.diff(prepend=self._below.new_zeros(1))
        return (counts / counts.sum().clamp_min(1)).tolist()

    def leaves_in_use(self, tree: Tree, share: float = 0.99) -> int:
        """The fewest leaves that together take `share` of the images' mass."""
        cumulative = self._leaf_mass[tree].sort(descending=True).values.cumsum(0)
        return int((cumulative < share * cumulative[-1]).sum()) + 1
