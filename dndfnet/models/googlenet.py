"""GoogLeNet as Szegedy et al. published it, up to the outputs of inception 4a, 4d and 5b."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from dndfnet.config.registry import register_backbone
from dndfnet.models.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone
from dndfnet.models.convolution import Convolution, convolve
from dndfnet.models.response_norm.layer import LocalResponseNorm

# Filters of the 1×1 branch, 3×3 reduce, 3×3, 5×5 reduce, 5×5 and the pool's projection.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
_POOL_BEFORE = ("4a", "5a")
_TAPS = ("4a", "4d", "5b")  # the paper's DC0, DC1 and DC2


def narrowed(channels: int, width: float) -> int:
    """A layer's channels under `backbone.width`."""
    return max(1, round(channels * width))


def caffe_xavier(layer: nn.Conv2d | nn.Linear, bias: float = 0.2) -> None:
    """Caffe's Xavier filler counts only the inputs, unlike torch's."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)


def convolution(
    inputs: int, outputs: int, size: int, batch_norm: bool, stride: int = 1
) -> nn.Sequential:
    layer = Convolution(inputs, outputs, size, stride, padding=size // 2, bias=not batch_norm)
    if batch_norm:
        return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
    caffe_xavier(layer)
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def _halving_pool() -> nn.Module:
    return nn.MaxPool2d(3, stride=2, ceil_mode=True)


class Inception(nn.Module):
    def __init__(self, inputs: int, filters: tuple[int, ...], batch_norm: bool) -> None:
        super().__init__()
        ones, reduce3, threes, reduce5, fives, projection = filters
        self.outputs = ones + threes + fives + projection
        self.batch_norm = batch_norm

        def conv(inputs: int, outputs: int, size: int) -> nn.Module:
            return convolution(inputs, outputs, size, batch_norm)

        self.branches = nn.ModuleList(
            [
                conv(inputs, ones, 1),
                nn.Sequential(conv(inputs, reduce3, 1), conv(reduce3, threes, 3)),
                nn.Sequential(conv(inputs, reduce5, 1), conv(reduce5, fives, 5)),
                nn.Sequential(nn.MaxPool2d(3, stride=1, padding=1), conv(inputs, projection, 1)),
            ]
        )

    def forward(self, maps: Tensor) -> Tensor:
        if self.batch_norm:
            return torch.cat([branch(maps) for branch in self.branches], dim=1)
        ones, (reduce3, threes), (reduce5, fives), pooled = cast(Any, self.branches)
        # Three branches begin with a 1×1 convolution. As one, they read the maps only once.
        layers = ones[0], reduce3[0], reduce5[0]
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        joined = convolve(maps, weight, bias).relu_()
        of_ones, reduced3, reduced5 = joined.split([len(layer.bias) for layer in layers], dim=1)
        return torch.cat([of_ones, threes(reduced3), fives(reduced5), pooled(maps)], dim=1)


@register_backbone("googlenet")
class GoogLeNet(Backbone):
    """With `batch_norm`, that follows every convolution and replaces the two LRN layers."""

    def __init__(self, batch_norm: bool, taps: int, width: float = 1.0) -> None:
        # As published, the input is mean-subtracted but keeps its range of 255.
        super().__init__(IMAGENET_MEAN, IMAGENET_STD if batch_norm else (1.0, 1.0, 1.0))
        response_norm = nn.Identity if batch_norm else LocalResponseNorm
        first, channels = narrowed(64, width), narrowed(192, width)
        self.stem = nn.Sequential(
            convolution(3, first, 7, batch_norm, stride=2),
            _halving_pool(),
            response_norm(first),
            convolution(first, first, 1, batch_norm),
            convolution(first, channels, 3, batch_norm),
            response_norm(channels),
            _halving_pool(),
        )
        self.pool = _halving_pool()
        self.inceptions = nn.ModuleDict()
        self.taps = _TAPS[-taps:]
        self.channels = []
        for name, published in INCEPTIONS.items():
            filters = tuple(narrowed(count, width) for count in published)
            self.inceptions[name] = inception = Inception(channels, filters, batch_norm)
            channels = inception.outputs
            if name in self.taps:
                self.channels.append(channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, tapped = self.stem(images), []
        for name, inception in self.inceptions.items():
            maps = inception(self.pool(maps) if name in _POOL_BEFORE else maps)
            if name in self.taps:
                tapped.append(maps)
        return tapped
