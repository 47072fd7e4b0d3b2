"""From a head's feature maps to its feature vector. The ★ links join maps here."""

import torch
from torch import Tensor, nn

from dndfnet.forest.modes import is_traced
from dndfnet.models.googlenet import caffe_xavier, convolution, narrowed


def _pool_to_4x4(maps: Tensor) -> Tensor:
    if maps.shape[2:] == (14, 14):  # 224-pixel input, where the published window fits
        return nn.functional.avg_pool2d(maps, 5, stride=3)
    if not (torch.are_deterministic_algorithms_enabled() or is_traced()):
        return nn.functional.adaptive_avg_pool2d(maps, 4)
    # The same as products. ONNX lacks that pool, and a GPU sums its gradient in no fixed order.
    rows, columns = (_pooling_matrix(side, maps) for side in maps.shape[2:])
    return rows @ maps @ columns.T


def _pooling_matrix(side: int, like: Tensor) -> Tensor:
    """[4, side]: each pixel's share in the four windows of an adaptive pool."""
    pixels, windows = (torch.arange(n, device=like.device) for n in (side, 4))
    first, end = windows[:, None] * side // 4, (windows[:, None] * side + side + 3) // 4
    inside = ((pixels >= first) & (pixels < end)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


class Neck(nn.Module):
    """Pools each map, joins them by channel, and applies GoogLeNet's side layers if asked to."""

    def __init__(
        self, channels: int, side_layers: bool, batch_norm: bool, normalize: bool, factor: float
    ) -> None:
        """`factor` is `backbone.width`, which narrows the side layers too."""
        super().__init__()
        self.width = narrowed(1024, factor) if side_layers else channels
        self.side_layers = None
        if side_layers:
            reduced = narrowed(128, factor)
            fully_connected = nn.Linear(reduced * 4 * 4, self.width)
            caffe_xavier(fully_connected)
            reduction = convolution(channels, reduced, 1, batch_norm)
            self.side_layers = nn.Sequential(reduction, nn.Flatten(), fully_connected, nn.ReLU())
        self.normalize = nn.BatchNorm1d(self.width, affine=False) if normalize else nn.Identity()

    def forward(self, tapped: list[Tensor]) -> Tensor:
        if self.side_layers is None:
            features = torch.cat([maps.mean((2, 3)) for maps in tapped], dim=1)
        else:
            features = self.side_layers(torch.cat([_pool_to_4x4(maps) for maps in tapped], dim=1))
        return self.normalize(features)
