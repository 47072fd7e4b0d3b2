"""The processes of a run, whether started alone, by torchrun or by srun."""

import json
import logging
import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the ranks' group
from torch import Tensor

from dndfnet import outages
from dndfnet.errors import LoadingFailed, Outage, SharedError, UserError, counted
from dndfnet.runtime.console import is_one_of_several
from dndfnet.runtime.device import choose_device, require_nccl, send

log = logging.getLogger(__name__)

T = TypeVar("T")

_OF_ONE_RANK = "device=", "data.workers=", "data.cache_dir=", "data.stage_dir="
_ELEMENTS_WORTH_A_MESSAGE = 1 << 20

# By address and port. The first rank may be a store's server, and if that ended with each call,
# another rank's next call could reach it just before it did.
_stores: dict[tuple[str, str], dist.Store] = {}
_abandoned_groups: list[dist.ProcessGroup | None] = []  # NCCL's, of a call that failed


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_node: int = 1
    are_joined: bool = False

    @property
    def group(self) -> dist.ProcessGroup | None:
        """Not kept here: Gloo's threads live as long as their group, and can abort the exit."""
        return dist.group.WORLD if self.are_joined else None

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
            parts = zip(small, joined.split([t.numel() for t in small]), strict=True)
            torch._foreach_copy_(small, [part.view(tensor.shape) for tensor, part in parts])

    def copy_from_first_(self, tensors: Sequence[Tensor]) -> None:
        if self.group is not None:
            for tensor in map(Tensor.detach, tensors):
                copy = tensor.contiguous()
                dist.broadcast(copy, 0, group=self.group)
                tensor.copy_(copy)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        return [bool(votes) for votes in self.read(None, flags)[1]]

    def read(self, values: Tensor | None, counts: Sequence[int]) -> tuple[list[float], list[int]]:
        """A vector from the device, and the sums of `counts` over the ranks, for a single wait."""
        if self.group is None:
            return [] if values is None else values.tolist(), [*counts]
        sums = send(torch.tensor(counts, dtype=torch.float64), self.device)
        dist.all_reduce(sums, group=self.group)
        both = (sums if values is None else torch.cat([values, sums])).tolist()
        return both[: -len(counts)], [*map(round, both[-len(counts) :])]

    def all_or_none(self, batches: Iterable[T]) -> Iterator[T]:
        """If one rank cannot load its batches, all raise its error at the end of theirs."""
        failure = None
        try:
            yield from batches
        except LoadingFailed as error:
            failure = error
        if self.any(failure is not None)[0]:
            raise next(filter(None, self.gather(failure)))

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
        outcome: list[Any] = [*_attempt(action)] if self.is_first else [None, None]
        dist.broadcast_object_list(outcome, 0, group=self.group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def on_each(self, action: Callable[[], T]) -> T:
        """Act on every rank. If any fails, all raise one error, which names the nodes."""
        if self.group is None:
            return action()
        result, failure = _attempt(action)
        failures = self.gather(failure)
        if outage := next((each for each in failures if isinstance(each, Outage)), None):
            raise outage
        if any(failures):
            _raise_any(self.gather((node_name(), str(failure or ""))))
        return result


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _attempt(action: Callable[[], Any]) -> tuple[Any, UserError | None]:
    try:
        return action(), None
    except UserError as error:
        return None, error
    except OSError as error:
        return None, (Outage if outages.may_pass(error) else UserError)(f"{error}.")


def _raise_any(reports: Sequence[tuple[str, str | None]]) -> None:
    """`reports` has each rank's node, and its failure if it had one."""
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for node, failure in reports:
        if failure:
            nodes[failure][node] = None
    if nodes:
        raise SharedError("\n".join(f"On {', '.join(on)}: {why}" for why, on in nodes.items()))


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

        if not is_one_of_several(environment):
            return cls(local_rank=number("LOCAL_RANK", 0) if "WORLD_SIZE" in environment else 0)
        if "WORLD_SIZE" in environment and "RANK" in environment:
            sizes = number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1)
            return cls(number("RANK", 0), number("WORLD_SIZE", 1), *sizes)
        size = number("SLURM_STEP_NUM_TASKS", 1)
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


def _store_of_this_call(launch: Launch, timeout: timedelta) -> dist.Store:
    """A store outlives a call, so each call has keys of its own."""
    place = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if place not in _stores:
        meeting = dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout)
        _stores[place], *_ = next(meeting)
    store = _stores[place]
    store.set_timeout(timeout)
    start = f"dndfnet{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    call = store.add(f"{start}/calls/{launch.rank}", 1)
    return dist.PrefixStore(f"{start}/{call}", store)


def _require_no_group() -> None:
    if dist.is_initialized() and dist.group.WORLD in _abandoned_groups:
        dist.destroy_process_group()
    _abandoned_groups.clear()
    if dist.is_initialized():
        raise UserError(
            "dndfnet joins the ranks itself, and this program has joined them already. Leave out "
            "init_process_group, or call destroy_process_group before dndfnet."
        )


def _meet(
    launch: Launch, device_name: str, timeout: timedelta, command: Sequence[str]
) -> tuple[dist.Store, torch.device]:
    """Each rank tries its device and tells the others, over plain TCP: NCCL needs sound GPUs."""
    _name_the_meeting_place()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(
            f"RANK={launch.rank} and WORLD_SIZE={launch.size} are set, but {missing[0]} is not. To "
            "run alone, unset RANK and WORLD_SIZE. For several ranks, use torchrun or srun."
        )
    log.info(
        f"Waiting for the other {counted(launch.size - 1, 'rank')} of this launch to come to "
        f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}."
    )
    store = _store_of_this_call(launch, timeout)
    device, failure = _attempt(lambda: require_nccl(choose_device(device_name, launch.local_rank)))
    store.set(
        f"device/{launch.rank}",
        json.dumps([node_name(), str(failure or ""), device and device.type, [*command]]),
    )
    reports = [json.loads(store.get(f"device/{rank}")) for rank in range(launch.size)]
    store.set(f"heard/{launch.rank}", "")
    if launch.rank == 0:  # the store ends with this process
        store.wait([f"heard/{rank}" for rank in range(launch.size)])
    _require_one_command([each.pop() for each in reports])
    others_have_gpus = any(kind == "cuda" for *_, kind in reports)
    no_gpu = "torch finds no GPU, and the other ranks have one. See `nvidia-smi` there."
    _raise_any(
        [
            (node, no_gpu if others_have_gpus and kind == "cpu" else failure)
            for node, failure, kind in reports
        ]
    )
    return store, device


def _require_one_command(commands: Sequence[Sequence[str]]) -> None:
    """Tasks of one srun that are meant as separate runs would otherwise train one run together."""
    for rank, own in enumerate(commands):
        if own != commands[0]:
            first, other = (
                " ".join(word for word in ours if word not in theirs) or "no such override"
                for ours, theirs in ((commands[0], own), (own, commands[0]))
            )
            raise SharedError(
                f"These {len(commands)} tasks were started as the ranks of one job, but their "
                f"commands differ: the first has {first}, and number {rank} has {other}. Give all "
                "the same command. For separate runs, start each with its own `srun -n1`, or use "
                "slurm/sweep.sh."
            )


def try_collectives(ranks: Ranks) -> None:
    """Each kind that training uses. NCCL connects for each only when it is first asked to."""
    number = torch.full((ranks.size,), ranks.rank + 1.0, device=ranks.device)
    total, first, exchanged = number.clone(), number.clone(), torch.empty_like(number)
    dist.all_reduce(total, group=ranks.group)
    dist.broadcast(first, 0, group=ranks.group)
    dist.all_to_all_single(exchanged, number, group=ranks.group)
    every = [*range(1, ranks.size + 1)]
    expected = [[sum(every)] * ranks.size, [1] * ranks.size, every]
    if [each.tolist() for each in (total, first, exchanged)] != expected:
        raise UserError("Numbers arrive wrong from the other ranks. Try NCCL_P2P_DISABLE=1.")


@contextmanager
def join_ranks(
    device_name: str, timeout_minutes: float, command: Sequence[str] = ()
) -> Iterator[Ranks]:
    """All of them must have been given the same `command`."""
    launch = Launch.read()
    if launch.size == 1:
        yield Ranks(choose_device(device_name, launch.local_rank))
        return
    _require_no_group()
    timeout = timedelta(minutes=timeout_minutes)
    try:
        shared = sorted(each for each in map(str, command) if not each.startswith(_OF_ONE_RANK))
        store, device = _meet(launch, device_name, timeout, shared)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, timeout=timeout, rank=launch.rank, world_size=launch.size, store=store
        )
        ranks = Ranks(device, launch.rank, launch.size, launch.on_this_node, are_joined=True)
        try:
            ranks.on_each(lambda: try_collectives(ranks))
            yield ranks
            dist.barrier()
        except BaseException:
            if backend == "gloo":
                dist.destroy_process_group()
            else:  # NCCL would wait for ranks that may never come
                _abandoned_groups.append(dist.group.WORLD)
            raise
        dist.destroy_process_group()
    except RuntimeError as error:
        # Gloo raises a bare RuntimeError when a peer dies.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise _lost_contact(launch.rank, str(error)) from error


def _lost_contact(rank: int, error: str) -> UserError:
    """As a rule it is an outage: a peer that has failed by itself gives its own status."""
    # NCCL gives the cause last, and torch may add its C++ stack after that.
    cause = " ".join(error.partition("\nException raised from")[0].split())
    if "out of memory" in cause:
        advice = "NCCL needs GPU memory too. Lower train.micro_batch_size or cluster.memory_gib."
    elif "NCCL" in cause:
        advice = "NCCL_DEBUG=INFO says more. If it chose the wrong network, set NCCL_SOCKET_IFNAME."
    else:
        advice = (
            "If one of them failed, its own message says why. If one was slow, raise "
            "cluster.timeout_minutes. If they never met, set MASTER_ADDR and MASTER_PORT to an "
            "address of the first node that all can reach."
        )
    return (UserError if "out of memory" in cause else Outage)(
        f"Rank {rank}, on {node_name()}, has no contact with the other ranks: {cause}\n{advice}"
    )
