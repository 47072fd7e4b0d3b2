"""GoogLeNet★ with three softmaxes, as a PyTorch tutorial would write and train it."""

import torch
from torch import Tensor, nn

from benchmarks.speed.timing import Case
from dndfnet.models.googlenet import INCEPTIONS
from dndfnet.runtime.device import autocast

TEXTBOOK, COMPILED = "textbook network", "compiled network"
_MICRO_BATCHES_TIMED = 8


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def halving_pool() -> nn.Module:
    return nn.MaxPool2d(3, stride=2, ceil_mode=True)


class Inception(nn.Module):
    def __init__(self, inputs: int, filters: tuple[int, ...]) -> None:
        super().__init__()
        ones, reduce3, threes, reduce5, fives, projection = filters
        self.outputs = ones + threes + fives + projection
        self.one = convolution(inputs, ones, 1)
        self.three = nn.Sequential(convolution(inputs, reduce3, 1), convolution(reduce3, threes, 3))
        self.five = nn.Sequential(convolution(inputs, reduce5, 1), convolution(reduce5, fives, 5))
        self.pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), convolution(inputs, projection, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.one(x), self.three(x), self.five(x), self.pool(x)], dim=1)


def side_head(inputs: int, classes: int) -> nn.Module:
    return nn.Sequential(
        convolution(inputs, 128, 1),
        nn.Flatten(),
        nn.Linear(2048, 1024),
        nn.ReLU(),
        nn.Dropout(0.7),
        nn.Linear(1024, classes),
    )


class TextbookNetwork(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        layers = [convolution(3, 64, 7, stride=2), halving_pool(), nn.LocalResponseNorm(5)]
        layers += [convolution(64, 64, 1), convolution(64, 192, 3), nn.LocalResponseNorm(5)]
        self.parts, channels = nn.ModuleList(), 192
        for name, filters in INCEPTIONS.items():
            if name in ("3a", "4a", "5a"):
                layers.append(halving_pool())
            inception = Inception(channels, filters)
            layers.append(inception)
            channels = inception.outputs
            if name in ("4a", "4d", "5b"):
                self.parts.append(nn.Sequential(*layers))
                layers = []
        last_head = nn.Sequential(nn.Flatten(), nn.Dropout(0.4), nn.Linear(2064, classes))
        self.heads = nn.ModuleList([side_head(512, classes), side_head(1040, classes), last_head])

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """The loss."""
        tapped, loss = [], x.new_zeros(())
        grids, weights = (4, 4, 1), (0.3, 0.3, 1.0)
        for part, head, grid, weight in zip(self.parts, self.heads, grids, weights, strict=True):
            x = part(x)
            tapped.append(x)
            pooled = [nn.functional.adaptive_avg_pool2d(maps, grid) for maps in tapped]
            loss = loss + weight * nn.functional.cross_entropy(head(torch.cat(pooled, 1)), labels)
        return loss


def textbook_step(
    device: torch.device,
    samples: int,
    micro_batch: int,
    classes: int,
    side: int = 100,
    precision: str = "float32",
    is_compiled: bool = False,
) -> Case:
    """All its micro-batches cost the same, so a few are timed. Its update is left out."""
    layout = torch.channels_last if is_compiled else torch.contiguous_format
    network = TextbookNetwork(classes).to(device, memory_format=layout)  # type: ignore[call-overload]
    loss_of = torch.compile(network) if is_compiled else network
    images = torch.randint(256, (micro_batch, 3, side, side), dtype=torch.uint8)
    labels = torch.randint(classes, (micro_batch,))
    if device.type == "cuda":
        images, labels = images.pin_memory(), labels.pin_memory()
    timed = min(_MICRO_BATCHES_TIMED, -(-samples // micro_batch))

    def passes() -> None:
        for _ in range(timed):
            x = images.to(device, non_blocking=True).to(torch.float32, memory_format=layout) - 128
            with autocast(device, precision):
                loss = loss_of(x, labels.to(device, non_blocking=True))
            loss.backward()

    return Case(passes, times=samples / (timed * micro_batch))
