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
    """Whether going by class beats the dense kernels, given each class's nodes and samples."""
    dense_cost = samples.sum() * leaves
    cost_a_node = np.where(samples > 0, samples + _SAMPLES_A_FETCH, 0)
    cost = nodes.astype(np.int64) @ cost_a_node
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
        """Finds π's support, or None if the dense kernels would be faster on these host labels.

        `least` is by default each class's smallest probability, which leaves nothing out.
        """
        return cls.of_each([pi], labels, least)[0]

    @classmethod
    def of_each(
        cls, tables: Sequence[Tensor], labels: Tensor, least: float | None = None
    ) -> list["Support | None"]:
        """Does as `of` for trees of one shape. The host waits once, for all supports' sizes."""
        classes, width = tables[0].shape
        samples = np.bincount(labels.numpy(), minlength=classes)
        if not (classes and pays(np.zeros(classes), samples, width)):
            return [None] * len(tables)
        bases = [pi.amin(1) if least is None else pi.new_full((classes,), least) for pi in tables]
        masks = [_needed(pi, base) for pi, base in zip(tables, bases, strict=True)]
        counted = [mask.sum(1, dtype=torch.int32) for pair in masks for mask in pair]
        sizes = torch.stack(counted).view(len(tables), 2, classes).cpu().numpy()
        supports: list[Support | None] = []
        for pi, base, pair, tree_sizes in zip(tables, bases, masks, sizes, strict=True):
            leaves_of_class, nodes_of_class = tree_sizes
            is_sparse = 0 < leaves_of_class.sum() * _SLOWER_A_NODE < pi.numel()
            if is_sparse and pays(nodes_of_class, samples, width):
                supports.append(cls._gathered(pi, base, pair, tree_sizes))
            else:
                supports.append(None)
        return supports

    @classmethod
    def _gathered(
        cls, pi: Tensor, least: Tensor, masks: tuple[Tensor, Tensor], sizes: np.ndarray
    ) -> "Support":
        """`masks` mark each class's leaves and nodes, and `sizes` counts them."""
        leaf_mask, node_mask = masks
        starts = np.pad(sizes.cumsum(1), ((0, 0), (1, 0)))
        leaf_count, node_count = starts[:, -1].tolist()
        classes, leaves = _places(leaf_mask, leaf_count)
        _, nodes = _places(node_mask, node_count)
        excess = pi[classes, leaves] - least[classes]
        depth = pi.shape[1].bit_length() - 1
        return cls(depth, least, classes, leaves, excess, nodes, starts)

    def blocks(self, labels: Tensor, inputs: int) -> Iterator[Block]:
        """Yields every sample whose class has a leaf, once. `labels` are on the host."""
        order = np.argsort(labels.numpy(), kind="stable")
        present, first, count = np.unique(
            labels.numpy()[order], return_index=True, return_counts=True
        )
        # A class of far more samples than the others takes several rows, to spare them padding.
        height = 2 * math.ceil(len(labels) / max(len(present), 1))
        nodes_of_class = np.diff(self.starts[1])
        rows = [
            (label, start, min(start + height, begin + size))
            for label, begin, size in zip(present, first, count, strict=True)
            for start in range(begin, begin + size, height)
            if nodes_of_class[label]
        ]
        rows.sort(key=lambda row: -nodes_of_class[row[0]])
        room = elements_a_block(self.leaves.device)
        while rows:
            most_nodes = nodes_of_class[rows[0][0]]
            size = max(1, room // (most_nodes * (inputs + 4 * height)))
            classes, starts, stops = np.array(rows[:size]).T
            del rows[:size]
            places, is_repeat = _padded_ranges(starts, stops)
            yield self._block(classes, order[places], is_repeat)

    def _block(self, classes: np.ndarray, samples: np.ndarray, is_repeat: np.ndarray) -> Block:
        def sent(array: np.ndarray) -> Tensor:
            return to_device_of(self.leaves, torch.from_numpy(array))

        leaf_starts, node_starts = self.starts
        leaf_places, is_spare = _padded_ranges(leaf_starts[classes], leaf_starts[classes + 1])
        node_places, _ = _padded_ranges(node_starts[classes], node_starts[classes + 1])
        nodes = self.nodes[sent(node_places)]
        entries = sent(leaf_places)
        # Each turn on the way to a leaf is a row of `log_decisions`, whose right turns come last.
        above, is_right = nodes_above(self.leaves[entries], self.depth)
        row = torch.arange(len(classes), device=nodes.device)[:, None] * nodes.shape[1]
        turns = torch.searchsorted(nodes, above.flatten(1)) + row
        turns = turns.view(-1, self.depth) + nodes.numel() * is_right.flatten(0, 1)
        repeats = sent(is_spare)[:, :, None] | sent(is_repeat)[:, None]
        return Block(sent(samples), nodes, entries, turns, repeats)


def _needed(pi: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """Marks, for each class, the leaves that have an excess of it, and the nodes above those."""
    levels = [pi > least[:, None]]
    while half := levels[-1].shape[1] // 2:
        levels.append(levels[-1][:, :half] | levels[-1][:, half:])
    return levels[0], torch.cat(levels[:0:-1], dim=1)


def _places(mask: Tensor, count: int) -> tuple[Tensor, ...]:
    """Finds the rows and columns that are set. On a CPU, NumPy is far faster than torch."""
    if not mask.is_cpu:
        return torch.nonzero_static(mask, size=count).unbind(1)
    rows, columns = np.divmod(np.flatnonzero(mask.numpy()), mask.shape[1])
    return torch.from_numpy(rows), torch.from_numpy(columns)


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
    probability = least.clone()
    gradients = []
    for block in support.blocks(labels, inputs.shape[1]):
        weights = rows_of(matrix, block.nodes)
        decisions = log_decisions(block, inputs, weights, bias)
        xi = routing(block, decisions).mul_(support.excess[block.entries][:, :, None])
        explained = xi.sum(1)
        probability.index_add_(0, block.samples.flatten(), explained.flatten())
        xi /= (explained + least[block.samples]).clamp_min_(NEGLIGIBLE)[:, None]
        below = _sums_by_turn(block, torch.threshold_(xi, NEGLIGIBLE, 0.0)).view_as(decisions)
        left, right = decisions.exp_()
        below_left, below_right = below
        gradient = left.mul_(below_right).addcmul_(right, below_left, value=-1)
        of_f = torch.hardshrink(gradient, NEGLIGIBLE)
        gradients.append((block.samples, block.nodes, of_f))
        if for_inputs is not None:
            with torch.autocast(inputs.device.type, enabled=False):
                of_block = torch.bmm(of_f.mT, weights.to(of_f.dtype))
            for_inputs.index_add_(0, block.samples.flatten(), of_block.flatten(0, 1))
    return -probability.clamp_min(NEGLIGIBLE).log(), gradients


def rows_of(matrix: Tensor, numbers: Tensor) -> Tensor:
    """matrix[numbers], several times faster on a CPU."""
    return matrix.index_select(0, numbers.flatten()).view(*numbers.shape, -1)


def to_device_of(other: Tensor, tensor: Tensor) -> Tensor:
    """Moves `tensor` to the device of `other`, without making the host wait for a GPU."""
    if other.is_cuda and tensor.is_cpu:
        return tensor.pin_memory().to(other.device, non_blocking=True)
    return tensor.to(other.device)


def _sums_by_turn(block: Block, xi: Tensor) -> Tensor:
    """A: the sum of ξ over the leaves on each side of each node."""
    turns, order = block.turns.flatten().sort(stable=True)
    starts = torch.searchsorted(turns, torch.arange(2 * block.nodes.numel(), device=xi.device))
    return embedding_bag(order // block.turns.shape[1], xi.flatten(0, 1), starts, mode="sum")


def _padded_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each range as a row, filled up with its last number, and a mask of the filling."""
    numbers = starts[:, None] + np.arange((stops - starts).max())
    last = stops[:, None] - 1
    return np.minimum(numbers, last), numbers > last
