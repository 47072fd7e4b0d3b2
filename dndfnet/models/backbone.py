"""What the network asks of a backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    """Maps standardised images to one feature map a tap, shallowest first."""

    channels: list[int]  # of each tap
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` are per channel, in grey levels from 0 to 255."""
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def standardize(self, images: Tensor) -> Tensor:
        """From uint8 [n, height, width, 3] to float [n, 3, height, width], stored channels-last."""
        return (images.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std


class NoBackbone(Backbone):
    """For data that is vectors already. It is never called."""

    def __init__(self, width: int) -> None:
        super().__init__([0.0], [1.0])
        self.channels = [width]
