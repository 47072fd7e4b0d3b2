"""One tree in float64, written as the paper writes it. The tests hold every fast path to this.

`f` is [samples, nodes], `pi` is [leaves, classes] and `y` is [samples].
"""

import torch
from torch import Tensor


def paths(depth: int) -> tuple[Tensor, Tensor]:
    """For each leaf and level, the split node on the way to the leaf and whether to turn right."""
    leaf = torch.arange(2**depth)[:, None]
    width = 2 ** torch.arange(depth)
    return width - 1 + leaf % width, leaf // width % 2 == 1


def levels(depth: int) -> Tensor:
    """The level of each split node. The root's is 0."""
    return torch.cat([torch.full((2**level,), level) for level in range(depth)]).double()


def routing(f: Tensor) -> Tensor:
    """μ_ℓ: the product of d_n, or of 1 − d_n on a right turn, along the path to leaf ℓ."""
    node, right = paths(f.shape[1].bit_length())
    f = f.double()[:, node]
    return torch.where(right, torch.sigmoid(-f), torch.sigmoid(f)).prod(-1)


def leaf_by_likelier_turns(f: Tensor) -> Tensor:
    """The leaf that each sample reaches if it turns right wherever d_n is below one half."""
    node, right = paths(f.shape[1].bit_length())
    return ((f[:, node] < 0) == right).all(-1).int().argmax(1)


def prediction(f: Tensor, pi: Tensor) -> Tensor:
    """P(y | x) = Σ_ℓ μ_ℓ π_ℓy."""
    return routing(f) @ pi.double()


def loss(f: Tensor, pi: Tensor, y: Tensor) -> Tensor:
    """−log P(y | x) of each sample."""
    return -prediction(f, pi)[torch.arange(len(y)), y].log()


def responsibilities(f: Tensor, pi: Tensor, y: Tensor) -> Tensor:
    """ξ_ℓ = μ_ℓ π_ℓy / P(y | x)."""
    joint = routing(f) * pi.double()[:, y].T
    return joint / joint.sum(1, keepdim=True)


def split_gradient(f: Tensor, pi: Tensor, y: Tensor) -> Tensor:
    """∂L/∂f_n = d_n A_right − (1 − d_n) A_left, where A sums ξ over the leaves on that side."""
    node, right = paths(f.shape[1].bit_length())
    f = f.double()
    xi = responsibilities(f, pi, y)[:, :, None]
    a_right = torch.zeros_like(f).index_add(1, node.flatten(), (xi * right).flatten(1))
    a_left = torch.zeros_like(f).index_add(1, node.flatten(), (xi * ~right).flatten(1))
    return torch.sigmoid(f) * a_right - torch.sigmoid(-f) * a_left


def leaf_update(f: Tensor, pi: Tensor, y: Tensor) -> Tensor:
    """Eq. 12: π_ℓy ∝ the sum of ξ_ℓ over the samples of class y."""
    is_class = torch.nn.functional.one_hot(y, pi.shape[1]).double()
    counts = responsibilities(f, pi, y).T @ is_class
    return counts / counts.sum(1, keepdim=True)
