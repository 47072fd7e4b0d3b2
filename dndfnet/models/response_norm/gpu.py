"""The response norm's kernels for a GPU, fused with Triton.

The maps are one flat array, in which a value's neighbours lie STRIDE apart: 1 with channels last,
and a map's pixels with channels first. A lane takes one value, and the cache serves its neighbours.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dndfnet.forest.kernels import gpu as forest_kernels
from dndfnet.models.response_norm import ALPHA, BETA, SIZE

_WEIGHT, _SLOPE = constexpr(ALPHA / SIZE), constexpr(2 * BETA * ALPHA / SIZE)
_BLOCK = 512


@triton.jit
def _neighbour(
    values: tensor,
    place: tensor,
    is_used: tensor,
    AWAY: constexpr,
    CHANNELS: constexpr,
    STRIDE: constexpr,
) -> tensor:
    """The value so many channels away, or zero past the first or the last."""
    channel = (place // STRIDE % CHANNELS).to(tl.int32) + AWAY
    exists = is_used & (channel >= 0) & (channel < CHANNELS)
    return tl.load(values + place + AWAY * STRIDE, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def _inverse_root(
    maps: tensor,
    place: tensor,
    is_used: tensor,
    AWAY: constexpr,
    CHANNELS: constexpr,
    STRIDE: constexpr,
) -> tensor:
    """s^−½, so many channels away."""
    squares = tl.zeros(place.shape, tl.float32)
    for step in tl.static_range(-2, 3):
        x = _neighbour(maps, place, is_used, AWAY + step, CHANNELS, STRIDE)
        squares += x * x
    return tl.rsqrt(1 + squares * _WEIGHT)


@triton.jit(do_not_specialize=["count"])
def _normalize(
    results: tensor,
    maps: tensor,
    count: tensor,
    CHANNELS: constexpr,
    STRIDE: constexpr,
    BLOCK: constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_used = place < count
    x = _neighbour(maps, place, is_used, 0, CHANNELS, STRIDE)
    root = _inverse_root(maps, place, is_used, 0, CHANNELS, STRIDE)
    tl.store(results + place, x * root * tl.sqrt(root), mask=is_used)


@triton.jit(do_not_specialize=["count"])
def _gradient(
    results: tensor,
    maps: tensor,
    of_outputs: tensor,
    count: tensor,
    CHANNELS: constexpr,
    STRIDE: constexpr,
    BLOCK: constexpr,
) -> None:
    """The formula is that of `cpu._gradient`."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_used = place < count
    own_x = _neighbour(maps, place, is_used, 0, CHANNELS, STRIDE)
    of_x = tl.zeros(place.shape, tl.float32)
    for away in tl.static_range(-2, 3):
        x = _neighbour(maps, place, is_used, away, CHANNELS, STRIDE)
        root = _inverse_root(maps, place, is_used, away, CHANNELS, STRIDE)
        scaled = _neighbour(of_outputs, place, is_used, away, CHANNELS, STRIDE)
        scaled *= root * tl.sqrt(root)
        of_x -= own_x * scaled * x * root * root * _SLOPE
        if away == 0:
            of_x += scaled
    tl.store(results + place, of_x, mask=is_used)


def normalize(maps: Tensor) -> Tensor:
    return _run(_normalize, maps)


def gradient(maps: Tensor, of_output: Tensor) -> Tensor:
    return _run(_gradient, maps, of_output)


def _run(kernel: Any, *operands: Tensor) -> Tensor:
    layout = torch.contiguous_format if operands[0].is_contiguous() else torch.channels_last
    laid_out = [each.contiguous(memory_format=layout) for each in operands]
    result = torch.empty_like(laid_out[0])
    count, (_, channels, height, width) = result.numel(), result.shape
    stride = 1 if layout == torch.channels_last else height * width
    flat = [each.as_strided((count,), (1,)) for each in (result, *laid_out)]
    grid = (triton.cdiv(count, _BLOCK),)
    forest_kernels.launch(
        kernel, grid, *flat, count, CHANNELS=channels, STRIDE=stride, BLOCK=_BLOCK
    )
    return result
