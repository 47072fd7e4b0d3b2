"""The large matrix products, which are nearly all of a tree's cost."""

import torch
from torch import Tensor, nn

# torch gives float32 products to MKL. On AMD's processors that leaves AVX-512 unused, and with
# AVX2 it takes up to twice as long as oneDNN over a small batch.
_HAS_AVX = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_ONEDNN_IS_FASTER = _HAS_AVX and torch.backends.mkldnn.is_available()


def linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left · rightᵀ + bias, as `torch.nn.functional.linear`."""
    ordinary = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not left.numel()
    if _ONEDNN_IS_FASTER and left.is_cpu and left.dtype == torch.float32 and not ordinary:
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)
