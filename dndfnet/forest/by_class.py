"""A tree's routing, loss and gradient over only the nodes that each class needs.

Let π_ℓy = least_y + excess_ℓy. Since Σ_ℓ μ_ℓ = 1,

    P(y | x) = least_y + Σ μ_ℓ excess_ℓy, over the leaves that have an excess of class y.

So a sample needs only the paths to those leaves, however soft the splits are. Samples of one class
share them, which makes their logits one small matrix product. Many classes go in one batched call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, logsigmoid

from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.forest.paths import nodes_above

# What decides between this and the dense kernels. It changes only the speed.
_SAMPLES_A_FETCH = 32  # fetching a node's weights costs as much as using them on this many samples
_SLOWER_A_NODE = 3
_LEAST_DENSE_LOGITS = 1 << 21  # fewer take no longer than finding the support

_LOG_NEGLIGIBLE = math.log(NEGLIGIBLE) - 1


def elements_a_block(device: torch.device) -> int:
    """A block's temporaries should stay in a CPU's cache, and keep a GPU busy."""
    return 1 << 21 if device.type == "cpu" else 1 << 25


def pays(nodes: np.ndarray, samples: np.ndarray, leaves: int) -> bool:
    """Whether it beats the dense kernels, given each class's numbers of nodes and samples."""
    dense_cost, cost = (
        samples.sum() * leaves,
        nodes.astype(np.int64) @ (samples + _SAMPLES_A_FETCH * (samples > 0)),
    )
    is_large = samples.sum() >= len(samples) and dense_cost >= _LEAST_DENSE_LOGITS
    return bool(is_large and cost * _SLOWER_A_NODE <= dense_cost)


class Block(NamedTuple):
    """Some classes, one a row. A short row repeats its last element."""

    samples: Tensor  # [classes, samples]
    nodes: Tensor  # [classes, nodes]
    entries: Tensor  # [classes, leaves]: places in `Support.leaves`
    turns: Tensor  # [classes × leaves, depth]: each leaf's path, as rows of `log_decisions`
    repeats: Tensor  # [classes, leaves, samples]: whether the leaf or the sample is a repeat


@dataclass(frozen=True)
class Support:
    """The leaves that have an excess of each class, and the nodes above them, class after class."""

    depth: int
    least: Tensor  # [classes]
    classes: Tensor  # [entries]
    leaves: Tensor  # [entries]
    excess: Tensor  # [entries]
    nodes: Tensor
    starts: np.ndarray  # [2, classes + 1]: where each class begins in `leaves` and in `nodes`

    @classmethod
    def of(cls, pi: Tensor, labels: Tensor, least: float | None = None) -> "Support | None":
        """None if the dense kernels would be faster on these labels, which are on the host.

        `least` is by default each class's smallest probability, which leaves nothing out.
        """
        return cls.of_each([pi], labels, least)[0]

    @classmethod
    def of_each(
        cls, tables: Sequence[Tensor], labels: Tensor, least: float | None = None
    ) -> list["Support | None"]:
        """For trees of one shape. The host waits once, to learn how large all the supports are."""
        classes, width = tables[0].shape
        samples = np.bincount(labels.numpy(), minlength=classes)
        if not (classes and pays(np.zeros(classes), samples, width)):
            return [None] * len(tables)
        bases = [pi.amin(1) if least is None else pi.new_full((classes,), least) for pi in tables]
        masks = [_needed(pi, base) for pi, base in zip(tables, bases, strict=True)]
        counted = [mask.sum(1, dtype=torch.int32) for both in masks for mask in both]
        counts = torch.stack(counted).view(len(tables), 2, classes).cpu().numpy()
        found: list[Support | None] = []
        for pi, base, both, sizes in zip(tables, bases, masks, counts, strict=True):
            starts = np.pad(sizes.cumsum(1), ((0, 0), (1, 0)))
            if not (
                0 < starts[0, -1] * _SLOWER_A_NODE < pi.numel() and pays(sizes[1], samples, width)
            ):
                found.append(None)
                continue
            (owners, leaves), (_, nodes) = (
                _places(mask, size) for mask, size in zip(both, starts[:, -1].tolist(), strict=True)
            )
            excess, depth = pi[owners, leaves] - base[owners], width.bit_length() - 1
            found.append(cls(depth, base, owners, leaves, excess, nodes, starts))
        return found

    def blocks(self, labels: Tensor, inputs: int) -> Iterator[Block]:
        """Every sample whose class has a leaf, once. `labels` are on the host."""
        order = np.argsort(labels.numpy(), kind="stable")
        present, first, count = np.unique(
            labels.numpy()[order], return_index=True, return_counts=True
        )
        # A class of far more samples than the others takes several rows, to spare them padding.
        height = 2 * math.ceil(len(labels) / max(len(present), 1))
        needs = np.diff(self.starts[1])
        rows = [
            (label, start, min(start + height, begin + size))
            for label, begin, size in zip(present, first, count, strict=True)
            for start in range(begin, begin + size, height)
            if needs[label]
        ]
        rows.sort(key=lambda row: -needs[row[0]])
        room = elements_a_block(self.leaves.device)
        while rows:
            size = max(1, room // (needs[rows[0][0]] * (inputs + 4 * height)))
            classes, starts, stops = np.array(rows[:size]).T
            del rows[:size]
            places, is_repeat = _padded_ranges(starts, stops)
            yield self._block(classes, order[places], is_repeat)

    def _block(self, classes: np.ndarray, samples: np.ndarray, is_repeat: np.ndarray) -> Block:
        def sent(array: np.ndarray) -> Tensor:
            return to_device_of(self.leaves, torch.from_numpy(array))

        (entries, is_spare), (places, _) = (
            _padded_ranges(starts[classes], starts[classes + 1]) for starts in self.starts
        )
        nodes, on_device = self.nodes[sent(places)], sent(entries)
        above, is_right = nodes_above(self.leaves[on_device], self.depth)
        row = torch.arange(len(classes), device=nodes.device)[:, None] * nodes.shape[1]
        turns = torch.searchsorted(nodes, above.flatten(1)) + row
        turns = turns.view(-1, self.depth) + nodes.numel() * is_right.flatten(0, 1)
        repeats = sent(is_spare)[:, :, None] | sent(is_repeat)[:, None]
        return Block(sent(samples), nodes, on_device, turns, repeats)


def _needed(pi: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, the leaves that have an excess of it, and the nodes above those."""
    levels = [pi > least[:, None]]
    while half := levels[-1].shape[1] // 2:
        levels.append(levels[-1][:, :half] | levels[-1][:, half:])
    return levels[0], torch.cat(levels[:0:-1], dim=1)


def _places(mask: Tensor, count: int) -> tuple[Tensor, ...]:
    """The rows and columns that are set. NumPy finds them far sooner than torch on a CPU."""
    if not mask.is_cpu:
        return torch.nonzero_static(mask, size=count).unbind(1)
    return tuple(map(torch.from_numpy, np.divmod(np.flatnonzero(mask.numpy()), mask.shape[1])))


def log_decisions(block: Block, inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """log d and log (1 − d), [2, classes, nodes, samples], never in less than float32.

    `weights` are those of the block's nodes.
    """
    f = torch.bmm(weights, rows_of(inputs, block.samples).mT)
    f = f.to(torch.promote_types(bias.dtype, torch.float32)).add_(bias[block.nodes][:, :, None])
    # Far enough for the smaller side to be negligible, and near enough to make no denormal.
    left = logsigmoid(f.clamp_(_LOG_NEGLIGIBLE, -_LOG_NEGLIGIBLE))
    return torch.stack([left, left - f])


def routing(block: Block, decisions: Tensor) -> Tensor:
    """μ, [classes, leaves, samples], which is zero for repeats."""
    log_mu = embedding_bag(block.turns, decisions.flatten(0, 2), mode="sum")
    mu = torch.threshold_(log_mu.clamp_min_(_LOG_NEGLIGIBLE).exp_(), NEGLIGIBLE, 0.0)
    return mu.view(block.repeats.shape).masked_fill_(block.repeats, 0)


def walk(
    support: Support,
    inputs: Tensor,
    labels: Tensor,
    matrix: Tensor,
    bias: Tensor,
    for_inputs: Tensor | None = None,
) -> tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
    """Each sample's loss; and each block's samples, nodes and ∂L/∂f, [classes, nodes, samples].

    The gradient is that of `kernels.plain.walk`, with the excess in place of π in ξ.
    ∂L/∂inputs is added to `for_inputs` here, since fetching the nodes' weights is the main cost.
    """
    least = support.least[to_device_of(inputs, labels)]
    probability, gradients = least.clone(), []
    for block in support.blocks(labels, inputs.shape[1]):
        weights = rows_of(matrix, block.nodes)
        decisions = log_decisions(block, inputs, weights, bias)
        xi = routing(block, decisions).mul_(support.excess[block.entries][:, :, None])
        explained = xi.sum(1)
        probability.index_add_(0, block.samples.flatten(), explained.flatten())
        xi /= (explained + least[block.samples]).clamp_min_(NEGLIGIBLE)[:, None]
        below = _sums_by_turn(block, torch.threshold_(xi, NEGLIGIBLE, 0.0)).view_as(decisions)
        left, right = decisions.exp_()
        gradient = left.mul_(below[1]).addcmul_(right, below[0], value=-1)
        gradients.append(
            (block.samples, block.nodes, of_f := torch.hardshrink(gradient, NEGLIGIBLE))
        )
        if for_inputs is not None:
            with torch.autocast(inputs.device.type, enabled=False):
                of_block = torch.bmm(of_f.mT, weights.to(of_f.dtype))
            for_inputs.index_add_(0, block.samples.flatten(), of_block.flatten(0, 1))
    return -probability.clamp_min(NEGLIGIBLE).log(), gradients


def rows_of(matrix: Tensor, numbers: Tensor) -> Tensor:
    """matrix[numbers], several times faster on a CPU."""
    return matrix.index_select(0, numbers.flatten()).view(*numbers.shape, -1)


def to_device_of(other: Tensor, tensor: Tensor) -> Tensor:
    """Without making the host wait for a GPU."""
    if other.is_cuda and tensor.is_cpu:
        return tensor.pin_memory().to(other.device, non_blocking=True)
    return tensor.to(other.device)


def _sums_by_turn(block: Block, xi: Tensor) -> Tensor:
    """A: the sum of ξ over the leaves on each side of each node."""
    turns, order = block.turns.flatten().sort(stable=True)
    starts = torch.searchsorted(turns, torch.arange(2 * block.nodes.numel(), device=xi.device))
    return embedding_bag(order // block.turns.shape[1], xi.flatten(0, 1), starts, mode="sum")


def _padded_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each range as a row, filled up with its last number; and where that was done."""
    numbers, last = starts[:, None] + np.arange((stops - starts).max()), stops[:, None] - 1
    return np.minimum(numbers, last), numbers > last
