"""A trained network as a user's program holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dndfnet.config.run import Config
from dndfnet.data.decoding.rendering import render_picture
from dndfnet.data.decoding.views import view_of
from dndfnet.forest.checks import require_whole
from dndfnet.forest.explanation import TreePath, likeliest_paths
from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.forest.modes import values_of
from dndfnet.inference.branches import Branch, Branches
from dndfnet.models.forest_head import RoutedHead
from dndfnet.models.network import Network

# Bicubic resizing and added noise take floats outside their range, but not far on average.
_PATCH, _OVERSHOOT_OF_A_PATCH, _MEAN_OVERSHOOT = 8, 0.25, 0.15


@dataclass(frozen=True)
class TreeVote:
    head: int
    tree: int
    weight: float  # its share in the prediction
    probabilities: Tensor  # [classes]
    paths: list[TreePath]  # likeliest first
    branches: list[Branch]  # the likeliest paths, as far as they separate classes


@dataclass(frozen=True)
class Explanation:
    probabilities: Tensor  # [classes]: the prediction, which is the weighted sum of the votes
    trees: list[TreeVote]


class Model(nn.Module):
    """A trained network: images in, log-probabilities out.

    Attributes:
        classes: The class of each output, as the data set spells it.
        class_names: The same, with ImageNet's ids replaced by words.
        image_size: The side of the square that the network was trained on.
    """

    def __init__(
        self, network: Network, config: Config, classes: Sequence[str], names: Sequence[str]
    ) -> None:
        super().__init__()
        self.network = network
        self.classes, self.class_names = list(classes), list(names)
        self.image_size = config.data.image_size
        self.config = config

    @property
    def paths(self) -> int | None:
        """How many paths each tree follows, or None for the exact sum."""
        head = self.network.heads[0]
        return head.forest.paths if isinstance(head, RoutedHead) else None

    def preprocess(self, image: Image.Image) -> Tensor:
        """Resize and crop as evaluation does, to uint8 [3, image_size, image_size]."""
        pixels = render_picture(image, view_of(self.config.data, "eval"))
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def forward(self, images: Tensor) -> Tensor:
        """RGB images of [n, 3, height, width], as uint8 or as floats from 0 to 1.

        A model that was trained on vectors takes those instead, as [n, width].
        """
        return self.network(self._samples(images)).clamp_min(NEGLIGIBLE).log()

    def features(self, images: Tensor) -> list[Tensor]:
        """What each head reads, as [n, width], from the shallowest head to the last."""
        return self.network.features(self._samples(images))

    @torch.no_grad()
    def explain(self, images: Tensor, top: int = 3) -> list[Explanation]:
        """For each image, every tree's vote and its `top` likeliest paths."""
        require_whole("top", top, 1)
        if not self.config.has_trees:
            raise ValueError(f"only a forest has paths, and this model has a {self.config.head}")
        of_images: list[list[TreeVote]] = [[] for _ in images]
        for number, features in enumerate(self.features(images)):
            head: Any = self.network.heads[number]
            weight = self.network.votes[number] / len(head.forest.trees)
            for index, votes in enumerate(head.members(features)):
                tree = head.forest.trees[index]
                paths = likeliest_paths(tree, features, top, self.paths)
                branches = Branches(tree)
                for own, x, vote, its_paths in zip(of_images, features, votes, paths, strict=True):
                    told = branches.likeliest(x, vote, top)
                    own.append(TreeVote(number, index, weight, vote, its_paths, told))
        return [
            Explanation(torch.stack([v.weight * v.probabilities for v in own]).sum(0), own)
            for own in of_images
        ]

    def _samples(self, images: Tensor) -> Tensor:
        if width := self.config.backbone.inputs:
            if images.shape[1:] != (width,):
                raise ValueError(f"vectors must be [n, {width}], not {list(images.shape)}")
            # Not rounded here, since the network centres its columns first.
            vectors = torch.as_tensor(images, device=self.network.backbone.mean.device)
            return vectors if vectors.dtype == torch.float32 else vectors.double()
        if images.ndim != 4 or images.shape[1] != 3:
            raise ValueError(f"images must be [n, 3, height, width], not {list(images.shape)}")
        if images.is_floating_point():
            _require_unit_range(images)
            images = images * 255
        return images.permute(0, 2, 3, 1)


def _require_unit_range(images: Tensor) -> None:
    if (values := values_of(images)) is None or not values.numel():
        return
    values = values.detach().float()
    planes = values.reshape(-1, *values.shape[-2:])
    rows, columns = (-(-side // _PATCH) for side in planes.shape[1:])
    patches = nn.functional.adaptive_avg_pool2d(planes, (rows, columns))
    worst, usual = _overshoot(patches).max(), _overshoot(planes).mean()
    if not (worst <= _OVERSHOOT_OF_A_PATCH and usual <= _MEAN_OVERSHOOT):
        low, high = map(float, values.aminmax())
        raise ValueError(
            f"float images must range from 0 to 1, and these go from {low:.3g} to {high:.3g}. "
            "Divide grey levels by 255, and do not normalise them: the model does that itself"
        )


def _overshoot(values: Tensor) -> Tensor:
    return (values - values.clamp(0, 1)).abs()
