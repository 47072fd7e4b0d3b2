"""The kernels fused with Numba, for float32 on a CPU.

One sample's whole tree stays in cache from the sigmoids to the gradient. Each inner loop runs
over slices that start at zero, which is what lets LLVM vectorise it.

`Kernels` documents the functions at the end. The compiled ones share these arguments:
    samples, nodes: The numbers of the rows that this thread works on.
    logits: f of all samples, [samples, nodes], or of one. bfloat16 arrives as uint16.
    left, right: d and 1 − d of one sample, [nodes].
    mu, pi: One sample's μ, and the row of π for its class, [leaves].
    routes: μ of all samples, [samples, leaves].
    leaves, counts: π and the sums of ξ, [classes, leaves]. `counts` may have no rows.
    weight, mask, dense: As in `Kernels.expand`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.forest.kernels.threads import for_each

_ZERO, _ONE, _NEGLIGIBLE = float32(0), float32(1), float32(NEGLIGIBLE)
_SATURATED = float32(42)  # exp(−42) is negligible
_ELEMENTS_WORTH_A_THREAD = 1 << 19
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# For each byte, how many bits are set, and the positions of those first.
_SET_BITS = _BITS.sum(1).astype(np.uint8)
_BIT_POSITIONS = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint32)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Not the whole of fastmath: a NaN must reach the loss.
    options: Any = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder is writable, so compile on every start
        return numba.njit(function, **options)


@compiled
def flush(value: float32) -> float32:
    return _ZERO if abs(value) <= _NEGLIGIBLE else value


@compiled
def _exp_negative(x: float32) -> float32:
    """exp(−x) for 0 ≤ x ≤ 42, as 2^−k exp(r). A call to libm would not vectorise."""
    k = np.floor(x * float32(1 / math.log(2)) + float32(0.5))
    r = k * float32(math.log(2)) - x
    series = float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + float32(coefficient)
    return series * np.int32((127 - np.int32(k)) << 23).view(float32)


@compiled
def _read(row: ndarray, n: int) -> float32:
    """NumPy has no bfloat16, so those arrive as the upper 16 bits of a float32."""
    if isinstance(row[n], np.uint16):
        return np.uint32(row[n] << 16).view(float32)
    return row[n]


@compiled
def _write(row: ndarray, n: int, value: float32) -> None:
    if isinstance(row[n], np.uint16):
        row[n] = np.uint32(float32(value).view(np.uint32) + 0x8000) >> 16  # to the nearest
    else:
        row[n] = value


@compiled
def _descend(logits: ndarray, left: ndarray, right: ndarray, mu: ndarray) -> None:
    """Fill `left`, `right` and `mu` from one sample's logits."""
    for n in range(len(logits)):  # two short loops, since a CPU overlaps their rounds better
        size = abs(_read(logits, n))
        left[n] = _exp_negative(size if size < _SATURATED else _SATURATED)
    for n in range(len(logits)):
        f, odds = _read(logits, n), left[n]
        likely = f if np.isnan(f) else _ONE / (_ONE + odds)
        unlikely = flush(odds * likely)
        left[n] = likely if f > _ZERO else unlikely
        right[n] = unlikely if f > _ZERO else likely
    mu[0] = _ONE
    width = 1
    while width < len(mu):
        d, not_d, mu_right = left[width - 1 :], right[width - 1 :], mu[width:]
        for j in range(width):
            reach = mu[j]
            mu_right[j] = flush(reach * not_d[j])
            mu[j] = flush(reach * d[j])
        width *= 2


@compiled
def _probability(mu: ndarray, pi: ndarray) -> float32:
    total = _ZERO
    for leaf in range(len(mu)):
        total += mu[leaf] * pi[leaf]
    return _NEGLIGIBLE if total < _NEGLIGIBLE else total


@compiled
def _ascend(below: ndarray, left: ndarray, right: ndarray, gradient: ndarray) -> None:
    """Sum ξ up the tree in `below`, [leaves], writing `gradient`, [nodes], on the way.

    Raising f scales μ by 1 − d on the node's left and by −d on its right, and −log P changes by
    minus those factors times each side's share A of P. So ∂L/∂f = d A_right − (1 − d) A_left.
    """
    width = len(below) // 2
    while width:
        d, not_d, out = left[width - 1 :], right[width - 1 :], gradient[width - 1 :]
        below_right = below[width:]
        for j in range(width):
            a_left, a_right = below[j], below_right[j]
            _write(out, j, flush(d[j] * a_right - not_d[j] * a_left))
            below[j] = a_left + a_right
        width //= 2


@compiled
def _route(samples: ndarray, logits: ndarray, mu: ndarray) -> None:
    left, right = np.empty_like(mu[0]), np.empty_like(mu[0])
    for i in samples:
        _descend(logits[i], left, right, mu[i])


@compiled
def _walk(
    samples: ndarray,
    logits: ndarray,
    labels: ndarray,
    leaves: ndarray,
    counts: ndarray,
    losses: ndarray,
) -> None:
    """Write each sample's loss to `losses`, and its gradient over its row of `logits`."""
    left, right, mu = np.empty_like(leaves[0]), np.empty_like(leaves[0]), np.empty_like(leaves[0])
    xi = mu
    for i in samples:
        pi = leaves[labels[i]]
        _descend(logits[i], left, right, mu)
        probability = _probability(mu, pi)
        losses[i] = -math.log(probability)
        scale = _ONE / probability
        for leaf in range(len(mu)):
            xi[leaf] = flush(mu[leaf] * pi[leaf] * scale)
        if len(counts):
            row = counts[labels[i]]
            for leaf in range(len(xi)):
                row[leaf] += xi[leaf]
        _ascend(xi, left, right, logits[i])


@compiled
def _add_counts(
    samples: ndarray, routes: ndarray, labels: ndarray, leaves: ndarray, counts: ndarray
) -> None:
    for i in samples:
        mu, pi, row = routes[i], leaves[labels[i]], counts[labels[i]]
        scale = _ONE / _probability(mu, pi)
        for leaf in range(len(mu)):
            row[leaf] += flush(mu[leaf] * pi[leaf] * scale)


@compiled
def _count_below(samples: ndarray, logits: ndarray, edges: ndarray, below: ndarray) -> None:
    # A pass for each edge vectorises, where incrementing a bin would not.
    for i in samples:
        row = logits[i]
        for e, edge in enumerate(edges):
            count = _ZERO
            for n in range(len(row)):
                count += _ONE if _read(row, n) < edge else _ZERO
            below[i, e] = count


@compiled
def _chosen_inputs(bits: ndarray, columns: ndarray) -> None:
    """Writes eight columns a byte, to spare the CPU a branch. The next byte covers the excess."""
    found = np.uint64(0)
    for byte in range(len(bits)):
        positions, first = _BIT_POSITIONS[bits[byte]], np.uint32(8 * byte)
        for k in range(8):
            columns[found + np.uint64(k)] = first + positions[k]
        found += _SET_BITS[bits[byte]]


@compiled
def _expand(nodes: ndarray, weight: ndarray, mask: ndarray, dense: ndarray) -> None:
    columns, last = np.zeros(8 * mask.shape[1], np.uint32), np.uint32(dense.shape[1] - 1)
    for n in nodes:
        _chosen_inputs(mask[n], columns)
        row, weights = dense[n], weight[n]
        row[:] = _ZERO
        for k in range(len(weights)):
            row[min(columns[k], last)] = weights[k]


@compiled
def _gather(nodes: ndarray, dense: ndarray, mask: ndarray, weight: ndarray) -> None:
    columns, last = np.zeros(8 * mask.shape[1], np.uint32), np.uint32(dense.shape[1] - 1)
    for n in nodes:
        _chosen_inputs(mask[n], columns)
        row, weights = dense[n], weight[n]
        for k in range(len(weights)):
            weights[k] = row[min(columns[k], last)]


def _threads(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), elements // _ELEMENTS_WORTH_A_THREAD))


def evenly(rows: Tensor, elements_a_row: int | None = None) -> list[ndarray]:
    """The numbers of the rows that each thread takes."""
    elements = len(rows) * elements_a_row if elements_a_row else rows.numel()
    return np.array_split(np.arange(len(rows)), _threads(elements))


def _by_label(rows: Tensor, labels: Tensor) -> list[ndarray]:
    """Give each class to one thread, so that its counts are summed in one order and unlocked."""
    if rows.numel() < _ELEMENTS_WORTH_A_THREAD:  # sorting would take longer than the kernel
        return [np.arange(len(rows))]
    order = np.argsort(labels.numpy(), kind="stable")
    ordered, threads = labels.numpy()[order], _threads(rows.numel())
    cuts = ordered[np.arange(1, threads) * len(order) // threads]
    return np.split(order, np.searchsorted(ordered, cuts))


def run(kernel: Callable[..., None], shares: Sequence[ndarray], *arguments: object) -> None:
    """Call `kernel(share, *arguments)` on a thread for each share, with tensors as arrays."""
    arrays = [as_array(each) if isinstance(each, Tensor) else each for each in arguments]
    for_each(lambda share: kernel(share, *arrays), shares)


def as_array(tensor: Tensor) -> ndarray:
    dtype = torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype
    # An alias, since `numpy` fixes the size of a storage for good, and FSDP resizes its weights.
    return torch.from_dlpack(torch.to_dlpack(tensor.detach().view(dtype))).numpy()


def _readable(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.bfloat16 else logits.float()


def route(logits: Tensor) -> Tensor:
    mu = logits.new_empty(len(logits), logits.shape[1] + 1, dtype=torch.float32)
    if len(logits):
        run(_route, evenly(logits), _readable(logits), mu)
    return mu


def walk(
    logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    losses, gradient = leaves.new_empty(len(logits)), _readable(logits)
    if counts is None:
        shares, counts = evenly(logits), leaves[:0]
    else:
        shares = _by_label(logits, labels)
    run(_walk, shares, gradient, labels.contiguous(), leaves, counts, losses)
    return losses, gradient.to(logits.dtype)


def add_counts(mu: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor) -> None:
    run(_add_counts, _by_label(mu, labels), mu, labels.contiguous(), leaves, counts)


def count_below(logits: Tensor, edges: Tensor) -> Tensor:
    below = torch.empty(len(logits), len(edges), dtype=torch.int64)
    run(_count_below, evenly(logits), _readable(logits), edges, below)
    return below.sum(0)


def expand(weight: Tensor, mask: Tensor, in_features: int, spare_rows: int = 0) -> Tensor:
    dense = weight.new_empty(len(weight) + spare_rows, in_features)
    dense[len(weight) :] = 0
    run(_expand, evenly(dense[: len(weight)]), weight, mask, dense)
    return dense


def gather(dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
    weight = dense.new_empty(len(dense), split_inputs)
    run(_gather, evenly(dense), dense, mask, weight)
    return weight
