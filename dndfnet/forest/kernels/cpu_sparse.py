"""CPU kernels that read each split's own weights, without the dense matrix.

Building that matrix pays off only over many samples that all visit every split.

The arguments that they share:
    inputs: [samples, features], float32.
    weight, bias: The splits' parameters, [nodes, split inputs] and [nodes].
    mask: [nodes, bytes], with a bit set for each input that a node reads. With no rows, every
        node reads all inputs.
"""

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from dndfnet.forest.kernels.cpu import chosen_inputs, compiled, evenly, flush, run
from dndfnet.forest.sparse_leaves import NodeMeans

_ZERO, _ONE = float32(0), float32(1)


@compiled
def _sparse_dot(weights: ndarray, columns: ndarray, x: ndarray) -> float32:
    total = _ZERO
    for k in range(len(weights)):
        total += weights[k] * x[columns[k]]
    return total


@compiled
def _dense_dot(weights: ndarray, x: ndarray) -> float32:
    total = _ZERO
    for k in range(len(weights)):
        total += weights[k] * x[k]
    return total


@compiled
def _logits(
    nodes: ndarray, inputs: ndarray, weight: ndarray, bias: ndarray, mask: ndarray, out: ndarray
) -> None:
    columns = np.zeros(8 * mask.shape[1], np.uint32)
    for n in nodes:
        chosen_inputs(mask[n], columns)
        for i in range(len(inputs)):
            out[i, n] = bias[n] + _sparse_dot(weight[n], columns, inputs[i])


@compiled
def _vote(
    row: ndarray, node: int, mass: float32, starts: ndarray, classes: ndarray, excess: ndarray
) -> None:
    labels, shares = (
        classes[starts[node] : starts[node + 1]],
        excess[starts[node] : starts[node + 1]],
    )
    if len(shares) == len(row):  # near the root every class is there, and this loop vectorises
        for k in range(len(row)):
            row[k] += mass * shares[k]
    else:
        for k in range(len(shares)):
            row[labels[k]] += mass * shares[k]


@compiled
def _follow(
    samples: ndarray,
    inputs: ndarray,
    weight: ndarray,
    bias: ndarray,
    mask: ndarray,
    paths: int,
    least: ndarray,
    starts: ndarray,
    classes: ndarray,
    excess: ndarray,
    votes: ndarray,
    dropped: ndarray,
) -> None:
    """Add to `votes`, [samples, classes], and `dropped`, [samples], which start as zeros.

    `least`, `starts`, `classes` and `excess` are the fields of `NodeMeans`.
    """
    columns = np.zeros(8 * mask.shape[1], np.uint32)
    # The nodes that have been reached at one level, and then their children.
    slots, next_slots = np.empty(2 * paths, np.int64), np.empty(2 * paths, np.int64)
    mass, next_mass = np.empty(2 * paths, float32), np.empty(2 * paths, float32)
    for i in samples:
        x, row = inputs[i], votes[i]
        slots[0], mass[0], count, width, for_every_class = 0, _ONE, 1, 1, _ZERO
        while count:
            at_leaves = width > len(weight)
            kept = 0 if at_leaves else min(count, paths)
            for rank, j in enumerate(np.argsort(-mass[:count])):
                node, reach = width - 1 + slots[j], mass[j]
                if rank >= kept:
                    _vote(row, node, reach, starts, classes, excess)
                    for_every_class += reach * least[node]
                    dropped[i] += _ZERO if at_leaves else reach
                    continue
                if len(mask):
                    chosen_inputs(mask[node], columns)
                    f = bias[node] + _sparse_dot(weight[node], columns, x)
                else:
                    f = bias[node] + _dense_dot(weight[node], x)
                next_slots[rank], next_slots[kept + rank] = slots[j], slots[j] + width
                next_mass[rank] = flush(reach / (_ONE + np.exp(-f)))
                next_mass[kept + rank] = flush(reach / (_ONE + np.exp(f)))
            slots, next_slots, mass, next_mass = next_slots, slots, next_mass, mass
            count, width = 2 * kept, 2 * width
        for k in range(len(row)):
            row[k] += for_every_class


def _readable(inputs: Tensor, mask: Tensor) -> Tensor:
    """As wide as the mask, so that no bit of it can point outside."""
    spare = max(0, 8 * mask.shape[1] - inputs.shape[1])
    return torch.nn.functional.pad(inputs.float(), (0, spare)).contiguous()


def logits(inputs: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """f, [samples, nodes]. There must be a mask."""
    out = weight.new_empty(len(inputs), len(weight))
    run(_logits, evenly(weight), _readable(inputs, mask), weight, bias, mask, out)
    return out


def follow(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor,
    paths: int,
    means: NodeMeans,
    classes: int,
) -> tuple[Tensor, Tensor]:
    """P(y | x) from the `paths` likeliest nodes of each level, and the mass of the others."""
    votes, dropped = weight.new_zeros(len(inputs), classes), weight.new_zeros(len(inputs))
    paths = min(int(paths), len(weight))
    shares = evenly(inputs, paths * len(weight).bit_length() * weight.shape[1])
    run(_follow, shares, _readable(inputs, mask), weight, bias, mask, paths, *means, votes, dropped)
    return votes, dropped
