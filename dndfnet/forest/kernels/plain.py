"""The kernels in plain torch, for any device. `route` can also be differentiated."""

import torch
from torch import Tensor
from torch.nn.functional import threshold

from dndfnet.forest.kernels import NEGLIGIBLE


def _flush(probability: Tensor) -> Tensor:
    return threshold(probability, NEGLIGIBLE, 0.0)


def _decisions(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # A second sigmoid, because 1 − d rounds to zero in float32 from a logit of 17.
    return _flush(torch.sigmoid(logits)), _flush(torch.sigmoid(-logits))


def _descend(left: Tensor, right: Tensor) -> Tensor:
    mu = left.new_ones(len(left), 1)
    while (width := mu.shape[1]) <= left.shape[1]:
        level = slice(width - 1, 2 * width - 1)
        mu = _flush(torch.cat([mu * left[:, level], mu * right[:, level]], dim=1))
    return mu


def _responsibilities(mu: Tensor, labels: Tensor, leaves: Tensor) -> tuple[Tensor, Tensor]:
    joint = leaves.index_select(0, labels).mul_(mu)
    probability = joint.sum(1, keepdim=True).clamp_min(NEGLIGIBLE)
    return _flush(joint.div_(probability)), probability[:, 0]


def route(logits: Tensor) -> Tensor:
    return _descend(*_decisions(logits))


def walk(
    logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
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
    counts.index_add_(0, labels, _responsibilities(mu, labels, leaves)[0])


def count_below(logits: Tensor, edges: Tensor) -> Tensor:
    bins = torch.bucketize(logits.to(edges.dtype), edges, out_int32=True, right=True)
    return bins.flatten().bincount(minlength=len(edges))[: len(edges)].cumsum(0)


def _unpack(mask: Tensor, in_features: int) -> Tensor:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask[:, :, None] & bits).flatten(1)[:, :in_features].bool()


def expand(weight: Tensor, mask: Tensor, in_features: int) -> Tensor:
    dense = weight.new_zeros(len(weight), in_features)
    return dense.masked_scatter(_unpack(mask, in_features), weight)


def gather(dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
    # Indexing by the mask would make the host wait to learn the result's size.
    chosen = torch.nonzero_static(
        _unpack(mask, dense.shape[1]).flatten(), size=len(dense) * split_inputs
    )
    return dense.flatten()[chosen[:, 0]].view(len(dense), split_inputs)
