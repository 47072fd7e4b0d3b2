"""What the network asks of a backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dndfnet.errors import UserError

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

Definition = dict[str, Any]  # of a timm model that its name alone does not describe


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
        # Whole rows at a time, since an inner loop over three channels does not vectorise.
        mean, std = (each.flatten().repeat(images.shape[2]) for each in (self.mean, self.std))
        rows = images.flatten(2).to(mean.dtype, copy=True).sub_(mean).div_(std)
        return rows.view(images.shape).permute(0, 3, 1, 2)

    def past_the_last_tap(self) -> set[str]:
        """The names of weights that its model has, and that no tap depends on."""
        return set()

    def measure(self, name: str, taps: int, image_size: int) -> None:
        """Learn `channels` from a first call."""
        what = f"With data.image_size={image_size} and backbone.taps={taps}, {name}"
        tapped = output_of(self, torch.zeros(2, 3, image_size, image_size), what)
        if len(tapped) != taps or any(each.ndim != 4 for each in tapped):
            raise UserError(
                f"{what} gives {[list(each.shape) for each in tapped]}. Each tap needs "
                "[n, channels, height, width] or [n, channels]. For one, give backbone.taps=1."
            )
        self.channels = [maps.shape[1] for maps in tapped]


class NoBackbone(Backbone):
    """For data that is vectors already. It is never called."""

    def __init__(self, width: int) -> None:
        super().__init__([0.0], [1.0])
        self.channels = [width]


class PlainBackbone(Backbone):
    """Any module that takes images standardised as for ImageNet, and gives maps or vectors."""

    def __init__(self, model: nn.Module, name: str, taps: int, image_size: int) -> None:
        super().__init__(IMAGENET_MEAN, IMAGENET_STD)
        self.model, self.taps = model, taps
        self.measure(name, taps, image_size)

    def forward(self, images: Tensor) -> list[Tensor]:
        given = self.model(images)
        tapped = [given] if isinstance(given, Tensor) else list(given)[-self.taps :]
        return [each[:, :, None, None] if each.ndim == 2 else each for each in tapped]


def output_of(module: nn.Module, example: Tensor, what: str) -> Any:
    """A first call, in which a mistake in the module or in its settings shows."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return module.eval()(example)
    except Exception as error:  # it may be someone else's code
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"{what} cannot take inputs of {list(example.shape)}: {cause}") from error
    finally:
        module.train()
