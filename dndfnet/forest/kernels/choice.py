"""Which kernels a tree gets. The GPU's must first agree with plain torch on that very GPU."""

import logging
from functools import cache

import torch
from torch import Tensor

from dndfnet.forest.kernels import Kernels, plain

log = logging.getLogger(__name__)

OLDEST_GPU = (7, 0)
DEEPEST_ON_A_GPU = 17  # beyond it, a tree's crown outgrows one program's registers


def kernels_for(tensor: Tensor, kernel: str, depth: int) -> Kernels:
    """`tensor` gives the device and the precision."""
    if kernel != "auto" or tensor.dtype != torch.float32:
        return plain
    if tensor.is_cpu:
        from dndfnet.forest.kernels import fused

        return fused
    return _gpu_kernels(tensor.device, depth) if tensor.is_cuda else plain


def warm_up(kernels: Kernels, device: torch.device, depth: int) -> None:
    """Have them compiled now, and not in the middle of a step that is being timed."""
    if kernels is not plain and device.type == "cpu":  # a GPU's ran when they were checked
        _trial_results(kernels, device, min(depth, 2))


@cache
def _gpu_kernels(device: torch.device, depth: int) -> Kernels:
    if objection := objection_to_triton(device, torch.cuda.get_device_capability(device), depth):
        # At a level that every rank prints, since it may be one node's fault.
        log.error(f"The forests use plain torch on {device}, which is slower: {objection}.")
        return plain
    from dndfnet.forest.kernels import gpu

    return gpu


def objection_to_triton(
    device: torch.device, capability: tuple[int, int], depth: int
) -> str | None:
    if capability < OLDEST_GPU:
        return "Triton needs compute capability {}.{}, and this card has {}.{}".format(
            *OLDEST_GPU, *capability
        )
    if depth > DEEPEST_ON_A_GPU:
        return f"the Triton kernels stop at depth {DEEPEST_ON_A_GPU}"
    try:
        from dndfnet.forest.kernels import gpu

        ours, expected = (_trial_results(each, device, depth) for each in (gpu, plain))
    except Exception as error:  # a missing compiler, an old driver: Triton raises many kinds
        return f"Triton failed with {type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    for name, value in expected.items():
        tolerance = max(1e-4, 2 * torch.finfo(value.dtype).eps)
        if not (ours[name] - value).abs().max() <= tolerance * value.abs().max():
            return f"the Triton kernels give a wrong {name} here"
    return None


@torch.no_grad()
def _trial_results(kernels: Kernels, device: torch.device, depth: int) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32).to(device)

    logits, leaves = 2 * normal(4, 2**depth - 1), normal(3, 2**depth).softmax(0)
    labels = torch.tensor([2, 0, 2, 1], device=device)
    mask = torch.tensor([[0b1011, 0b100], [0b10000001, 0b11]], dtype=torch.uint8, device=device)
    results = {
        "expansion": kernels.expand(normal(2, 4), mask, 11),
        "gathering": kernels.gather(normal(2, 11), mask, 4),
        "routing": kernels.route(logits),
        "leaf update": leaves / 2**depth,
        "online count": torch.zeros_like(leaves),
    }
    kernels.add_counts(results["routing"], labels, leaves, results["leaf update"])
    _, results["half-precision gradient"] = kernels.walk(logits.half(), labels, leaves, None)
    results["loss"], results["gradient"] = kernels.walk(
        logits, labels, leaves, results["online count"]
    )
    return results
