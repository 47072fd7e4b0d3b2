"""A convolution that stays fast on a CPU when `backbone.width` and the images are small.

oneDNN works through one image and eight channels at a time, which a narrow layer on a few pixels
does not fill. Such a layer is one small matrix, which takes all the images in a single product.
"""

from functools import cache

import torch
from torch import Tensor, nn

from dndfnet.forest.modes import is_followed

_MOST_CHANNEL_PAIRS = 64 * 64 - 1  # fewer than in any 1×1 layer of the whole GoogLeNet
_MOST_MATRIX_ENTRIES = 1 << 15


class Convolution(nn.Conv2d):
    """Its kernel is square, and its padding keeps the size of the maps."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.stride != (1, 1):
            return super().forward(maps)
        return convolve(maps, self.weight, self.bias)


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs, size, _ = weight.shape
    is_narrow = inputs * outputs <= _MOST_CHANNEL_PAIRS
    if is_narrow and maps.is_cpu and bias is not None and not is_followed(maps, weight):
        pixels = 1 if size == 1 else maps.shape[2] * maps.shape[3]  # that are mixed together
        if pixels * inputs * pixels * outputs <= _MOST_MATRIX_ENTRIES:
            return _as_a_product(maps, weight, bias)
    return nn.functional.conv2d(maps, weight, bias, padding=size // 2)


def _as_a_product(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    images, _, height, width = maps.shape
    outputs, _, size, _ = weight.shape
    if size == 1:
        matrix = weight.flatten(1)
    else:
        by_tap = torch.cat([weight.flatten(2), torch.zeros_like(weight[:, :, 0, :1])], dim=2)
        matrix = by_tap.flatten()[_places(height, width, *weight.shape[:3])]
        bias = bias.repeat(height * width)
    rows = maps.permute(0, 2, 3, 1).reshape(-1, matrix.shape[1])
    result = nn.functional.linear(rows, matrix, bias)
    return result.view(images, height, width, outputs).permute(0, 3, 1, 2)


@cache
def _places(height: int, width: int, outputs: int, inputs: int, size: int) -> Tensor:
    """Where each entry of the matrix lies among the weights, whose last tap is a spare zero."""
    row = torch.arange(height).repeat_interleave(width)
    column = torch.arange(width).repeat(height)
    down, across = (each - each[:, None] + size // 2 for each in (row, column))
    is_inside = (down >= 0) & (down < size) & (across >= 0) & (across < size)
    tap = torch.where(is_inside, down * size + across, size * size)  # [output pixel, input pixel]
    first_tap = torch.arange(outputs * inputs).view(outputs, 1, inputs) * (size * size + 1)
    return (first_tap + tap[:, None, :, None]).flatten(2).flatten(0, 1)
