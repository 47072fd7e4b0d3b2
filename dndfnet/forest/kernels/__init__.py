"""The inner loops of a tree, in plain torch, fused for a CPU, and fused for a GPU.

Nodes are stored level by level, so the level of `width` nodes starts at `width - 1`. The children
of slot j are slots j (left) and j + width (right) of the next level. That keeps every loop
contiguous, and it means that leaf ℓ turns right at level k when bit k of ℓ is set.

`leaves` and `counts` are class-major, [classes, leaves], because a loss reads only one class.
Logits may be in half precision; the arithmetic is float32 all the same. On a GPU they may have a
spare last column of zeros, which makes their width a power of two, and whose gradient is zero.
"""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

# Probabilities below this count as zero. The product of two that remain is still a normal
# float32, so no denormal ever slows a CPU down.
NEGLIGIBLE = 1e-18
# Where temporaries would be as large as the data, about this many elements are taken at a time.
BLOCK_ELEMENTS = 1 << 23


class NodeMeans(NamedTuple):
    """The mean distribution of the leaves under each node, level by level, as sparse rows."""

    least: np.ndarray  # [nodes]: what every class gets
    starts: np.ndarray  # [nodes + 1]: where each node's entries begin
    classes: np.ndarray  # [entries]
    excess: np.ndarray  # [entries]: what that class gets besides


class Kernels(Protocol):
    def route(self, logits: Tensor) -> Tensor:
        """μ, [samples, leaves], from the splits' logits f, [samples, nodes]."""

    def walk(
        self, logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each sample's loss, [samples], and its ∂L/∂f, [samples, nodes].

        Args:
            logits: f, [samples, nodes]. The gradient may overwrite it.
            labels: The true classes, [samples], as int64.
            leaves: π, [classes, leaves].
            counts: If given, like `leaves` in shape. Each sample's ξ is added to its class's row.
        """

    def add_counts(self, mu: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor) -> None:
        """Add each sample's ξ to its class's row of `counts`, given μ, [samples, leaves]."""

    def count_below(self, logits: Tensor, edges: Tensor) -> Tensor:
        """How many logits of [samples, nodes] lie below each edge."""

    def expand(self, weight: Tensor, mask: Tensor, in_features: int, spare_rows: int = 0) -> Tensor:
        """The dense matrix of the splits, [nodes + spare_rows, in_features].

        Args:
            weight: [nodes, split inputs], in the order of the inputs that they belong to.
            mask: [nodes, bytes], with a bit set for each of those inputs, lowest bit first.
            in_features: How many columns to give.
            spare_rows: How many rows of zeros to add.
        """

    def gather(self, dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
        """The inverse of `expand`: [nodes, split_inputs], from [nodes, in_features]."""
