"""Following only a tree's likeliest paths, in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dndfnet.forest.kernels.plain import flush


class Followed(NamedTuple):
    leaves: Tensor  # [samples, reached]: both children of each split that was reached last
    mass: Tensor  # their μ, which is exact
    dropped: Tensor  # [samples]: the rest of the mass
    routing: Tensor  # [samples, all leaves]: μ, with a dropped node's mass shared among its leaves


def follow(logits_at: Callable[[Tensor], Tensor], root: Tensor, depth: int, paths: int) -> Followed:
    """Evaluate the `paths` likeliest splits of each level.

    Args:
        logits_at: Gives f for node numbers of [samples, nodes].
        root: Ones of [samples, 1], on the device and in the precision of the result.
    """
    mass, slots = root, torch.zeros_like(root, dtype=torch.int64)
    shared, dropped = torch.zeros_like(root), torch.zeros_like(root[:, 0])
    for level in range(depth):
        width = 2**level
        if slots.shape[1] > paths:
            mass, order = mass.topk(slots.shape[1])
            slots = slots.gather(1, order)
            shared = shared.scatter(1, slots[:, paths:], mass[:, paths:])
            dropped = dropped + mass[:, paths:].sum(1)
            slots, mass = slots[:, :paths], mass[:, :paths]
        f = logits_at(width - 1 + slots).to(root.dtype)
        slots = torch.cat([slots, slots + width], dim=1)
        mass = flush(torch.cat([mass * f.sigmoid(), mass * (-f).sigmoid()], dim=1))
        shared = torch.cat([shared / 2] * 2, dim=1)
    return Followed(slots, mass, dropped, flush(shared.scatter(1, slots, mass)))


def nodes_above(leaves: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The splits on the way to each leaf, and whether the way turns right there: [..., depth]."""
    widths = 2 ** torch.arange(depth, device=leaves.device)
    return widths - 1 + leaves[..., None] % widths, leaves[..., None] & widths > 0
