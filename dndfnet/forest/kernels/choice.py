"""Which kernels a tree gets. The GPU's must first agree with plain torch on that very GPU.

Triton compiles a kernel anew for each shape and precision, and any one of those variants can fail.
So each is tried before its first use, and falls back to plain torch by itself.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dndfnet.forest.kernels import Kernels, plain

log = logging.getLogger(__name__)

OLDEST_GPU = (7, 0)
DEEPEST_ON_A_GPU = 17  # beyond it, a tree's crown outgrows one program's registers

Results = dict[str, Tensor]


class Walking(NamedTuple):
    """A variant of `route`, `walk` and `add_counts`."""

    depth: int
    dtype: torch.dtype = torch.float32  # of the logits
    counting: bool = False  # whether the walk adds to online counts
    padded: bool = False  # whether the logits have a spare column

    def results(self, kernels: Kernels, device: torch.device) -> Results:
        leaves = _normal(3, 2**self.depth).softmax(0).to(device)
        logits = 2 * _normal(4, 2**self.depth - 1)
        logits = torch.nn.functional.pad(logits, (0, self.padded)).to(device, self.dtype)
        labels = torch.tensor([2, 0, 2, 1]).to(device)
        results = {"routing": kernels.route(logits), "leaf update": leaves / 2**self.depth}
        kernels.add_counts(results["routing"], labels, leaves, results["leaf update"])
        counts = torch.zeros_like(leaves) if self.counting else None
        results["loss"], results["gradient"] = kernels.walk(logits, labels, leaves, counts)
        return results if counts is None else results | {"online count": counts}


class Spreading(NamedTuple):
    """A variant of `expand` and `gather`."""

    depth: int
    in_features: int
    split_inputs: int

    def results(self, kernels: Kernels, device: torch.device) -> Results:
        nodes = min(2**self.depth - 1, 3)  # Triton has a variant for a count of 1
        chosen = torch.zeros(nodes, -(-self.in_features // 8) * 8, dtype=torch.bool)
        columns = _normal(nodes, self.in_features).argsort(1)[:, : self.split_inputs]
        mask = plain.pack(chosen.scatter_(1, columns, True)).to(device)
        weight = _normal(nodes, self.split_inputs).to(device)
        dense = _normal(nodes, self.in_features).to(device)
        return {
            "expansion": kernels.expand(weight, mask, self.in_features),
            "gathering": kernels.gather(dense, mask, self.split_inputs),
        }


Variant = Walking | Spreading


def kernels_for(tensor: Tensor, kernel: str, variant: Variant) -> Kernels:
    """`tensor` gives the device and the precision."""
    if kernel != "auto" or tensor.dtype != torch.float32:
        return plain
    if tensor.is_cpu:
        from dndfnet.forest.kernels import cpu

        return cpu
    return _gpu_kernels(tensor.device, variant) if tensor.is_cuda else plain


def warm_up(tensor: Tensor, kernel: str, variant: Variant) -> None:
    """Compiles a variant now, and not in the middle of a step."""
    kernels = kernels_for(tensor, kernel, variant)  # which is enough on a GPU
    if tensor.is_cpu and kernels is not plain:
        variant._replace(depth=min(variant.depth, 2)).results(kernels, tensor.device)


@cache
def _gpu_kernels(device: torch.device, variant: Variant) -> Kernels:
    if objection := objection_to_triton(device, torch.cuda.get_device_capability(device), variant):
        say_once(f"The forests use plain torch on {device}, which is slower: {objection}.")
        return plain
    from dndfnet.forest.kernels import gpu

    return gpu


@cache
def say_once(message: str) -> None:
    log.error(message)  # a level that every rank prints, since it may be one node's fault


def objection_to_triton(
    device: torch.device, capability: tuple[int, int], variant: Variant
) -> str | None:
    if variant.depth > DEEPEST_ON_A_GPU:
        return f"the Triton kernels stop at depth {DEEPEST_ON_A_GPU}"

    def results() -> tuple[Results, Results]:
        from dndfnet.forest.kernels import gpu

        return variant.results(gpu, device), variant.results(plain, device)

    return objection_after_a_trial(device, capability, results)


@torch.no_grad()
def objection_after_a_trial(
    device: torch.device, capability: tuple[int, int], trial: Callable[[], tuple[Results, Results]]
) -> str | None:
    """Why some Triton kernels cannot be used. `trial` gives their results and plain torch's."""
    if capability < OLDEST_GPU:
        return "Triton needs compute capability {}.{}, and this card has {}.{}".format(
            *OLDEST_GPU, *capability
        )
    try:
        with torch.autocast(device.type, enabled=False):
            ours, expected = trial()
    except Exception as error:  # a missing compiler, an old driver: Triton raises many kinds
        return f"Triton failed with {type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    for name, value in expected.items():
        tolerance = max(1e-4, 2 * torch.finfo(value.dtype).eps)
        if not (ours[name] - value).abs().max() <= tolerance * value.abs().max():
            return f"the Triton kernels give a wrong {name} here"
    return None


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
