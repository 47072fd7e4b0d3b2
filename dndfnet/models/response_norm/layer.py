"""The layer, which takes a kernel where there is one, and plain torch elsewhere."""

from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Size, Tensor, nn

from dndfnet.forest.kernels.choice import Results, objection_after_a_trial, say_once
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
    if maps.dtype not in (torch.float32, torch.bfloat16):
        return False
    if maps.is_cuda:
        return _triton_works(maps.device, maps.dtype, maps.shape[1:], maps.is_contiguous())
    return maps.is_cpu


@cache
def _triton_works(device: torch.device, dtype: torch.dtype, shape: Size, is_plain: bool) -> bool:
    """Each shape, precision and layout is compiled apart, and so is tried before its first use."""
    layout = torch.contiguous_format if is_plain else torch.channels_last
    capability = torch.cuda.get_device_capability(device)
    trial = partial(triton_and_plain, device, dtype, shape, layout)
    if objection := objection_after_a_trial(device, capability, trial):
        say_once(f"The response norm uses plain torch on {device}, which is slower: {objection}.")
    return not objection


def triton_and_plain(
    device: torch.device, dtype: torch.dtype, shape: Size, layout: torch.memory_format
) -> tuple[Results, Results]:
    from dndfnet.models.response_norm import gpu

    # Large enough that the neighbours count.
    random = 100 * torch.randn(2, 1, *shape, generator=torch.Generator().manual_seed(0))
    maps, of_output = (each.to(dtype, memory_format=layout) for each in random)
    on_the_card = maps.to(device), of_output.to(device)
    ours = {"norm": gpu.normalize(on_the_card[0]), "norm's gradient": gpu.gradient(*on_the_card)}
    # On the host, where no TF32 rounds the sums.
    exact, window = maps.float().requires_grad_(), LocalResponseNorm(shape[0]).window
    expected = {
        "norm": in_plain_torch(exact, window),
        "norm's gradient": plain_gradient(exact, window, of_output.float()),
    }
    return ours, {name: value.to(device, dtype) for name, value in expected.items()}


def _kernels(maps: Tensor) -> ModuleType:
    """Numba and Triton are slow to import, so each waits for its first use."""
    return import_module(f"dndfnet.models.response_norm.{'gpu' if maps.is_cuda else 'cpu'}")


def _normalize(maps: Tensor) -> Tensor:
    return _kernels(maps).normalize(maps)


def _gradient(maps: Tensor, of_output: Tensor) -> Tensor:
    return _kernels(maps).gradient(maps, of_output)


def _like_the_maps(maps: Tensor, *_: Tensor) -> Tensor:
    return torch.empty_like(maps)


# As operations of torch's, the kernels are seen by whatever counts launches or bytes.
_operations = torch.library.Library("dndfnet", "FRAGMENT")
for _schema, _function in (
    ("response_norm(Tensor maps) -> Tensor", _normalize),
    ("response_norm_gradient(Tensor maps, Tensor of_output) -> Tensor", _gradient),
):
    _name = _operations.define(_schema)
    _operations.impl(_name, _function, "CompositeExplicitAutograd")
    _operations.impl(_name, _like_the_maps, "Meta")
