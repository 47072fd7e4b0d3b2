"""The device that a rank computes on: choosing it, trying it, and how much memory it has."""

import logging
import os
import platform
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from dndfnet.errors import UserError

log = logging.getLogger(__name__)


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            log.error(  # a level that every rank prints, since it may be one node's fault
                f"This job has GPUs, but torch {torch.__version__} cannot use them, so it runs on "
                "CPUs. Install a torch build that suits the driver that `nvidia-smi` shows."
            )
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    index = torch.device(name).index if ":" in name else None
    if index is None:
        # srun may show each task only its own GPU. torchrun shows all of them to every rank.
        index = 0 if visible == 1 and "LOCAL_RANK" not in os.environ else local_rank
    elif local_rank:
        raise UserError(f"device={name} would put several ranks on one GPU. Give device=cuda.")
    if index >= visible:
        raise UserError(
            f"device={name} needs GPU number {index}, but torch {torch.__version__} sees "
            f"{visible} GPUs here. Start one rank for each GPU, or give device=cpu."
        )
    device = torch.device("cuda", index)
    require_working(device)
    torch.cuda.set_device(device)
    return device


def require_working(device: torch.device) -> None:
    """Launch a kernel: CUDA counts as available even on a card that the wheel has no code for."""
    try:
        (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).sum().item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"torch {torch.__version__} cannot drive {device}: {str(error).splitlines()[0]}\n"
            f"It was built for {' '.join(torch.cuda.get_arch_list()) or 'no GPU'}; "
            "`nvidia-smi --query-gpu=name,compute_cap --format=csv` shows this card's number. "
            "Install a torch build that covers it (pytorch.org lists them), ask for other GPUs, "
            "or give device=cpu. No current torch drives a real K40."
        ) from error


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory joins a GPU's queue, where any other would wait for it to empty."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def set_determinism(wanted: bool) -> None:
    if wanted != torch.are_deterministic_algorithms_enabled():  # the call takes a second
        torch.use_deterministic_algorithms(wanted)
    # cuDNN's timings may favour another algorithm each time.
    torch.backends.cudnn.benchmark = not wanted


def prepare(device: torch.device, precision: str, memory_gib: float | None = None) -> None:
    """Hold a GPU to the run's precision, and to its memory limit if it has one."""
    if device.type != "cuda":
        return
    if memory_gib:
        share = memory_gib * 2**30 / memory_bytes(device, 1)
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
    if precision == "bfloat16" and not has_bfloat16(device):
        raise UserError(f"{describe(device)} has no bfloat16. Give precision=float32.")
    # cuDNN rounds float32 convolutions to TF32 unless told not to.
    torch.backends.cudnn.allow_tf32 = precision != "float32"


def memory_bytes(device: torch.device, ranks_on_this_node: int) -> int:
    """The memory that one rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for unit, units in (("NODE", ""), ("CPU", "SLURM_CPUS_ON_NODE"), ("GPU", "SLURM_GPUS_ON_NODE")):
        if megabytes := int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)):
            limits.append(megabytes * int(os.environ.get(units, 1)) << 20)
    return min(limits) // ranks_on_this_node


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    threads = torch.get_num_threads()
    return f"{next(names, platform.machine())}, {threads} thread{'s' if threads > 1 else ''}"
