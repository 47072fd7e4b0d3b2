"""The large matrix products, which are nearly all of a tree's cost."""

import torch
from torch import Tensor, nn

from dndfnet.forest.modes import is_recorded

# torch gives float32 products to MKL. On AMD's processors that leaves AVX-512 unused, and with
# AVX2 it takes up to twice as long as oneDNN over a small batch.
_HAS_AVX = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_ONEDNN_IS_FASTER = _HAS_AVX and torch.backends.mkldnn.is_available()

_ELEMENTS_IN_CACHE = 1 << 20


def linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left · rightᵀ + bias, as `torch.nn.functional.linear`."""
    if _goes_to_onednn(left, right, bias):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)


def add_linear_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left · rightᵀ."""
    if _goes_to_onednn(left, right):
        # oneDNN cannot add in place, so each slice is added while it is still in cache.
        rows = max(1, _ELEMENTS_IN_CACHE // len(right))
        right = right.contiguous()
        for sums, part in zip(total.split(rows), left.split(rows), strict=True):
            sums.add_(linear(part, right))
    elif left.dtype == total.dtype:
        total.addmm_(left, right.T)
    else:
        total.add_(left @ right.T)


def _goes_to_onednn(left: Tensor, *others: Tensor | None) -> bool:
    ordinary = is_recorded(left, *others) or torch.is_autocast_enabled("cpu") or not left.numel()
    return _ONEDNN_IS_FASTER and left.is_cpu and left.dtype == torch.float32 and not ordinary
