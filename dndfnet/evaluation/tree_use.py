"""How images flow through the trees: the splits' outputs, and the mass that reaches each leaf."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dndfnet.forest.tree import Tree
from dndfnet.runtime.distributed import Ranks

SPLIT_BINS = 20


class TreeUse:
    """A `Watcher` for a pass over some images."""

    def __init__(self, trees: Sequence[Tree], device: torch.device) -> None:
        # The upper edge of each bin as a logit, which spares a sigmoid for every output.
        self._edges = torch.linspace(0, 1, SPLIT_BINS + 1, device=device)[1:].logit()
        # Of each tree, [levels, bins]: how many split outputs lie below each edge.
        self._below = {
            tree: torch.zeros(tree.depth, SPLIT_BINS, dtype=torch.float64, device=device)
            for tree in trees
        }
        self._leaf_mass = {tree: self._below[tree].new_zeros(2**tree.depth) for tree in trees}

    def __call__(self, tree: Tree, logits: Tensor, mu: Tensor) -> None:
        levels = logits.split([2**level for level in range(tree.depth)], dim=1)
        counts = [tree.kernels.count_below(level.contiguous(), self._edges) for level in levels]
        self._below[tree] += torch.stack(counts)
        self._leaf_mass[tree] += mu.sum(0).nan_to_num()

    def sum_over(self, ranks: Ranks) -> None:
        """Ends the pass. The sums go to the host, where reading them costs no further wait."""
        ranks.sum_([*self._below.values(), *self._leaf_mass.values()])
        self._below = _on_the_host(self._below)
        self._leaf_mass = _on_the_host(self._leaf_mass)

    def split_histogram(self) -> list[float]:
        """The share of all outputs d_n in each bin from 0 to 1, as in the paper's figure 3."""
        return _shares(torch.cat(list(self._below.values())).sum(0)).tolist()

    def leaves_in_use(self, tree: Tree) -> int:
        return _in_use(self._leaf_mass[tree])

    def by_level(self, trees: Sequence[Tree]) -> dict[str, list[float]]:
        """The mean over some trees, from the root down.

        "crisp" is the share of a level's outputs below 0.05 or above 0.95. "in_use" counts the
        nodes just below the level, so its last entry counts leaves.
        """
        shares = _shares(torch.stack([self._below[tree] for tree in trees]).sum(0))
        # Leaves whose numbers agree in their lowest bits lie under the same node.
        in_use = [
            [_in_use(self._leaf_mass[tree].view(-1, 2 << level).sum(0)) for tree in trees]
            for level in range(trees[0].depth)
        ]
        return {
            "crisp": [round(share, 6) for share in (shares[:, 0] + shares[:, -1]).tolist()],
            "in_use": [round(sum(counts) / len(trees), 1) for counts in in_use],
        }


def _on_the_host(by_tree: dict[Tree, Tensor]) -> dict[Tree, Tensor]:
    """Copies them all at once. A network's trees are of one depth."""
    if not by_tree:
        return {}
    return dict(zip(by_tree, torch.stack(list(by_tree.values())).cpu(), strict=True))


def _shares(below: Tensor) -> Tensor:
    counts = below.diff(prepend=torch.zeros_like(below[..., :1]))
    return counts / counts.sum(-1, keepdim=True).clamp_min(1)


def _in_use(mass: Tensor) -> int:
    """The fewest nodes that together take 99% of the images' mass."""
    cumulative = mass.sort(descending=True).values.cumsum(0)
    return int((cumulative < 0.99 * cumulative[-1]).sum()) + 1
