"""The processes of a run, whether started alone, by torchrun or by srun."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dndfnet.errors import UserError
from dndfnet.runtime.device import choose_device

T = TypeVar("T")

_ELEMENTS_WORTH_A_MESSAGE = 1 << 20


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_node: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks. Small ones, of one dtype, go together."""
        if self.group is None:
            return
        small = []
        for tensor in tensors:
            if tensor.numel() >= _ELEMENTS_WORTH_A_MESSAGE and tensor.is_contiguous():
                dist.all_reduce(tensor, group=self.group)
            else:
                small.append(tensor)
        if small:
            joined = torch.cat([tensor.flatten() for tensor in small])
            dist.all_reduce(joined, group=self.group)
            for tensor, part in zip(small, joined.split([t.numel() for t in small]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def copy_from_first_(self, tensors: Sequence[Tensor]) -> None:
        if self.group is not None:
            for tensor in map(Tensor.detach, tensors):
                copy = tensor.contiguous()
                dist.broadcast(copy, 0, group=self.group)
                tensor.copy_(copy)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device if self.group else "cpu")
        self.sum_([votes])
        return votes.bool().tolist()

    def gather(self, value: T) -> list[T]:
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Act on the first rank, and give every rank the result, or the same `UserError`."""
        if self.group is None:
            return action()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [action()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, group=self.group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]


@dataclass(frozen=True)
class Launch:
    """What the launcher told this process."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    on_this_node: int = 1

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> "Launch":
        def number(name: str, default: int) -> int:
            return int(environment.get(name, default))

        if "WORLD_SIZE" in environment and "RANK" in environment:
            sizes = number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1)
            return cls(number("RANK", 0), number("WORLD_SIZE", 1), *sizes)
        # Not SLURM_NTASKS, which a lone process inside an allocation sees too.
        size = number("SLURM_STEP_NUM_TASKS", 1)
        if size == 1:
            return cls()
        on_this_node = -(-size // number("SLURM_STEP_NUM_NODES", 1))
        return cls(number("SLURM_PROCID", 0), size, number("SLURM_LOCALID", 0), on_this_node)


def slurm_port(job: int) -> int:
    """Differs between jobs that share a host, and lies below Linux's ephemeral ports."""
    return 10_000 + job % 20_000


def _name_the_meeting_place() -> None:
    if "SLURM_STEP_NODELIST" not in os.environ:
        return
    os.environ.setdefault("MASTER_PORT", str(slurm_port(int(os.environ["SLURM_JOB_ID"]))))
    if "MASTER_ADDR" not in os.environ:
        listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(listing, text=True).split()[0]


@contextmanager
def join_ranks(device_name: str, timeout_minutes: float) -> Iterator[Ranks]:
    launch = Launch.read()
    device = choose_device(device_name, launch.local_rank)
    if launch.size == 1:
        yield Ranks(device)
        return
    _name_the_meeting_place()
    try:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            timeout=timedelta(minutes=timeout_minutes),
            rank=launch.rank,
            world_size=launch.size,
        )
        yield Ranks(device, launch.rank, launch.size, launch.on_this_node, dist.group.WORLD)
        dist.barrier()
        dist.destroy_process_group()
    except RuntimeError as error:
        # Gloo raises a bare RuntimeError when a peer dies.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise UserError(
            f"Rank {launch.rank} has no contact with the other ranks: {str(error).splitlines()[0]}"
            "\nIf one of them failed, its own message says why. If they never met, set "
            "MASTER_ADDR and MASTER_PORT to an address of the first node that all can reach."
        ) from error
