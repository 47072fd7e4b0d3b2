"""The layer, which takes a kernel where there is one, and plain torch elsewhere."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dndfnet.forest.modes import is_followed, is_recorded
from dndfnet.models.response_norm import ALPHA, SIZE


class LocalResponseNorm(nn.Module):
    window: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        window = torch.full((channels, channels), ALPHA / SIZE).triu(-2).tril(2)
        self.register_buffer("window", window[:, :, None, None], persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        if is_followed(maps):
            return in_plain_torch(maps, self.window)
        return _ResponseNorm.apply(maps, self.window)


def in_plain_torch(maps: Tensor, window: Tensor) -> Tensor:
    """The sum over neighbours is a 1×1 convolution, as torch's own 3-D pool is far slower."""
    inverse_root = (1 + nn.functional.conv2d(maps * maps, window.to(maps.dtype))).rsqrt()
    return maps * inverse_root * inverse_root.sqrt()


def plain_gradient(maps: Tensor, window: Tensor, of_output: Tensor) -> Tensor:
    needs_a_graph = torch.is_grad_enabled()  # for a second derivative
    with torch.enable_grad():
        output = in_plain_torch(maps, window)
    return torch.autograd.grad(output, maps, of_output, create_graph=needs_a_graph)[0]


class _ResponseNorm(torch.autograd.Function):
    """It keeps only its input, with a kernel or without, so a plan's memory suits every device."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, window: Tensor) -> Tensor:
        ctx.save_for_backward(maps, window)
        if _has_kernels(maps):
            return torch.ops.dndfnet.response_norm(maps)
        return in_plain_torch(maps, window)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor, None]:
        maps, window = ctx.saved_tensors
        if _has_kernels(maps) and not is_recorded(maps, of_output):
            return torch.ops.dndfnet.response_norm_gradient(maps, of_output), None
        return plain_gradient(maps, window, of_output), None


def _has_kernels(maps: Tensor) -> bool:
    return maps.is_cpu and maps.dtype in (torch.float32, torch.bfloat16)


def _kernels(maps: Tensor) -> ModuleType:
    from dndfnet.models.response_norm import cpu  # Numba is slow to import

    return cpu


# As operations of torch's, the kernels are seen by whatever counts launches or bytes.
_operations = torch.library.Library("dndfnet", "FRAGMENT")
_operations.define("response_norm(Tensor maps) -> Tensor")
_operations.define("response_norm_gradient(Tensor maps, Tensor of_output) -> Tensor")
_operations.impl("response_norm", lambda maps: _kernels(maps).normalize(maps), "CPU")
_operations.impl(
    "response_norm_gradient",
    lambda maps, of_output: _kernels(maps).gradient(maps, of_output),
    "CPU",
)
