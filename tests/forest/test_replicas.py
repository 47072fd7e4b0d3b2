"""Ranks that start from different seeds hold one forest, or are told that they do not."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dndfnet
from dndfnet import Forest
from dndfnet.forest import replicas
from tests.helpers import REPOSITORY
from tests.processes import Job


def arrays(module):
    return {name: whole(tensor) for name, tensor in module.state_dict().items()}


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().numpy()


def the_manuals_example():
    page = (REPOSITORY / "docs/forest.md").read_text().partition("## On several ranks")[2]
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], left := {"__name__": "__main__"})
    x, y = torch.tensor(left["pixels"][1600:] / 16), torch.tensor(left["digits"][1600:])
    return arrays(left["forest"]), float((left["forest"](x).argmax(1) != y).float().mean())


def test_the_manuals_example_trains_one_forest():
    (first, error), (second, _) = Job(2, the_manuals_example).results()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert error < 0.15


def replicated(forest):
    return DistributedDataParallel(forest, broadcast_buffers=False)


def sharded(forest):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(forest, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


def sharded_by_tree(forest):
    for tree in forest.trees:
        sharded(tree)
    return sharded(forest)


def compare_with_one_process(wrap, inputs_per):
    rank, group = dist.get_rank(), dist.group.WORLD
    torch.manual_seed(rank)
    forest = copy.deepcopy(Forest(9, 5, 2, 3, 4, inputs_per=inputs_per))
    torch.manual_seed(0)
    alone, x, y = (
        Forest(9, 5, 2, 3, 4, inputs_per=inputs_per),
        torch.randn(30, 9),
        torch.arange(30) % 5,
    )
    with pytest.raises(ValueError, match="different forests"):
        forest.fit_leaves(x, y, group=group)
    model = wrap(forest)
    alone.load_state_dict(
        {n: torch.tensor(whole(p)) for n, p in forest.named_parameters()}, strict=False
    )
    for _ in range(2):
        model(x[rank::2], y[rank::2]).backward()
        alone(x, y).backward()
        forest.fit_leaves(x[rank::2], y[rank::2], iterations=2, group=group)
        alone.fit_leaves(x, y, iterations=2)
    torch.testing.assert_close(arrays(forest), arrays(alone))
    torch.testing.assert_close(*([whole(p.grad) for p in f.parameters()] for f in (forest, alone)))
    told = (
        pytest.warns(UserWarning, match="group=")
        if wrap is replicated
        else pytest.raises(ValueError, match="group=")
    )
    with told:
        forest.fit_leaves(x, y)


def compare_under_the_first_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.manual_seed(dist.get_rank())
    forest = FullyShardedDataParallel(Forest(9, 5, 2, 3, 4), device_id=torch.device("cpu"))
    torch.manual_seed(0)
    torch.testing.assert_close([*forest.buffers()], [*Forest(9, 5, 2, 3, 4).buffers()])


def compare_each_wrapper():
    dist.init_process_group("gloo")
    try:
        for wrap in (replicated, sharded, sharded_by_tree):
            for inputs_per in ("node", "tree"):
                compare_with_one_process(wrap, inputs_per)
        wrap = compare_under_the_first_fsdp
        wrap()
    except (Exception, pytest.fail.Exception) as error:
        return f"{wrap.__name__}, inputs per {inputs_per}: {error!r}"
    return "the same"


def test_wrapped_forests_have_the_gradients_and_leaves_of_one_process():
    assert Job(2, compare_each_wrapper).results() == ["the same"] * 2


def test_a_forest_that_is_on_a_card_is_sent_from_that_card(monkeypatch):
    """The meta device stands for a card that is not the current one."""
    tree, sent = dndfnet.Forest(4, 2, trees=1, depth=2).trees[0], []
    tree.leaves = tree.leaves.to("meta")
    monkeypatch.setattr(replicas.dist, "get_backend", lambda _: "nccl")
    monkeypatch.setattr(replicas.dist, "get_global_rank", lambda *_: 0)
    monkeypatch.setattr(replicas.dist, "broadcast", lambda tensor, *_: sent.append(tensor.device))
    replicas._share(tree, [mock.Mock(size=lambda: 2)], tree)
    assert sent == [tree.leaves.device]
