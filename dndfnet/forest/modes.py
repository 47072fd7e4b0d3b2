"""When a forward pass must stay in plain torch, because something is recording it."""

import torch
from torch import Tensor


def is_traced() -> bool:
    """By torch.export, torch.compile or torch.jit.trace, none of which can see into a kernel."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_recorded(*tensors: Tensor | None) -> bool:
    """Grad mode alone is not enough: autograd records only what requires a gradient."""
    wanted = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return is_traced() or (wanted and torch.is_grad_enabled())
