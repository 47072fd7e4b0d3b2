"""The inner loops of a tree, as a plain torch version and a fused CPU version.

Nodes are stored level by level, so the level of `width` nodes starts at `width - 1`. The children
of slot j are slots j (left) and j + width (right) of the next level. That keeps every loop
contiguous, and it means that leaf ℓ turns right at level k when bit k of ℓ is set.

`leaves` and `counts` are class-major, [classes, leaves], because a loss reads only one class.
"""

from typing import Protocol

import torch
from torch import Tensor

# Probabilities below this count as zero. The product of two that remain is still a normal
# float32, so no denormal ever slows a CPU down.
NEGLIGIBLE = 1e-18


class Kernels(Protocol):
    def route(self, logits: Tensor) -> Tensor:
        """μ, [samples, leaves], from the splits' logits f, [samples, nodes]."""

    def walk(self, logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None) -> Tensor:
        """Return each sample's loss, overwrite `logits` with ∂L/∂f, and add ξ to `counts`."""

    def add_counts(self, mu: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor) -> None:
        """Add each sample's ξ to its class's row of `counts`."""

    def expand(self, weight: Tensor, mask: Tensor, in_features: int) -> Tensor:
        """Spread each node's weights over the inputs that its row of `mask` has a bit set for."""

    def gather(self, dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
        """The inverse of `expand`."""


def kernels_for(tensor: Tensor, kernel: str) -> Kernels:
    if kernel == "auto" and tensor.device.type == "cpu" and tensor.dtype == torch.float32:
        from dndfnet.forest.kernels import fused

        return fused
    from dndfnet.forest.kernels import plain

    return plain
