"""A tree that trains by class, on leaves as sparse as a trained tree's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.speed.timing import Bench, Case, Race, race
from benchmarks.speed.trees import OURS, Job
from dndfnet import Forest
from dndfnet.forest.by_class import Support, elements_a_block
from dndfnet.training.check import make_sparse

SOFTMAX_LAYER, ALL_NODES = "linear softmax", "all nodes"
_SHARES = 25  # the dense kernels take one of these, and their time is multiplied


def by_class(bench: Bench) -> Race:
    """The loss and all gradients of 100 samples a class, taken in parts as a step takes them."""
    torch.manual_seed(0)
    forest = Forest(bench.inputs, bench.classes, 1, bench.depth).to(bench.device)
    layer = nn.Linear(bench.inputs, bench.classes, device=bench.device)
    on_host = torch.arange(bench.classes).repeat_interleave(100)
    labels, features = on_host.to(bench.device), torch.randn(len(on_host), bench.inputs)
    (tree,) = Job(forest, features := features.to(bench.device), labels).trees
    make_sparse(tree)

    def parts(labels: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(features[: len(labels)].split(size), labels.split(size), strict=True)
        return [(x.detach().requires_grad_(), y) for x, y in pairs]

    def of_tree(is_sparse: bool, labels: Tensor, size: int) -> None:
        tree.support = Support.of(tree.leaves, on_host) if is_sparse else None
        with tree.splits.held():
            for x, y in parts(labels, size):
                tree.loss(x, y).backward()

    def of_softmax() -> None:
        for x, y in parts(labels, size):
            cross_entropy(layer(x), y).backward()

    size, share = elements_a_block(bench.device) // (4 * bench.inputs), len(labels) // _SHARES
    cases = {
        OURS: Case(lambda: of_tree(True, on_host, size), forest.zero_grad),
        SOFTMAX_LAYER: Case(of_softmax, layer.zero_grad),
        ALL_NODES: Case(lambda: of_tree(False, labels[:share], bench.batch), times=_SHARES),
    }
    return race(bench, 3, cases)
