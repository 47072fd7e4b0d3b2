"""CPU kernels that read each split's own weights, without the dense matrix.

Building that matrix pays off only over many samples that all visit every split.

The arguments that they share:
    inputs: [samples, features], float32.
    weight, bias: The splits' parameters, [nodes, split inputs] and [nodes].
    mask: [nodes, bytes], with a bit set for each input that a node reads. With no rows, every
        node reads all inputs.
"""

from collections.abc import Sequence

import numpy as np
from numpy import float32, ndarray
from torch import Tensor
from torch.nn.functional import pad

from dndfnet.forest.kernels import NodeMeans
from dndfnet.forest.kernels.cpu import as_array, compiled, evenly, flush, run
from dndfnet.forest.kernels.cpu_masked_dot import CHOSEN, LANES, PLACES, masked_dot
from dndfnet.forest.kernels.threads import for_each

_ZERO, _ONE = float32(0), float32(1)
_MOST_FOR_INSERTION = 128

PackedTree = tuple[Tensor, Tensor, Tensor, Tensor, NodeMeans]  # inputs, weight, bias, mask, leaves


@compiled
def _dot(weight: ndarray, mask: ndarray, node: int, x: ndarray) -> float32:
    weights, total = weight[node], _ZERO
    if len(mask):
        # numba supplies the first argument, the typing context.
        return masked_dot(weights, mask[node], x, PLACES, CHOSEN)  # type: ignore[call-arg]
    for k in range(len(weights)):
        total += weights[k] * x[k]
    return total


@compiled
def _logits(
    nodes: ndarray, inputs: ndarray, weight: ndarray, bias: ndarray, mask: ndarray, out: ndarray
) -> None:
    for n in nodes:
        for i in range(len(inputs)):
            out[i, n] = bias[n] + _dot(weight, mask, n, inputs[i])


@compiled
def _sort(slots: ndarray, mass: ndarray, count: int) -> None:
    """The first `count` of both, by falling mass. Insertion is quickest for a few dozen."""
    if count > _MOST_FOR_INSERTION:
        order = np.argsort(-mass[:count])
        slots[:count], mass[:count] = slots[order], mass[order]
        return
    for j in range(1, count):
        slot, reach, place = slots[j], mass[j], j
        while place and mass[place - 1] < reach:
            slots[place], mass[place] = slots[place - 1], mass[place - 1]
            place -= 1
        slots[place], mass[place] = slot, reach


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
    # The nodes that have been reached at one level, and then their children.
    slots, next_slots = np.empty(2 * paths, np.int64), np.empty(2 * paths, np.int64)
    mass, next_mass = np.empty(2 * paths, float32), np.empty(2 * paths, float32)
    for i in samples:
        x, row = inputs[i], votes[i]
        slots[0], mass[0], count, width, for_every_class = 0, _ONE, 1, 1, _ZERO
        while count:
            at_leaves = width > len(weight)
            kept = 0 if at_leaves else min(count, paths)
            if 0 < kept < count:
                _sort(slots, mass, count)
            for j in range(count):
                node, reach = width - 1 + slots[j], mass[j]
                if j >= kept:
                    _vote(row, node, reach, starts, classes, excess)
                    for_every_class += reach * least[node]
                    dropped[i] += _ZERO if at_leaves else reach
                    continue
                f = bias[node] + _dot(weight, mask, node, x)
                next_slots[j], next_slots[kept + j] = slots[j], slots[j] + width
                next_mass[j] = flush(reach / (_ONE + np.exp(-f)))
                next_mass[kept + j] = flush(reach / (_ONE + np.exp(f)))
            slots, next_slots, mass, next_mass = next_slots, slots, next_mass, mass
            count, width = 2 * kept, 2 * width
        for k in range(len(row)):
            row[k] += for_every_class


def _readable(inputs: Tensor, weight: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and weights, as wide as `masked_dot` needs them."""
    least = (LANES * mask.shape[1], LANES) if len(mask) else (0, 0)
    inputs, weight = (
        pad(each, (0, width - each.shape[1])) if each.shape[1] < width else each
        for each, width in zip((inputs.float(), weight), least, strict=True)
    )
    return inputs.contiguous(), weight.contiguous()


def logits(inputs: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """f, [samples, nodes]. There must be a mask."""
    out = weight.new_empty(len(inputs), len(weight))
    run(_logits, evenly(weight), *_readable(inputs, weight, mask), bias, mask.contiguous(), out)
    return out


def follow(trees: Sequence[PackedTree], paths: int, classes: int) -> list[tuple[Tensor, Tensor]]:
    """Each tree's P(y | x) from the `paths` likeliest nodes of each level, and the others' mass.

    The threads share out the trees as well as the samples, so one image keeps them all busy.
    """
    results, jobs = [], []
    for inputs, weight, bias, mask, means in trees:
        votes, dropped = weight.new_zeros(len(inputs), classes), weight.new_zeros(len(inputs))
        results.append((votes, dropped))
        kept = min(int(paths), len(weight))
        splits = map(as_array, (*_readable(inputs, weight, mask), bias, mask.contiguous()))
        arguments = *splits, kept, *means, votes.numpy(), dropped.numpy()
        shares = evenly(inputs, kept * len(weight).bit_length() * weight.shape[1])
        jobs += [(share, *arguments) for share in shares]
    for_each(lambda job: _follow(*job), jobs)
    return results
