"""One forest on all ranks, when torch's wrappers combine their gradients.

Each rank draws its own choices of inputs and its own leaves. Those are buffers, which FSDP never
sends, nor DistributedDataParallel with `broadcast_buffers=False`. So wrapping a tree sends them.
"""

import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel"}  # importing FSDP is slow

# Kept outside the modules, since a copy or a pickle of one is not shared among ranks.
_trees: weakref.WeakSet[Any] = weakref.WeakSet()
_wrappers: weakref.WeakKeyDictionary[nn.Module, weakref.ref] = weakref.WeakKeyDictionary()


def enrol(tree: nn.Module) -> None:
    _trees.add(tree)


def note_sharding(splits: nn.Module, mesh: Any) -> None:
    """`fully_shard` has no wrapper. It shows itself by giving the splits weights on a mesh."""
    if splits not in _wrappers:
        for tree in [tree for tree in _trees if tree.splits is splits]:
            _share(tree, mesh.get_all_groups(), splits)


def _note_wrapping(parent: Any, _: str, child: nn.Module | None) -> None:
    if child is not None and any(kind.__name__ in _WRAPPERS for kind in type(parent).__mro__):
        groups = [vars(parent).get(name) for name in ("process_group", "_inter_node_pg")]
        for tree in filter(_trees.__contains__, child.modules()):
            _share(tree, filter(None, groups), parent)


nn.modules.module.register_module_module_registration_hook(_note_wrapping)


def _share(tree: Any, groups: Iterable[dist.ProcessGroup], wrapper: nn.Module) -> None:
    """Gives every rank the first rank's buffers."""
    for group in groups:
        if group.size() == 1:
            continue
        _wrappers[tree.splits] = weakref.ref(wrapper)
        if tree.splits.bias.is_meta:
            continue
        for buffer in tree.buffers():
            # One that is on a card stays there, since the current device may be another.
            needs_a_card = buffer.is_cpu and dist.get_backend(group) == "nccl"
            sent = buffer.cuda() if needs_a_card else buffer
            dist.broadcast(sent, dist.get_global_rank(group, 0), group)
            buffer.copy_(sent)


@contextmanager
def fitting_together(tree: Any, group: dist.ProcessGroup | None) -> Iterator[None]:
    """Checks that the fit inside will leave all ranks the same leaves, and gathers any shards."""
    splits = tree.splits
    advice = "call fit_leaves(..., group=dist.group.WORLD) on every rank"
    shards = {name: p for name, p in splits._parameters.items() if hasattr(p, "device_mesh")}
    wrapper = _wrappers[splits]() if splits in _wrappers else None
    if group is None and wrapper and not getattr(wrapper, "broadcast_buffers", False):
        if shards:
            raise ValueError(f"this forest is sharded: {advice}")
        warnings.warn(f"only this rank's leaves change: {advice}", stacklevel=4)
    try:
        for name, shard in shards.items():  # FSDP gathers them only for `forward`
            splits._parameters[name] = nn.Parameter(shard.detach().full_tensor())
        if group is not None:
            _require_the_same(splits, group)
        yield
    finally:
        splits._parameters.update(shards)


def _require_the_same(splits: Any, group: dist.ProcessGroup) -> None:
    tensors = splits.weight, *splits.buffers()
    sample = torch.cat([tensor.detach().flatten()[:256].float() for tensor in tensors])
    extremes = torch.stack([sample, -sample])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if (extremes.sum(0) > 1e-4).any():
        raise ValueError(
            "the ranks hold different forests, or chose different trees. Wrap the model before "
            "fit_leaves, or load one state_dict on every rank"
        )
