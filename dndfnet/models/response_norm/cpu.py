"""The response norm's kernels for a CPU, fused with Numba.

They take channels-last maps as one flat array, a tile of whole pixels at a time. A value's
neighbours then lie beside it, and `channel` says which of those belong to the same pixel.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from dndfnet.forest.kernels.cpu import compiled
from dndfnet.forest.kernels.threads import for_each
from dndfnet.models.response_norm import ALPHA, BETA, SIZE

_ZERO, _ONE = float32(0), float32(1)
_WEIGHT, _SLOPE = float32(ALPHA / SIZE), float32(2 * BETA * ALPHA / SIZE)
_VALUES_A_TILE = 1024  # which stays in the first cache
_TILES_A_SHARE = 256


@compiled
def _sum_neighbours(padded: ndarray, channel: ndarray, channels: int, sums: ndarray) -> None:
    """`padded` has two spare values at each end."""
    last = np.int32(channels - 1)
    for i in range(len(sums)):
        two_below, below = padded[i], padded[i + 1]
        above, two_above = padded[i + 3], padded[i + 4]
        total = padded[i + 2] + (two_below if channel[i] > 1 else _ZERO)
        total += below if channel[i] > 0 else _ZERO
        total += above if channel[i] < last else _ZERO
        sums[i] = total + (two_above if channel[i] + 1 < last else _ZERO)


@compiled
def _inverse_roots(
    x: ndarray, channel: ndarray, channels: int, padded: ndarray, roots: ndarray
) -> None:
    """s^−½."""
    for i in range(len(x)):
        padded[i + 2] = x[i] * x[i]
    _sum_neighbours(padded, channel, channels, roots)
    for i in range(len(x)):
        roots[i] = _ONE / np.sqrt(_ONE + _WEIGHT * roots[i])


@compiled
def _normalize(channel: ndarray, channels: int, results: ndarray, inputs: ndarray) -> None:
    tile = len(channel)
    padded, room = np.zeros(tile + 4, float32), np.empty(tile, float32)
    for first in range(0, len(inputs), tile):
        x, y = inputs[first : first + tile], results[first : first + tile]
        roots = room[: len(x)]
        _inverse_roots(x, channel, channels, padded, roots)
        for i in range(len(x)):
            y[i] = x[i] * roots[i] * np.sqrt(roots[i])


@compiled
def _gradient(
    channel: ndarray, channels: int, results: ndarray, inputs: ndarray, of_outputs: ndarray
) -> None:
    """∂L/∂x = g s^−β − (2αβ / 5) x Σ g x s^(−β − 1), over the same neighbours. g is ∂L/∂y."""
    tile = len(channel)
    padded, room = np.zeros(tile + 4, float32), np.empty(tile, float32)
    for first in range(0, len(inputs), tile):
        x, g = inputs[first : first + tile], of_outputs[first : first + tile]
        of_x, roots = results[first : first + tile], room[: len(x)]
        _inverse_roots(x, channel, channels, padded, roots)
        for i in range(len(x)):
            of_x[i] = g[i] * roots[i] * np.sqrt(roots[i])
            padded[i + 2] = of_x[i] * x[i] * roots[i] * roots[i]
        sums = roots
        _sum_neighbours(padded, channel, channels, sums)
        for i in range(len(x)):
            of_x[i] -= _SLOPE * x[i] * sums[i]


def normalize(maps: Tensor) -> Tensor:
    return _run(_normalize, maps)


def gradient(maps: Tensor, of_output: Tensor) -> Tensor:
    return _run(_gradient, maps, of_output)


def _run(kernel: Callable[..., None], *operands: Tensor) -> Tensor:
    by_pixel = [each.detach().permute(0, 2, 3, 1).float().contiguous() for each in operands]
    result = torch.empty_like(by_pixel[0])
    arrays = [each.view(-1).numpy() for each in (result, *by_pixel)]
    channels = result.shape[3]
    channel = np.tile(np.arange(channels, dtype=np.int32), -(-_VALUES_A_TILE // channels))
    share = _TILES_A_SHARE * len(channel)

    def work(first: int) -> None:
        kernel(channel, channels, *(array[first : first + share] for array in arrays))

    for_each(work, range(0, result.numel(), share))
    return result.permute(0, 3, 1, 2).to(operands[0].dtype)
