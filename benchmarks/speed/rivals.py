"""Other ways to get a tree's loss and gradients. The tests check that they give the same."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of logits, labels and class-major leaves


def _routing(logits: Tensor) -> Tensor:
    d, mu = logits.float().sigmoid(), logits.new_ones(len(logits), 1, dtype=torch.float32)
    for level in d.split([2**k for k in range(logits.shape[1].bit_length())], dim=1):
        mu = torch.cat([mu * level, mu * (1 - level)], dim=1)
    return mu


def textbook(logits: Tensor, labels: Tensor, leaves: Tensor) -> Tensor:
    """μ level by level, times all of π."""
    return torch.nn.functional.nll_loss((_routing(logits) @ leaves.T).log(), labels)


def bottom_up(logits: Tensor, labels: Tensor, leaves: Tensor) -> Tensor:
    """From one row of π, and without μ: a node's P(y | x) is its children's, blended by d.

    Compiled, this is faster than μ times that row.
    """
    below = leaves[labels]
    levels = logits.split([2**k for k in range(logits.shape[1].bit_length())], dim=1)
    for level in reversed(levels):
        left, right = below.chunk(2, dim=1)
        below = torch.lerp(right, left, level.float().sigmoid())
    return -below.log().mean()
