"""When a forest must stay in plain torch.

The kernels read and write memory behind torch's back, and know one first derivative. So they run
only while none of torch's tools is following the computation.
"""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def is_traced() -> bool:
    """Whether torch.export, torch.compile or torch.jit.trace runs. None can see into a kernel."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_followed(*tensors: Tensor | None) -> bool:
    """Whether a tracer, torch.func, forward mode, DTensor or the like follows these tensors."""
    return (
        is_traced()
        or torch._C._are_functorch_transforms_active()
        or any(map(_is_from_torch, _get_current_dispatch_mode_stack()))
        or any(_is_special(tensor) for tensor in tensors if tensor is not None)
    )


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether they are followed, or autograd records them, which grad mode alone does not say."""
    wanted = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return (wanted and torch.is_grad_enabled()) or is_followed(*tensors)


def values_of(tensor: Tensor) -> Tensor | None:
    """Gives a check the values to look at: under `vmap` the whole batch, and None if traced."""
    if is_traced() or tensor.is_meta or any(map(_is_tracer, _get_current_dispatch_mode_stack())):
        return None
    return torch.func.debug_unwrap(tensor)


def _is_special(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) and (tensor.is_cpu or _is_from_torch(tensor)):
        return True
    is_batched = torch._C._functorch.is_legacy_batchedtensor(tensor)  # by `is_grads_batched`
    return is_batched or unpack_dual(tensor).tangent is not None


def _is_from_torch(tool: object) -> bool:
    return type(tool).__module__.startswith("torch")


def _is_tracer(mode: object) -> bool:
    return hasattr(mode, "_mode_key")  # which only make_fx's and the fake tensors' modes have
