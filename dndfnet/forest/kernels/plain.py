"""The kernels in plain torch, for any device. `route` and `loss` can also be differentiated."""

import torch
from torch import Tensor
from torch.nn.functional import threshold

from dndfnet.forest.kernels import BLOCK_ELEMENTS, NEGLIGIBLE


def _blocks(rows: int, width: int) -> list[slice]:
    size = max(1, BLOCK_ELEMENTS // width)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def flush(probability: Tensor) -> Tensor:
    return threshold(probability, NEGLIGIBLE, 0.0)


def _decisions(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # A second sigmoid, because 1 − d rounds to zero in float32 from a logit of 17.
    return flush(torch.sigmoid(logits)), flush(torch.sigmoid(-logits))


def _descend(left: Tensor, right: Tensor) -> Tensor:
    mu = torch.ones_like(left[:, :1])
    while 2 * (width := mu.shape[1]) - 1 <= left.shape[1]:
        level = slice(width - 1, 2 * width - 1)
        mu = flush(torch.cat([mu * left[:, level], mu * right[:, level]], dim=1))
    return mu


def _responsibilities(mu: Tensor, labels: Tensor, leaves: Tensor) -> tuple[Tensor, Tensor]:
    joint = leaves.index_select(0, labels).mul_(mu)
    probability = joint.sum(1, keepdim=True).clamp_min(NEGLIGIBLE)
    return flush(joint.div_(probability)), probability[:, 0]


def route(logits: Tensor) -> Tensor:
    return _descend(*_decisions(logits))


def loss(logits: Tensor, labels: Tensor, leaves: Tensor) -> Tensor:
    """The mean of `walk`'s losses, for torch to differentiate in any way."""
    joint = route(logits.to(leaves.dtype)) * leaves.index_select(0, labels)
    return -joint.sum(1).clamp_min(NEGLIGIBLE).log().mean()


def walk(
    logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The loss is L = −log P, with P = Σ_ℓ μ_ℓ π_ℓy.

    Under node n, each μ_ℓ has a factor d_n = σ(f_n) on the left, or 1 − d_n on the right. Since
    σ′ = d (1 − d), ∂μ_ℓ/∂f_n is (1 − d_n) μ_ℓ on the left and −d_n μ_ℓ on the right. With
    ξ_ℓ = μ_ℓ π_ℓy / P, and A the sum of ξ over the leaves on one side,

        ∂L/∂f_n = −Σ_ℓ (π_ℓy / P) ∂μ_ℓ/∂f_n = d_n A_right − (1 − d_n) A_left.

    A node's own sum is A_left + A_right, so one pass from the leaves up gives every gradient.
    """
    left, right = _decisions(logits)
    below, probability = _responsibilities(_descend(left, right), labels, leaves)
    if counts is not None:
        counts.index_add_(0, labels, below)
    while width := below.shape[1] // 2:
        level = slice(width - 1, 2 * width - 1)
        below_left, below_right = below[:, :width], below[:, width:]
        gradient = left[:, level] * below_right - right[:, level] * below_left
        logits[:, level] = torch.hardshrink(gradient, NEGLIGIBLE)
        below = below_left + below_right
    return -probability.log(), logits


def add_counts(mu: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor) -> None:
    for block in _blocks(*mu.shape):
        counts.index_add_(0, labels[block], _responsibilities(mu[block], labels[block], leaves)[0])


def count_below(logits: Tensor, edges: Tensor) -> Tensor:
    bins = torch.bucketize(logits.to(edges.dtype), edges, right=True)
    # bincount would make the host wait for a GPU. Each node has its own bins, so that the GPU's
    # threads seldom add to the same one.
    counts = bins.new_zeros(len(edges) + 1, bins.shape[1])
    counts.scatter_add_(0, bins, bins.new_ones(1, 1).expand_as(bins))
    return counts[:-1].sum(1).cumsum(0)


def pack(chosen: Tensor) -> Tensor:
    """From rows of booleans to one bit each, lowest bit first."""
    bits = 1 << torch.arange(8, dtype=torch.uint8)
    return (chosen.view(len(chosen), -1, 8) * bits).sum(2, dtype=torch.uint8)


def _unpack(mask: Tensor, in_features: int) -> Tensor:
    bits = (2 ** torch.arange(8, device=mask.device)).to(torch.uint8)
    return (mask[..., None] & bits).flatten(-2)[..., :in_features].bool()


def spread(weight: Tensor, mask: Tensor, in_features: int) -> Tensor:
    """`expand` for any leading dimensions, in operations that ONNX has. It takes more memory."""
    chosen = _unpack(mask, in_features)
    places = (chosen.long().cumsum(-1) - 1).clamp_min(0)
    return weight.gather(-1, places) * chosen


def expand(weight: Tensor, mask: Tensor, in_features: int, spare_rows: int = 0) -> Tensor:
    dense = weight.new_zeros(len(weight) + spare_rows, in_features)
    # On a GPU the scatter takes a prefix sum of 8 bytes an element. Autograd would copy each block.
    blocks = [slice(len(weight))] if weight.requires_grad else _blocks(len(weight), 2 * in_features)
    for rows in blocks:
        dense[rows].masked_scatter_(_unpack(mask[rows], in_features), weight[rows])
    return dense


def gather(dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
    weight = dense.new_empty(len(dense), split_inputs)
    for rows in _blocks(len(dense), 2 * dense.shape[1]):
        # Indexing by the mask would make the host wait to learn the result's size.
        bits = _unpack(mask[rows], dense.shape[1]).flatten()
        chosen = torch.nonzero_static(bits, size=weight[rows].numel())
        weight[rows] = dense[rows].flatten()[chosen[:, 0]].view(-1, split_inputs)
    return weight
