"""Leaf distributions π, stored class-major as [classes, leaves]."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from dndfnet.forest.by_class import to_device_of
from dndfnet.forest.kernels import NEGLIGIBLE, plain

CLASS_BLOCK_CONFIDENCE = 0.98


class WideBuffers(nn.Module):
    """`.half()` would round small probabilities to zero, so its buffers stay in float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wide = {id(buffer) for buffer in self.buffers(recurse=False) if buffer.is_floating_point()}

        def sparing(tensor: Tensor) -> Tensor:
            if id(tensor) in wide:
                converted = fn(tensor[:0])
                if converted.element_size() < 4:
                    return tensor.to(converted.device, torch.float32)
            return fn(tensor)

        return super()._apply(sparing, recurse)


def uniform_leaves(classes: int, depth: int) -> Tensor:
    return torch.full((classes, 2**depth), 1 / classes, dtype=torch.float32)


def class_block_leaves(classes: int, depth: int) -> Tensor:
    """Gives each class, in random order, a run of neighbouring leaves as a target for the splits.

    With fewer leaves than classes, each leaf gets a run of classes instead.
    """
    leaves = 2**depth
    slots = max(classes, leaves)
    slot = torch.arange(slots)
    from_left = slot * leaves // slots
    # A leaf's number is its position from the left with the bits reversed.
    leaf = sum((from_left >> level & 1) << (depth - 1 - level) for level in range(depth))
    owned = torch.zeros(classes, leaves, dtype=torch.float32)
    owned[torch.randperm(classes)[slot * classes // slots], leaf] = 1
    owned *= CLASS_BLOCK_CONFIDENCE / owned.sum(0)
    return owned.add_((1 - CLASS_BLOCK_CONFIDENCE) / classes)


def softmax_leaves(logits: Tensor) -> Tensor:
    """π from its logits, never in less than float32."""
    return plain.flush(logits.softmax(0, dtype=torch.promote_types(logits.dtype, torch.float32)))


def divide_by_mass(counts: Tensor, mass: Tensor) -> Tensor:
    """The division of eq. 12, in place. A leaf without mass stays all zero."""
    return torch.threshold_(counts.div_(mass.masked_fill(mass == 0, 1)), NEGLIGIBLE, 0.0)


def store(leaves: Tensor, counts: Tensor, mass: Tensor, floor: float, classes: int) -> None:
    """Sets `leaves` to counts / mass, mixed with a share `floor` of the uniform distribution.

    The update multiplies, so without a floor a class absent from one fit could never come back.
    A leaf that nothing reached keeps what it had. It all happens in place, as π is large.
    """
    reached = (mass != 0).to(leaves.dtype)
    torch.addcmul(reached * (floor / classes), leaves, 1 - reached, out=leaves)
    leaves.addcmul_(counts, (1 - floor) / mass.masked_fill(mass == 0, 1))
    if floor / classes <= NEGLIGIBLE:
        torch.threshold_(leaves, NEGLIGIBLE, 0.0)


def mean_entropy_bits(leaves: Tensor, sample: int = 1024) -> Tensor:
    """Mean entropy over a fixed random sample of the leaves, as in the paper's figure 4."""
    chosen = torch.randperm(leaves.shape[1], generator=torch.Generator().manual_seed(0))[:sample]
    pi = leaves.index_select(1, to_device_of(leaves, chosen))
    return torch.special.entr(pi).sum(0).mean() / torch.log(torch.tensor(2.0))
